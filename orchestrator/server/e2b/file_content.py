"""E2B's route /files, which reads and writes the content of files, also by a signed address."""

import base64
import contextlib
import functools
import gzip
import hashlib
import posixpath
import time
import zlib
from typing import IO

from starlette.datastructures import UploadFile
from starlette.formparsers import MultiPartException, MultiPartParser

from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.http.routes import BYTES
from fumehood.orchestrator.api.http.wire_errors import TooLarge, Unauthenticated
from fumehood.orchestrator.server.e2b import e2b_doors, lifetimes
from fumehood.orchestrator.server.e2b.e2b_doors import E2bJob, Handler, Inside, SandboxDoor
from fumehood.orchestrator.server.e2b.refusals import NotServed
from fumehood.orchestrator.server.entrance import Entrance
from fumehood.orchestrator.server.handlers import chunks_of, small_or_file
from fumehood.orchestrator.server.shares import TenantShare
from fumehood.orchestrator.server.visit import MAX_FILE_BYTES, Visit
from fumehood.orchestrator.service.backend.tokens import StoredToken
from fumehood.sandbox.config.values import MIB
from fumehood.tools.result import InvalidInput, Json

_MAX_FILES_AT_ONCE = 1000
# Each address may have all sandboxes searched this often. So many addresses are remembered.
_SEARCHES_A_SECOND = 5
_MAX_SEARCHERS = 1000


class _FileDoor(SandboxDoor):
    """A route that takes a sandbox's access key, or else a signature that was made with it."""

    def __init__(self, entrance: Entrance, action: str, handler: Handler) -> None:
        super().__init__(entrance, action, handler)
        self._searches_of = functools.lru_cache(_MAX_SEARCHERS)(
            lambda _address: TenantShare(_SEARCHES_A_SECOND)
        )

    async def wait_before_lookup(self, visit: Visit) -> None:
        """Wait for a turn if a request names no sandbox, since all must then be tried."""
        client = visit.connection.client
        if not e2b_doors.target_of(visit).sandbox and "signature" in visit.connection.query_params:
            await self._searches_of(client and client.host).wait_for_turn()

    def find_token_id(self, visit: Visit) -> str:
        """Return the id of the token whose key the request has, or has been signed with.

        While E2B_SANDBOX_URL is set, a signed address names no sandbox. It is then addressed to the
        one whose key fits its signature.
        """
        if self.secret_in(visit) or "signature" not in visit.connection.query_params:
            return super().find_token_id(visit)
        backend, asked = self.entrance.backend, e2b_doors.target_of(visit)
        if asked.sandbox:
            sandboxes = [lifetimes.find_anywhere(backend, asked.sandbox)]
        else:
            tenants = map(backend.for_tenant, backend.e2b.tenants_with_sandboxes())
            sandboxes = [sandbox for tenant in tenants for sandbox in lifetimes.all_of(tenant)]
        find_token = functools.cache(backend.tokens.find)
        for sandbox in filter(None, sandboxes):
            e2b_doors.set_target(visit.connection.scope, asked._replace(sandbox=sandbox.id))
            for token in filter(None, map(find_token, sandbox.tokens)):
                if self.is_proven(visit, token):
                    return token.info.id
        e2b_doors.set_target(visit.connection.scope, asked)
        return ""

    def is_proven(self, visit: Visit, token: StoredToken) -> bool:
        """Return whether a request has a token's key or its signature. Raises if that is old."""
        if self.secret_in(visit):
            return super().is_proven(visit, token)
        query = visit.connection.query_params
        operation = "read" if visit.connection.scope["method"] == "GET" else "write"
        key = e2b_doors.access_key(token, e2b_doors.target_of(visit).sandbox)
        parts = [query.get("path", ""), operation, query.get("username", ""), key]
        if expiry := query.get("signature_expiration"):
            parts.append(expiry)
        digest = hashlib.sha256(":".join(parts).encode()).digest()
        expected = "v1_" + base64.b64encode(digest).decode().rstrip("=")
        if not e2b_doors.is_same(query.get("signature", ""), expected):
            return False
        if expiry and not (expiry.isdecimal() and int(expiry[:20]) >= time.time()):
            raise Unauthenticated("signature is already expired")
        return True


def _inside_of(job: E2bJob) -> Inside:
    """Return the inside of a job's sandbox, for the user that its query names, if any."""
    return Inside(job, job.visit.connection.query_params.get("username", ""))


class DownloadDoor(_FileDoor):
    """Answers with the content of a file."""

    async def read_fields(self, visit: Visit) -> Json:
        """Return a temporary file for the "content"."""
        return {"content": visit.temporary_file()}

    async def handle(self, visit: Visit) -> None:
        """Send the handler's pieces as the body."""
        await e2b_doors.send_as_body(await self.start(visit), BYTES)


def download(job: E2bJob) -> None:
    """Send a file's bytes, once they have all arrived here."""
    inside = _inside_of(job)
    path = inside.path(job.visit.connection.query_params.get("path", ""))
    content = job.fields["content"]
    file = requests.SandboxFile(path=path, **inside.as_user())
    job.service.sandboxes.read_file_into(inside.id, file, content)
    job.reply_headers["content-length"] = str(content.tell())
    for chunk in chunks_of(content):
        job.exchange.send(chunk)


class UploadDoor(_FileDoor):
    """Takes one file as the body, or several as a form."""

    async def read_fields(self, visit: Visit) -> Json:
        """Return the "files" of a request, each as its path and a temporary file."""
        headers = visit.connection.headers
        path = visit.connection.query_params.get("path")
        if any(name.startswith("x-metadata-") for name in headers):
            raise NotServed("the metadata of files", "No checkpoint would keep it.")
        if not headers.get("Content-Type", "").startswith("multipart/"):
            return {"files": [(path, await visit.body_as_file())], "spare": visit.temporary_file()}
        if "Content-Encoding" in headers:
            raise NotServed("compressed forms", "Send the file as the body.")
        pieces = visit.body_pieces(MAX_FILE_BYTES, is_in_memory=False)
        parser = MultiPartParser(headers, pieces, max_files=_MAX_FILES_AT_ONCE)
        parser.spool_max_size = MIB // 16
        try:
            form = await parser.parse()
        except (MultiPartException, ValueError) as error:
            raise InvalidInput(f"the form cannot be read: {error}") from None
        parts = [part for _, part in form.multi_items() if isinstance(part, UploadFile)]
        files = [(path or part.filename, visit.cleanup.enter_context(part.file)) for part in parts]
        return {"files": files}


def _unpack(packed: IO[bytes], target: IO[bytes], limit: int) -> IO[bytes]:
    """Fill an empty file with what a gzip file holds, up to `limit` bytes, and return it."""
    try:
        with contextlib.closing(gzip.GzipFile(fileobj=packed, mode="rb")) as unpacked:
            for chunk in iter(functools.partial(unpacked.read, MIB), b""):
                target.write(chunk)
                if target.tell() > limit:
                    raise TooLarge(
                        "once it is unpacked, the file is larger than the sandbox's disk"
                    )
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise InvalidInput(f"the body is not gzip: {error}") from None
    target.seek(0)
    return target


def upload(job: E2bJob) -> list[Json]:
    """Write the files of a request, and make their folders."""
    inside = _inside_of(job)
    written = []
    for given, content in job.fields["files"]:
        if not given:
            raise InvalidInput("a file needs a path")
        if job.visit.connection.headers.get("Content-Encoding") == "gzip":
            disk = job.visit.backend.sandboxes.get(inside.id).policy.disk
            content = _unpack(content, job.fields["spare"], min(disk, MAX_FILE_BYTES))
        file = requests.SandboxFile(path=inside.path(given), **inside.as_user())
        job.service.sandboxes.write_file(inside.id, file, small_or_file(content))
        written.append({"name": posixpath.basename(file.path), "type": "file", "path": file.path})
    return written
