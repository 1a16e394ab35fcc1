"""Provides the upper layers of overlays: for each, a tmpfs or a disk with the sandbox's quota.

Docker mounts such a volume only while a container uses it, and an overlay needs two folders in it
beforehand. So an unprivileged holder container has a batch of them, and makes those folders. An
overlay keeps its layer alive by itself, so a holder ends once its whole batch is in use.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import NamedTuple

from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.container import image_accounts, lockdown
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.container.docker_connection import Container
from fumehood.sandbox.container.engine import Engine
from fumehood.sandbox.container.session import STALL_SECONDS
from fumehood.sandbox.contract.layout import Layout
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.guest.messages import Program
from fumehood.tools.result import Failure, Json

_SANDBOXES_PER_HOLDER = 16
# Each layer on disk takes a while to format, so their batches are smaller.
_SANDBOXES_PER_HOLDER_ON_DISK = 4
# The next holder is started once no more than one set of layers in this many is left.
_LOW_WATER_DIVISOR = 4
_HOLDER_MEMORY = 128 * MIB
_HOLDER_DISK = 16 * MIB
_MAKE_FOLDERS = 'for layer; do mkdir -m 700 "$layer/upper" "$layer/work" || exit; done'
_EMPTY_LAYERS = 'for layer; do chmod -R u+rwx "$layer/upper"; rm -rf "$layer/upper"; done'


class LayerSet(NamedTuple):
    """The upper layers for one sandbox, one for each folder of its base."""

    holder: Container
    # The layers are at these paths in their holder, and at those on the engine.
    paths_in_holder: list[str]
    paths_on_engine: list[str]

    def empty(self) -> None:
        """Free the layers' memory after their sandbox has ended, if the holder still keeps them."""
        with contextlib.suppress(Broken):
            if not self.holder.session.broken:
                _run_script(self.holder, _EMPTY_LAYERS, self.paths_in_holder)


class UpperLayers:
    """Hands out the upper layers for one base. Each set is used once. Threads may share it."""

    def __init__(
        self, engine: Engine, image: Json, has_root: bool, quotas: list[int], is_on_disk: bool
    ) -> None:
        """Make layers with these `quotas`, in holders of `image`, which must be trusted."""
        self._engine = engine
        self._image = image
        self._policy = Policy().replace(
            root=has_root, memory=_HOLDER_MEMORY, disk=_HOLDER_DISK, cpus=1
        )
        self._quotas = quotas
        self._is_on_disk = is_on_disk
        self._batch_size = _SANDBOXES_PER_HOLDER_ON_DISK if is_on_disk else _SANDBOXES_PER_HOLDER
        self._low_water = self._batch_size // _LOW_WATER_DIVISOR
        self._lock = threading.Lock()
        # Whoever starts a holder has this lock.
        self._refill_lock = threading.Lock()
        self._free: list[LayerSet] = []
        # Each holder is kept by its id, with the number of its sets that no overlay has yet.
        self._holders: dict[str, tuple[Container, int]] = {}
        self._is_closed = False

    @contextlib.contextmanager
    def taken(self) -> Iterator[LayerSet]:
        """Yield a new set of layers, which the block is to mount. Raises `Failure`."""
        layers = self._take()
        try:
            yield layers
        finally:
            with self._lock:
                holder, unused = self._holders.pop(layers.holder.id, (layers.holder, 0))
                if unused > 1:
                    self._holders[holder.id] = (holder, unused - 1)
                else:
                    holder.session.end(Broken("it has done its work"))
                is_low = len(self._free) <= self._low_water
            if is_low and not self._refill_lock.locked():
                threading.Thread(target=self._refill_quietly, name="layers", daemon=True).start()

    def _take(self) -> LayerSet:
        """Return a free set of layers, after starting a holder if need be. Raises `Failure`."""
        while True:
            with self._lock:
                self._free = [free for free in self._free if not free.holder.session.broken]
                if self._free:
                    return self._free.pop(0)
                if self._is_closed:
                    raise Failure("The base has been freed.")
            self.refill(if_at_most=0)

    def _refill_quietly(self) -> None:
        """Start the next holder ahead of need. Whoever needs it hears of any failure."""
        with contextlib.suppress(Failure):
            self.refill(self._low_water)

    def refill(self, if_at_most: int) -> None:
        """Start a holder with new sets, if at most so many are free. Raises `Failure`."""
        with self._refill_lock:
            if len(self._free) > if_at_most or self._is_closed:
                return
            sets = self._start_holder()
            holder = sets[0].holder
            with self._lock:
                self._free += sets
                self._holders[holder.id] = (holder, len(sets))

    def _start_holder(self) -> list[LayerSet]:
        """Start a holder, and return its sets of layers. Raises `Failure`."""
        owner = image_accounts.of_sandbox(self._image, self._policy.root)
        paths_by_set = [
            [f"/layers/{number}-{folder}" for folder in range(len(self._quotas))]
            for number in range(self._batch_size)
        ]
        sizes = {
            path: quota
            for paths in paths_by_set
            for path, quota in zip(paths, self._quotas, strict=True)
        }
        if self._is_on_disk:
            holder = self._engine.start(self._policy, self._image, Layout(), further_disks=sizes)
        else:
            volumes = [lockdown.tmpfs_volume(path, size, owner) for path, size in sizes.items()]
            holder = self._engine.start(self._policy, self._image, Layout(), volumes)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self._engine.destroy, holder)
            on_engine = self._engine.volume_paths(holder, list(sizes))
            try:
                _run_script(holder, _MAKE_FOLDERS, list(sizes))
            except Broken as error:
                raise Failure(f"The holder of the layers ended, because {error}.") from None
            on_failure.pop_all()
        return [
            LayerSet(holder, paths, [on_engine[path] for path in paths]) for paths in paths_by_set
        ]

    def close(self) -> None:
        """End the holders. The layers that overlays already have stay."""
        with self._refill_lock, self._lock:
            self._is_closed = True
            self._free = []
            holders = [holder for holder, _ in self._holders.values()]
            self._holders = {}
        for holder in holders:
            self._engine.destroy(holder)


def _run_script(holder: Container, script: str, layers: list[str]) -> None:
    """Run a shell script in a holder, with the paths of some layers. Raises `Broken`."""
    task = Program(op="program", argv=["sh", "-c", script, "sh", *layers], limit=200)
    holder.session.run(task, STALL_SECONDS)
