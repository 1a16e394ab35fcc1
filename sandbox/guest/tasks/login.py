"""Takes the environment that a login to the image would give, such as an active conda or venv.

That is done once, when a sandbox is new. So a command that edits ~/.bashrc cannot change what
`exec` and `--check` run.
"""

from __future__ import annotations

import os
import re
import time
from typing import TYPE_CHECKING

from fumehood.sandbox.guest import places, wire
from fumehood.sandbox.guest.confinement import procs
from fumehood.sandbox.guest.tasks.stepped import Helper, SteppedTask, Steps

if TYPE_CHECKING:
    from fumehood.sandbox.guest.session_record import SessionRecord

# This runs the start-up files, but not /etc/profile itself, which would replace the image's PATH.
_START_UP = r"""
{
  for __file in /etc/profile.d/*.sh /etc/bash.bashrc; do [ -r "$__file" ] && . "$__file"; done
  for __file in "$1"/.bash_profile "$1"/.bash_login "$1"/.profile; do
    [ -r "$__file" ] && { . "$__file"; break; }
  done
  [ -r "$1"/.bashrc ] && . "$1"/.bashrc
} </dev/null &>/dev/null
"""
# This prints NAME=VALUE for each exported variable, and then the functions, each after a NUL.
_PRINT_STATE = r"""
for __name in $(compgen -e); do builtin printf '\0%s=%s' "$__name" "${!__name}"; done
builtin printf '\0'; builtin declare -f; builtin printf '\0'
"""
_SECONDS = 30
_MAX_OUTPUT_BYTES = 2 * 1024 * 1024
# The shell prints its functions after every command, so more than this would slow each call.
_MAX_FUNCTION_CHARACTERS = 16_000
# These variables belong to one shell, or keep programs from waiting for a person.
_NOT_TAKEN = re.compile(
    r"_|(OLD)?PWD|SHLVL|PS\d|PROMPT_COMMAND|HOME|TERM|(GIT_)?(PAGER|EDITOR)|(?i:https?_proxy)"
)
# Of what a user's own command exports, only the shell's own variables are left out.
_SHELLS_OWN = re.compile(r"_|(OLD)?PWD|SHLVL")
_SHELL_NAME = re.compile(r"[A-Za-z_]\w*", re.ASCII)


def new_variables(assignments: list[str], skipped: re.Pattern[str] = _NOT_TAKEN) -> dict[str, str]:
    """Return those of some NAME=VALUE strings that would change what every command gets."""
    found = {}
    for assignment in assignments:
        name, equals, value = assignment.partition("=")
        is_wanted = equals and _SHELL_NAME.fullmatch(name) and not skipped.fullmatch(name)
        if is_wanted and os.environ.get(name) != value:
            found[name] = value
    return found


def _state_after(tag: int, options: list[str], script: str, *arguments: str) -> Steps[list[str]]:
    """Run a script in a new bash, whose processes get the `tag` and are killed afterwards.

    Return NAME=VALUE for each exported variable and then the text of the functions, or nothing if
    the script does not come to its end.
    """
    argv = [*options, "-c", script + _PRINT_STATE, "bash", *arguments]
    shell = Helper(tag, {"op": "program", "needs": "bash", "argv": argv}, _MAX_OUTPUT_BYTES)
    deadline = time.monotonic() + _SECONDS
    while shell.exit_code is None and time.monotonic() < deadline:
        yield
    procs.kill_all_except(lambda pid: procs.tagged_task(pid) != tag)
    return os.fsdecode(bytes(shell.output)).split("\0")[1:-1]


def variables_of(export_script: str, task: SteppedTask) -> Steps[dict[str, str]]:
    """Return the variables that a script of exports would change, as bash reads that script."""
    # The script is in a file, as it may be longer than an argument can be.
    path = f"{wire.RUN}/exports-{task.number}"
    with open(path, "xb") as file:
        file.write(os.fsencode(export_script))
    sections = yield from _state_after(task.number, [], f". {path}")
    os.unlink(path)
    return new_variables(sections[:-1], _SHELLS_OWN)


def keep_exports(record: SessionRecord, export_script: str, task: SteppedTask) -> Steps[int]:
    """Keep in `record` the variables that a set-up's step has exported, for all later commands."""
    exported = yield from variables_of(export_script, task)
    record.variables.update(exported)
    for name in exported.keys() & places.policy_env.keys():
        record.overridden[name] = places.policy_env[name]
    places.use_environment_of(record)
    return 0


def take_environment(record: SessionRecord, home: str, task: SteppedTask) -> Steps[int]:
    """Run the start-up files of the system and of `home`, and keep in `record` what they set."""
    sections = yield from _state_after(task.number, ["--norc", "-i"], _START_UP, home)
    if not sections:
        task.ending["notes"] = [
            f"The image's start-up files, such as {home}/.bashrc, left the shell or did not end "
            f"within {_SECONDS} s, so what they set is missing."
        ]
        return 1
    *assignments, functions = sections
    record.variables = new_variables(assignments)
    if len(functions) <= _MAX_FUNCTION_CHARACTERS:
        record.functions = functions
    places.use_environment_of(record)
    return 0
