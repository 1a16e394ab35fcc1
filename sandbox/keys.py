"""Every Redis key. Those that end in a colon take an id. The Lua scripts get the same names."""

_ = "fumehood:"

STACK = _ + "stack"  # hash: id (names this Redis's folder in the store), opens, forks

# Sandboxes
BOXES = _ + "boxes"  # set of names
BOX = _ + "box:"  # hash: version, kind, policy, store, head, last, token, worker, ...
POINTS = _ + "points:"  # hash: checkpoint number -> JSON
INPUTS = _ + "inputs:"  # hash: call id -> the compressed list of files that the call copied in
PENDING = _ + "pending:"  # list of unanswered call ids, in order
WAITING = _ + "waiting"  # sorted set: sandboxes with calls but no worker, by time
TRASH = _ + "trash:"  # per store, a set of objects to delete

# Calls
CALL = _ + "call:"  # hash, until answered: box, attempts, token, began
REPLY = _ + "reply:"  # stream: live output, then the one result; the caller deletes it
UNREAD = _ + "unread:"  # per sandbox, the set of calls whose reply is still there
BLOB = _ + "blob:"  # hash of numbered chunks: bulk bytes in or out

# Workers
WORKERS = _ + "workers"  # set of ids
WORKER = _ + "worker:"  # JSON that expires: the lease on all that the worker holds
HELD = _ + "held:"  # set of sandbox names
INBOX = _ + "inbox:"  # list of cancellations and revoked tokens

# RQ's own. A held sandbox has the queue QUEUE_NAME + token.
RQ_QUEUES = "rq:queues"
RQ_QUEUE = "rq:queue:"
RQ_JOB = "rq:job:"
QUEUE_NAME = "fumehood-"
OPEN_QUEUE = "fumehood-open"

# Runs
RUNS = _ + "runs"  # sorted set of ids, by time
RUN = _ + "run:"  # hash: version, status, task, agent, cancel, ...
JOURNAL = _ + "journal:"  # list of JSON events, never expires
OWNER = _ + "owner:"  # expires: the lease of the process whose token is in the run's hash
DECISIONS = _ + "decisions:"  # hash: call id -> approval or denial
QUEUED = _ + "queued"  # sorted set: runs that an orchestrator should be driving
NEWS = _ + "news:"  # pub/sub channel: live output, and word of new events
ORCHESTRATORS = _ + "orchestrators"  # sorted set of ids, by last heartbeat
MEMORY = _ + "memory:"  # hash: run id -> JSON summary
