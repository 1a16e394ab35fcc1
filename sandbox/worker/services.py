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
from fumehood.sandbox.queue.connection import Connection
from fumehood.sandbox.queue.ledger import Ledger
from fumehood.sandbox.worker.worker_metrics import Metrics
from fumehood.tools.result import Failure


class Services:
    """Raises `Failure` if Docker or Redis cannot keep the promises, and names the cause."""

    def __init__(self, url: str, config: WorkerConfig) -> None:
        self.config = config
        self.engine = Engine(config.max_connections, config.max_tmpfs)
        self.engine.default_image = lambda: images.prepare(self.engine, Policy(), str)[1].id
        self.db = Connection(url, patience=float("inf"))
        self.engine_problem = self.redis_problem = ""  # while there is one, no work is taken
        self.check_redis()
        if self.redis_problem:
            raise Failure(self.redis_problem)
        self.ledger = Ledger(self.db)
        self.catalog = Catalog(self.db)
        self.stack = self.ledger.stack_id()
        self.store = open_store(settings.store(), self.stack)
        self.store_ids = StoreIds(self.store, self.catalog)
        self._nodes = NodeCache()
        upstream = Upstream(urllib.request.getproxies_environment())
        self.egress = Egress(
            config.ceiling.rules, config.secrets, config.max_bytes, upstream=upstream
        )
        self.pool = Pool(self.engine, config.warm)
        self.metrics = Metrics()
        self.draining = threading.Event()  # calls finish, and every sandbox is parked
        self.retiring = threading.Event()  # the same, but sandboxes with processes stay until idle

    def trees(self, lane: str, token: str, store: str | None) -> Trees:
        """The store, for use under a lease. Raises `Failure` if it lacks the id that is given."""
        account = Account(self.store_ids.confirm(store), lane, token)
        return Trees(Blocks(self.store, self.catalog, account), self._nodes)

    def check_redis(self) -> None:
        """Look again, as its settings can change while it runs."""
        self.redis_problem = fitness.examine(self.db).problem(self.config.accept_data_loss)
