"""Gives each tenant a store and a cache of its own, so that no hash finds another's block."""

import threading

from fumehood.sandbox.checkpoints.blocks import Blocks
from fumehood.sandbox.checkpoints.store import StoreIds, open_store
from fumehood.sandbox.checkpoints.tree import NodeCache, Trees
from fumehood.sandbox.config import settings
from fumehood.sandbox.contract.tenant_names import DEFAULT_TENANT
from fumehood.sandbox.queue.catalog import Account, Catalog

# The caches of trees are kept for this many tenants, the most recently served.
_CACHED_TENANTS = 16


class TenantStore:
    """One tenant's folder in FUMEHOOD_STORE."""

    def __init__(self, catalog: Catalog, stack: str, tenant: str) -> None:
        """Open the folder of `tenant`, for the Redis whose id is `stack`."""
        self.tenant = tenant
        folder = stack if tenant == DEFAULT_TENANT else f"{stack}-{tenant}"
        self.objects = open_store(settings.store(), folder)
        self.ids = StoreIds(self.objects, catalog)
        self.node_cache = NodeCache()
        self._catalog = catalog

    def trees(self, lane: str, token: str, store_id: str | None) -> Trees:
        """Return access to the stored trees and blocks for `lane`, under the lease with `token`.

        `store_id` names the store that has the sandbox's checkpoints, or is None if it has none
        yet. Raises `Failure` if this worker's store is another one.
        """
        account = Account(self.ids.confirm(store_id), lane, token)
        if self.tenant != DEFAULT_TENANT and not store_id:
            self._catalog.note_tenant_store(self.tenant, account.store)
        return Trees(Blocks(self.objects, self._catalog, account), self.node_cache)


class TenantStores:
    """The stores of all tenants, as one worker sees them. Threads may share it."""

    def __init__(self, catalog: Catalog, stack: str) -> None:
        self._catalog = catalog
        self._stack = stack
        self.default = TenantStore(catalog, stack, DEFAULT_TENANT)
        # The store that was last asked for comes last.
        self._others: dict[str, TenantStore] = {}
        self._lock = threading.Lock()

    def of(self, tenant: str) -> TenantStore:
        """Return a tenant's store."""
        if tenant == DEFAULT_TENANT:
            return self.default
        with self._lock:
            store = self._others.pop(tenant, None)
            self._others[tenant] = store or TenantStore(self._catalog, self._stack, tenant)
            if len(self._others) > _CACHED_TENANTS:
                del self._others[next(iter(self._others))]
            return self._others[tenant]

    def ids_by_tenant(self) -> dict[str, str]:
        """Return the id of each store that has been used, by its tenant."""
        known = self.default.ids.known
        of_default = {DEFAULT_TENANT: known[0]} if known else {}
        return of_default | self._catalog.tenant_stores()
