"""Words the results, errors and notes that a caller or the model gets from a worker."""

import base64
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.contract.filestream import MAX_PATH
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.guest.messages import TaskEnd
from fumehood.tools.in_sandbox import image_files
from fumehood.tools.result import NO_OUTPUT, Error, Failure, Result
from fumehood.tools.text import clip, clip_json, one_line, printable, readable

# This many characters of a result's limit are kept free for its error and its notes.
NOTES_ROOM = 1700
_MAX_NOTES_CHARACTERS = NOTES_ROOM - 200
# Each half of a clipped output gives up this many characters to the line between the halves.
_GAP_LINE_ROOM = 150
# The guest's copy of a longer output has only its first 3 MiB and last 1 MiB.
_MAX_OUTPUT_COPY_BYTES = 4 * MIB
_MAX_IMAGE_BASE64_BYTES = 5 * MIB
# A note names at most this many paths that are too long for a checkpoint.
MAX_LONG_PATHS_NAMED = 3
_MAX_SYNCED_PATHS_NAMED = 12

# These clauses each name one loss, and complete the sentence of `restore_note`.
PROCESSES_LOST = (
    "background processes were lost, with anything that they wrote after that checkpoint (start "
    "them again if needed)"
)
LATE_WRITES_LOST = "what background jobs wrote after the last call could not be saved"
CALL_CUT_OFF = "a call was cut off, and the files hold a part of its work"
_LOSS_BY_VOLATILE_KIND = {
    "attributes": "ACLs and extended attributes were removed, without widening any access",
    "shm": "/dev/shm was emptied",
    "sockets": "socket files were removed",
    "hosts": "edits to /etc/hosts, /etc/hostname or /etc/resolv.conf were undone",
    "descriptors": "descriptors that were open in the shell were closed",
    "settings": "the shell's ulimit settings, positional parameters and ERR, DEBUG and RETURN "
    "traps were reset",
    "variables": "the python tool's variables and imports are gone",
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
PARTLY_SAVED = (
    "A terminal's or a background job's work was saved while this call ran, so the files hold that "
    "and a part of the call's own work. Background processes were lost."
)
CUT_OFF_AFTER_SAVE = f"A worker was lost during this call, which was not run again. {PARTLY_SAVED}"
TWO_WORKERS_LOST = f"Two workers were lost during this call. {ROLLED_BACK}"
OUTCOME_UNKNOWN = (
    "The call was cut off and was not run again, because it may have had effects outside the "
    f"sandbox. Check before repeating it. {ROLLED_BACK}"
)
_BECAUSE_OF_ENGINE_MEMORY = (
    ", because the Docker engine ran out of memory. This sandbox was below its own limit, but the "
    "files and processes of all sandboxes there count."
)
_PATH_TOO_LONG = f"its path is longer than {MAX_PATH:,} bytes"
# The first three bytes of an image give its format.
_IMAGE_FORMATS = {b"\x89PN": "png", b"\xff\xd8\xff": "jpeg", b"GIF": "gif", b"RIF": "webp"}


class Executed(NamedTuple):
    """The result of executing a request, and the notes that are to be shown below it."""

    result: Result
    notes: Sequence[str] = ()
    # The result or its notes say that background processes were lost, so no more need say so.
    tells_of_lost_processes: bool = False


def task_error(end: TaskEnd, timeout: float, policy: Policy) -> Error | None:
    """Return the error of a guest's task that was stopped or failed, or None if it succeeded.

    The message may quote the call's `timeout`, in seconds, or the memory limit of `policy`.
    """
    if end["stopped"] == "cancelled":
        return Error("cancelled", "The call was cancelled, and all that it started was killed.")
    if end["stopped"]:
        return Error(
            "timeout", f"Timed out after {timeout:g} s. All that the call started was killed."
        )
    if not end["exit_code"]:
        return None
    if "memory" in end["hit"]:
        return Error("out_of_memory", f"Out of memory: the limit is {policy.show('memory')}.")
    if "engine_memory" in end["hit"]:
        return Error("out_of_memory", f"A process was killed{_BECAUSE_OF_ENGINE_MEMORY}")
    return Error("exit_status", f"Exit status {end['exit_code']}.")


def task_notes(end: TaskEnd, policy: Policy) -> list[str]:
    """Return a sentence for each limit that a guest's task hit, and each mishap of its shell."""
    notes = _limit_notes(end, policy) if end["hit"] else []
    if end["crowded"]:
        pids = policy.show("pids")
        notes.append(f"All {pids} process slots were taken, so every process was killed first.")
    if end["new_shell"]:
        state = "the same directory, variables and functions"
        if end["new_shell"] == "before":
            state = "the directory, variables and functions from before this call"
        notes.append(f"The shell ended. The next has {state}.")
    if end["state_lost"]:
        notes.append("The shell's variables and functions were not saved; their limit is 2 MiB.")
    return notes


def _limit_notes(end: TaskEnd, policy: Policy) -> list[str]:
    """Return a sentence for each limit on memory, processes or disk that a guest's task hit.

    If the task ran out of memory and failed, `task_error` says so, and no note repeats it.
    """
    hit = end["hit"]
    at_memory_limit = f"at the memory limit of {policy.show('memory')}."
    earlier_kill = "Since the last call, a background process was killed"
    notes = []
    if "memory" in hit and not end["exit_code"]:
        notes.append(f"A process was killed {at_memory_limit}")
    if "engine_memory" in hit and not end["exit_code"]:
        notes.append(f"A process was killed{_BECAUSE_OF_ENGINE_MEMORY}")
    if "earlier_memory" in hit:
        notes.append(f"{earlier_kill} {at_memory_limit}")
    if "earlier_engine_memory" in hit:
        notes.append(f"{earlier_kill}{_BECAUSE_OF_ENGINE_MEMORY}")
    if "pids" in hit:
        notes.append(f"The limit of {policy.show('pids')} processes and threads was hit.")
    if "disk" in hit:
        disk = policy.show("disk")
        notes.append(f"A disk is full. The workspace holds {disk}; HOME and /tmp half as much.")
    return notes


def transfer_failure(error: ValueError) -> Failure:
    """Return the `Failure` for files that cannot be transferred, with `error` as the reason."""
    return Failure(f"The files cannot be transferred: {error}.", "tool_failed")


def overflow_failure(overflowed: str, policy: Policy) -> Failure:
    """Return the `Failure` for a task whose processes were all killed for lack of disk space.

    `overflowed` is "engine" if Docker's own disk is nearly full, or "system" if the sandbox's
    system files outgrew the disk limit of `policy`.
    """
    if overflowed == "engine":
        return Failure("The Docker engine's own disk is nearly full, so every process was killed.")
    return Failure(
        f"The system grew past the disk's limit of {policy.show('disk')}, so every process was "
        "killed.",
        "tool_failed",
    )


def volatile_losses(end: TaskEnd) -> list[str]:
    """Return a clause for each thing that a container has after a task, but no checkpoint has.

    A new container would lack these things, so the clauses are worded for `restore_note`.
    """
    losses = [PROCESSES_LOST] if end["has_jobs"] else []
    for kind, clause in _LOSS_BY_VOLATILE_KIND.items():
        if kind in end["volatile"]:
            losses.append(clause)
    for path in end["too_long"][:MAX_LONG_PATHS_NAMED]:
        losses.append(f"{_shorten_path(path)} was lost, as {_PATH_TOO_LONG}")
    return losses


def restore_note(losses: list[str]) -> str:
    """Return the note that a sandbox was restored, which lists the clauses in `losses`."""
    return (
        "The sandbox was restored from a checkpoint, with its files and the shell's state, but "
        f"{'; '.join(losses)}."
    )


def services_given_up_note(cause: str) -> str:
    """Return the note that no service is started any more, as `cause` ended the container."""
    return (
        f"The services were not started, because their last start ended the container: {cause}. "
        "Start each with the service tool, or park the sandbox to try them all again."
    )


def damage_loss(lost: list[bytes], reverted: list[bytes]) -> str:
    """Return a clause for `restore_note` that names the files which had a corrupt block.

    The `reverted` ones have the content again with which they went in.
    """
    named = []
    for path in lost[:_MAX_SYNCED_PATHS_NAMED]:
        shown = one_line(os.fsdecode(os.path.normpath(path)), 100)
        named.append(f"{shown} (now as it went in)" if path in reverted else shown)
    if len(lost) > len(named):
        named.append(f"and {len(lost) - len(named):,} more")
    return f"the store is damaged (see `fumehood verify`), which cost {', '.join(named)}"


def sync_note(changes: list[tuple[str, str]], commits: str, stale_setup: str) -> str:
    """Return the note that tells the model of the user's synced edits, or "" if there were none.

    Each change is a pair of "added", "changed" or "deleted", and a path. `commits` says what became
    of the user's commits, and `stale_setup` names an input of the set-up that has changed.
    """
    if not changes:
        return commits
    named = changes[:_MAX_SYNCED_PATHS_NAMED]
    listed = ", ".join(f"{verb} {one_line(path, 80)}" for verb, path in named)
    if len(changes) > len(named):
        listed += f", and {len(changes) - len(named):,} more"
    sentences = [
        f"The user's own edits were brought into the workspace: {listed}. Your changes were "
        "kept. Read those files again before you edit them. git may show the user's edits as "
        "uncommitted; never discard them.",
        commits,
    ]
    if stale_setup:
        sentences.append(f"What the set-up installed may be out of date, as {stale_setup}.")
    return " ".join(filter(None, sentences))


def put_files_result(
    changes: list[tuple[str, str]], marked: list[str], contested: list[str]
) -> Result:
    """Return the result of a `PutFiles` request, whose data has each file's path and status.

    Each change is a pair of a verb and a path. The paths in `marked` have conflict markers. If any
    path is `contested`, nothing was written, and the result is an error that names those paths.
    """
    if contested:
        named = one_line(", ".join(contested), 500)
        why = "changed meanwhile, or is a file on one side and a folder on the other"
        return Result.failed("tool_failed", f"Nothing was taken: {named} {why}.")
    if not changes:
        return Result("There was nothing new to take.", [])
    files = []
    for verb, path in changes:
        files.append({"path": path, "status": "conflict" if path in marked else verb})
    listed = one_line(", ".join(f"{file['status']} {file['path']}" for file in files), 3000)
    advice = " Resolve the markers in each file with a conflict." if marked else ""
    return Result(f"Taken: {listed}.{advice}", files)


def long_path_note(path: str) -> str:
    """Return the note that a path is too long to be saved in a checkpoint."""
    return f"No checkpoint holds {_shorten_path(path)}, as {_PATH_TOO_LONG}. All else is saved."


def _shorten_path(path: str) -> str:
    """Return the start and the end of a very long path, on one line."""
    return f"{one_line(path, 120)}{one_line(path[-40:], 50)}"


def clipped_output(end: TaskEnd, limit: int) -> str:
    """Return a task's output as readable text that leaves room for notes in `limit` characters.

    A longer output loses its middle. A line there says how much is missing, and where a copy is.
    """
    room = limit - NOTES_ROOM
    head = readable(end["head"])
    tail = readable(end["tail"])
    if not end["tail"] and len(head) <= room:
        return head
    half = room // 2 - _GAP_LINE_ROOM
    shown_head = head[:half]
    shown_tail = (tail or head)[-half:]
    left_out = max(0, end["bytes"] - len((shown_head + shown_tail).encode()))
    advice = ""
    if end["copy"]:
        is_partial = end["bytes"] > _MAX_OUTPUT_COPY_BYTES
        parts = " (its first 3 MiB and last 1 MiB)" if is_partial else ""
        advice = f" Page through the copy in {one_line(end['copy'], 80)}{parts}."
    return f"{shown_head}\n[{left_out:,} of {end['bytes']:,} bytes left out.{advice}]\n{shown_tail}"


def command_result(end: TaskEnd, timeout: float, policy: Policy, limit: int) -> Result:
    """Return a shell command's result: its output, clipped to fit `limit`, and then any error.

    The data has the "exit_code" and the "output". An error may quote `timeout` or `policy`.
    """
    output = clipped_output(end, limit)
    error = task_error(end, timeout, policy)
    content = output if output.strip() else NO_OUTPUT
    if error:
        content = f"{content.rstrip()}\n[{error.message}]"
    return Result(content, {"exit_code": end["exit_code"], "output": output}, error)


def file_tool_result(answer: dict[str, Any], limit: int) -> Result:
    """Return the result for a file tool's JSON answer: its text, clipped to `limit`, and images.

    Raises `Failure` if an image is not valid.
    """
    text = clip(printable(str(answer.get("text"))), limit - NOTES_ROOM)
    encoded_images = answer.get("images")
    if not isinstance(encoded_images, list) or not encoded_images:
        return Result(text, {"text": text})
    content = [{"type": "text", "text": text}]
    for encoded in encoded_images[: image_files.MAX_PER_RESULT]:
        image = image_block(encoded)
        if not image:
            raise Failure("The sandbox sent an image that is not valid.", "tool_failed")
        content.append(image)
    return Result(content, {"text": text})


def image_block(data: Any) -> dict[str, Any] | None:
    """Return the model's content block for a base64 image, or None if it is invalid or too large.

    The worker decodes the image and finds its format for itself, because one bad image in a
    conversation would fail every later request to the model.
    """
    try:
        image = base64.b64decode(data, validate=True)
    except (ValueError, TypeError):
        return None
    encoded = base64.b64encode(image).decode()
    image_format = _IMAGE_FORMATS.get(image[:3])
    if (
        len(encoded) > _MAX_IMAGE_BASE64_BYTES
        or not image_format
        or image_files.longest_side(image) > image_files.MAX_SIDE
    ):
        return None
    source = {"type": "base64", "media_type": f"image/{image_format}", "data": encoded}
    return {"type": "image", "source": source}


def clip_and_add_notes(result: Result, notes: list[str], limit: int, as_json: bool) -> Result:
    """Return `result` with `notes` added to its text, all within `limit` characters.

    With `as_json`, which is for users' tools, the content becomes a JSON envelope of the success,
    the data, the error and the notes.
    """
    if not (result.error or notes or as_json) and len(result.text) <= limit:
        return result
    error = None
    if result.error:
        error = Error(result.error.code, clip(result.error.message, limit // 4))
    if as_json:
        error_fields = vars(error) if error else None
        envelope = {"success": not error, "data": result.data, "error": error_fields}
        if notes:
            envelope["notes"] = notes
        return replace(result, content=clip_json(envelope, limit), error=error)
    ending = clip("".join(f"\n[{note}]" for note in notes), _MAX_NOTES_CHARACTERS)
    body = result.text.rstrip("\n") if ending else result.text
    text = clip(body, limit - len(ending)) + ending
    if isinstance(result.content, str):
        return replace(result, content=text, error=error)
    return replace(result, content=[{"type": "text", "text": text}, *result.content[1:]])
