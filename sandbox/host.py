"""What all the sandboxes of one worker share."""

import contextlib
import threading
from collections.abc import Iterator

from fumehood.sandbox import settings
from fumehood.sandbox.checkpoints import store_failure
from fumehood.sandbox.config import WorkerConfig
from fumehood.sandbox.engine import Engine
from fumehood.sandbox.ledger import Ledger
from fumehood.sandbox.pool import Pool
from fumehood.sandbox.store import marks, new_mark, open_store
from fumehood.sandbox.telemetry import Metrics
from fumehood.tools.result import Failure


class Host:
    def __init__(self, config: WorkerConfig, ledger: Ledger, engine: Engine) -> None:
        self.config, self.ledger, self.engine = config, ledger, engine
        self.stack = ledger.stack_id()
        self.store = open_store(settings.store(), self.stack)
        self.marks: list[str] = []  # the names by which sandboxes know this store
        self.pool = Pool(engine, config.warm)
        self.metrics = Metrics()
        self.draining = threading.Event()

    def store_name(self, expected: str | None) -> str:
        """The store's name. A sandbox saved to another store is refused, not opened empty."""
        if not self.marks or (expected and expected not in self.marks):
            try:
                self.marks = marks(self.store) or ([] if expected else [new_mark(self.store)])
            except OSError as error:
                raise store_failure("opening", error) from None
        if expected and expected not in self.marks:
            raise Failure(
                "This sandbox's checkpoints are not in the worker's store. Give every worker the "
                "same FUMEHOOD_STORE."
            )
        return expected or self.marks[0]

    @contextlib.contextmanager
    def using_store(self) -> Iterator[None]:
        try:
            yield
        except Failure:
            self.marks = []  # it may have been emptied or swapped, so look again next time
            raise
