"""The routes that build a template: they take its name, its files and its steps, and report."""

import re
import threading
import time
import uuid
from typing import Annotated
from urllib.parse import urlencode

import pydantic

from fumehood.orchestrator.api import requests
from fumehood.orchestrator.server.e2b import e2b_doors, templates
from fumehood.orchestrator.server.e2b.build_steps import Build, TemplateBuilder, TemplateRecipe
from fumehood.orchestrator.server.e2b.control_bodies import Sizes
from fumehood.orchestrator.server.e2b.e2b_doors import ControlDoor, E2bJob
from fumehood.orchestrator.server.e2b.filesystem import timestamp
from fumehood.orchestrator.server.e2b.refusals import WrongState
from fumehood.orchestrator.server.visit import Visit
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.tokens import StoredToken
from fumehood.sandbox.config.values import quoted
from fumehood.sandbox.contract.keeping import Keeping
from fumehood.sandbox.contract.tenant_names import qualify
from fumehood.tools.result import InvalidInput, Json, Missing, Overloaded

# A build's record and its uploaded files are kept for this long.
_KEPT_SECONDS = 86400
# A build whose server has been silent for this long has failed.
_SILENT_SECONDS = 60
_LOG_PAGE = 100
# A server runs this many builds for one tenant.
_MAX_BUILDS_AT_ONCE = 32


class _NewBuild(Sizes):
    """The name of a template to build."""

    name: str = ""
    alias: str = ""
    tags: Annotated[list[str], pydantic.Field(max_length=100)] = pydantic.Field(
        default_factory=list
    )
    team_id: str = pydantic.Field("", alias="teamID")


def _build_of(job: E2bJob) -> Build:
    """Return the build of the template in a request's path. Raises `Missing`."""
    path = job.visit.connection.path_params
    fields = job.visit.backend.e2b.find("build", path["template"])
    if not fields or path.get("build", fields["id"]) != fields["id"]:
        raise Missing(f"the build of the template {quoted(path['template'])} was not found")
    return Build.parse(fields)


def request_build(job: E2bJob) -> Json:
    """Give a new version of a template its ids."""
    backend = job.visit.backend
    asked = _NewBuild.parse({name: value for name, value in job.fields.items() if value})
    asked.refuse_other_fields()
    given = asked.name or asked.alias
    name = given.partition(":")[0]
    names = [f"{name}:{tag}" for tag in asked.tags]
    if ":" in given or not names:
        names.insert(0, given)
    build = Build(
        id=str(uuid.uuid4()),
        template=templates.new_id(),
        names=list(map(templates.tagged, names)),
        limits=asked.limits(),
    )
    backend.timers.set("e2b-build", qualify(backend.tenant, build.template), seconds=_KEPT_SECONDS)
    build.store(backend)
    job.status = 202
    return {
        "templateID": build.template,
        "buildID": build.id,
        "public": False,
        "names": [name],
        "aliases": [name],
        "tags": [each.partition(":")[2] for each in build.names],
    }


def forget_build(backend: Backend, template_id: str) -> None:
    """Delete the record of a build, whose time is over."""
    backend.e2b.delete("build", template_id)


def _upload_key(token: StoredToken, visit: Visit) -> str:
    """Return the key with which the files in a request's path may be uploaded."""
    path = visit.connection.path_params
    return token.derive(f"e2b upload {path['template']} {path['hash']}")


def ask_for_files(job: E2bJob) -> Json:
    """Say where to upload the files of a step."""
    _build_of(job)
    query = urlencode({"key": _upload_key(job.visit.token, job.visit)})
    job.status = 201
    return {"present": False, "url": str(job.visit.connection.url.replace(query=query))}


class BuildFilesDoor(ControlDoor):
    """The route that takes a step's files. The SDKs send no header, so its address has a key."""

    def secret_in(self, visit: Visit) -> str:
        """Return the key in a request's address."""
        return visit.connection.query_params.get("key", "")

    def is_proven(self, visit: Visit, token: StoredToken) -> bool:
        """Return whether a request has the key that a token gives for these very files."""
        return e2b_doors.is_same(self.secret_in(visit), _upload_key(token, visit))

    async def read_fields(self, visit: Visit) -> Json:
        """Return the "archive" of a request, as a temporary file."""
        return {"archive": await visit.body_as_file()}


def take_files(job: E2bJob) -> Json:
    """Keep the archive of a step's files in a sandbox, where any server finds it."""
    build = _build_of(job)
    digest = job.visit.connection.path_params["hash"]
    if not re.fullmatch(r"[0-9a-f]{1,128}", digest):
        raise InvalidInput("the hash of some files must be in hex")
    keeping = Keeping.parse({"labels": {"e2b": "upload"}, "ttl": _KEPT_SECONDS})
    sandboxes = job.service.sandboxes
    sandboxes.open(requests.OpenSandbox(name=build.upload_sandbox, keeping=keeping))
    file = requests.SandboxFile(path=digest)
    sandboxes.write_file(build.upload_sandbox, file, job.fields["archive"])
    return {}


def start_build(job: E2bJob) -> Json:
    """Begin to run a template's steps, in a thread of this server."""
    backend = job.visit.backend
    recipe = TemplateRecipe.parse({name: value for name, value in job.fields.items() if value})
    recipe.check()
    with backend.lock(f"e2b-build-{_build_of(job).template}", "waiting for the same build"):
        build = _build_of(job)
        if build.status != "waiting":
            raise WrongState("the build has been started already")
        name = f"e2b-build {backend.tenant}"
        if sum(thread.name == name for thread in threading.enumerate()) >= _MAX_BUILDS_AT_ONCE:
            raise Overloaded(f"The tenant has {_MAX_BUILDS_AT_ONCE} builds going on. Try later.")
        builder = TemplateBuilder(
            job.service, job.visit.tenant, job.visit.token.info, build, recipe
        )
    threading.Thread(target=builder.run, name=name, daemon=True).start()
    job.status = 202
    return {}


def report_build(job: E2bJob) -> Json:
    """Say how a build stands, with a page of its log."""
    build = _build_of(job)
    if build.status == "building" and time.time() - build.heard_at > _SILENT_SECONDS:
        build = build.replace(status="error", problem="The build's server was lost. Build again.")
    given = job.visit.connection.query_params.get("logsOffset", "0")
    offset = int(given) if given.isdecimal() and len(given) < 10 else 0
    entries = build.log[offset : offset + _LOG_PAGE]
    is_all = offset + _LOG_PAGE >= len(build.log)
    reason = {"message": build.problem, "step": build.step}
    return {
        "templateID": build.template,
        "buildID": build.id,
        # A client stops reading the log once the build is over.
        "status": build.status if is_all else "building",
        "logs": [line for _, line in entries],
        "logEntries": [
            {"timestamp": timestamp(at), "message": line, "level": "info"} for at, line in entries
        ],
        **({"reason": reason} if build.status == "error" else {}),
    }
