"""Every Redis key. Those that end in a colon take an id. The Lua scripts get the same names."""

_ = "fumehood:"

STACK = _ + "stack"  # hash: id (names this Redis's folder in the store), opens, forks

# Sandboxes. Each lane has the first, the second and the fifth of these.
SANDBOXES = _ + "boxes"  # set of names
SANDBOX = _ + "box:"  # hash: version, kind, policy, store, head, last, token, worker, ...
CHECKPOINTS = _ + "points:"  # hash: number -> JSON
# hash: "tree:" and the ref of each input, "applied:" and each target; in version 1, records by call
INPUTS = _ + "inputs:"
PENDING = _ + "pending:"  # list of unanswered call ids, in order
WAITING = _ + "waiting"  # sorted set: sandboxes that wait for a container, by time

# The catalog of blocks
BLOCKS = _ + "blocks:"  # per store, a hash: SHA-256 -> its place
PACKS = _ + "packs:"  # per store, a set of names
PACK = _ + "pack:"  # hash: store, size, pins
USERS = _ + "users:"  # per pack, a set of sandboxes
USES = _ + "uses:"  # per sandbox, a hash: pack -> about how many of its bytes it uses
SPARSE = _ + "sparse:"  # per store, a set of packs whose largest user has been removed
TRASH = _ + "trash:"  # per store, a set of objects to delete
TURN = _ + "turn:"  # expires: a lock

# Calls
CALL = _ + "call:"  # hash, until answered: box, run, attempts, token, ...
RESULT = _ + "reply:"  # stream: live output, then the one result; the caller deletes it
UNREAD = _ + "unread:"  # per sandbox, the set of calls whose result is still there
BLOB = _ + "blob:"  # hash of numbered chunks: the input of a run that 0.1.0 queued
STREAM = _ + "stream:"  # pub/sub channel: one direction of a stream

# Workers
WORKERS = _ + "workers"  # set of ids
WORKER = _ + "worker:"  # JSON that expires: the heartbeat that keeps all its leases
LAPSED = _ + "lapsed"  # hash: worker -> when its heartbeat was first missed
HELD = _ + "held:"  # set of sandbox names
INBOX = _ + "inbox:"  # list of cancellations, revoked tokens and visits

# The names of RQ queues. Each lane of a sandbox has the queue CALL_QUEUE + its name.
CALL_QUEUE = "fumehood:"
OPEN_QUEUE = "fumehood-open"  # sandboxes that need a worker with room for a container
OPEN_BARE_QUEUE = "fumehood-open-containerless"  # those that any worker can take
RESTING_QUEUES = _ + "resting"  # sorted set: queues without a worker, by when to unlist them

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
RUNS = _ + "runs"  # sorted set of ids, by time
RUN = _ + "run:"  # hash: version, status, task, setup, token, cancel, ...
JOURNAL = _ + "journal:"  # list of JSON events, never expires
OWNER = _ + "owner:"  # expires: the lease of the process whose token is in the run's hash
DECISIONS = _ + "decisions:"  # hash: call id -> approval or denial
MAIL = _ + "mail:"  # list of JSON: messages that the model has yet to be given
QUEUED = _ + "queued"  # sorted set: runs that an orchestrator should be driving
NEWS = _ + "news:"  # pub/sub channel: live output, and word of new events
ORCHESTRATORS = _ + "orchestrators"  # sorted set of ids, by last heartbeat
MEMORY = _ + "memory:"  # hash: run id -> JSON summary
VECTORS = _ + "vectors-1:"  # hash: of a memory's notes, by model and text; it can be made again
