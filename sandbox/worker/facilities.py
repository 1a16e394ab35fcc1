"""What all the sandboxes of one worker share."""

import contextlib
import math
import threading
import time
import urllib.request

from fumehood.sandbox.checkpoints.store import ID_PREFIX
from fumehood.sandbox.checkpoints.tree import Trees
from fumehood.sandbox.container import images
from fumehood.sandbox.container.engine import Engine
from fumehood.sandbox.container.pool import Pool
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.tenant_names import tenant_of
from fumehood.sandbox.contract.worker_config import WorkerConfig
from fumehood.sandbox.egress.gate import Egress
from fumehood.sandbox.egress.upstream import Upstream
from fumehood.sandbox.queue import fitness
from fumehood.sandbox.queue.catalog import Catalog
from fumehood.sandbox.queue.connection import Database
from fumehood.sandbox.queue.worker_ledger import WorkerLedger
from fumehood.sandbox.worker.bases.base_cache import BaseCache
from fumehood.sandbox.worker.image_listings import ImageListings
from fumehood.sandbox.worker.lease_clock import LeaseClock
from fumehood.sandbox.worker.stored_images import StoredImages
from fumehood.sandbox.worker.tenant_stores import TenantStore, TenantStores
from fumehood.sandbox.worker.worker_metrics import Metrics
from fumehood.tools.result import Failure, Json

# A store that has not answered a probe for this long makes its worker unfit.
_STORE_PATIENCE_SECONDS = 3


class Facilities:
    """The connections to Docker, Redis and the store, and all else that a worker's lanes share."""

    def __init__(self, url: str, config: WorkerConfig) -> None:
        """Connect to Docker and to the Redis at `url`, and open the checkpoint store.

        Raises `Failure`, which names the cause, if Docker or Redis is not fit for a worker.
        """
        options = config.options
        self.config = config
        self.engine = Engine(options.max_connections, options.max_tmpfs)
        self.engine.default_image = lambda: str(self._default_image()["Id"])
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
        self.stores = TenantStores(self.catalog, self.stack)
        upstream = Upstream(urllib.request.getproxies_environment())
        self.egress = Egress(options.rules, config.secrets, options.max_bytes, upstream=upstream)
        self.pool = Pool(self.engine, options.warm)
        self.bases = BaseCache(self.engine, options.max_copy, self._default_image)
        self.image_listings = ImageListings()
        self.stored_images = StoredImages(self.engine, self.ledger, self.catalog, self.trees)
        self.engine.load_stored_image = self.stored_images.load
        # The probe of the store that is under way began at this time of the monotonic clock.
        self._store_probed_at = math.inf
        self.metrics = Metrics()
        # This has the lane, the token and the id of each call that is running.
        self.running_calls: set[tuple[str, str, str]] = set()
        # Each of these names an image and a way of starting it, whose start-up files set nothing.
        self.plain_logins: set[tuple[object, ...]] = set()
        # Once this is set, running calls finish and every sandbox is parked.
        self.draining = threading.Event()
        # This is like `draining`, except that sandboxes with processes stay until they are idle.
        self.retiring = threading.Event()

    def _default_image(self) -> Json:
        """Return Docker's description of the default image, which is built first if need be."""
        image, _ = images.prepare(self.engine, Policy(), lambda _progress: None)
        return image

    def probe_store(self) -> None:
        """Ask the store a question, and wait for as long as it takes to answer."""
        self._store_probed_at = time.monotonic()
        # A store that answers with an error is reported by the calls that use it.
        with contextlib.suppress(OSError):
            self.stores.default.objects.size(ID_PREFIX)
        self._store_probed_at = math.inf

    @property
    def store_problem(self) -> str:
        """Return a message if the store does not answer, or else an empty string."""
        if time.monotonic() - self._store_probed_at < _STORE_PATIENCE_SECONDS:
            return ""
        return "The checkpoint store failed to answer its worker. Check FUMEHOOD_STORE."

    @property
    def problem(self) -> str:
        """Return why the worker cannot take a sandbox, or an empty string if it can."""
        return self.redis_problem or self.engine_problem or self.store_problem

    def store_of(self, lane: str) -> TenantStore:
        """Return the store of the tenant that a lane or a sandbox belongs to."""
        return self.stores.of(tenant_of(lane))

    def trees(self, lane: str, token: str, store_id: str | None) -> Trees:
        """Return a lane's access to its tenant's store, as `TenantStore.trees` does."""
        return self.store_of(lane).trees(lane, token, store_id)

    def check_redis(self) -> None:
        """Examine Redis's settings, which can change while it runs, and update `redis_problem`."""
        self.redis_problem = fitness.examine(self.db).problem(self.config.options.accept_data_loss)
