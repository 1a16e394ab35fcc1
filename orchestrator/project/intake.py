"""Copies the user's folder or file into a sandbox, and records what went in."""

import hashlib
import io
import os
import stat
import tarfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from fumehood.orchestrator.backend.interface import Backend
from fumehood.orchestrator.project import origin, private
from fumehood.orchestrator.project.git import git, is_repository, names, scratch_repository
from fumehood.sandbox.options import MIB, show_size
from fumehood.sandbox.policy import Policy
from fumehood.sandbox.protocol import Call, Unpack
from fumehood.tools.result import InvalidInput, Json
from fumehood.tools.text import one_line

_PAGE = 4096
_SHOWN = 8
_LIST_IGNORED = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")


@dataclass
class Plan:
    """What of one path is to go in."""

    root: Path
    is_folder: bool
    entries: dict[str, os.stat_result] = field(default_factory=dict)
    replaced: dict[str, bytes] = field(default_factory=dict)
    left_out: dict[str, list[str]] = field(default_factory=dict)  # by reason

    @property
    def size(self) -> int:
        """The room that it needs on a tmpfs, which also allows one file for each page."""
        return sum(max(-(-info.st_size // _PAGE), 1) * _PAGE for info in self.entries.values())

    def leave_out(self, name: str, reason: str) -> None:
        self.left_out.setdefault(reason, []).append(name)
        self.entries.pop(name, None)


def calls(chunks: dict[str, int]) -> list[Call]:
    """The calls that unpack what `upload` sent."""
    return [Call(Unpack(stdin=count), call) for call, count in chunks.items()]


def upload(
    backend: Backend, sandbox: str, paths: Sequence[str], with_secrets: bool
) -> dict[str, int]:
    """Send each path's archive. Returns the id of the call for each, with its number of chunks."""
    report, state, chunks = backend.report, backend.sandboxes.get(sandbox), {}
    disk = state.policy.get("disk", Policy.disk)
    try:
        plans = [_plan(Path(os.path.expanduser(path)), with_secrets) for path in paths]
        if (size := sum(plan.size for plan in plans)) > disk:
            raise InvalidInput(
                f"the input needs {show_size(size)}, and the sandbox's disk is {show_size(disk)}; "
                f"raise it with --disk {-(-2 * size // MIB)}m"
            )
        _refuse_clashes(plans)
        if head := state.head:
            report(f"copying over what is there; `fumehood rewind {sandbox} {head}` undoes that")
        for plan in plans:
            if not with_secrets:
                _withhold_by_content(plan)
            call = Call(Unpack()).id
            stream = backend.calls.upload(call)
            files = _pack(plan, stream, report)
            chunks[call] = int(stream.as_stdin(inline=False))
            record = {"origin": str(plan.root), "is_folder": plan.is_folder, "files": files}
            origin.remember(backend, sandbox, call, record | _surroundings(plan.root))
            _tell(plan, len(files), report)
    except OSError as error:
        raise InvalidInput(
            f"cannot copy in {error.filename or 'the input'}: {error.strerror or error}"
        ) from None
    return chunks


def _plan(path: Path, with_secrets: bool) -> Plan:
    real = path.resolve(strict=True)
    if real.is_dir():
        plan = Plan(real, True)
        _walk(plan, with_secrets)
        return plan
    if not real.is_file():
        raise InvalidInput(f"{path} is neither a folder nor a regular file")
    if not with_secrets and (
        reason := private.by_name(real.name, False) or private.by_content(real)
    ):
        raise InvalidInput(f"{path} looks like a secret ({reason}); add --in-secrets to copy it in")
    return Plan(real.parent, False, {real.name: real.stat()})


def _walk(plan: Plan, with_secrets: bool) -> None:
    folders, ignored = [""], _ignored(plan.root, "")
    while folders:
        prefix = folders.pop()
        if prefix and os.path.lexists(plan.root / prefix / ".git"):  # it has its own rules
            ignored |= _ignored(plan.root / prefix, prefix)
        for entry in sorted(os.scandir(plan.root / prefix), key=lambda entry: entry.name):
            name, info, path = (
                prefix + entry.name,
                entry.stat(follow_symlinks=False),
                Path(entry.path),
            )
            is_folder = stat.S_ISDIR(info.st_mode)
            if not with_secrets and (reason := private.by_name(entry.name, is_folder)):
                plan.leave_out(name, reason)
            elif name + "/" * is_folder in ignored:
                plan.leave_out(name + "/" * is_folder, "ignored by git")
            elif entry.is_symlink() and not Path(os.path.realpath(path)).is_relative_to(plan.root):
                plan.leave_out(name, "link out of the folder")
            elif not (is_folder or entry.is_symlink() or entry.is_file()):
                plan.leave_out(name, "not a regular file")
            elif name == ".git" and not is_folder:
                plan.leave_out(name, "points to a repository elsewhere")
            elif with_secrets or not private.is_git_trace(path, name):
                plan.entries[name] = info
                folders += [name + "/"] * is_folder


def _ignored(folder: Path, prefix: str) -> set[str]:
    """What git ignores here. In a repository, a tracked file is never ignored."""
    if _is_tracked_ground(folder):
        found = names(git(folder, *_LIST_IGNORED))
    else:
        with scratch_repository() as variables:
            found = names(
                git(folder, *_LIST_IGNORED, env=variables | {"GIT_WORK_TREE": str(folder)})
            )
    return {prefix + name for name in found}


def _is_tracked_ground(folder: Path) -> bool:
    """A folder that its repository ignores was still asked for, so it stands alone."""
    return is_repository(folder) and not git(folder, "check-ignore", ".", ok=(0, 1, 128))


def _surroundings(folder: Path) -> Json:
    """A folder's place in its repository, and the ignore rules that reach it from outside."""
    if not _is_tracked_ground(folder):
        return {"prefix": "", "rules": {}}
    prefix, exclude = (
        os.fsdecode(git(folder, "rev-parse", *question).removesuffix(b"\n"))
        for question in (["--show-prefix"], ["--git-path", "info/exclude"])
    )
    above = zip(Path(prefix).parents, folder.parents, strict=False)
    files = {str(name / ".gitignore"): place / ".gitignore" for name, place in above}
    files["exclude"] = folder / exclude
    rules = {name: os.fsdecode(file.read_bytes()) for name, file in files.items() if file.is_file()}
    return {"prefix": prefix, "rules": rules}


def _refuse_clashes(plans: list[Plan]) -> None:
    owners: dict[str, Plan] = {}
    for plan in plans:
        for name, info in plan.entries.items():
            other = owners.setdefault(name, plan)
            folders = stat.S_ISDIR(info.st_mode) and stat.S_ISDIR(other.entries[name].st_mode)
            if other.root != plan.root and not folders:
                raise InvalidInput(
                    f"{other.root / name} and {plan.root / name} would be the same file in the "
                    "sandbox; copy in a folder that holds both"
                )


def _withhold_by_content(plan: Plan) -> None:
    for name, info in list(plan.entries.items()):
        if not stat.S_ISREG(info.st_mode):
            continue
        path = plan.root / name
        if private.is_git_config(path, name):
            plan.replaced[name], held_secret = private.plain_git_config(path)
            if held_secret:
                plan.left_out.setdefault("credentials and other settings", []).append(f"in {name}")
        elif reason := private.by_content(path):
            plan.leave_out(name, reason)


class _Digesting:
    def __init__(self, file: Any) -> None:
        self._file, self.digest = file, hashlib.sha256()

    def read(self, size: int = -1, /) -> bytes:
        data: bytes = self._file.read(size)
        self.digest.update(data)
        return data


def _pack(plan: Plan, stream: Any, report: Callable[[str], None]) -> dict[str, list[str]]:
    """Write the archive, and return {path: [git's mode, SHA-256]} for what it holds."""
    files, done, told = {}, 0, time.monotonic()
    with tarfile.open(fileobj=stream, mode="w|", bufsize=1 << 16) as archive:
        for name, info in plan.entries.items():
            member, path = tarfile.TarInfo(name), plan.root / name
            member.mode, member.mtime = info.st_mode & 0o777 | 0o600, int(info.st_mtime)
            if stat.S_ISDIR(info.st_mode):
                member.type, member.mode = tarfile.DIRTYPE, member.mode | 0o700
                archive.addfile(member)
            elif stat.S_ISLNK(info.st_mode):
                member.type, member.linkname = tarfile.SYMTYPE, os.readlink(path)
                if os.path.isabs(member.linkname):  # it leads inside, but by this machine's path
                    member.linkname = os.path.relpath(os.path.realpath(path), path.parent)
                archive.addfile(member)
                files[name] = [
                    origin.LINK,
                    hashlib.sha256(os.fsencode(member.linkname)).hexdigest(),
                ]
            else:
                with open(os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK), "rb") as file:
                    plain = plan.replaced.get(name)
                    member.size = os.fstat(file.fileno()).st_size if plain is None else len(plain)
                    source = _Digesting(file if plain is None else io.BytesIO(plain))
                    archive.addfile(member, source)
                mode = origin.EXECUTABLE if info.st_mode & 0o100 else origin.PLAIN
                files[name] = [mode, source.digest.hexdigest()]
            done += member.size
            if time.monotonic() - told > 1:
                told = time.monotonic()
                report(f"copying in {plan.root.name}: {len(files):,} files, {show_size(done)}")
    return {name: entry for name, entry in files.items() if ".git" not in name.split("/")}


def _tell(plan: Plan, count: int, report: Callable[[str], None]) -> None:
    source = plan.root if plan.is_folder else plan.root / next(iter(plan.entries))
    size = sum(info.st_size for info in plan.entries.values() if stat.S_ISREG(info.st_mode))
    report(f"copied in {source}: {count:,} file{'s' * (count != 1)}, {show_size(size)}")
    for reason, found in plan.left_out.items():
        more = f" and {len(found) - _SHOWN:,} more" if len(found) > _SHOWN else ""
        report(f"left out ({reason}): {', '.join(one_line(n, 100) for n in found[:_SHOWN])}{more}")
