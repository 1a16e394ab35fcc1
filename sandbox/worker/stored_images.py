"""Keeps in the store each image that a sandbox's system depends on, and that no registry has.

A system is saved as changes to its image, so it opens only on that very image. One that was built
here cannot be built again byte for byte, neither after a prune nor on another host.

Each stored image has a record of its own in the ledger, which stages the output of `docker save`.
"""

import hashlib
from collections.abc import Callable, Iterator

from fumehood.sandbox.checkpoints import lone_files
from fumehood.sandbox.checkpoints.tree import Trees
from fumehood.sandbox.container import images
from fumehood.sandbox.container.engine import Engine
from fumehood.sandbox.contract.records import Pin
from fumehood.sandbox.queue.catalog import Catalog
from fumehood.sandbox.queue.ledger import LeaseLost
from fumehood.sandbox.queue.worker_ledger import WorkerLedger
from fumehood.tools.result import Failure

_ID_CHARACTERS = 24


def record_name(store_id: str, image_id: str) -> str:
    """Return the name of a stored image's record. No user can give a sandbox such a name."""
    digest = hashlib.sha256(f"{store_id} {image_id}".encode()).hexdigest()
    return f"image:{digest[:_ID_CHARACTERS]}"


class StoredImages:
    """Moves images between one engine and the store. Methods raise `Failure`."""

    def __init__(
        self,
        engine: Engine,
        ledger: WorkerLedger,
        catalog: Catalog,
        open_trees: Callable[[str, str, str | None], Trees],
    ) -> None:
        """Take `open_trees`, which opens the store for a lane, a token and a store's id."""
        self._engine = engine
        self._ledger = ledger
        self._catalog = catalog
        self._open_trees = open_trees

    def keep(self, pin: Pin, tick: Callable[[], None]) -> None:
        """Put a sandbox's image into the store, unless it is there or can be pulled again."""
        can_be_pulled = pin.digest and pin.final == pin.id
        if can_be_pulled:
            return
        name = record_name(self._open_trees("", "", None).blocks.account.store, pin.final)
        if self._catalog.staged(name):
            return
        with self._catalog.locks.lock(name, tick) as token:
            if self._catalog.staged(name):
                return

            def chunks() -> Iterator[bytes]:
                """Yield the image as Docker saves it, and report progress."""
                for chunk in images.save(self._engine, pin.final):
                    tick()
                    yield chunk

            trees = self._open_trees(name, token, None)
            self._ledger.hold_image_record(name, token=token)
            try:
                with trees.blocks.uncached():
                    tree = lone_files.put(trees, chunks())
                self._catalog.stage(trees.blocks.account, tree=tree.hex())
            except LeaseLost:
                raise Failure("The image's record was removed as it was stored.") from None
            finally:
                trees.blocks.discard()
                self._ledger.release_image_record(name, token=token)

    def load(self, image_id: str, progress: images.Progress) -> bool:
        """Give the engine an image from the store, or return False if the store has no such one."""
        trees = self._open_trees("", "", None)
        staged = self._catalog.staged(record_name(trees.blocks.account.store, image_id))
        if not staged:
            return False
        progress("loading the image from the store; this happens once")
        images.load(self._engine, image_id, lone_files.read(trees, bytes.fromhex(staged[0])))
        return True
