"""Makes a sandbox with its first content: inputs, a cached set-up, or another sandbox's files."""

import contextlib
import fnmatch
import hashlib
import json
import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from fumehood.orchestrator.project.copy_in import intake
from fumehood.orchestrator.project.copy_in.intake import Stored
from fumehood.orchestrator.project.copy_in.secret_files import Secrets
from fumehood.orchestrator.project.diff.snapshot import Snapshot
from fumehood.orchestrator.project.versions import digest_of, version_on_disk
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.sandbox.config import options
from fumehood.sandbox.contract import policy, protocol
from fumehood.sandbox.contract.protocol import Call
from fumehood.sandbox.contract.records import Kind
from fumehood.tools.result import Failure, InvalidInput, Json, Result
from fumehood.tools.text import readable

_SETUP_SECONDS = 2 * 3600
_MANIFESTS = """
    *.lock *.lockb *-lock.* npm-shrinkwrap.json package.json .npmrc pyproject.toml setup.py
    setup.cfg *requirements*.txt *requirements*.in constraints*.txt pipfile environment.y*ml go.mod
    go.sum go.work cargo.toml gemfile *.gemspec pom.xml *.gradle *.gradle.kts composer.json mix.exs
    *.csproj makefile
"""
_MANIFEST = re.compile("|".join(map(fnmatch.translate, _MANIFESTS.split())))
_EXPORTS = "/run/fumehood/exports"
_LIST_EXPORTS = (
    '( for v in $(compgen -e); do printf \'%s=%s\\0\' "$v" "${!v}"; done ) >|' + _EXPORTS
)
_NOT_EXPORTS = ("PWD=", "OLDPWD=", "SHLVL=", "_=")
_NOT_INHERITED = ("allow", "root", "setup_allow")  # only the user's own word loosens a sandbox


def provide(
    backend: Backend,
    name: str,
    kind: Kind,
    asked: Json,
    paths: Sequence[str] = (),
    with_secrets: Secrets = False,
    source: str | None = None,
    may_fill: bool = False,
) -> Stored:
    """Make the sandbox, and `intake.upload` its inputs."""
    if source and asked.get("setup"):
        raise InvalidInput("--from and --setup each say how the sandbox starts; give only one")
    if asked.get("setup"):
        source = _set_up(backend, policy.with_default_image(asked), paths, with_secrets)
    if not source:
        backend.sandboxes.open(name, kind, policy.with_default_image(asked))
        return intake.upload(backend, name, paths, with_secrets, may_fill)
    if not (record := backend.sandboxes.find(source)):
        raise InvalidInput(f"there is no sandbox {source!r}; `fumehood ps -s` lists them")
    if asked.get("setup"):
        # Its exports come after the user's variables, and its limits are not ours.
        merged = policy.with_default_image(asked) | {"env": record.policy.get("env", ())}
    else:
        inherited = {key: v for key, v in record.policy.items() if key not in _NOT_INHERITED}
        merged = options.layered(policy.OPTIONS, inherited, asked)
    backend.sandboxes.fork(source, name, kind, policy=policy.parse_policy(merged))
    with removed_on_failure(backend, name):
        rebase = protocol.Rebase(forgets_shell=bool(asked.get("setup")))
        backend.calls.call(name, Call(rebase)).checked()
        stored = intake.upload(backend, name, paths, with_secrets)
    if asked.get("setup") and stored:
        return {next(iter(stored)): {"fresh": list(stored.values())}}
    return stored


def put_in_place(backend: Backend, name: str, stored: Stored) -> None:
    """Finish what `provide` began. If that fails, no half-made sandbox is left."""
    with removed_on_failure(backend, name):
        for call in intake.calls(stored):
            backend.calls.call(name, call).checked()


@contextlib.contextmanager
def removed_on_failure(backend: Backend, name: str) -> Iterator[None]:
    """Remove a sandbox if the block that finishes making it raises."""
    try:
        yield
    except BaseException:
        backend.sandboxes.remove(name)
        raise


def _set_up(backend: Backend, asked: Json, paths: Sequence[str], with_secrets: Secrets) -> str:
    """The name of a sandbox that holds the set-up's result. It is made if there is none."""
    hosts = asked["setup_allow"] if "setup_allow" in asked else backend.widest_hosts()
    own = {key: value for key, value in asked.items() if key not in ("setup", "setup_allow")}
    with backend.sandboxes.temporary(own | {"root": True, "allow": hosts}) as probe:
        image = backend.calls.call(probe, Call(protocol.FindImage())).checked().data
    workdir = asked.get("workdir") or (
        image["workdir"] if asked.get("root") else protocol.WORKSPACE
    )
    keys = [
        image["id"],
        workdir,
        with_secrets,
        *map(asked.get, ("setup", "image", "packages", "env")),
    ]
    keys += _manifests(paths, with_secrets, asked["setup"], workdir)
    cache = f"setup-{hashlib.sha256(json.dumps(keys).encode()).hexdigest()[:12]}"
    with backend.turn(cache, "waiting for the same set-up, which is running elsewhere"):
        if backend.sandboxes.find(cache) and _is_outdated(backend, cache):
            backend.sandboxes.remove(cache)
        if backend.sandboxes.find(cache):
            backend.report(f"the set-up is cached; `fumehood rm {cache}` makes it run again")
            return cache
        own |= {"root": True, "allow": hosts, "workdir": workdir}
        with backend.sandboxes.temporary(own) as box:
            put_in_place(
                backend, box, intake.upload(backend, box, paths, with_secrets, may_fill=True)
            )
            reach = ", ".join(hosts).replace("*,", "every public host,") or "no host"
            reach = "every public host" if reach == "*" else reach
            backend.report(f"setting up as root, with access to {reach}: {asked['setup']}")
            exports = _run(backend, box, asked["setup"], workdir)
            backend.sandboxes.park(box).checked()
            own["env"] = [*own.get("env", ()), *exports]
            backend.sandboxes.fork(
                box, cache, "named", policy=policy.parse_policy(own | {"allow": ()})
            )
    return cache


def _is_outdated(backend: Backend, cache: str) -> bool:
    """Whether the user has changed a file that the set-up changed too. One would be lost."""
    snapshot = Snapshot(backend, cache)
    rows = [row for row in snapshot.changed() if row.old not in ("", protocol.FOLDER)]
    folders = {row.path: folder for row in rows if (folder := snapshot.folder_of(row))}
    with tempfile.TemporaryDirectory() as spool:
        seen = snapshot.went_in(folders, Path(spool))
    return any(not old.matches(version_on_disk(folders[path] / path)) for path, old in seen.items())


def _manifests(
    paths: Sequence[str], with_secrets: Secrets, command: str, workdir: str
) -> list[object]:
    """What a set-up is taken to depend on: its project, its manifests, and files that it names."""
    named = {
        os.path.normpath(re.sub(rf"^({re.escape(workdir)}|\$PWD|\$\{{PWD\}})/", "", word))
        for word in re.split(r"""[\s;&|()<>="']+""", command)
    }
    found: list[object] = []
    for plan in intake.plans(paths, with_secrets):
        found.append(str(plan.root))
        for name in sorted(plan.entries):
            base = os.path.basename(name).lower()
            is_wanted = name in named or "/requirements/" in f"/{name}" or _MANIFEST.match(base)
            if is_wanted and "/.git/" not in f"/{name}" and os.path.isfile(plan.root / name):
                found.append([name, digest_of(plan.root / name)])
    return found


def _run(backend: Backend, box: str, command: str, workdir: str) -> list[str]:
    """Returns the variables that it exported. Raises `Failure` if it fails."""
    unfinished, has_shown = "", False

    def show(_: int, __: int, data: bytes) -> None:
        nonlocal unfinished, has_shown
        *lines, unfinished = (unfinished[-2000:] + data.decode(errors="replace")).split("\n")
        for line in lines:
            backend.report(f"  │ {readable(line)[:300]}")
        has_shown = True

    def bash(text: str, is_watched: bool = False) -> Result:
        request = protocol.UseTool(
            name="bash", input={"command": text}, timeout=_SETUP_SECONDS, label="set-up"
        )
        return backend.calls.call(box, Call(request), show if is_watched else None)

    def exports() -> list[str]:
        bash(f"cd {shlex.quote(workdir)}; {_LIST_EXPORTS}").checked()
        result, data = backend.transfers.pipe(
            box, protocol.ReadFile(path=_EXPORTS), lambda pieces: b"".join(d for _, d in pieces)
        )
        result.checked()
        return [
            pair
            for pair in os.fsdecode(data or b"").split("\0")
            if pair and not pair.startswith(_NOT_EXPORTS)
        ]

    before, result = exports(), bash(command, is_watched=True)
    if not has_shown and result.data:
        show(0, 0, result.data["output"].encode())
    if unfinished:
        show(0, 0, b"\n")
    if result.error:
        blocked = [
            a["flag"].replace("--allow", "--setup-allow") for a in result.network if a["flag"]
        ]
        hint = f" A host was blocked; to allow it, add {blocked[0]}." if blocked else ""
        last = (
            readable(result.data["output"]).strip().rpartition("\n")[2][:300] if result.data else ""
        )
        raise Failure(
            f"The set-up failed, and was not cached. {result.error.message}{hint}"
            + f" Its last line: {last}" * bool(last),
            "tool_failed" if result.error.code == "exit_status" else result.error.code,
        )
    return [pair for pair in exports() if pair not in before]
