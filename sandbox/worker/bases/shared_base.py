"""One shared base: some saved folders, restored into a keeper container that runs no command.

The folders are volumes on a tmpfs or a loop device, so nothing of them outlives their users. Each
overlay keeps them alive by itself, so a keeper that ends takes nothing from a running sandbox.
"""

import contextlib
import os
import secrets
import time
from collections.abc import Callable
from typing import NamedTuple

from fumehood.sandbox.checkpoints.state import State
from fumehood.sandbox.checkpoints.tree import Trees
from fumehood.sandbox.container import image_accounts, lockdown
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.container.docker_connection import Container
from fumehood.sandbox.container.engine import Engine
from fumehood.sandbox.container.image_accounts import ImageAccount
from fumehood.sandbox.container.pool import Recipe, plain_recipe
from fumehood.sandbox.contract import filestream
from fumehood.sandbox.contract.layout import Layout
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.worker.bases.upper_layers import UpperLayers
from fumehood.sandbox.worker.lanes.mirror import Mirror, Tick, adopt_index, describe_index
from fumehood.tools.result import Failure, Json

# A guest finds its upper layers below this folder, which is no part of any checkpoint.
_UPPER_LAYERS = "/dev/.layers"
# The top folder of a base and of a new overlay has this meta, until a restore gives it its own.
_ROOT_META = filestream.meta(filestream.FOLDER, 0o700)


class BaseKind(NamedTuple):
    """All that sandboxes must have in common to share a base, other than their files."""

    tenant: str
    account: ImageAccount
    layout: Layout
    disk: int


class SharedBase:
    """A base, and the maker of containers that have overlays on it. Threads may share it."""

    def __init__(
        self,
        engine: Engine,
        trusted_image: Json,
        kind: BaseKind,
        refs: dict[bytes, bytes],
        trees: Callable[[], Trees],
        tick: Tick,
    ) -> None:
        """Restore the trees `refs`, each at its path, in a new keeper. Raises `Failure`."""
        self.name = f"base-{secrets.token_hex(4)}"
        self.kind = kind
        self.refs = refs
        self.used_at = time.monotonic()
        # The containers with these ids have overlays on the base, and so keep it in memory.
        self.users: set[str] = set()
        self._engine = engine
        self._paths = [os.fsdecode(path) for path in refs]
        has_root = kind.account == image_accounts.ROOT
        image = trusted_image | {image_accounts.ACCOUNT_KEY: kind.account}
        quotas = [kind.layout.sizes(kind.disk)[path] for path in self._paths]
        policy = engine.fit(Policy().replace(root=has_root, disk=kind.disk), is_memory_default=True)
        is_on_disk = engine.wants_disk(policy)
        volumes = []
        # On a loop device, every saved folder of the keeper is a volume as it is.
        if not is_on_disk:
            for path, quota in zip(self._paths, quotas, strict=True):
                volumes.append(lockdown.tmpfs_volume(path, quota, kind.account))
        self._keeper = engine.start(policy, image, kind.layout, volumes)
        self._keeper.session.watch_budget = None
        self._layers = UpperLayers(engine, image, has_root, quotas, is_on_disk)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(self.close)
            self._paths_on_engine = engine.volume_paths(self._keeper, self._paths)
            self._folders = self._fill(policy, trees, tick)
            on_failure.pop_all()

    def _fill(self, policy: Policy, trees: Callable[[], Trees], tick: Tick) -> bytes:
        """Write the files into the keeper, and return its description of them. Raises `Failure`."""
        empty = State.empty(self.kind.layout)
        session = self._keeper.session
        try:
            if problem := Mirror(session, policy, trees, empty).push(self.laid_into(empty), tick):
                raise Failure(f"The base could not be filled: {problem}.")
            return describe_index(session, self._paths, tick)
        except Broken as error:
            raise Failure(f"The keeper of the base ended, because {error}.") from None

    def laid_into(self, empty: State) -> State:
        """Return an `empty` state with the files of this base, as a new overlay on it has them."""
        roots = {path: _ROOT_META + ref for path, ref in self.refs.items()}
        return empty._replace(roots=empty.roots | roots)

    @property
    def is_usable(self) -> bool:
        """Return whether new overlays can still be made, which takes a living keeper."""
        return not self._keeper.session.broken

    @property
    def size(self) -> int:
        """Return how much of the engine's memory the base takes."""
        return self._keeper.session.last_task_end["memory"]

    def recipe(self, policy: Policy, image: Json) -> Recipe:
        """Return the recipe for a sandbox's container that has overlays on this base."""
        plain = plain_recipe(self._engine, policy, image, self.kind.layout)
        return Recipe((plain.shape, self.name), lambda: self._start(policy, image))

    def _start(self, policy: Policy, image: Json) -> Container:
        """Start a container with overlays on this base. Raises `Failure`."""
        self.used_at = time.monotonic()
        uppers = [f"{_UPPER_LAYERS}/{number}" for number in range(len(self._paths))]
        with self._layers.taken() as layers:
            volumes = []
            for path, layer, upper in zip(self._paths, layers.paths_on_engine, uppers, strict=True):
                volumes += lockdown.overlay_volumes(path, self._paths_on_engine[path], layer, upper)
            container = self._engine.start(policy, image, self.kind.layout, volumes)

        def release() -> None:
            """Note that the container has gone, and free its layers."""
            if container.id in self.users:
                self.users.discard(container.id)
                self.used_at = time.monotonic()
                layers.empty()

        self.users.add(container.id)
        container.on_destroyed = release
        try:
            problem = adopt_index(container.session, uppers, self._folders, lambda: None)
        except Broken as error:
            problem = str(error)
        if problem:
            self._engine.destroy(container)
            raise Failure(f"The sandbox cannot share its files, because {problem}.")
        return container

    def close(self) -> None:
        """End the keeper and the holders. The memory is free once the last overlay has gone."""
        self._layers.close()
        self._engine.destroy(self._keeper)
