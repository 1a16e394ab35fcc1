"""Names every Redis key. The Lua scripts get the same names.

A name that ends in a colon is a prefix, which an id follows.
"""

# This name is in lower case, because every name in capitals becomes a Lua variable.
_prefix = "fumehood:"

# This hash has `id`, which names this Redis's folder in the store, the `lease` length, and the
# counts `opens` and `forks`.
STACK = _prefix + "stack"

# Sandboxes. Each lane is in SANDBOXES, and has a SANDBOX and a PENDING of its own.

# This set has the name of every sandbox and lane.
SANDBOXES = _prefix + "boxes"
# This hash is a lane's record: version, kind, policy, store, head, last, token, worker and more.
SANDBOX = _prefix + "box:"
# This hash has the JSON of each of a sandbox's checkpoints, by number.
CHECKPOINTS = _prefix + "points:"
# This hash has the field "tree:REF" for each of a sandbox's inputs, and "applied:TARGET" for each
# target. In format version 1 it has the inputs' records, by call.
INPUTS = _prefix + "inputs:"
# This list has the ids of a lane's unanswered calls, in order.
PENDING = _prefix + "pending:"
# This set has the clients that have a sandbox open. It expires.
KEPT_OPEN = _prefix + "kept-open:"
# This sorted set has the lanes that wait for a container, by time.
WAITING = _prefix + "waiting"
# This set has the users whose lanes wait.
WAITING_USERS = _prefix + "waiting-users"
# This sorted set has a user's lanes that wait, by their turn.
LINE = _prefix + "line:"
# This hash has the last turn that each client of a user was given.
TURNS = _prefix + "turns:"
# This set has a user's lanes that take a slot on some worker.
SLOTS = _prefix + "slots:"
# This sorted set has the sandboxes with a time to live, by when to look at them next.
EXPIRING = _prefix + "expiring"

# Tenants

# This hash has each tenant's settings as JSON, by its name.
TENANTS = _prefix + "tenants"
# This set has each FUMEHOOD_IMAGE that a tenant was given. Those are free to every tenant.
DEFAULT_IMAGES = _prefix + "default-images"
# This set has the names of a tenant's sandboxes.
TENANT_SANDBOXES = _prefix + "tenant-boxes:"
# This hash has the bytes of the records of `apply`, for each of a tenant's sandboxes that has many.
TENANT_APPLIED = _prefix + "tenant-applied:"
# This hash has the memory of each live lane of a tenant that has a quota on it.
TENANT_MEMORY = _prefix + "tenant-memory:"
# This hash has the id of the store of each tenant but the default one.
TENANT_STORES = _prefix + "tenant-stores"
# The keys of the memories of a tenant but the default one have this, the tenant and a colon first.
OF_TENANT = _prefix + "of:"
# This hash has what each of a tenant's runs has spent in a month. It expires.
SPENDING = _prefix + "spending:"

# The HTTP service

# This hash has each token's record as JSON, by the token's id.
TOKENS = _prefix + "tokens"
# This Redis stream is a tenant's audit log.
AUDIT = _prefix + "audit:"
# This hash has the sandboxes that end with a client's session.
SESSION = _prefix + "session:"
# This string has the time at which a session was last heard from. It expires.
SESSION_HEARD = _prefix + "session-heard:"
# This hash names the session and the request that have reserved a run's id. It expires.
RESERVER = _prefix + "reserver:"
# This string has the reply to a request with an idempotency key. It expires.
KEYED_REPLY = _prefix + "keyed:"
# This sorted set has what a server must do at some time, such as send a webhook.
TIMERS = _prefix + "timers"
# This string is there while a server runs. It expires.
SERVING = _prefix + "serving"
# This hash has the tenant of each sandbox that was made through E2B's API, by its id.
E2B_TENANTS = _prefix + "e2b-tenants"
# This hash has a tenant's records of one kind for E2B's API, as JSON by name.
E2B_RECORDS = _prefix + "e2b:"

# The catalog of blocks

# This hash has the bytes of all the packs of each store whose tenant has a quota on that.
STORE_BYTES = _prefix + "store-bytes"
# This hash has the place of each block of a store, by SHA-256.
BLOCKS = _prefix + "blocks:"
# This set has the names of a store's packs.
PACKS = _prefix + "packs:"
# This hash has a pack's store, size and count of pins.
PACK = _prefix + "pack:"
# This set has the sandboxes that use a pack.
USERS = _prefix + "users:"
# This hash has about how many bytes a sandbox uses of each pack.
USES = _prefix + "uses:"
# This set has those of a store's packs whose largest user has been removed.
SPARSE = _prefix + "sparse:"
# This set has the hashes of those of a store's blocks that were found to be corrupt.
DAMAGED = _prefix + "damaged:"
# This set has those of a store's objects that are to be deleted.
TRASH = _prefix + "trash:"
# An operator sets this key during a backup. While it exists, nothing is deleted from a store.
BACKING_UP = _prefix + "backing-up"
# This string is the token that has a lock. It expires.
LOCK = _prefix + "lock:"

# Calls

# This hash is a call's record until it is answered: box (its lane), run, attempts, token and more.
CALL = _prefix + "call:"
# This Redis stream has a call's live output, and then its one result. The caller deletes it.
RESULT = _prefix + "reply:"
# This set has those of a sandbox's calls whose result is still there.
UNREAD = _prefix + "unread:"
# This hash has the input of a run that release 0.1.0 queued, in numbered chunks.
BLOB = _prefix + "blob:"
# This pub/sub channel carries one direction of a stream.
STREAM = _prefix + "stream:"

# Workers

# This set has the workers' ids.
WORKERS = _prefix + "workers"
# This JSON is a worker's heartbeat, which keeps all its leases. It expires.
WORKER = _prefix + "worker:"
# This hash has the time at which each worker's heartbeat was first missed.
LAPSED = _prefix + "lapsed"
# This set has the names of the lanes that a worker holds.
HELD = _prefix + "held:"
# This list has a worker's notices of new calls, cancellations, revoked tokens and attachments.
INBOX = _prefix + "inbox:"

# The names of RQ queues

# Each lane has a queue for its calls, whose name is this and the lane's name.
CALL_QUEUE = "fumehood:"
# This queue has the "open" jobs of lanes that need a worker with room for a container.
OPEN_QUEUE = "fumehood-open"
# This queue has the "open" jobs of containerless lanes, which any worker can take.
OPEN_BARE_QUEUE = "fumehood-open-containerless"
# This sorted set has the queues without a worker, by when to unlist them.
RESTING_QUEUES = _prefix + "resting"

# RQ's own keys, as RQ 3 lays them out

RQ_QUEUES = "rq:queues"
RQ_QUEUE = "rq:queue:"
RQ_JOB = "rq:job:"
RQ_RESULTS = "rq:results:"
RQ_STARTED = "rq:wip:"
RQ_FINISHED = "rq:finished:"
RQ_FAILED = "rq:failed:"
RQ_CANCELED = "rq:canceled:"
RQ_EXECUTION = "rq:execution:"
RQ_EXECUTIONS = "rq:executions:"
RQ_WORKERS = "rq:workers"
RQ_WORKER = "rq:worker:"

# Runs

# This sorted set has the runs' ids, by time.
RUNS = _prefix + "runs"
# This sorted set has the runs whose last event asks for approval, by the time of that event.
AWAITING = _prefix + "awaiting"
# This string says which port of which sandbox a link of the console leads to. It expires.
PORT_LINK = _prefix + "port-link:"
# This hash is a run's record: version, status, task, setup, token, cancel and more.
RUN = _prefix + "run:"
# This sorted set has the runs that a user started, by their last use.
RECENT = _prefix + "recent:"
# This hash has what each run has spent of a shared budget. It expires.
BUDGET = _prefix + "budget:"
# This sorted set has the runs whose journals are in Redis, by the microsecond of their last use.
HISTORIES = _prefix + "histories"
# This list has a run's events as JSON, unless they have been moved to the store.
JOURNAL = _prefix + "journal:"
# This string is the lease of the process whose token is in a run's record. It expires.
OWNER = _prefix + "owner:"
# This hash has a run's approvals and denials, by call id.
DECISIONS = _prefix + "decisions:"
# This list has the messages that a run's model has yet to be given, as JSON.
MAIL = _prefix + "mail:"
# This sorted set has the runs that an orchestrator should be driving.
QUEUED = _prefix + "queued"
# This pub/sub channel carries a run's live output, and word of its new events.
NEWS = _prefix + "news:"
# This sorted set has the orchestrators' ids, by last heartbeat.
ORCHESTRATORS = _prefix + "orchestrators"
# This hash has a memory's summaries as JSON, by run id.
MEMORY = _prefix + "memory:"
# This hash has the vectors of a memory's notes, by model and text. It can be made again.
VECTORS = _prefix + "vectors-1:"
