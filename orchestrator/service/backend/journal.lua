-- This file makes every change to a run. Each op is atomic, is safe to repeat if its reply is lost,
-- and takes the arguments that journal.py or run_lease.py gives it.
--
-- A run's record has one of these statuses:
--
--   running   A process has its token. If the OWNER lease has lapsed, that process has died, and
--             the run is shown as queued if it is in QUEUED, and otherwise as crashed.
--   waiting   A call waits for approval. An orchestrator gives the run up meanwhile.
--   queued    It is in QUEUED, and waits for an orchestrator.
--   ended     The status is that of its last event: done, failed, stopped, interrupted or cancelled.
--
-- These invariants always hold:
--
--   1. Only the holder of the token appends, and only at the index that it expects.
--   2. A call's result leaves the ledger in the same step as it enters the journal.
--   3. A message is accepted only while some loop is sure to read it.

-- Return whether `a.token` is the token of the owner of the run `a.run`.
local function owns(a)
  return call('HGET', RUN .. a.run, 'token') == a.token
end

-- Return the time in microseconds as a string of digits, which keeps quick changes in order.
local function microseconds()
  local time = call('TIME')
  return time[1] .. string.format('%06d', time[2])
end

-- Put a run first among those that a user has used. `only_if` is ZADD's 'NX' to add a new run, or
-- 'XX' to move one that the user already has.
local function mark_used(run, user, only_if)
  call('ZADD', RECENT .. user, only_if, microseconds(), run)
end

-- Tell a run's followers how many events its journal has.
local function publish_length(run, length)
  call('PUBLISH', NEWS .. run, '{"after":' .. length .. '}')
end

-- Add an event to the end of a run's journal, and tell the run's followers.
local function push_event(run, event)
  local length = call('RPUSH', JOURNAL .. run, event)
  publish_length(run, length)
end

-- End a run's lease, give the run a status, and tell its followers. Only the status 'queued' leaves
-- the run to the orchestrators.
local function release(run, status)
  call('HSET', RUN .. run, 'status', status)
  call('HDEL', RUN .. run, 'token')
  call('DEL', OWNER .. run)
  if status == 'queued' then
    call('ZADD', QUEUED, 'NX', now(), run)
  else
    call('ZREM', QUEUED, run)
  end
  publish_length(run, call('LLEN', JOURNAL .. run))
end

-- Make a run that `token` owns, unless the run exists. Its journal starts with the event `first`,
-- or with `count` events of the run `source`. Return the length of a lease in milliseconds, or false
-- if the source's history is in the store.
function ops.create(a)
  if a.source and call('HEXISTS', RUN .. a.source, 'history') == 1 then return false end
  if call('HSETNX', RUN .. a.run, 'version', a.version) == 0 then return lease_length() end
  call('HSET', RUN .. a.run, 'task', a.task, 'setup', a.setup, 'created', now(),
    'status', 'running', 'token', a.token, 'creator', a.creator)
  if a.place then call('HSET', RUN .. a.run, 'place', a.place) end
  if a.is_id_chosen then call('HSET', RUN .. a.run, 'chosen', 1) end
  local is_child = a.run:find('.', 1, true)
  if not is_child then mark_used(a.run, a.creator, 'NX') end
  call('SET', OWNER .. a.run, a.token, 'PX', lease_length())
  call('ZADD', RUNS, microseconds(), a.run)
  call('ZADD', HISTORIES, microseconds(), a.run)
  if a.source then
    call('COPY', JOURNAL .. a.source, JOURNAL .. a.run)
    call('LTRIM', JOURNAL .. a.run, 0, a.count - 1)
    call('HSET', RUN .. a.run, 'source', a.source)
    local earlier_forks = call('HGET', RUN .. a.source, 'forks')
    if call('EXISTS', RUN .. a.source) == 1 then
      call('HSET', RUN .. a.source, 'forks', (earlier_forks or '') .. ' ' .. a.run)
    end
  else
    push_event(a.run, a.first)
  end
  return lease_length()
end

-- Make a run the one that a user has most recently used, if that user started it. A run from
-- before creators were recorded is adopted by the first user who goes on with it.
function ops.mark_used(a)
  local is_top_run = call('EXISTS', RUN .. a.run) == 1 and not string.find(a.run, '.', 1, true)
  local is_unclaimed = is_top_run and call('HEXISTS', RUN .. a.run, 'creator') == 0
  if is_unclaimed and call('HSETNX', RUN .. a.run, 'adopter', a.user) == 1 then
    mark_used(a.run, a.user, 'NX')
  end
  mark_used(a.run, a.user, 'XX')
end

-- Take a run's lease for `token`. Return its length in milliseconds, or 0 if the run is missing,
-- is owned, or is not queued though an orchestrator asks. Return false if its history is in the store.
-- A run is in QUEUED only while orchestrators are meant to drive it. So one that a person has
-- taken up is not picked up again, unattended, if that person's process dies.
function ops.claim(a)
  if owns(a) then return lease_length() end
  if call('EXISTS', RUN .. a.run) == 0 or is_leased(OWNER .. a.run) then return 0 end
  if call('HEXISTS', RUN .. a.run, 'history') == 1 then return false end
  if not a.as_orchestrator then
    call('HDEL', RUN .. a.run, 'cancel')
    call('ZREM', QUEUED, a.run)
  elseif not call('ZSCORE', QUEUED, a.run) then
    return 0
  end
  call('SET', OWNER .. a.run, a.token, 'PX', lease_length())
  call('HSET', RUN .. a.run, 'token', a.token, 'status', 'running')
  call('HDEL', RUN .. a.run, 'closed')
  return lease_length()
end

-- Renew a run's lease. Return 'lease_lost', 'cancelled' or 'interrupted' if its owner must stop, or
-- else false.
function ops.renew(a)
  if not owns(a) then return 'lease_lost' end
  call('SET', OWNER .. a.run, a.token, 'PX', lease_length())
  local order = call('HGET', RUN .. a.run, 'cancel')
  if order and order ~= 'interrupted' then return 'cancelled' end
  return order
end

-- Replace what a run was started with, if `token` owns the run.
function ops.set_setup(a)
  if owns(a) then call('HSET', RUN .. a.run, 'setup', a.setup) end
end

-- Journal an event at `index`, and drop the results of the `answered` calls from the ledger in the
-- same step. A status that is not active ends the lease. Return 1 if the event is in the journal,
-- or 0 if `token` does not own the run or `index` is not the journal's end.
function ops.append(a)
  if call('LINDEX', JOURNAL .. a.run, a.index) == a.event then return 1 end
  if not owns(a) or call('LLEN', JOURNAL .. a.run) ~= tonumber(a.index) then return 0 end
  push_event(a.run, a.event)
  if a.takes_mail then call('LPOP', MAIL .. a.run) end
  call('HSET', RUN .. a.run, 'totals', a.totals, 'status', a.status, 'updated', now())
  if a.status == 'waiting' then
    call('ZADD', AWAITING, 'NX', now(), a.run)
  else
    call('ZREM', AWAITING, a.run)
  end
  for _, id in ipairs(cjson.decode(a.answered)) do
    call('DEL', RESULT .. id, BLOB .. id)
    call('SREM', UNREAD .. a.run, id)
  end
  if a.is_for_webhook and setting_of(tenant_of(a.run), 'webhook') then
    call('ZADD', TIMERS, now(), table.concat({'webhook', a.run, a.index, a.status, now()}, ' '))
  end
  if a.status ~= 'running' and a.status ~= 'waiting' then
    call('HDEL', RUN .. a.run, 'cancel')
    release(a.run, a.status)
  end
  return 1
end

-- End the lease that `token` has on a run. With `queued`, leave the run to an orchestrator.
function ops.hand_over(a)
  if not owns(a) then return end
  if a.queued then
    release(a.run, 'queued')
  else
    release(a.run, 'running')
  end
end

-- End a run's lease while a call waits for approval, and return 1. Return 0, and keep the lease, if
-- the call is already decided or the run is cancelled.
function ops.pause(a)
  if not owns(a) then return 1 end
  local is_decided = call('HEXISTS', DECISIONS .. a.run, a.call) == 1
  local is_cancelled = call('HEXISTS', RUN .. a.run, 'cancel') == 1
  if is_decided or is_cancelled then return 0 end
  release(a.run, 'waiting')
  return 1
end

-- Record the first decision on a call, let its waiting run go on, and return that first decision.
-- Only an orchestrator leaves a run while it waits. One that still has a token stays its driver's.
function ops.decide(a)
  local is_first = call('HSETNX', DECISIONS .. a.run, a.call, a.decision) == 1
  local status, token = unpack(call('HMGET', RUN .. a.run, 'status', 'token'))
  if is_first and status == 'waiting' then
    if token then
      call('HSET', RUN .. a.run, 'status', 'running')
    else
      release(a.run, 'queued')
    end
  end
  return call('HGET', DECISIONS .. a.run, a.call)
end

-- Add to a run's mail, and return 'posted', 'closed' or 'full'. A message is taken only while some
-- loop is sure to read it. A note is taken for any run that exists, and waits for the next message.
function ops.post(a)
  local max_unread = 100
  if call('LPOS', MAIL .. a.run, a.mail) then return 'posted' end
  local status, closed, cancel = unpack(call('HMGET', RUN .. a.run, 'status', 'closed', 'cancel'))
  local is_owned = call('EXISTS', OWNER .. a.run) == 1
  local is_driven = is_owned or call('ZSCORE', QUEUED, a.run) or status == 'waiting'
  local will_be_read = is_driven and not closed and not cancel
  if not status or not (a.is_note or will_be_read) then return 'closed' end
  if call('LLEN', MAIL .. a.run) >= max_unread then return 'full' end
  call('RPUSH', MAIL .. a.run, a.mail)
  return 'posted'
end

-- Refuse further messages for a run that `token` owns, and return 1. With `unless_waiting`, return
-- 0 and change nothing if a message is unread.
function ops.close_mail(a)
  if not owns(a) then return 1 end
  if a.unless_waiting then
    local message_start = '{"kind": "message"'
    for _, mail in ipairs(call('LRANGE', MAIL .. a.run, 0, -1)) do
      if mail:sub(1, #message_start) == message_start then return 0 end
    end
  end
  call('HSET', RUN .. a.run, 'closed', 1)
  return 1
end

-- Return the milliseconds that the lease of a run's owner has left, or 0 if it has lapsed.
function ops.owner_time_left(a)
  return lease_left(OWNER .. a.run, lease_length()) or 0
end

-- Record a run's whole cost so far in a shared budget, and return the budget's total as a string.
-- A run's first report only sets its baseline, since what it had cost by then is in `spent_before`.
function ops.spend(a)
  local kept_seconds = 32 * 86400
  local key = a.key
  local earlier = call('HGET', key, 'run:' .. a.run) or a.cost
  -- A cost that falls is that of a new run with a removed one's id, which gives nothing back.
  local total = (call('HGET', key, 'total') or 0) + math.max(a.cost - earlier, 0)
  call('HSET', key, 'run:' .. a.run, a.cost, 'total', total)
  call('EXPIRE', key, kept_seconds)
  return tostring(total)
end

-- Order a run to stop, if it exists. Its owner hears of that when it next renews its lease.
function ops.cancel(a)
  if call('EXISTS', RUN .. a.run) == 1 then call('HSET', RUN .. a.run, 'cancel', a.order) end
end

-- Return up to `limit` queued runs of each tenant that no orchestrator drives, oldest first.
function ops.unowned(a)
  local page_size = 500
  local has_one_tenant = call('HLEN', TENANTS) == 0
  local found = {}
  local counts = {}
  for start = 0, call('ZCARD', QUEUED) - 1, page_size do
    for _, run in ipairs(call('ZRANGE', QUEUED, start, start + page_size - 1)) do
      local tenant = tenant_of(run)
      local count = counts[tenant] or 0
      if count < tonumber(a.limit) and not is_leased(OWNER .. run) then
        found[#found + 1] = run
        counts[tenant] = count + 1
      end
      if has_one_tenant and #found >= tonumber(a.limit) then return found end
    end
  end
  return found
end

-- Return the stored bytes of a run's sandbox. Format version 1 has only each checkpoint's size.
local function sandbox_bytes(run)
  local bytes, version = unpack(call('HMGET', SANDBOX .. run, 'bytes', 'version'))
  if bytes then return tonumber(bytes) end
  local total = 0
  if version == '1' then
    for _, checkpoint in ipairs(call('HVALS', CHECKPOINTS .. run)) do
      total = total + cjson.decode(checkpoint).size
    end
  end
  return total
end

-- Return the time in milliseconds at which a run or its sandbox was last used.
local function last_used(run)
  local created, updated = unpack(call('HMGET', RUN .. run, 'created', 'updated'))
  local sandbox_used = call('HGET', SANDBOX .. run, 'used')
  return math.max(sandbox_used or 0, created or 0, updated or 0)
end

-- Return what a list of runs can be filtered by: a run's status as it is shown, the start of its
-- task, its creator, its place, and its sandbox's labels.
local function outline(run)
  local status, task, creator, place =
    unpack(call('HMGET', RUN .. run, 'status', 'task', 'creator', 'place'))
  if status == 'running' and not is_leased(OWNER .. run) then
    status = call('ZSCORE', QUEUED, run) and 'queued' or 'crashed'
  end
  return {status, task, creator, place, call('HGET', SANDBOX .. run, 'labels')}
end

-- Return the outlines of some runs, whose stored ids are in `runs` with spaces between them.
function ops.outlines(a)
  local outlines = {}
  for run in string.gmatch(a.runs, '%S+') do outlines[#outlines + 1] = outline(run) end
  return outlines
end

-- Return what `fumehood ps` shows of a run: its outline, more fields of its record, whether it is
-- owned, whether it is queued, its count of events, the time of its last use, its stored bytes, and
-- its sandbox's time to live.
function ops.info(a)
  local fields = call('HMGET', RUN .. a.run, 'created', 'totals', 'source')
  -- Redis replies with 1 for true, and with nil for false.
  local is_owned = is_leased(OWNER .. a.run)
  local is_queued = call('ZSCORE', QUEUED, a.run) ~= false
  local event_count = tonumber(call('HGET', RUN .. a.run, 'length') or call('LLEN', JOURNAL .. a.run))
  local ttl = call('HGET', SANDBOX .. a.run, 'ttl')
  return {outline(a.run), fields, is_owned, is_queued, event_count, last_used(a.run),
    sandbox_bytes(a.run), ttl}
end

-- Return the orchestrators that were heard from lately, after noting one as `alive` or `gone`.
function ops.orchestrators(a)
  local max_silence_milliseconds = 5000
  if a.alive then call('ZADD', ORCHESTRATORS, now(), a.alive) end
  if a.gone then call('ZREM', ORCHESTRATORS, a.gone) end
  call('ZREMRANGEBYSCORE', ORCHESTRATORS, 0, now() - max_silence_milliseconds)
  -- A heartbeat lies in the future if the clock has gone back.
  call('ZREMRANGEBYSCORE', ORCHESTRATORS, now() + max_silence_milliseconds, '+inf')
  return call('ZRANGE', ORCHESTRATORS, 0, -1)
end
