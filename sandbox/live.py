"""A sandbox on a worker: its policy, its checkpoints, and the container that caches them."""

import functools
import json
import logging
import threading
import time
from collections.abc import Callable
from dataclasses import replace

from fumehood.sandbox import images, proxy, settings
from fumehood.sandbox.channel import Broken
from fumehood.sandbox.checkpoints import Chain
from fumehood.sandbox.engine import Container
from fumehood.sandbox.gate import Gate
from fumehood.sandbox.host import Host
from fumehood.sandbox.ledger import VERSION, Point, check_version
from fumehood.sandbox.policy import Policy
from fumehood.sandbox.session import Session
from fumehood.sandbox.streams import Streams
from fumehood.tools.result import Failure, Json
from fumehood.tools.text import one_line

_RESTORE_SECONDS = 600
log = logging.getLogger("fumehood")


class LiveSandbox:
    def __init__(self, host: Host, name: str, record: dict[str, str], chain: list[bytes]) -> None:
        self.host, self.name, self._record, self._chain = host, name, record, chain
        self.kind = record["kind"]
        self.store_name = record.get("store")
        self.background = False  # processes run in the container
        self.lost_processes = record.get("background") == "1"  # and the model has yet to hear
        self.memory = 0
        self._container: Container | None = None
        self._gate: Gate | None = None
        self._opening = threading.Lock()

    # These are lazy so that a refusal becomes the result of whichever call needs them.

    @functools.cached_property
    def policy(self) -> Policy:
        check_version(self._record["version"], VERSION, f"The sandbox {self.name}")
        config = self.host.config
        policy = config.ceiling.grant(json.loads(self._record["policy"]), config.unlimited)
        image = policy.image or settings.get("FUMEHOOD_IMAGE")
        return self.host.engine.fit(replace(policy, image=image))

    @functools.cached_property
    def chain(self) -> Chain:
        points = [Point(**json.loads(point)) for point in self._chain]
        return Chain(self.host.store, points, int(self._record["last"]))

    def take_attempts(self) -> list[Json]:
        return self._gate.take_attempts() if self._gate else []

    @property
    def is_open(self) -> bool:
        return self._container is not None and not self._container.session.broken

    def open(self, progress: Callable[[str], object] = lambda _: None) -> Session:
        """The session, in a new container with the last checkpoint if the old one is gone."""
        with self._opening:
            if not self.is_open:
                self.close()
                self._start(progress)
            if not (container := self._container):
                raise Broken("it was closed")
            return container.session

    def _start(self, progress: Callable[[str], object]) -> None:
        policy, host = self.policy, self.host
        if self.chain.points:
            host.store_name(self.store_name)
        container = host.pool.take(policy, images.prepare(host.engine, policy, progress))
        self._gate = self._gate or Gate(policy.rules, host.config.egress)
        session, serve = container.session, functools.partial(proxy.serve, self._gate)
        streams = Streams(session.channel, serve, host.config.egress.max_connections)
        session.on_network, session.on_end = streams.handle, streams.abandon
        self._container = container
        try:
            if self.chain.points:
                self._restore(session)
        except BaseException:
            self.close()  # a half-restored container must never be taken for the sandbox
            raise

    def _restore(self, session: Session) -> None:
        started = time.monotonic()
        request = {"op": "restore", "depth": len(self.chain.points), "timeout": _RESTORE_SECONDS}
        try:
            with self.host.using_store():
                reply = session.run(request, stdin=self.chain.read())[0]
            problem, self.memory = reply.error, reply.memory
        except Broken as error:
            problem = f"the container ended because {error}"
        if problem:
            raise Failure(
                f"The checkpoint could not be restored with disk {self.policy.show('disk')} and "
                f"memory {self.policy.show('memory')}: {one_line(problem, 300)}."
            )
        seconds = time.monotonic() - started
        self.host.metrics.restore(seconds)
        log.info("restored", extra={"sandbox": self.name, "seconds": round(seconds, 3)})

    def close(self) -> None:
        """Drop the container, and with it all that no checkpoint holds."""
        container, self._container = self._container, None
        self.lost_processes |= self.background
        self.background, self.memory = False, 0
        if container:
            self.host.engine.destroy(container)
