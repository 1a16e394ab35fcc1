"""Stored trees beside a plain dict, and what a lying guest can make of them."""

import hashlib
import random

import pytest

from fumehood.sandbox.checkpoints import reading
from fumehood.sandbox.checkpoints.blocks import Blocks
from fumehood.sandbox.checkpoints.builder import Allowance, Builder
from fumehood.sandbox.checkpoints.state import State
from fumehood.sandbox.checkpoints.store import FolderStore
from fumehood.sandbox.checkpoints.tree import NodeCache, Trees
from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.filestream import (
    BLOCK,
    BLOCK_SIZE,
    FILE,
    FOLDER,
    GRAFT,
    REMOVE,
    meta,
)
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.protocol import Call, Survey
from fumehood.sandbox.queue.catalog import Account, Catalog
from fumehood.sandbox.queue.connection import Database
from tests.faults.ledger_machine import UNSYNCED
from tests.support.fleet import Fleet

POLICY = Policy(disk=16 * MIB)
SECRET = b"another sandbox's secret"


@pytest.fixture
def open_trees(tmp_path):
    """Gives a sandbox's view of one store, with a cache so small that nodes are read back."""
    with Fleet(tmp_path, UNSYNCED) as fleet:
        store, catalog = FolderStore(fleet.store), Catalog(Database(fleet.url))
        store.put("store-1", b"")

        def open_trees(name):
            fleet.ledger.create(name, kind="named", policy=Policy(), creator="ann")
            fleet.ledger.submit(name, [Call(Survey())])
            fleet.ledger.claim(name, worker="w", token=name)
            return Trees(Blocks(store, catalog, Account("store-1", name, name)), NodeCache(300))

        yield open_trees


def file(path, data):
    return [(meta(FILE, 0o644, 0, len(data)), path, b""), (filestream.block_meta(0), b"", data)]


def built(trees, state, records, rng, known=None):
    builder = Builder(trees, state.roots, Allowance(POLICY), {} if known is None else known)
    stream = records if isinstance(records, bytes) else b"".join(filestream.encoded(records))
    while stream:
        cut = rng.choice((1, 40, 5000, len(stream)))
        builder.feed(stream[:cut])
        stream = stream[cut:]
    state = state._replace(roots=builder.finish())
    trees.blocks.flush()
    return state


def without(files, path):
    return {p: data for p, data in files.items() if not (p + b"/").startswith(path + b"/")}


def restored(trees, old, new, files):
    """What a guest with those files would have. A folder's content is None."""
    files, current = dict(files), None
    for packed, path, data in reading.restore_records(trees, old, new, Allowance(POLICY, 100)):
        if packed[0] == REMOVE:
            files = without(files, path)
        elif packed[0] == BLOCK:
            assert hashlib.sha256(data).digest() == path
            files[current] += data
        elif path not in old.roots:
            parent = path.rpartition(b"/")[0]
            assert parent in old.roots or files[parent] is None
            files[current := path] = None if packed[0] == FOLDER else b""
    return files


@pytest.mark.parametrize("seed", range(3))
def test_any_stored_state_can_be_turned_into_any_other(open_trees, seed):
    rng, trees = random.Random(seed), open_trees("x")
    history = [(State(), {})]
    for _ in range(40):
        state, before = rng.choice(history[-3:])
        files, records = dict(before), []
        for _ in range(rng.randint(1, 4)):
            folder = rng.choice([b"/workspace", *(p for p, data in files.items() if data is None)])
            path, choice = b"%s/%d" % (folder, rng.randrange(4)), rng.random()
            files = without(files, path)
            records.append((meta(REMOVE), path, b""))
            sources = [p for p, data in before.items() if data is None]
            if choice < 0.3:
                files[path] = None
                records.append((meta(FOLDER, 0o755), path, b""))
            elif choice < 0.45 and sources and len(files) < 2000:
                source = rng.choice(sources)
                moved = before.keys() - without(before, source).keys()
                files |= {path + p[len(source) :]: before[p] for p in moved}
                records.append((meta(GRAFT), path, source))
            elif choice < 0.9:
                for name in rng.sample(range(400), rng.choice((1, 2, 300))):  # enough for shards
                    files[path := b"%s/f%d" % (folder, name)] = b"%d" % rng.randrange(50)
                    records += file(path, files[path])
        history.append((built(trees, state, records, rng), files))
        (old, had), (new, has) = rng.choice(history), history[-1]
        assert restored(trees, old, new, had) == has
        assert restored(trees, new, old, has) == had


def lie(rng, secret):
    """A record that is nearly right."""
    paths = [b"/workspace/d", b"/workspace/d/f", b"/workspace/g", b"/workspace/link/x", b"/tmp/t"]
    paths += [b"/etc/passwd", b"/workspace/../x", b"/workspace//x", b"x", b"", b"/workspace/a\0"]
    paths += [b"/workspace", b"/workspace/" + b"n" * 300, b"/workspace/d/.", secret]
    kind = rng.choice([*range(10), FILE, FILE, BLOCK, BLOCK, BLOCK])
    size = rng.choice((0, 0, 4, len(SECRET), BLOCK_SIZE + 1, 2**62, 2**64 - 1))
    packed = meta(kind, rng.choice((0o644, 0o644, 0o177777)), 0, size, rng.choice((0, 0, 7)))
    if kind == BLOCK:
        return packed, secret, rng.choice((b"", b"lies"))
    return packed, rng.choice(paths[:5] * 4 + paths), rng.choice((b"", b"lies", secret, *paths))


@pytest.mark.parametrize("seed", range(3))
def test_a_lying_guest_can_neither_read_nor_poison_another_sandbox(open_trees, seed):
    rng, theirs, ours = random.Random(seed), open_trees("victim"), open_trees("liar")
    victim = built(theirs, State(), file(b"/workspace/secret", SECRET), rng)
    hashes = [hashlib.sha256(SECRET).digest(), victim.workspace]
    start = [(meta(FOLDER), b"/workspace/d", b""), *file(b"/workspace/d/f", b"mine")]
    start.append((meta(filestream.SYMLINK, size=4), b"/workspace/link", b"/etc"))
    state, accepted = built(ours, State(), start, rng), 0
    for _ in range(1500):
        records = [lie(rng, rng.choice(hashes)) for _ in range(rng.randint(0, 2))]
        if rng.random() < 0.5:
            records.insert(0, (meta(FILE, 0o644, 0, 2 * BLOCK_SIZE), b"/workspace/g", b""))
        stream = bytearray(b"".join(filestream.encoded(records)))
        if stream and rng.random() < 0.2:
            stream[rng.randrange(len(stream))] ^= 1 << rng.randrange(8)
        try:
            after = built(ours, state, bytes(stream), rng)
        except ValueError:
            continue
        accepted += 1
        for path, data in restored(ours, State(), after, {}).items():
            assert path.startswith((b"/workspace/", b"/tmp/")) and b"\0" not in path
            assert not {b"", b".", b".."} & set(path.split(b"/")[1:])
            assert SECRET not in (data or b"")
    assert 300 < accepted < 1200
    assert restored(theirs, State(), victim, {}) == {b"/workspace/secret": SECRET}


def test_a_guest_may_name_only_blocks_that_it_has_sent(open_trees):
    rng, trees, known = random.Random(0), open_trees("x"), {}
    large, digest = meta(FILE, 0o644, 0, 2 * BLOCK_SIZE), hashlib.sha256(SECRET).digest()
    named = [(large, b"/workspace/b", b""), (filestream.block_meta(0), digest, b"")]
    built(open_trees("victim"), State(), file(b"/workspace/secret", SECRET), rng)
    with pytest.raises(ValueError, match="does not have"):
        built(trees, State(), named, rng, known)
    sent = [(large, b"/workspace/a", b""), (filestream.block_meta(0), b"", SECRET)]
    state = built(trees, built(trees, State(), sent, rng, known), named, rng, known)
    assert restored(trees, State(), state, {})[b"/workspace/b"] == SECRET


def test_a_small_tree_that_stands_for_endless_files_is_refused_when_read(open_trees):
    rng, trees, folder = random.Random(0), open_trees("x"), b"/workspace/d"
    state = built(trees, State(), [(meta(FOLDER), folder, b""), *file(folder + b"/f", b"x")], rng)
    for _ in range(40):
        doubled = [(meta(GRAFT), folder + name, folder) for name in (b"/a", b"/b")]
        state = built(trees, state, doubled, rng)
    with pytest.raises(ValueError, match="more than the sandbox's disks"):
        for _ in reading.restore_records(trees, State(), state, Allowance(POLICY)):
            pass
