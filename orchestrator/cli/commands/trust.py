"""The current folder's fumehood.toml. It may be a stranger's, so it can only tighten the policy.

Anything else needs the user's consent, which is bound to the folder and to the file's content.
"""

import contextlib
import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

import click

from fumehood.orchestrator.cli.common import command
from fumehood.orchestrator.cli.render import terminal
from fumehood.sandbox.config import options, settings, userfiles
from fumehood.sandbox.contract import policy
from fumehood.sandbox.contract.policy import Policy
from fumehood.tools.result import InvalidInput, Json

VERSION = 1  # of a record of consent
COMMANDS: list[click.Command] = []
_PATH = Path(settings.POLICY_FILE)


class _File(NamedTuple):
    keys: Json
    consent: str  # the record that trusts exactly this file


def _read() -> _File:
    text = userfiles.read_text(_PATH)  # once, so that what is hashed is what is used
    with userfiles.naming(_PATH):
        keys = policy.parse_policy(userfiles.parse_toml(text, "policy"))
    # A requirements file that it names can change by itself.
    digest = hashlib.sha256("\0".join([text, *keys.get("packages", ())]).encode()).hexdigest()
    return _File(keys, json.dumps({"version": VERSION, "folder": os.getcwd(), "sha256": digest}))


def _record() -> Path:
    return settings.home() / "trusted" / hashlib.sha256(os.getcwdb()).hexdigest()


def project_policy(flags: Json, existing: Json | None = None) -> Json:
    """The keys of the file that count. `existing` is the policy that a named sandbox has now."""
    if not os.path.lexists(_PATH):
        return {}
    file, consent = _read(), None
    with contextlib.suppress(FileNotFoundError):
        consent = _record().read_text()
    if consent == file.consent:
        if allow := file.keys.get("allow"):
            terminal.note(f"{_PATH} allows {', '.join(allow)}")
        if file.keys.get("root"):
            terminal.note(f"{_PATH} asks for root")
        return file.keys
    if file.keys.get("runtime") == "runsc" and not flags.get("runtime"):
        # Going on without it would give less isolation than the file's author counts on.
        raise InvalidInput(f"{_PATH} asks for the runtime runsc; read it, and run `fumehood trust`")
    # A sandbox that exists is left alone, since a change would end its processes and stay for good.
    now, limits = (
        Policy(**policy.parse_policy(existing or {})),
        policy.LIMITS * (existing is None and not flags.get("start_from")),
    )
    tighter = {k: v for k, v in file.keys.items() if k in limits and v < getattr(now, k)}
    ignored = {
        name: value
        for name, value in file.keys.items()
        if name not in tighter
        and value != getattr(now, name)
        and (flags.get(name) is None or isinstance(value, tuple))
    }
    if ignored:
        why = "has changed since you trusted it" if consent else "is not trusted"
        warning = f"{_PATH} {why}, so this is ignored: {policy.described(ignored)}"
        terminal.say(terminal.styled(f"{warning}. To allow it: fumehood trust", fg="yellow"))
    return tighter


def with_project_policy(flags: Json, existing: Json | None = None) -> Json:
    """The policy flags on top of the file's keys, and the other flags as they are."""
    own = options.pick(policy.OPTIONS, flags)
    others = {name: value for name, value in flags.items() if name not in own}
    return others | options.layered(policy.OPTIONS, project_policy(flags, existing), own)


@command(COMMANDS)
@click.option("--revoke", is_flag=True, help="Take the consent back.")
def trust(revoke: bool) -> None:
    """Let this folder's fumehood.toml loosen the policy.

    Read the file first. The consent ends when the file changes or moves.
    """
    path = Path.cwd() / _PATH
    if revoke:
        _record().unlink(missing_ok=True)
        terminal.result({"path": str(path), "trusted": False}, f"{path} is not trusted")
        return
    if not os.path.lexists(path):
        raise InvalidInput(f"there is no {_PATH} in this folder")
    file = _read()
    settings.home().mkdir(0o700, parents=True, exist_ok=True)
    _record().parent.mkdir(exist_ok=True)
    _record().write_text(file.consent)
    terminal.result(
        {"path": str(path), "trusted": True, "policy": file.keys},
        f"trusted {path}: {policy.described(file.keys) or 'it sets nothing'}",
    )
