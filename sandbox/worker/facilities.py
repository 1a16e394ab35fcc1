"""What all the sandboxes of one worker share."""

import threading
import urllib.request

from fumehood.sandbox.checkpoints.blocks import Blocks
from fumehood.sandbox.checkpoints.store import StoreIds, open_store
from fumehood.sandbox.checkpoints.tree import NodeCache, Trees
from fumehood.sandbox.config import settings
from fumehood.sandbox.container import images
from fumehood.sandbox.container.engine import Engine
from fumehood.sandbox.container.pool import Pool
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.worker_config import WorkerConfig
from fumehood.sandbox.egress.gate import Egress
from fumehood.sandbox.egress.upstream import Upstream
from fumehood.sandbox.queue import fitness
from fumehood.sandbox.queue.catalog import Account, Catalog
from fumehood.sandbox.queue.connection import Database
from fumehood.sandbox.queue.worker_ledger import WorkerLedger
from fumehood.sandbox.worker.lease_clock import LeaseClock
from fumehood.sandbox.worker.worker_metrics import Metrics
from fumehood.tools.result import Failure


class Facilities:
    """The connections to Docker, Redis and the store, and all else that a worker's lanes share."""

    def __init__(self, url: str, config: WorkerConfig) -> None:
        """Connect to Docker and to the Redis at `url`, and open the checkpoint store.

        Raises `Failure`, which names the cause, if Docker or Redis is not fit for a worker.
        """
        options = config.options
        self.config = config
        self.engine = Engine(options.max_connections, options.max_tmpfs)
        self.engine.default_image = self._prepare_default_image
        self.db = Database(url, retry_timeout=float("inf"))
        # Each of these says what is wrong, or is "". While there is a problem, no work is taken.
        self.engine_problem = ""
        self.redis_problem = ""
        self.check_redis()
        if self.redis_problem:
            raise Failure(self.redis_problem)
        self.ledger = WorkerLedger(self.db)
        if options.lease:
            self.ledger.set_lease_seconds(options.lease)
        self.lease_clock = LeaseClock()
        self.catalog = Catalog(self.db)
        self.stack = self.ledger.stack_id()
        self.store = open_store(settings.store(), self.stack)
        self.store_ids = StoreIds(self.store, self.catalog)
        self._node_cache = NodeCache()
        upstream = Upstream(urllib.request.getproxies_environment())
        self.egress = Egress(options.rules, config.secrets, options.max_bytes, upstream=upstream)
        self.pool = Pool(self.engine, options.warm)
        self.metrics = Metrics()
        # Each of these names an image and a way of starting it, whose start-up files set nothing.
        self.plain_logins: set[tuple[object, ...]] = set()
        # Once this is set, running calls finish and every sandbox is parked.
        self.draining = threading.Event()
        # This is like `draining`, except that sandboxes with processes stay until they are idle.
        self.retiring = threading.Event()

    def _prepare_default_image(self) -> str:
        """Return the id of the default policy's image, which is made first if need be."""
        _, pin = images.prepare(self.engine, Policy(), lambda _progress: None)
        return pin.id

    def trees(self, lane: str, token: str, store_id: str | None) -> Trees:
        """Return access to the stored trees and blocks for `lane`, under the lease with `token`.

        `store_id` names the store that has the sandbox's checkpoints, or is None if it has none
        yet. Raises `Failure` if this worker's store is another one.
        """
        account = Account(self.store_ids.confirm(store_id), lane, token)
        return Trees(Blocks(self.store, self.catalog, account), self._node_cache)

    def check_redis(self) -> None:
        """Examine Redis's settings, which can change while it runs, and update `redis_problem`."""
        self.redis_problem = fitness.examine(self.db).problem(self.config.options.accept_data_loss)
