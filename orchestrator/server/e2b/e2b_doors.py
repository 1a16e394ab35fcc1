"""The kinds of route that E2B's API has: how each shows its token, and how it is answered."""

import asyncio
import contextlib
import dataclasses
import hmac
import posixpath
import signal
import threading
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pydantic
from pydantic.alias_generators import to_camel
from starlette.types import Scope as AsgiScope

from fumehood.orchestrator.api.accounts import Scope
from fumehood.orchestrator.api.http import frames
from fumehood.orchestrator.server.e2b import lifetimes, refusals
from fumehood.orchestrator.server.e2b.lifetimes import E2bSandbox
from fumehood.orchestrator.server.e2b.refusals import NotRunning, TimedOut
from fumehood.orchestrator.server.entrance import Door, Entrance, retry_headers
from fumehood.orchestrator.server.exchange import Exchange, Finished
from fumehood.orchestrator.server.visit import Visit, parse_object, to_json
from fumehood.orchestrator.service.backend.process_service import ProcessService
from fumehood.orchestrator.service.backend.tokens import StoredToken
from fumehood.orchestrator.service.leftovers import ProcessLeftovers
from fumehood.orchestrator.service.service import Service
from fumehood.sandbox.config.models import Model
from fumehood.sandbox.config.values import quoted
from fumehood.sandbox.contract.attachments import UseProcess
from fumehood.tools.result import Failure, InvalidInput, Json, SandboxRemoved

CONNECT_STREAM = "application/connect+json"
# In the Connect protocol, a stream's last frame has this flag, and any other has none.
_MESSAGE, _END_OF_STREAM = 0, 2
_KEEP_ALIVE_SECONDS = 20


class E2bBody(Model):
    """Some fields of E2B's API, whose names are in camel case there."""

    model_config = pydantic.ConfigDict(alias_generator=to_camel, populate_by_name=True)


class Target(NamedTuple):
    """The sandbox and the port that a request is addressed to."""

    sandbox: str
    port: int


def set_target(scope: AsgiScope, target: Target) -> None:
    """Record what a request is addressed to."""
    scope["e2b_target"] = target


def target_of(visit: Visit) -> Target:
    """Return what the router has found a request to be addressed to."""
    target: Target = visit.connection.scope["e2b_target"]
    return target


def access_key(token: StoredToken, sandbox: str) -> str:
    """Return the key for a sandbox's commands and files, which ends with a token."""
    return token.derive(f"e2b access {sandbox}")


def traffic_key(token: StoredToken, sandbox: str) -> str:
    """Return the key for a sandbox's ports, which ends with a token."""
    return token.derive(f"e2b traffic {sandbox}")


def is_same(shown: str, expected: str) -> bool:
    """Return whether a key that a request shows is the expected one, in constant time."""
    return hmac.compare_digest(shown.encode(errors="replace"), expected.encode())


@dataclasses.dataclass
class E2bJob:
    """A request of E2B's API, and all that its handler may use in its thread."""

    visit: Visit
    exchange: Exchange
    # These are the fields of the request's JSON.
    fields: Json
    # A sandbox's ports are at this domain.
    domain: str = ""
    # A handler may add headers to its reply, and change its status.
    reply_headers: dict[str, str] = dataclasses.field(default_factory=dict)
    status: int = 200

    @property
    def given_fields(self) -> Json:
        """Return the fields of the request's JSON, less those that are null."""
        return {name: value for name, value in self.fields.items() if value is not None}

    @property
    def service(self) -> Service:
        """Return the service that acts for the request's token."""
        backend = self.visit.backend
        return Service(backend, self.visit.token.info.user, ProcessLeftovers(backend))

    @property
    def stop(self) -> threading.Event:
        """Return the event that is set once nobody waits for the reply."""
        return self.exchange.stop


class Inside:
    """The inside of the running sandbox that a job is addressed to."""

    def __init__(self, job: E2bJob, user: str = "") -> None:
        """Act as `user`, or else as the sandbox's usual one. Raises `NotRunning`, or `Failure`."""
        self.job = job
        self.sandbox = _running(job)
        self.id = self.sandbox.id
        self.processes = ProcessService(job.visit.backend, self.id)
        # This is None in a sandbox without root, where there is only one user.
        self.user = (user or self.sandbox.user) if self.sandbox.has_root else None
        if not self.sandbox.has_root and user not in ("", lifetimes.USER, self.sandbox.user):
            raise Failure(
                f"This sandbox cannot act as {quoted(user)}. That takes a tenant that has root: "
                "`fumehood tenant set NAME --root`.",
                "denied",
            )

    def as_user(self) -> Json:
        """Return the field that names the user in a request to the service, if one is needed."""
        return {"user": self.user} if self.user else {}

    def kill_process(self, which: UseProcess, how: signal.Signals = signal.SIGKILL) -> None:
        """Send a signal to a kept process, even if the client has gone. It may have ended."""
        sandbox = self.job.visit.backend.sandboxes.find(self.id)
        if sandbox and sandbox.worker:
            with contextlib.suppress(Failure):
                self.processes.ask(which.replace(signal=how.value), threading.Event())

    def path(self, given: str) -> str:
        """Return a path in full. A relative one starts from the sandbox's usual folder."""
        if "\0" in given:
            raise InvalidInput("a path cannot hold a NUL character")
        if given.partition("/")[0] == "~":
            given = lifetimes.HOME + given[1:]
        return posixpath.normpath(posixpath.join(self.sandbox.cwd, given))


def _running(job: E2bJob) -> E2bSandbox:
    """Return the sandbox that a job is addressed to, and resume it if traffic may."""
    backend, sandbox_id = job.visit.backend, target_of(job.visit).sandbox
    sandbox = lifetimes.find(backend, sandbox_id)
    if sandbox and sandbox.is_paused and sandbox.resumes_on_traffic:
        with lifetimes.changing(backend, sandbox_id) as sandbox:
            return lifetimes.run_for(backend, sandbox, sandbox.timeout)
    if not sandbox or sandbox.is_paused:
        raise NotRunning(sandbox_id)
    return sandbox


@contextlib.contextmanager
def blaming_an_end(visit: Visit) -> Iterator[None]:
    """Turn a block's failure into `NotRunning`, if its sandbox has been killed or paused."""
    try:
        yield
    except SandboxRemoved:
        raise NotRunning(target_of(visit).sandbox) from None
    except Failure as failure:
        sandbox_id = target_of(visit).sandbox
        if failure.code in ("unavailable", "cancelled", "outcome_unknown"):
            sandbox = lifetimes.find(visit.backend, sandbox_id)
            if not sandbox or sandbox.is_paused or not visit.backend.sandboxes.find(sandbox_id):
                raise NotRunning(sandbox_id) from None
        raise


Handler = Callable[[E2bJob], Any]


class ControlDoor(Door):
    """A route of the control plane. Its handler returns the reply's JSON, or None for no body."""

    def __init__(
        self, entrance: Entrance, action: str, scope: Scope, handler: Handler, domain: str = ""
    ) -> None:
        """Serve `action` by `handler`. Only what needs the scope "use" goes into the audit log."""
        super().__init__(entrance, f"e2b.{action}", scope, is_recorded=scope == "use")
        self.handler = handler
        self._domain = domain

    def secret_in(self, visit: Visit) -> str:
        """Return the request's API key, or else its bearer token."""
        return visit.connection.headers.get("X-API-Key") or super().secret_in(visit)

    async def read_fields(self, visit: Visit) -> Json:
        """Return the fields of the request's body."""
        return parse_object(await visit.body())

    def carry_out(self, job: E2bJob) -> Any:
        """Run the handler, in the request's thread, and return its value."""
        return self.handler(job)

    async def start(self, visit: Visit) -> E2bJob:
        """Read a request, begin its work, and return its job."""
        fields = await self.read_fields(visit)
        job = E2bJob(visit, visit.exchange(), fields, self._domain)
        job.exchange.start(lambda: self.carry_out(job))
        return job

    async def handle(self, visit: Visit) -> None:
        """Answer with the value of the handler."""
        job = await self.start(visit)
        async for item in visit.pieces_of(job.exchange, None):
            if isinstance(item, Finished) and item.value is None:
                await visit.answer(b"", 204)
            elif isinstance(item, Finished):
                await visit.answer(to_json(item.value), job.status, job.reply_headers)

    def error_fields(self, error: Failure | OSError) -> Json:
        """Return the body of the reply for an error."""
        return {"code": refusals.status_of(error), "message": refusals.message_of(error)}

    async def fail(self, visit: Visit, error: Failure | OSError) -> None:
        """Send an error as the reply. One that has begun is broken off."""
        if not visit.has_begun:
            body = to_json(self.error_fields(error))
            await visit.answer(body, refusals.status_of(error), retry_headers(error))


class SandboxDoor(ControlDoor):
    """A route into a sandbox, which takes that sandbox's access key."""

    def __init__(
        self, entrance: Entrance, action: str, handler: Handler, is_recorded: bool = True
    ) -> None:
        super().__init__(entrance, action, "use", handler)
        self.is_recorded = is_recorded

    def secret_in(self, visit: Visit) -> str:
        """Return the access key that a request shows."""
        return visit.connection.headers.get("X-Access-Token", "")

    def is_proven(self, visit: Visit, token: StoredToken) -> bool:
        """Return whether a request has the access key that a token gives to its sandbox."""
        return is_same(self.secret_in(visit), access_key(token, target_of(visit).sandbox))

    def target_of(self, visit: Visit) -> str:
        """Return the sandbox's id, followed by the file that the request is about, if any."""
        return f"{target_of(visit).sandbox} {visit.connection.query_params.get('path', '')}".strip()

    def carry_out(self, job: E2bJob) -> Any:
        """Run the handler, and return its value."""
        with blaming_an_end(job.visit):
            return self.handler(job)


async def send_as_body(job: E2bJob, media_type: str) -> None:
    """Send each piece that a job's handler sends, as the body of a reply with the job's headers."""
    visit = job.visit
    async for item in visit.pieces_of(job.exchange, None):
        if not visit.has_begun:
            await visit.begin(media_type, headers=job.reply_headers)
        await visit.write(item if isinstance(item, bytes) else b"", isinstance(item, Finished))


class ConnectDoor(SandboxDoor):
    """A method of the Connect protocol that has one request and one reply, both in JSON."""

    def error_fields(self, error: Failure | OSError) -> Json:
        """Return an error as the Connect protocol has it."""
        return refusals.as_connect_error(error)

    async def read_fields(self, visit: Visit) -> Json:
        """Return the fields of the request's message."""
        _require_json(visit)
        return await super().read_fields(visit)


def _require_json(visit: Visit) -> None:
    """Raise `NotServed` unless a request of the Connect protocol is in plain JSON."""
    headers = visit.connection.headers
    encoding = headers.get("Content-Encoding") or headers.get("Connect-Content-Encoding")
    if "json" not in headers.get("Content-Type", "") or encoding not in (None, "identity"):
        raise refusals.NotServed("binary or compressed messages", "Send plain JSON.")


def stream_message(fields: Json) -> bytes:
    """Return the frame for one message of a stream of the Connect protocol."""
    return frames.pack(_MESSAGE, to_json(fields))


def timeout_of(visit: Visit) -> float | None:
    """Return for how many seconds a client of the Connect protocol waits, if it has said so."""
    given = visit.connection.headers.get("Connect-Timeout-Ms", "")
    return int(given) / 1000 or None if given.isdecimal() and len(given) < 12 else None


class StreamDoor(ConnectDoor):
    """A method whose reply is a stream. Its handler sends frames, and returns the last ones."""

    def __init__(self, entrance: Entrance, action: str, handler: Handler, keep_alive: Json) -> None:
        """`keep_alive` is the message that shows that a silent stream is still there."""
        super().__init__(entrance, action, handler)
        self._keep_alive = stream_message(keep_alive)

    async def read_fields(self, visit: Visit) -> Json:
        """Return the fields of the request's one message."""
        _require_json(visit)
        return parse_object((await visit.body())[frames.HEADER.size :])

    async def handle(self, visit: Visit) -> None:
        """Send the handler's frames as they come, until it ends or its client's time is over."""
        job = await self.start(visit)
        try:
            async with asyncio.timeout(timeout_of(visit)):
                async for item in visit.pieces_of(job.exchange, _KEEP_ALIVE_SECONDS):
                    if isinstance(item, Finished):
                        await self.end_stream(visit, {}, item.value)
                    elif item or visit.has_begun:  # The SDKs want the first message first.
                        await self._write(visit, item or self._keep_alive)
        except TimeoutError:
            raise TimedOut from None

    async def _write(self, visit: Visit, piece: bytes, is_last: bool = False) -> None:
        """Send some frames, after the reply's headers if those have not been sent."""
        if not visit.has_begun:
            await visit.begin(CONNECT_STREAM)
        await visit.write(piece, is_last)

    async def end_stream(self, visit: Visit, fields: Json, last_frames: bytes = b"") -> None:
        """Send the last frames of a stream, and then its end, which has some `fields`."""
        await self._write(visit, last_frames + frames.pack(_END_OF_STREAM, to_json(fields)), True)

    async def fail(self, visit: Visit, error: Failure | OSError) -> None:
        """Send an error as the end of the stream, or as the reply if the request was not let in."""
        if visit.has_begun or visit.exchanges:
            await self.end_stream(visit, {"error": self.error_fields(error)})
        else:
            await super().fail(visit, error)
