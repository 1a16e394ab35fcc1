"""The current folder's fumehood.toml. It may be a stranger's, so it can only tighten the policy.

Anything else needs the user's consent, which is bound to the folder and to the file's content.
"""

import hashlib
import json
import os
from pathlib import Path
from typing import NamedTuple

import click

from fumehood.orchestrator.cli.common import command, flags_of
from fumehood.orchestrator.cli.render import terminal
from fumehood.sandbox.config import settings, userfiles
from fumehood.sandbox.contract.policy import LIMITS, Policy
from fumehood.tools.result import InvalidInput, Json

# The format version of a record of consent.
VERSION = 1
COMMANDS: list[click.Command] = []
_PATH = Path(settings.POLICY_FILE)


class _PolicyFile(NamedTuple):
    """What fumehood.toml asks for, and the text of the record that trusts exactly this file."""

    policy: Policy
    consent: str


def _read_policy_file() -> _PolicyFile:
    """Read this folder's fumehood.toml. Raises `InvalidInput` that names it."""
    text = userfiles.read_text(_PATH)  # It is read once, so what is hashed is what is used.
    with userfiles.naming(_PATH):
        policy = Policy.load(userfiles.parse_toml(text, "policy"))
    # The packages are hashed too, since a requirements file that it names can change by itself.
    digest = hashlib.sha256("\0".join([text, *policy.packages]).encode()).hexdigest()
    consent = json.dumps({"version": VERSION, "folder": os.getcwd(), "sha256": digest})
    return _PolicyFile(policy, consent)


def _consent_path() -> Path:
    """Return the file in which the user's consent for the current folder is kept."""
    return settings.home() / "trusted" / hashlib.sha256(os.getcwdb()).hexdigest()


def project_policy(flags: Json, existing: Policy | None = None) -> Policy:
    """Return the options of this folder's fumehood.toml that count, and warn of the others.

    `existing` is the policy that the sandbox has now, if the command names one that exists.
    """
    if not os.path.lexists(_PATH):
        return Policy()
    wished, needed_consent = _read_policy_file()
    consent = _consent_path().read_text() if _consent_path().exists() else None
    if consent == needed_consent:
        if wished.allow:
            terminal.note(f"{_PATH} allows {', '.join(wished.allow)}")
        if wished.root:
            terminal.note(f"{_PATH} asks for root")
        return wished
    if wished.runtime == "runsc" and not flags.get("runtime"):
        # Going on without it would give less isolation than the file's author counts on.
        raise InvalidInput(f"{_PATH} asks for the runtime runsc; read it, and run `fumehood trust`")
    heeded, ignored = _split_untrusted(wished, flags, existing)
    if ignored.given():
        why = "has changed since you trusted it" if consent else "is not trusted"
        warning = f"{_PATH} {why}, so this is ignored: {ignored.describe()}"
        terminal.say(terminal.styled(f"{warning}. To allow it: fumehood trust", fg="yellow"))
    return heeded


def _split_untrusted(wished: Policy, flags: Json, existing: Policy | None) -> tuple[Policy, Policy]:
    """Return the limits that an untrusted file lowers, and its options that the user must hear of.

    An option that would change nothing, or that a flag overrides, is in neither.
    """
    # A sandbox that exists is left alone, since a change would end its processes and stay for good.
    is_new = existing is None and not flags.get("start_from")
    current = existing or Policy()
    heeded = {}
    ignored = {}
    for name, value in wished.given().items():
        is_overridden = flags.get(name) is not None and not Policy.fields()[name].is_list
        if is_new and name in LIMITS and value < getattr(current, name):
            heeded[name] = value
        elif value != getattr(current, name) and not is_overridden:
            ignored[name] = value
    return Policy.parse(heeded), Policy.parse(ignored)


def with_project_policy(flags: Json, existing: Policy | None = None) -> Json:
    """Return a command's flags as keywords, with the options of fumehood.toml below them."""
    from_flags = Policy.load(flags_of(Policy, flags))
    return flags | project_policy(flags, existing).layered_with(from_flags).given()


@command(COMMANDS)
@click.option("--revoke", is_flag=True, help="Take the consent back.")
def trust(revoke: bool) -> None:
    """Let this folder's fumehood.toml loosen the policy.

    Read the file first. The consent ends when the file changes or moves.
    """
    path = Path.cwd() / _PATH
    if revoke:
        _consent_path().unlink(missing_ok=True)
        terminal.print_result({"path": str(path), "trusted": False}, f"{path} is not trusted")
        return
    if not os.path.lexists(path):
        raise InvalidInput(f"there is no {_PATH} in this folder")
    policy, consent = _read_policy_file()
    settings.home().mkdir(0o700, parents=True, exist_ok=True)
    _consent_path().parent.mkdir(exist_ok=True)
    _consent_path().write_text(consent)
    terminal.print_result(
        {"path": str(path), "trusted": True, "policy": policy.given()},
        f"trusted {path}: {policy.describe() or 'it sets nothing'}",
    )
