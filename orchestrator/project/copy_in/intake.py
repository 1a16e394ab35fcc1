"""Stores the files that a plan has chosen, and tells the user what went in."""

import contextlib
import errno
import functools
import itertools
import math
import os
import shutil
import stat
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.interface import FileApi, Report
from fumehood.orchestrator.api.meter import Meter
from fumehood.orchestrator.project.copy_in import (
    hidden_tests,
    history_records,
    planning,
    secret_files,
)
from fumehood.orchestrator.project.copy_in.input_plan import EarlierCopy, Inputs, Plan
from fumehood.orchestrator.project.git import repository
from fumehood.sandbox.config.values import MIB, show_size
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import BLOCK_SIZE, FILE, FOLDER, SYMLINK, Record
from fumehood.sandbox.contract.protocol import WORKSPACE
from fumehood.sandbox.contract.records import StoredInput
from fumehood.tools.result import InvalidInput
from fumehood.tools.text import one_line

# A report of what was left out shows this many names for each reason, and more for secrets.
_SHOWN = 8
_SHOWN_SECRETS = 50
# An input of this size may go straight into a container. A smaller one is not worth keeping one.
_LARGE = 8 * MIB
# `Plan.left_out` has, under this key, the secrets that went in as git's HEAD has them.
_AS_COMMITTED = "as committed"


def upload(
    files: FileApi, sandbox: str, inputs: Inputs, report: Report, may_fill: bool = False
) -> list[StoredInput]:
    """Store each input's files for a sandbox, and return those that are yet to be laid over it.

    With `may_fill`, a lone large input may go straight into a new sandbox's workspace, and is then
    not returned. Raises `InvalidInput` if the inputs cannot be read, clash, or do not fit.
    """
    return [stored for _, stored in upload_with_plans(files, sandbox, inputs, report, may_fill)]


def upload_hidden_tests(
    files: FileApi, sandbox: str, tests: Inputs, inputs: Sequence[str], command: str, report: Report
) -> list[StoredInput]:
    """Store hidden tests for a sandbox, placed for its `inputs` and the check's `command`.

    Raises as `upload` does.
    """
    if not tests.paths:
        return []
    with _explaining_os_errors():
        paths = (Path(os.path.expanduser(path)) for path in tests.paths)
        plans = (planning.make_plan(path, tests.secrets) for path in paths)
        chosen = [each for plan in plans for each in hidden_tests.placed(plan, inputs, command)]
    return [stored for _, stored in _store(files, sandbox, chosen, report, False, False)]


def upload_with_plans(
    files: FileApi,
    sandbox: str,
    inputs: Inputs,
    report: Report,
    may_fill: bool,
    earlier: Mapping[Path, EarlierCopy] = {},
) -> list[tuple[Plan, StoredInput]]:
    """Store each input's files for a sandbox, and return each stored input with its plan.

    With `may_fill`, a lone large input may go straight into a new sandbox's workspace, and is then
    not returned. Of a repository that is in `earlier`, only what has changed is read. Raises
    `InvalidInput` if the inputs cannot be read, clash, or do not fit.
    """
    if not inputs.paths:
        return []
    chosen = make_plans(inputs, earlier)
    return _store(files, sandbox, chosen, report, may_fill, inputs.is_announced)


def _store(
    files: FileApi,
    sandbox: str,
    chosen: list[Plan],
    report: Report,
    may_fill: bool,
    is_announced: bool,
) -> list[tuple[Plan, StoredInput]]:
    """Store the files of some plans, as `upload_with_plans` describes."""
    size = sum(plan.size for plan in chosen)
    disk = files.save(sandbox).policy.disk
    if size > disk:
        raise InvalidInput(
            f"the input needs {show_size(size)}, and the sandbox's disk is {show_size(disk)}; "
            f"raise it with --disk {math.ceil(2 * size / MIB)}m"
        )
    _refuse_clashes(chosen)
    # Only a lone input may fill, since none of several goes in unless all could be read.
    fills = may_fill and len(chosen) == 1 and size >= _LARGE
    found = []
    with _explaining_os_errors():
        for plan in chosen:
            source = plan.source()
            request = requests.Upload(folder=source["folder"], fill_as=source if fills else None)
            if plan.earlier and plan.scope is not None:
                request = request.replace(onto=plan.earlier.view)
            tree = files.upload(sandbox, request, functools.partial(_records, plan, report))
            if tree is not None:
                found.append((plan, StoredInput(tree=tree, source=source)))
            if is_announced and not plan.earlier:
                _report_count(plan, report)
            _report_left_out(plan, report)
    return found


def make_plans(inputs: Inputs, earlier: Mapping[Path, EarlierCopy] = {}) -> list[Plan]:
    """Choose which files of each input are to go in, and return a plan for each input.

    Raises `InvalidInput` if an input cannot be read, or if `--let-in` names nothing in any.
    """
    secrets = inputs.secrets
    with _explaining_os_errors():
        plans = [
            planning.make_plan(Path(os.path.expanduser(path)), secrets, earlier, inputs.hidden)
            for path in inputs.paths
        ]
    if secrets and secrets is not True and plans and not any(plan.secrets for plan in plans):
        raise InvalidInput(f"--let-in {one_line(secrets[0], 200)} names nothing in the input")
    # A workspace has room for only one .git at its top, so several folders get no stand-in there.
    folder_plans = [plan for plan in plans if plan.is_folder]
    if len(folder_plans) > 1:
        for plan in plans:
            if "" in plan.stand_ins and not plan.earlier:
                plan.stand_ins.remove("")
                plan.repositories.remove("")
    return plans


@contextlib.contextmanager
def _explaining_os_errors() -> Iterator[None]:
    """Turn an `OSError` in the block into an `InvalidInput` that names the unreadable file."""
    try:
        yield
    except OSError as error:
        raise InvalidInput(
            f"cannot copy in {error.filename or 'the input'}: {error.strerror or error}"
        ) from None


def _refuse_clashes(plans: list[Plan]) -> None:
    """Raise `InvalidInput` if two inputs would put different files at one path of the sandbox."""
    if len(plans) < 2:
        return
    owners: dict[str, Plan] = {}
    for plan in plans:
        for name, info in plan.entries.items():
            other = owners.setdefault(name, plan)
            both_folders = stat.S_ISDIR(info.st_mode) and stat.S_ISDIR(other.entries[name].st_mode)
            if other.root != plan.root and not both_folders:
                raise InvalidInput(
                    f"{other.root / name} and {plan.root / name} would be the same file in the "
                    "sandbox; copy in a folder that holds both"
                )


def _records(plan: Plan, report: Report) -> Iterator[Record]:
    """Yield the file stream of a plan: its entries in order, and then what git needs in a sandbox.

    A file whose content turns out to be a secret is taken out of the plan instead.
    """
    meter = Meter(report, f"copying in {plan.root.name}")
    for name in plan.replaced:
        yield from _parent_records(plan, name)
        yield filestream.meta(filestream.REMOVE), _sandbox_path(name), b""
    for name, info in list(plan.entries.items()):
        path = f"{plan.root}/{name}"
        if stat.S_ISDIR(info.st_mode):
            yield _folder_record(name, info.st_mode, info.st_mtime_ns)
        elif stat.S_ISLNK(info.st_mode):
            yield _link_record(name, path, info.st_mtime_ns)
        elif secret_files.is_git_config(plan.root, name):
            data = _git_config_for_sandbox(plan, name)
            yield from _records_from_bytes(name, info.st_mode, info.st_mtime_ns, data)
        else:
            yield from _file_records(name, path, meter, plan)
    for prefix in plan.stand_ins:
        if prefix or not plan.earlier:
            yield from _stand_in_records(plan, prefix, meter)
    if "" in plan.repositories and ".git/index" in plan.entries and not plan.earlier:
        yield from _marked_index_records(plan, meter)
    yield from _committed_secret_records(plan)
    yield from _history_records(plan, meter)


def _parent_records(plan: Plan, name: str) -> Iterator[Record]:
    """Yield the records of the folders above a name, outermost first."""
    for parent in map(str, reversed(Path(name).parents[:-1])):
        info = plan.entries.get(parent)
        yield _folder_record(
            parent, info.st_mode if info else 0o755, info.st_mtime_ns if info else 0
        )


def _history_records(plan: Plan, meter: Meter) -> Iterator[Record]:
    """Yield the records that say where the input's repository stands, with its new commits."""
    for number, (name, content) in enumerate(history_records.files_of(plan)):
        if number == 0 and plan.scope is not None:
            # An earlier copy may have left commits there, which the sandbox has had since.
            folder = os.path.dirname(name)
            yield from _parent_records(plan, folder)
            yield filestream.meta(filestream.REMOVE), _sandbox_path(folder), b""
        yield from _parent_records(plan, name)
        if isinstance(content, bytes):
            yield from _records_from_bytes(name, 0o644, 0, content)
        else:
            yield from _file_records(name, str(content), meter, None)


def _link_record(name: str, path: str, mtime: int) -> Record:
    """Return the record that puts the link at `path` into the workspace as `name`."""
    target = os.readlink(path)
    if os.path.isabs(target):
        # The link leads into the input, but by a path that only this machine has.
        target = os.path.relpath(os.path.realpath(path), os.path.dirname(path))
    data = os.fsencode(target)
    return filestream.meta(SYMLINK, 0o777, mtime, len(data)), _sandbox_path(name), data


def _git_config_for_sandbox(plan: Plan, name: str) -> bytes:
    """Return the content that the git configuration file `name` is to have in the sandbox.

    Unless all secrets are let in, only plain settings are kept, and the plan notes if a secret may
    have been dropped. The user's settings for line endings are added.
    """
    path = plan.root / name
    data, may_have_secret = secret_files.plain_git_config(path)
    if plan.secrets is True:
        data = path.read_bytes() + b"\n"
    elif may_have_secret:
        plan.left_out["credentials and other settings"][f"in {name}"] = None
    return data + repository.comparing_settings(plan.root)


def _file_records(name: str, path: str, meter: Meter, plan: Plan | None) -> Iterator[Record]:
    """Yield the records that put the file at `path` into the workspace as `name`.

    With a `plan`, a file whose first bytes look like a secret is withheld, and nothing is yielded.
    Raises `OSError` if the file cannot be read, or shrinks meanwhile.
    """
    fd = os.open(path, os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    try:
        info = os.fstat(fd)
        blocks = filestream.blocks_of(fd, info)
        first = list(itertools.islice(blocks, 1))
        first_bytes = first[0][1] if first else b""
        if plan and plan.withhold(name, secret_files.secret_kind_by_start(name, first_bytes)):
            return
        yield _file_meta(info.st_mode, info.st_mtime_ns, info.st_size), _sandbox_path(name), b""
        end = 0
        for offset, data in itertools.chain(first, blocks):
            yield filestream.block_meta(offset), b"", data
            meter.add(len(data))
            end = offset + len(data)
        if end < info.st_size and os.fstat(fd).st_size < info.st_size:
            raise OSError(errno.EAGAIN, "it shrank while it was read", path)
    finally:
        os.close(fd)


def _stand_in_records(plan: Plan, prefix: str, meter: Meter) -> Iterator[Record]:
    """Yield the records of a made-up .git, with HEAD's history, for the work tree at a prefix."""
    work_tree = plan.root / prefix
    with tempfile.TemporaryDirectory() as scratch:
        place = Path(scratch, ".git")
        repository.make_stand_in(work_tree, place)
        repository.mark_as_unchanged(work_tree, place / "index", is_stand_in=True)
        for path in (place, *sorted(place.rglob("*"))):
            name = prefix + str(path.relative_to(scratch))
            if path.is_dir():
                yield _folder_record(name, 0o755, 0)
            else:
                yield from _file_records(name, str(path), meter, None)


def _marked_index_records(plan: Plan, meter: Meter) -> Iterator[Record]:
    """Yield the records of a second copy of the input's .git/index, which replaces the first.

    In it, the files that git in the sandbox would wrongly see as changed are marked as unchanged.
    If there are none, nothing is yielded.
    """
    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(shutil.copy(plan.root / ".git/index", scratch))
        if repository.mark_as_unchanged(plan.root, copy, is_stand_in=False):
            yield from _file_records(".git/index", str(copy), meter, None)


def _committed_secret_records(plan: Plan) -> Iterator[Record]:
    """Yield the records of each withheld secret that is committed, with its content from HEAD.

    The history has these files anyway, and tests may need them. Uncommitted edits stay out.
    """
    for prefix in plan.repositories:
        asked = [name.removeprefix(prefix) for name in plan.withheld if name.startswith(prefix)]
        for path, (mode, data) in repository.committed_files(plan.root / prefix, asked).items():
            name = prefix + path
            yield from _parent_records(plan, name)
            yield from _records_from_bytes(name, mode, 0, data)
            plan.left_out[_AS_COMMITTED][name] = None


def _sandbox_path(name: str) -> bytes:
    """Return the absolute path in the sandbox of a name in the workspace."""
    return os.fsencode(f"{WORKSPACE}/{name}")


def _folder_record(name: str, mode: int, mtime: int) -> Record:
    """Return the record of a folder in the workspace, to which its owner always has full access."""
    return filestream.meta(FOLDER, mode & 0o777 | 0o700, mtime), _sandbox_path(name), b""


def _records_from_bytes(name: str, mode: int, mtime: int, data: bytes) -> Iterator[Record]:
    """Yield the records of a file in the workspace whose content is `data`."""
    yield _file_meta(mode, mtime, len(data)), _sandbox_path(name), b""
    for offset in range(0, len(data), BLOCK_SIZE):
        yield filestream.block_meta(offset), b"", data[offset : offset + BLOCK_SIZE]


def _file_meta(mode: int, mtime: int, size: int) -> bytes:
    """Return the packed metadata of a regular file, which its owner can always read and write."""
    return filestream.meta(FILE, mode & 0o777 | 0o600, mtime, size)


def _report_count(plan: Plan, report: Report) -> None:
    """Report an input's size, and how many files it has outside .git."""
    files = (name for name, info in plan.entries.items() if not stat.S_ISDIR(info.st_mode))
    count = sum(1 for name in files if "/.git/" not in f"/{name}/")
    source = plan.root if plan.is_folder else plan.root / next(iter(plan.entries))
    size = sum(info.st_size for info in plan.entries.values() if stat.S_ISREG(info.st_mode))
    noun = "file" if count == 1 else "files"
    report(f"copied in {source}: {count:,} {noun}, {show_size(size)}")


def _report_left_out(plan: Plan, report: Report) -> None:
    """Report what stayed out of an input, in one line for each reason."""
    committed = plan.left_out.get(_AS_COMMITTED, {})
    for reason, names in plan.left_out.items():
        if names is committed:
            heading = "may hold secrets, but git's history has them, so they went in as committed"
            found = list(names)
        else:
            heading = f"left out ({reason})"
            found = [name for name in names if name not in committed]
        if not found:
            continue
        limit = _SHOWN_SECRETS if found[0] in plan.withheld else _SHOWN
        shown = ", ".join(one_line(name, 100) for name in found[:limit])
        more = f" and {len(found) - limit:,} more" if len(found) > limit else ""
        report(f"{heading}: {shown}{more}")
