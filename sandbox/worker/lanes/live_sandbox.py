"""A sandbox that a worker holds: its policy and its container, which is started on demand."""

import abc
import collections
import functools
import threading
import time
from collections.abc import Callable
from dataclasses import replace
from typing import ClassVar, Literal, NamedTuple

from fumehood.sandbox.config import settings
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.container.connections import Serve
from fumehood.sandbox.container.engine import Container
from fumehood.sandbox.contract import records
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.egress.gate import Gate
from fumehood.sandbox.queue.replies import Claim
from fumehood.sandbox.worker.lanes.blueprint import Blueprint
from fumehood.sandbox.worker.lanes.history import Step
from fumehood.sandbox.worker.services import Services
from fumehood.tools.result import Result

Reader = Literal["tool", "exec"]  # the model and a program may share a sandbox, so both are told


class Network(NamedTuple):
    """A call's way out. With `own_port`, its programs get a proxy port that no other call has."""

    gate: Gate
    own_port: Serve | None = None


class Saved(NamedTuple):
    """A checkpoint that is in the store, and counts once it is committed."""

    step: Step
    changes: list[list[str]]


class LiveSandbox(abc.ABC):
    """One lane of a sandbox. `Workspace` keeps files, and `Stateless` keeps nothing."""

    parallel: ClassVar[int]  # calls at once

    def __init__(self, services: Services, claim: Claim, token: str) -> None:
        self.services, self.record, self.token = services, claim.record, token
        self.name = claim.record.name
        self._container: Container | None = None
        self.is_given_up = False  # its lease is over
        self._opening = threading.Lock()
        self.answered: collections.deque[tuple[str, bytes]] = collections.deque(maxlen=200)

    @functools.cached_property
    def policy(self) -> Policy:
        """Worked out on first use, so that a refusal becomes the result of the call."""
        records.check_version(self.record.version, records.VERSION, f"The sandbox {self.name}")
        config = self.services.config
        policy = config.ceiling.grant(self.record.policy, config.unlimited)
        image = policy.image or settings.get("FUMEHOOD_IMAGE")
        return self.services.engine.fit(replace(policy, image=image))

    @property
    def has_container(self) -> bool:
        """Also one that has broken."""
        return self._container is not None

    @property
    def is_open(self) -> bool:
        """Whether it has a container that works."""
        return (container := self._container) is not None and not container.session.broken

    @property
    def has_processes(self) -> bool:
        """Whether any were left running by the last task."""
        return (container := self._container) is not None and container.session.latest["background"]

    @property
    def memory(self) -> int:
        """Its use as of the last task. A guest can claim no more than its limit."""
        container = self._container
        return (
            min(container.session.latest["memory"], self.policy.memory + 2 * self.policy.room)
            if container
            else 0
        )

    def note(self, text: str) -> None:
        """Tell those who wait what the sandbox is busy with. A new note is a sign of life."""
        self.services.ledger.note(self.name, token=self.token, text=text)

    def progress(self, doing: str) -> Callable[[], None]:
        """A function to call at each step of long work. It notes that, less and less often."""
        began = time.monotonic()
        due = began + 3

        def tick() -> None:
            nonlocal due
            if (now := time.monotonic()) > due:
                due = now + min(now - began, 20)
                self.note(f"{doing} ({now - began:.0f} s)")

        return tick

    def open(self) -> Container:
        """The container, which is a new one if the old one is gone. Raises `Failure`."""
        with self._opening:
            if (container := self._container) and container.session.broken:
                self.lose(container, container.session.broken)
            elif container:
                return container
            services, plan = self.services, self._blueprint()
            container = services.pool.take(plan.policy, plan.image, plan.layout)
            try:
                self._fill(container, plan)
            except BaseException:  # a half-filled container must never be taken for the sandbox
                services.engine.destroy(container)
                raise
            self._container = container
            return container

    def lose(self, container: Container, error: Broken) -> str:
        """Drop a container that broke, and say why it did."""
        cause = self.services.engine.post_mortem(container, error)
        if self._container is container:
            self.close()
        return cause

    def close(self) -> None:
        """Drop the container, and with it all that no checkpoint holds."""
        container, self._container = self._container, None
        if container:
            self.services.engine.destroy(container)

    @abc.abstractmethod
    def _blueprint(self) -> Blueprint:
        """What its next container must be."""

    @abc.abstractmethod
    def _fill(self, container: Container, plan: Blueprint) -> None:
        """Make a new container this sandbox's."""

    @abc.abstractmethod
    def network(self) -> Network:
        """For one call."""

    @abc.abstractmethod
    def save(self, call: str, label: str) -> Saved | None:
        """Store what has changed, if anything has. Raises `Failure` or `Broken`."""

    @abc.abstractmethod
    def checkpoint_after(self, saved: Saved | None) -> int | None:
        """The number that a result carries."""

    @abc.abstractmethod
    def commit(self, call: str | None, result: Result, saved: Saved | None) -> bool:
        """Make a result and its checkpoint count, or else undo what the call did."""

    @abc.abstractmethod
    def settle(self) -> None:
        """Commit what background jobs have written. Raises `Failure`, `Broken` or `LeaseLost`."""

    @abc.abstractmethod
    def tidy(self) -> None:
        """Do what can wait until a result is out."""

    @abc.abstractmethod
    def roll_back(self) -> None:
        """Undo all that is not committed."""

    @abc.abstractmethod
    def volatile(self) -> list[str]:
        """What a new container would lack, if this one were lost now."""

    @abc.abstractmethod
    def take_news(self, reader: Reader, knows_of_processes: bool) -> list[str]:
        """What a reader has yet to hear of such losses. Each is told once."""
