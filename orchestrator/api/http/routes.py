"""Every route of the HTTP service. The server, the client and the OpenAPI page all read this."""

import re
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

from fumehood.orchestrator.agents.toolbox import Toolbox
from fumehood.orchestrator.api import accounts, replies, requests
from fumehood.orchestrator.api.accounts import Scope
from fumehood.orchestrator.api.events import CheckResult
from fumehood.orchestrator.api.http import bodies
from fumehood.sandbox.config.values import quoted
from fumehood.sandbox.contract.protocol import SyncAnswer
from fumehood.sandbox.contract.records import Checkpoint, Source, Verified
from fumehood.tools.result import Json, Missing, Result

# This says what happens if a request is sent again with the same Idempotency-Key:
#   free    It is carried out again, which does no harm.
#   kept    It gets the first one's reply. If the first one's server died, it is carried out again.
#   once    As with "kept", but if the first one's server died, it fails with `outcome_unknown`.
#   call    It gets the result of the first one's call, even if that is still running.
Repeat = Literal["free", "kept", "once", "call"]
# A page of a list has at most this many items, and by default the second number.
MAX_PAGE = 1000
DEFAULT_PAGE = 100


# No run or sandbox has any other name, and another could change what a path means.
_NAME_IN_PATH = re.compile(r"\w[\w.-]{0,999}", re.ASCII)


def check_names(names: Iterable[str]) -> None:
    """Raise `Missing` if one of a path's parameters is a name that nothing can have."""
    for name in names:
        if not _NAME_IN_PATH.fullmatch(name):
            raise Missing(f"there is nothing called {quoted(name)}")


class Route(NamedTuple):
    """One thing that a client can ask."""

    # This is an HTTP method, or "WEBSOCKET", and then a path below /v1.
    address: str
    # This is None if any valid token will do.
    scope: Scope | None
    summary: str
    request: type[requests.ApiRequest] | None = None
    # This is the type of the value. If there is a `field`, the reply has the value under that.
    reply: Any = None
    field: str = ""
    repeat: Repeat = "free"
    # A list that comes in pages has its cursor in this field of each item.
    cursor: str = ""
    # The body of the request or the reply is not JSON, but of this media type.
    takes: str = ""
    gives: str = ""

    @property
    def method(self) -> str:
        """Return the HTTP method, or "WEBSOCKET"."""
        return self.address.partition(" ")[0]

    @property
    def path(self) -> str:
        """Return the whole path, with the names of its parameters in braces."""
        return "/v1" + self.address.partition(" ")[2]

    @property
    def parameters(self) -> list[str]:
        """Return the names of the path's parameters."""
        return re.findall(r"{(\w+)}", self.address)

    @property
    def has_query(self) -> bool:
        """Return whether the request's fields go into the query string, and not into the body."""
        return self.method in ("GET", "DELETE") or bool(self.takes)


BYTES = "application/octet-stream"
EVENT_STREAM = "text/event-stream"
FRAMES = "application/vnd.fumehood.frames"
_BOX = "/sandboxes/{sandbox}"
_RUN = "/runs/{run}"

# Each key names the route's action, which as a rule is its method of `Api`.
# fmt: off
ROUTES: dict[str, Route] = {
    "sandboxes.call_tool": Route(
        f"POST {_BOX}/calls", "use", "Run a tool.",
        bodies.WatchedToolCall, Result, repeat="call"),
    "sandboxes.exec": Route(
        f"POST {_BOX}/exec", "use", "Run a program to its end.",
        bodies.ProgramWithInput, bodies.ProgramEnd, repeat="call"),
    "sandboxes.exec_piped": Route(
        f"WEBSOCKET {_BOX}/exec", "use", "Run a program, and stream its input.",
        bodies.ProgramWithInput, bodies.ProgramEnd, repeat="call"),
    "sandboxes.cancel": Route(
        f"POST {_BOX}/cancel", "use", "Kill a tool or a program, and say how many were found.",
        bodies.CancelCall, int, "cancelled"),
    "sandboxes.open": Route(
        "POST /sandboxes", "use", "Make a sandbox, or change a named one's options.",
        requests.OpenSandbox, replies.OpenedSandbox, repeat="kept"),
    "sandboxes.list_named": Route(
        "GET /sandboxes", "read", "List the named sandboxes.",
        requests.SandboxQuery, list[replies.SandboxInfo], "items", cursor="name"),
    "sandboxes.find": Route(
        f"GET {_BOX}", "read", "Describe a sandbox.", None, replies.SandboxInfo),
    "sandboxes.remove": Route(f"DELETE {_BOX}", "use", "Delete a sandbox and its files."),
    "sandboxes.fork": Route(
        f"POST {_BOX}/fork", "use", "Copy a sandbox.",
        requests.ForkSandbox, str, "name", repeat="kept"),
    "sandboxes.fork_many": Route(
        f"POST {_BOX}/forks", "use", "Make several unnamed copies of a sandbox.",
        requests.ForkMany, list[str], "names", repeat="kept"),
    "sandboxes.warm": Route(
        f"POST {_BOX}/warm", "use", "Have containers ready for a sandbox's forks.",
        requests.WarmContainers),
    "sandboxes.image": Route(
        f"GET {_BOX}/image", "use", "Describe the image that a sandbox runs on.",
        None, replies.ImageInfo),
    "sandboxes.checkpoints": Route(
        f"GET {_BOX}/checkpoints", "read", "List a sandbox's checkpoints.",
        None, list[Checkpoint], "items"),
    "sandboxes.rewind": Route(
        f"POST {_BOX}/rewind", "use", "Take a sandbox back to a checkpoint.",
        requests.RewindSandbox, repeat="kept"),
    "sandboxes.park": Route(
        f"POST {_BOX}/park", "use", "Take a last checkpoint, and end the container.",
        bodies.ParkSandbox, list[str], "notes"),
    "sandboxes.load_tools": Route(
        f"POST {_BOX}/tools", "use", "Describe the tools in your files and MCP servers.",
        bodies.LoadTools, Toolbox),
    "sandboxes.write_file": Route(
        f"PUT {_BOX}/file", "use", "Write a file.", requests.SandboxFile, takes=BYTES),
    "sandboxes.read_file": Route(
        f"GET {_BOX}/file", "use", "Read a file.", requests.SandboxFile, gives=BYTES),
    "sandboxes.attach": Route(
        f"WEBSOCKET {_BOX}/attach", "use", "Talk to a program or a port.", bodies.Attach),
    "sandboxes.kill_attachment": Route(
        f"DELETE {_BOX}/attachments/{{attachment}}", "use", "Kill an attached program."),
    "sandboxes.keep_open": Route(
        f"WEBSOCKET {_BOX}/keep-open", "use", "Keep a sandbox open until you hang up."),
    "sandboxes.set_up": Route(
        "POST /setups", "use", "Run the stale steps of a set-up.",
        requests.SetUp, str, "name", repeat="once"),
    "sandboxes.take_setup": Route(
        f"POST {_BOX}/setup", "use", "Give a sandbox a newer set-up's result.",
        bodies.TakeSetupFrom, list[str], "kept", repeat="kept"),

    "files.save": Route(
        f"POST {_BOX}/save", "read", "Save what background jobs have written.",
        None, replies.SandboxInfo),
    "files.upload": Route(
        f"WEBSOCKET {_BOX}/upload", "use", "Store files.", requests.Upload, str | None, "tree"),
    "files.add_inputs": Route(
        f"POST {_BOX}/inputs", "use", "Lay uploaded files over the workspace.",
        requests.AddInputs, repeat="once"),
    "files.sync": Route(
        f"POST {_BOX}/sync", "use", "Bring in later edits to an input.",
        requests.SyncFiles, SyncAnswer, repeat="once"),
    "files.take": Route(
        f"POST {_BOX}/take", "use", "Replace or delete files of the workspace.",
        requests.TakeFiles, list[replies.FileChange], "items", repeat="once"),
    "files.list_changes": Route(
        f"POST {_BOX}/changes", "read", "List how the workspace differs from what went in.",
        bodies.ListChangedFiles, bodies.ChangedFiles),
    "files.read": Route(
        f"POST {_BOX}/read", "read", "Stream stored files.",
        bodies.ReadStoredFiles, list[Source], "sources", gives=FRAMES),
    "files.export": Route(
        f"POST {_BOX}/export", "read", "Stream a stored path, and all below it.",
        bodies.ExportPath, list[Source], "sources", gives=FRAMES),
    "files.applied": Route(
        f"GET {_BOX}/applied", "read", "Read what a folder or a branch has been given.",
        bodies.AppliedTarget, Json | None, "record"),
    "files.set_applied": Route(
        f"PUT {_BOX}/applied", "use", "Record what a folder or a branch has been given.",
        bodies.AppliedRecord),

    "runs.create": Route(
        "POST /runs", "use", "Start a run that has no inputs to upload.",
        requests.NewRun, replies.Started, repeat="once"),
    "runs.query": Route(
        "GET /runs", "read", "List runs, the newest first.",
        requests.RunQuery, list[replies.RunInfo], "items", cursor="id"),
    "runs.check": Route(
        "POST /run-checks", "use", "Find out whether a run could start.",
        requests.NewRun, bool, "detached"),
    "runs.reserve": Route(
        "POST /run-reservations", "use", "Make a new run's sandbox, to upload inputs to.",
        requests.NewRun, str | None, "id", repeat="kept"),
    "runs.start": Route(
        f"POST {_RUN}/start", "use", "Start a reserved run.",
        requests.RunInputs, replies.Started, repeat="kept"),
    "runs.find": Route(f"GET {_RUN}", "read", "Describe a run.", None, replies.RunInfo),
    "runs.remove": Route(
        f"DELETE {_RUN}", "use", "Delete a run, its sandbox and its children.", repeat="kept"),
    "runs.describe": Route(
        f"GET {_RUN}/details", "read", "Say what a run's events add up to.",
        bodies.TurnQuery, replies.RunDetails),
    "runs.transcript": Route(
        f"GET {_RUN}/transcript", "read", "Give a run's conversation as plain messages.",
        None, replies.Transcript),
    "runs.grade": Route(
        f"POST {_RUN}/grade", "use", "Run the check of a run that is at rest again.",
        requests.GradeRun, CheckResult, repeat="kept"),
    "runs.events": Route(
        f"GET {_RUN}/events", "read", "Follow a run's events.",
        bodies.EventsQuery, gives=EVENT_STREAM),
    "runs.resume": Route(
        f"POST {_RUN}/resume", "use", "Go on with a run.",
        requests.ResumeRun, replies.Started, repeat="once"),
    "runs.fork": Route(
        f"POST {_RUN}/fork", "use", "Start a new run from one of a run's turns.",
        requests.ForkRun, replies.Started, repeat="once"),
    "runs.send": Route(
        f"POST {_RUN}/messages", "use", "Leave a message for a run that is going on.",
        requests.NewMessage, bool, "sent", repeat="once"),
    "runs.add_note": Route(
        f"POST {_RUN}/notes", "use", "Leave text that the model gets with its next results.",
        requests.NewMessage, repeat="once"),
    "runs.undo": Route(
        f"POST {_RUN}/undo", "use", "Take back the last message.",
        None, str, "message", repeat="once"),
    "runs.redo": Route(
        f"POST {_RUN}/redo", "use", "Take back the last undo.",
        None, str, "message", repeat="once"),
    "runs.allow": Route(
        f"POST {_RUN}/allow", "use", "Let a run that is at rest reach more hosts.",
        requests.AllowHosts),
    "runs.decide": Route(
        f"POST {_RUN}/decision", "approve", "Approve or deny the call that waits.",
        requests.Decide, replies.DecidedCall, repeat="once"),
    "runs.cancel": Route(f"POST {_RUN}/cancel", "use", "End a run and its calls."),
    "runs.interrupt": Route(
        f"POST {_RUN}/interrupt", "use", "End a run as Ctrl-C does, to be taken up again."),

    "resolve": Route(
        "GET /names", "read", "Find the run or the sandbox that a user means.",
        requests.Lookup, str, "name"),
    "remove_unused": Route(
        "POST /removals", "use", "Delete what matches a filter and is not in use.",
        requests.RemovalFilter, replies.Removed, repeat="kept"),
    "memory_names": Route("GET /memories", "read", "List the memories.", None, list[str], "items"),
    "memory_notes": Route(
        "GET /memories/notes", "read", "List a memory's notes.",
        bodies.MemoryQuery, list[replies.MemoryNote], "items"),
    "clear_memory": Route(
        "DELETE /memories/notes", "use", "Forget all that a memory holds.", bodies.MemoryQuery),
    "status": Route(
        "GET /status", "read", "Show the workers and the queue.",
        bodies.StatusQuery, replies.Status),
    "disk_usage": Route(
        "GET /disk-usage", "read", "Show what takes room.", None, replies.DiskUsage),
    "collect_garbage": Route("POST /gc", "admin", "Delete what nothing needs.", None, Json),
    "verify": Route("POST /verify", "admin", "Read the whole store.", None, Verified),

    "identity": Route("GET /me", None, "Say whose the token is.", None, bodies.Identity),
    "session.renew": Route(
        "PUT /session", "use", "Keep the session's unnamed sandboxes.", None, bodies.SessionTerms),
    "session.end": Route("DELETE /session", "use", "Delete the session's unnamed sandboxes."),
    "accounts.add_token": Route(
        "POST /tokens", "admin", "Make a token.", accounts.NewToken, accounts.MadeToken),
    "accounts.tokens": Route(
        "GET /tokens", "admin", "List the tokens.", None, list[accounts.TokenInfo], "items"),
    "accounts.revoke_token": Route(
        "DELETE /tokens/{token}", "admin", "Revoke a token.", repeat="kept"),
    "accounts.tenants": Route(
        "GET /tenants", "admin", "List the tenants.", None, list[accounts.TenantInfo], "items"),
    "accounts.set_tenant": Route(
        "PATCH /tenants/{tenant}", "admin", "Change a tenant's settings.",
        accounts.TenantChanges, accounts.TenantInfo),
    "accounts.audit": Route(
        "GET /audit", "admin", "Read an audit log, the newest first.",
        accounts.AuditQuery, list[accounts.AuditEntry], "items", cursor="id"),
}
# fmt: on
