"""Chooses what of the user's folder or file goes into a sandbox, and stores it."""

import collections
import contextlib
import errno
import functools
import itertools
import os
import stat
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from fumehood.orchestrator.backend.interface import Backend
from fumehood.orchestrator.backend.transfers import Meter
from fumehood.orchestrator.project import private
from fumehood.orchestrator.project.git import git, is_repository, names, scratch_repository
from fumehood.sandbox import filestream
from fumehood.sandbox.filestream import FILE, FOLDER, SYMLINK, Record
from fumehood.sandbox.options import MIB, show_size
from fumehood.sandbox.policy import Policy
from fumehood.sandbox.protocol import WORKSPACE, Call, LayInput
from fumehood.sandbox.records import Source
from fumehood.tools.result import InvalidInput, Json
from fumehood.tools.text import one_line

Stored = dict[str, Json | int]  # the fields of `LayInput`, by call
_PAGE = 4096
_SHOWN = 8
_LIST_IGNORED = ("ls-files", "-z", "--others", "--ignored", "--exclude-standard", "--directory")


@dataclass
class Plan:
    """What of one path is to go in."""

    root: Path
    is_folder: bool
    entries: dict[str, os.stat_result] = field(default_factory=dict)
    # Names by reason. An upload may start over, so each counts once.
    left_out: dict[str, dict[str, None]] = field(
        default_factory=lambda: collections.defaultdict(dict)
    )

    @property
    def size(self) -> int:
        """The room that it needs on a tmpfs, which also allows one file for each page."""
        return sum(max(-(-info.st_size // _PAGE), 1) * _PAGE for info in self.entries.values())

    def leave_out(self, name: str, reason: str) -> None:
        self.left_out[reason][name] = None
        self.entries.pop(name, None)


def calls(stored: Stored) -> list[Call]:
    """The calls that put what `upload` stored into the workspace."""
    return [
        Call(LayInput(archive=fields) if isinstance(fields, int) else LayInput(**fields), call)
        for call, fields in stored.items()
    ]


def upload(
    backend: Backend, sandbox: str, paths: Sequence[str], with_secrets: bool, is_new: bool = False
) -> Stored:
    """Store each path's files. Returns what `calls` takes."""
    report, state = backend.report, backend.sandboxes.get(sandbox)
    stored: Stored = {}
    disk = state.policy.get("disk", Policy.disk)
    with _explained():
        chosen = plans(paths, with_secrets)
        if (size := sum(plan.size for plan in chosen)) > disk:
            raise InvalidInput(
                f"the input needs {show_size(size)}, and the sandbox's disk is {show_size(disk)}; "
                f"raise it with --disk {-(-2 * size // MIB)}m"
            )
        _refuse_clashes(chosen)
        if (head := state.head) and paths and not is_new:
            report(f"copying over what is there; `fumehood rewind {sandbox} {head}` undoes that")
        for plan in chosen:
            records = functools.partial(_records, plan, with_secrets, report)
            tree = backend.transfers.store_input(sandbox, str(plan.root), records)
            stored[Call(LayInput()).id] = {"tree": tree, "source": _source(plan)}
            _tell(plan, report)
    return stored


def plans(paths: Sequence[str], with_secrets: bool) -> list[Plan]:
    """Raises `InvalidInput`."""
    with _explained():
        return [_plan(Path(os.path.expanduser(path)), with_secrets) for path in paths]


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInput(
            f"cannot copy in {error.filename or 'the input'}: {error.strerror or error}"
        ) from None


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
            name, info = prefix + entry.name, entry.stat(follow_symlinks=False)
            is_folder, is_link = stat.S_ISDIR(info.st_mode), stat.S_ISLNK(info.st_mode)
            if not with_secrets and (reason := private.by_name(entry.name, is_folder)):
                plan.leave_out(name, reason)
            elif name + "/" * is_folder in ignored:
                plan.leave_out(name + "/" * is_folder, "ignored by git")
            elif is_link and not Path(os.path.realpath(entry.path)).is_relative_to(plan.root):
                plan.leave_out(name, "link out of the folder")
            elif not (is_folder or is_link or stat.S_ISREG(info.st_mode)):
                plan.leave_out(name, "not a regular file")
            elif name == ".git" and not is_folder:
                plan.leave_out(name, "points to a repository elsewhere")
            elif with_secrets or not private.is_git_trace(plan.root, name):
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


def _source(plan: Plan) -> Source:
    folder = plan.root
    source = Source(folder=str(folder), is_whole=plan.is_folder, prefix="", rules={})
    if not _is_tracked_ground(folder):
        return source
    prefix, exclude = (
        os.fsdecode(git(folder, "rev-parse", *question).removesuffix(b"\n"))
        for question in (["--show-prefix"], ["--git-path", "info/exclude"])
    )
    above = zip(Path(prefix).parents, folder.parents, strict=False)
    files = {str(name / ".gitignore"): place / ".gitignore" for name, place in above}
    files["exclude"] = folder / exclude
    rules = {name: os.fsdecode(file.read_bytes()) for name, file in files.items() if file.is_file()}
    return {**source, "prefix": prefix, "rules": rules}


def _refuse_clashes(plans: list[Plan]) -> None:
    owners: dict[str, Plan] = {}
    for plan in plans if len(plans) > 1 else ():
        for name, info in plan.entries.items():
            other = owners.setdefault(name, plan)
            folders = stat.S_ISDIR(info.st_mode) and stat.S_ISDIR(other.entries[name].st_mode)
            if other.root != plan.root and not folders:
                raise InvalidInput(
                    f"{other.root / name} and {plan.root / name} would be the same file in the "
                    "sandbox; copy in a folder that holds both"
                )


def _records(plan: Plan, with_secrets: bool, report: Callable[[str], None]) -> Iterator[Record]:
    """The files in the order of the plan. Those that turn out to be secrets leave it."""
    meter = Meter(report, f"copying in {plan.root.name}")
    for name, info in list(plan.entries.items()):
        path, inside = f"{plan.root}/{name}", os.fsencode(f"{WORKSPACE}/{name}")
        if stat.S_ISDIR(info.st_mode):
            yield (
                filestream.meta(FOLDER, info.st_mode & 0o777 | 0o700, info.st_mtime_ns),
                inside,
                b"",
            )
        elif stat.S_ISLNK(info.st_mode):
            target = os.readlink(path)
            if os.path.isabs(target):  # it leads inside, but by this machine's path
                target = os.path.relpath(os.path.realpath(path), os.path.dirname(path))
            data = os.fsencode(target)
            yield filestream.meta(SYMLINK, 0o777, info.st_mtime_ns, len(data)), inside, data
        elif not with_secrets and private.is_git_config(plan.root, name):
            data, held_secret = private.plain_git_config(Path(path))
            if held_secret:
                plan.left_out["credentials and other settings"][f"in {name}"] = None
            yield _file_meta(info, len(data)), inside, b""
            yield from [(filestream.block_meta(0), b"", data)] * bool(data)
        else:
            fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
            try:
                blocks = filestream.blocks_of(fd, info := os.fstat(fd))
                first = list(itertools.islice(blocks, 1))
                start = first[0][1] if first else b""
                if not with_secrets and (
                    reason := private.by_start(name.rpartition("/")[2], start)
                ):
                    plan.leave_out(name, reason)
                    continue
                yield _file_meta(info, info.st_size), inside, b""
                end = 0
                for offset, data in itertools.chain(first, blocks):
                    yield filestream.block_meta(offset), b"", data
                    meter.add(len(data))
                    end = offset + len(data)
                if end < info.st_size and os.fstat(fd).st_size < info.st_size:
                    raise OSError(errno.EAGAIN, "it shrank while it was read", path)
            finally:
                os.close(fd)


def _file_meta(info: os.stat_result, size: int) -> bytes:
    return filestream.meta(FILE, info.st_mode & 0o777 | 0o600, info.st_mtime_ns, size)


def _tell(plan: Plan, report: Callable[[str], None]) -> None:
    files = (name for name, info in plan.entries.items() if not stat.S_ISDIR(info.st_mode))
    count = sum("/.git/" not in f"/{name}/" for name in files)
    source = plan.root if plan.is_folder else plan.root / next(iter(plan.entries))
    size = sum(info.st_size for info in plan.entries.values() if stat.S_ISREG(info.st_mode))
    report(f"copied in {source}: {count:,} file{'s' * (count != 1)}, {show_size(size)}")
    for reason, found in plan.left_out.items():
        more = f" and {len(found) - _SHOWN:,} more" if len(found) > _SHOWN else ""
        shown = ", ".join(one_line(name, 100) for name in itertools.islice(found, _SHOWN))
        report(f"left out ({reason}): {shown}{more}")
