"""What the model is told about a task that the guest ran."""

import base64
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fumehood.sandbox.contract.filestream import MAX_PATH
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.guest.messages import TaskEnd
from fumehood.tools.in_sandbox import images
from fumehood.tools.result import Error, Failure, Result
from fumehood.tools.text import clip, clip_json, one_line, printable, readable

NOTES_ROOM = 1700  # of the output limit, kept for the error and the notes

PROCESSES_LOST = "background processes were lost"
RESTART = f"{PROCESSES_LOST} (start them again if needed)"
LATE_WRITES = "what background jobs wrote after the last call could not be saved"
_VOLATILE = {
    "shm": "/dev/shm was emptied",
    "sockets": "socket files were removed",
    "hosts": "edits to /etc/hosts, /etc/hostname or /etc/resolv.conf were undone",
    "descriptors": "descriptors that were open in the shell were closed",
}
REDIS_WENT_BACK = (
    "Redis was restored from a backup. The files were kept as they are, so they may show the work "
    "of calls that it has forgotten."
)
RAN_BEFORE_BACKUP = (
    "Redis was restored from a backup that lacks this call's result. The call ran, and its changes "
    "to the files were kept. It was not run again."
)
RAN_AGAIN = (
    "A worker was lost during this call, so it ran again from the last checkpoint. The first try "
    "left no trace, and background processes were lost."
)
ROLLED_BACK = "The files are as they were before this call, and background processes were lost."
TWICE_LOST = f"Two workers were lost during this call. {ROLLED_BACK}"
UNKNOWN = (
    "The call was cut off and was not run again, because it may have had effects outside the "
    f"sandbox. Check before repeating it. {ROLLED_BACK}"
)
_ENGINE_MEMORY = (
    ", because the Docker engine ran out of memory. This sandbox was below its own limit, but the "
    "files and processes of all sandboxes there count."
)
_TOO_LONG = f"its path is longer than {MAX_PATH:,} bytes"
_IMAGE_TYPES = {b"\x89PN": "png", b"\xff\xd8\xff": "jpeg", b"GIF": "gif", b"RIF": "webp"}


class Executed(NamedTuple):
    """What a request gave, and the notes that go below it."""

    result: Result
    notes: Sequence[str] = ()


def error_of(end: TaskEnd, timeout: float, policy: Policy) -> Error | None:
    if end["stopped"] == "cancelled":
        return Error("cancelled", "The call was cancelled, and all that it started was killed.")
    if end["stopped"]:
        return Error(
            "timeout", f"Timed out after {timeout:g} s. All that the call started was killed."
        )
    if end["exit_code"] and "memory" in end["hit"]:
        return Error("out_of_memory", f"Out of memory: the limit is {policy.show('memory')}.")
    if end["exit_code"] and "engine_memory" in end["hit"]:
        return Error("out_of_memory", f"A process was killed{_ENGINE_MEMORY}")
    return Error("exit_status", f"Exit status {end['exit_code']}.") if end["exit_code"] else None


def notes_on(end: TaskEnd, policy: Policy) -> list[str]:
    if not (end["hit"] or end["crowded"] or end["new_shell"] or end["state_lost"]):
        return []
    pids, disk, memory = map(policy.show, ("pids", "disk", "memory"))
    state = "the same directory, variables and functions"
    if end["new_shell"] == "before":
        state = "the directory, variables and functions from before this call"
    notes = {
        f"A process was killed at the memory limit of {memory}.": (
            "memory" in end["hit"] and not end["exit_code"]
        ),
        f"A process was killed{_ENGINE_MEMORY}": (
            "engine_memory" in end["hit"] and not end["exit_code"]
        ),
        f"Since the last call, a background process was killed at the memory limit of {memory}.": (
            "earlier_memory" in end["hit"]
        ),
        f"Since the last call, a background process was killed{_ENGINE_MEMORY}": (
            "earlier_engine_memory" in end["hit"]
        ),
        f"The limit of {pids} processes and threads was hit.": "pids" in end["hit"],
        f"A disk is full. The workspace holds {disk}; HOME and /tmp half as much.": "disk"
        in end["hit"],
        f"All {pids} process slots were taken, so every process was killed first.": end["crowded"],
        f"The shell ended. The next has {state}.": bool(end["new_shell"]),
        "The shell's variables and functions were not saved; their limit is 2 MiB.": end[
            "state_lost"
        ],
    }
    return [note for note, applies in notes.items() if applies]


def malformed_transfer(error: ValueError) -> Failure:
    return Failure(f"The files cannot be transferred: {error}.", "tool_failed")


def overflow(which: str, policy: Policy) -> Failure:
    if which == "engine":
        return Failure("The Docker engine's own disk is nearly full, so every process was killed.")
    return Failure(
        f"The system grew past the disk's limit of {policy.show('disk')}, so every process was "
        "killed.",
        "tool_failed",
    )


def losses(end: TaskEnd) -> list[str]:
    """What a new container would lack, each as a clause."""
    if not (end["background"] or end["volatile"] or end["too_long"]):
        return []
    return [
        *[RESTART] * end["background"],
        *(clause for kind, clause in _VOLATILE.items() if kind in end["volatile"]),
        *(f"{_shortened(path)} was lost, as {_TOO_LONG}" for path in end["too_long"][:3]),
    ]


def rebuilt(lost: list[str]) -> str:
    return (
        "The sandbox was restored from a checkpoint, with its files and the shell's state, but "
        f"{'; '.join(lost)}."
    )


def synced(changes: list[tuple[str, str]]) -> str:
    if not changes:
        return ""
    listed = ", ".join(f"{verb} {one_line(path, 80)}" for verb, path in changes[:12])
    more = f", and {len(changes) - 12:,} more" * (len(changes) > 12)
    return (
        f"The user's own edits were brought into the workspace: {listed}{more}. Your changes were "
        "kept. Read those files again before you edit them. git may show the user's edits as "
        "uncommitted; never discard them."
    )


def taken(changes: list[tuple[str, str]], marked: list[str], contested: list[str]) -> Result:
    if contested:
        named = one_line(", ".join(contested), 500)
        why = "changed meanwhile, or is a file on one side and a folder on the other"
        return Result.failed("tool_failed", f"Nothing was taken: {named} {why}.")
    files = [{"path": p, "status": "conflict" if p in marked else verb} for verb, p in changes]
    listed = one_line(", ".join(f"{file['status']} {file['path']}" for file in files), 3000)
    ending = " Resolve the markers in each file with a conflict." * bool(marked)
    return Result(f"Taken: {listed}.{ending}" if files else "There was nothing new to take.", files)


def not_saved(path: str) -> str:
    return f"No checkpoint holds {_shortened(path)}, as {_TOO_LONG}. All else is saved."


def _shortened(path: str) -> str:
    return f"{one_line(path, 120)}{one_line(path[-40:], 50)}"


def output_of(end: TaskEnd, limit: int) -> str:
    room = limit - NOTES_ROOM
    head, tail = readable(end["head"]), readable(end["tail"])
    if not end["tail"] and len(head) <= room:
        return head
    half = room // 2 - 150
    head, tail = head[:half], (tail or head)[-half:]
    left_out = max(0, end["bytes"] - len((head + tail).encode()))
    ends = " (its first 3 MiB and last 1 MiB)" * (end["bytes"] > 4 * 1024 * 1024)
    copy = f" Page through the copy in {one_line(end['copy'], 80)}{ends}." if end["copy"] else ""
    return f"{head}\n[{left_out:,} of {end['bytes']:,} bytes left out.{copy}]\n{tail}"


def command_result(end: TaskEnd, timeout: float, policy: Policy, limit: int) -> Result:
    output, error = output_of(end, limit), error_of(end, timeout, policy)
    content = output if output.strip() else "(no output)"
    if error:
        content = f"{content.rstrip()}\n[{error.message}]"
    return Result(content, {"exit_code": end["exit_code"], "output": output}, error)


def file_result(answer: dict[str, Any], limit: int) -> Result:
    text = clip(printable(str(answer.get("text"))), limit - NOTES_ROOM)
    if "image" not in answer:
        return Result(text, {"text": text})
    if not (image := image_block(answer["image"])):
        raise Failure("The sandbox sent an image that is not valid.", "tool_failed")
    return Result([{"type": "text", "text": text}, image], {"text": text})


def image_block(data: Any) -> dict[str, Any] | None:
    """Decoded and labelled here: one bad image in the history would fail every later request."""
    try:
        image = base64.b64decode(data, validate=True)
    except (ValueError, TypeError):
        return None
    encoded, kind = base64.b64encode(image).decode(), _IMAGE_TYPES.get(image[:3])
    if len(encoded) > 5 * 1024 * 1024 or not kind or images.longest_side(image) > images.MAX_SIDE:
        return None
    source = {"type": "base64", "media_type": f"image/{kind}", "data": encoded}
    return {"type": "image", "source": source}


def finished(result: Result, notes: list[str], limit: int, as_json: bool) -> Result:
    """The result within its limit and with its notes. Users' tools answer in a JSON envelope."""
    if not (result.error or notes or as_json) and len(result.text) <= limit:
        return result
    error = result.error and Error(result.error.code, clip(result.error.message, limit // 4))
    if as_json:
        envelope = {"success": not error, "data": result.data, "error": error and vars(error)}
        content = clip_json(envelope | ({"notes": notes} if notes else {}), limit)
        return replace(result, content=content, error=error)
    ending = clip("".join(f"\n[{note}]" for note in notes), NOTES_ROOM - 200)
    text = clip(result.text.rstrip("\n") if ending else result.text, limit - len(ending)) + ending
    if isinstance(result.content, str):
        return replace(result, content=text, error=error)
    return replace(result, content=[{"type": "text", "text": text}, *result.content[1:]])
