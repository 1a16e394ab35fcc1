"""Stores the files that a plan has chosen, and tells the user what went in."""

import contextlib
import errno
import functools
import itertools
import os
import shutil
import stat
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from fumehood.orchestrator.project.copy_in import plan as planning
from fumehood.orchestrator.project.copy_in import secret_files
from fumehood.orchestrator.project.copy_in.plan import Plan
from fumehood.orchestrator.project.copy_in.secret_files import Secrets
from fumehood.orchestrator.project.git import repository
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.orchestrator.service.backend.transfers import Meter
from fumehood.sandbox.config.options import MIB, show_size
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import BLOCK_SIZE, FILE, FOLDER, SYMLINK, Record
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.protocol import WORKSPACE, Call, LayInput
from fumehood.sandbox.contract.records import Source
from fumehood.tools.result import InvalidInput, Json
from fumehood.tools.text import one_line

Stored = dict[str, Json | int]  # the fields of `LayInput`, by call
_SHOWN, _SHOWN_SECRETS = 8, 50
_LARGE = 8 * MIB  # a smaller input is not worth holding a container for
_AS_COMMITTED = "as committed"


def calls(stored: Stored) -> list[Call]:
    """The calls that put what `upload` stored into the workspace."""
    return [
        Call(LayInput(archive=fields) if isinstance(fields, int) else LayInput(**fields), call)
        for call, fields in stored.items()
    ]


def upload(
    backend: Backend, sandbox: str, paths: Sequence[str], secrets: Secrets, may_fill: bool = False
) -> Stored:
    """Store each path's files. Returns what `calls` takes.

    With `may_fill`, a new sandbox may get a large input at once, and then it needs no call.
    """
    return {
        Call(LayInput()).id: {"tree": tree, "source": source}
        for _, tree, source in stored(backend, sandbox, paths, secrets, may_fill)
    }


def stored(
    backend: Backend, sandbox: str, paths: Sequence[str], secrets: Secrets, may_fill: bool
) -> list[tuple[Plan, str, Source]]:
    """The same, with the plan, the tree and the source of each that is yet to go in.

    Raises `InvalidInput`.
    """
    found: list[tuple[Plan, str, Source]] = []
    record = backend.sandboxes.get(sandbox)
    disk = record.policy.get("disk", Policy.disk)
    with _explained():
        chosen = plans(paths, secrets)
        if (size := sum(plan.size for plan in chosen)) > disk:
            raise InvalidInput(
                f"the input needs {show_size(size)}, and the sandbox's disk is {show_size(disk)}; "
                f"raise it with --disk {-(-2 * size // MIB)}m"
            )
        _refuse_clashes(chosen)
        # Only a lone input, since none of several goes in unless all could be read.
        is_new = not record.head and not record.had_processes
        fills = may_fill and is_new and len(chosen) == 1 and size >= _LARGE
        for plan in chosen:
            records, source = functools.partial(_records, plan, backend.report), plan.source()
            if not (fills and backend.transfers.fill(sandbox, source, records)):
                tree = backend.transfers.store_input(sandbox, source["folder"], records)
                found.append((plan, tree, source))
            _tell(plan, backend.report)
    return found


def plans(paths: Sequence[str], secrets: Secrets) -> list[Plan]:
    """Raises `InvalidInput`."""
    with _explained():
        chosen = [planning.make(Path(os.path.expanduser(path)), secrets) for path in paths]
    if secrets and secrets is not True and chosen and not any(plan.secrets for plan in chosen):
        raise InvalidInput(f"--let-in {one_line(secrets[0], 200)} names nothing in the input")
    if sum(plan.is_folder for plan in chosen) > 1:  # a workspace has room for only one .git
        for plan in (plan for plan in chosen if plan.needs_stand_in):
            plan.needs_stand_in, plan.repositories = False, plan.repositories[1:]
    return chosen


@contextlib.contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InvalidInput(
            f"cannot copy in {error.filename or 'the input'}: {error.strerror or error}"
        ) from None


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


def _records(plan: Plan, report: Callable[[str], None]) -> Iterator[Record]:
    """The files in the order of the plan. Those that turn out to be secrets leave it."""
    meter = Meter(report, f"copying in {plan.root.name}")
    for name, info in list(plan.entries.items()):
        path = f"{plan.root}/{name}"
        if stat.S_ISDIR(info.st_mode):
            yield _folder(name, info.st_mode, info.st_mtime_ns)
        elif stat.S_ISLNK(info.st_mode):
            target = os.readlink(path)
            if os.path.isabs(target):  # it leads inside, but by this machine's path
                target = os.path.relpath(os.path.realpath(path), os.path.dirname(path))
            data = os.fsencode(target)
            yield filestream.meta(SYMLINK, 0o777, info.st_mtime_ns, len(data)), _inside(name), data
        elif secret_files.is_git_config(plan.root, name):
            data, held_secret = secret_files.plain_git_config(Path(path))
            if plan.secrets is True:
                data = Path(path).read_bytes() + b"\n"
            elif held_secret:
                plan.left_out["credentials and other settings"][f"in {name}"] = None
            data += repository.line_endings(plan.root)
            yield from _made(name, info.st_mode, info.st_mtime_ns, data)
        else:
            yield from _file(name, path, meter, plan)
    if plan.repositories[:1] == [""]:
        yield from _for_git(plan, meter)
    yield from _committed_secrets(plan)


def _file(name: str, path: str, meter: Meter, plan: Plan | None) -> Iterator[Record]:
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        blocks = filestream.blocks_of(fd, info := os.fstat(fd))
        first = list(itertools.islice(blocks, 1))
        if plan and plan.hold_back(
            name, secret_files.by_start(name, first[0][1] if first else b"")
        ):
            return
        yield _file_meta(info.st_mode, info.st_mtime_ns, info.st_size), _inside(name), b""
        end = 0
        for offset, data in itertools.chain(first, blocks):
            yield filestream.block_meta(offset), b"", data
            meter.add(len(data))
            end = offset + len(data)
        if end < info.st_size and os.fstat(fd).st_size < info.st_size:
            raise OSError(errno.EAGAIN, "it shrank while it was read", path)
    finally:
        os.close(fd)


def _for_git(plan: Plan, meter: Meter) -> Iterator[Record]:
    """A .git where the folder's own would not do, or else a better index for that."""
    with tempfile.TemporaryDirectory() as scratch:
        place = Path(scratch, ".git")
        if plan.needs_stand_in:
            repository.make_stand_in(plan.root, place)
            repository.spare_filtered(plan.root, place / "index", is_stand_in=True)
            for path in (place, *sorted(place.rglob("*"))):
                name = str(path.relative_to(scratch))
                yield from (
                    [_folder(name, 0o755, 0)]
                    if path.is_dir()
                    else _file(name, str(path), meter, None)
                )
        elif ".git/index" in plan.entries:
            copy = Path(shutil.copy(plan.root / ".git/index", scratch))
            if repository.spare_filtered(plan.root, copy, is_stand_in=False):
                yield from _file(".git/index", str(copy), meter, None)


def _committed_secrets(plan: Plan) -> Iterator[Record]:
    """The history holds these anyway, and tests may need them. Uncommitted edits stay out."""
    for prefix in plan.repositories:
        asked = [name.removeprefix(prefix) for name in plan.held_back if name.startswith(prefix)]
        for path, (mode, data) in repository.committed(plan.root / prefix, asked).items():
            name = prefix + path
            for parent in reversed(Path(name).parents[:-1]):
                yield from [_folder(str(parent), 0o755, 0)] * (str(parent) not in plan.entries)
            yield from _made(name, mode, 0, data)
            plan.left_out[_AS_COMMITTED][name] = None


def _inside(name: str) -> bytes:
    return os.fsencode(f"{WORKSPACE}/{name}")


def _folder(name: str, mode: int, mtime: int) -> Record:
    return filestream.meta(FOLDER, mode & 0o777 | 0o700, mtime), _inside(name), b""


def _made(name: str, mode: int, mtime: int, data: bytes) -> Iterator[Record]:
    yield _file_meta(mode, mtime, len(data)), _inside(name), b""
    for offset in range(0, len(data), BLOCK_SIZE):
        yield filestream.block_meta(offset), b"", data[offset : offset + BLOCK_SIZE]


def _file_meta(mode: int, mtime: int, size: int) -> bytes:
    return filestream.meta(FILE, mode & 0o777 | 0o600, mtime, size)


def _tell(plan: Plan, report: Callable[[str], None]) -> None:
    files = (name for name, info in plan.entries.items() if not stat.S_ISDIR(info.st_mode))
    count = sum("/.git/" not in f"/{name}/" for name in files)
    source = plan.root if plan.is_folder else plan.root / next(iter(plan.entries))
    size = sum(info.st_size for info in plan.entries.values() if stat.S_ISREG(info.st_mode))
    report(f"copied in {source}: {count:,} file{'s' * (count != 1)}, {show_size(size)}")
    committed = plan.left_out.get(_AS_COMMITTED, {})
    for reason, names in plan.left_out.items():
        what, found = f"left out ({reason})", [name for name in names if name not in committed]
        if names is committed:
            what, found = (
                "may hold secrets, but git's history has them, so they went in as committed",
                list(names),
            )
        most = _SHOWN_SECRETS if found and found[0] in plan.held_back else _SHOWN
        more = f" and {len(found) - most:,} more" if len(found) > most else ""
        if found:
            report(f"{what}: {', '.join(one_line(name, 100) for name in found[:most])}{more}")
