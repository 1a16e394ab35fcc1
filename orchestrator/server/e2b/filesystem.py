"""E2B's folders and watchers: the service filesystem.Filesystem."""

import base64
import contextlib
import datetime
import errno
import posixpath
import secrets
import signal
import stat
from collections.abc import Iterator
from typing import Annotated, Any

import pydantic

from fumehood.orchestrator.server.e2b.commands import inside_of
from fumehood.orchestrator.server.e2b.e2b_doors import E2bBody, E2bJob, Inside, stream_message
from fumehood.orchestrator.service.backend.process_service import from_sandbox, printed_lines
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.attachments import UseProcess
from fumehood.sandbox.contract.processes import FileEntry, WatchOptions, WatchReport
from fumehood.tools.result import Failure, Json, Missing
from fumehood.tools.text import encodable, one_line

KEEP_ALIVE: Json = {"keepalive": {}}
_NEW_LINE = base64.b64encode(b"\n").decode()
# The last moment that a date can name is in the year 9999.
_LAST_UNIX_TIME = 253402300799


class _AboutFiles(E2bBody):
    """The fields of all of the service's requests."""

    path: str = ""
    source: str = ""
    destination: str = ""
    depth: Annotated[int, pydantic.Field(ge=0)] = 1
    recursive: bool = False
    include_entry: bool = False
    watcher_id: str = ""


def timestamp(at: float) -> str:
    """Return a Unix time as RFC 3339 has it."""
    moment = datetime.datetime.fromtimestamp(min(max(at, 0), _LAST_UNIX_TIME), datetime.UTC)
    return moment.isoformat().replace("+00:00", "Z")


def _entry_info(entry: FileEntry) -> Json:
    """Return an entry as E2B describes it."""
    kind = "FILE_TYPE_DIRECTORY" if stat.S_ISDIR(entry.mode & 0xFFFF) else "FILE_TYPE_FILE"
    path = encodable(entry.path)
    info = {
        "name": posixpath.basename(path) or "/",
        "type": kind,
        "path": path,
        "size": str(entry.size),
        "mode": entry.mode & 0o777,
        "permissions": entry.permissions,
        "owner": entry.owner,
        "group": entry.group,
        "modifiedTime": timestamp(entry.modified),
    }
    if entry.target is None:
        return info
    # Go, in which E2B is written, marks a link with a capital letter.
    link = {"symlinkTarget": encodable(entry.target), "permissions": "L" + entry.permissions[1:]}
    return info | link


def _manage(job: E2bJob, action: Any) -> list[FileEntry]:
    """Do one of the actions of `ManageFiles` to the paths of a job, and return the entries."""
    inside = inside_of(job)
    asked = _AboutFiles.parse(job.fields)
    is_move = action == "move"
    path = inside.path(asked.source if is_move else asked.path)
    request = protocol.ManageFiles(
        action=action,
        path=path,
        destination=inside.path(asked.destination) if is_move else "",
        depth=asked.depth,
        user=inside.user,
        label=f"{action.replace('_', ' ')} {path[-60:]}",
    )
    return inside.processes.manage_files(request)


def describe(job: E2bJob) -> Json:
    """Describe a file or a folder."""
    return {"entry": _entry_info(_manage(job, "describe")[0])}


def make_folder(job: E2bJob) -> Json:
    """Make a folder, and those above it."""
    return {"entry": _entry_info(_manage(job, "make_folder")[0])}


def move(job: E2bJob) -> Json:
    """Move a file or a folder."""
    return {"entry": _entry_info(_manage(job, "move")[0])}


def list_folder(job: E2bJob) -> Json:
    """List what is in a folder."""
    return {"entries": list(map(_entry_info, _manage(job, "list")))}


def remove(job: E2bJob) -> Json:
    """Delete a file, or a folder with all that is in it."""
    _manage(job, "remove")
    return {}


def _start_watcher(inside: Inside, streams: bool) -> str:
    """Start a watcher of the folder that a job names, and return its id."""
    asked = _AboutFiles.parse(inside.job.fields)
    folder = _manage(inside.job, "describe")[0]
    if not stat.S_ISDIR(folder.mode & 0xFFFF):
        raise OSError(errno.ENOTDIR, f"Not a directory: {folder.path}")
    options = WatchOptions(
        path=folder.path, recursive=asked.recursive, describes=asked.include_entry, streams=streams
    )
    watcher = f"watcher-{secrets.token_hex(8)}"
    request = protocol.StartProcess(
        program="watcher",
        argv=[options.model_dump_json()],
        user=inside.user,
        keeps_input=True,
        tag=watcher,
    )
    inside.processes.start(request, inside.job.stop)
    return watcher


def _reach(watcher: str) -> UseProcess:
    """Return a request that finds a watcher, and does nothing to it."""
    return UseProcess(tag=watcher if watcher.startswith("watcher-") else "")


@contextlib.contextmanager
def _reports_of(inside: Inside, watcher: str) -> Iterator[Iterator[list[Json]]]:
    """Ask a watcher for a report, and yield the events of that and of each later one."""

    def reports() -> Iterator[list[Json]]:
        """Yield the events of each report. Raises `Failure` once the watcher has ended."""
        report = WatchReport(problem="it was killed")
        for line in printed_lines(answers, bytearray()):
            report = from_sandbox(WatchReport, line)
            if report.problem:
                break
            yield [
                {"name": encodable(event.name), "type": f"EVENT_TYPE_{event.kind.upper()}"}
                | ({"entry": _entry_info(event.entry)} if event.entry else {})
                for event in report.events
            ]
        why = one_line(report.problem or "it was killed", 300)
        raise Failure(f"The watcher has ended: {why}.", "tool_failed")

    request = _reach(watcher).replace(input=_NEW_LINE, follows=True)
    try:
        with inside.processes.using(request, inside.job.stop) as answers:
            yield reports()
    except Missing:
        raise Missing(
            "there is no such watcher; one ends with its container, or after 20,000 unread events"
        ) from None


def create_watcher(job: E2bJob) -> Json:
    """Start a watcher, whose events are asked for later."""
    inside = inside_of(job)
    watcher = _start_watcher(inside, streams=False)
    with _reports_of(inside, watcher) as reports:
        next(reports)  # Its first report shows that it has begun to watch.
    return {"watcherId": watcher}


def watcher_events(job: E2bJob) -> Json:
    """Return a watcher's events since it was last asked."""
    with _reports_of(inside_of(job), _AboutFiles.parse(job.fields).watcher_id) as reports:
        return {"events": next(reports)}


def remove_watcher(job: E2bJob) -> Json:
    """End a watcher."""
    request = _reach(_AboutFiles.parse(job.fields).watcher_id).replace(signal=signal.SIGKILL.value)
    inside_of(job).processes.ask(request, job.stop)
    return {}


def watch(job: E2bJob) -> None:
    """Stream the events of a folder, until the client hangs up."""
    inside = inside_of(job)
    watcher = _start_watcher(inside, streams=True)
    opening = stream_message({"start": {}})
    try:
        with _reports_of(inside, watcher) as reports:
            for events in reports:
                messages = (stream_message({"filesystem": event}) for event in events)
                job.exchange.send(opening + b"".join(messages))
                opening = b""
    finally:
        inside.kill_process(_reach(watcher))
