-- Every change to a sandbox or a call. Each op is atomic, and takes the arguments of the method
-- of the same name in ledger.py. All but `take` are safe to repeat if their reply is lost.

local DAY = 86400
local LEASE, GRACE = 4000, 1500  -- milliseconds
local LANES = {'', '/side', '/bare'}

local function queue_of(name) return CALL_QUEUE .. name end
local function owns(name, token) return call('HGET', SANDBOX .. name, 'token') == token end
local function is_bare(name) return name:sub(-5) == '/bare' end
local function open_job(name) return is_bare(name) and OPEN_BARE_QUEUE or OPEN_QUEUE, 'open-' .. redis.sha1hex(name) end

local function tell(worker, what, token, id)
  if call('EXISTS', WORKER .. worker) == 1 then call('RPUSH', INBOX .. worker, cjson.encode({what, token, id or ''})) end
end

-- A sandbox without a worker has an "open" job exactly while it has unanswered calls.
local function sync_open_job(name)
  local queue, id = open_job(name)
  if call('EXISTS', PENDING .. name) == 0 or call('HEXISTS', SANDBOX .. name, 'token') == 1 then
    call('ZREM', WAITING, name)
    if call('HGET', RQ_JOB .. id, 'status') == 'queued' then rq.delete(queue, id) end
  elseif not call('LPOS', RQ_QUEUE .. queue, id) then
    if not is_bare(name) then call('ZADD', WAITING, 'NX', now(), name) end
    rq.enqueue(queue, id, 'open_sandbox', cjson.encode(name), 'open ' .. name, -1)
  end
end

-- The only place where a call gets its result. It ends the call, so the first result wins.
local function finish(name, id, result, failure)
  call('XADD', RESULT .. id, '*', 'result', result)
  call('SADD', UNREAD .. name:match('[^/]*'), id)
  if call('HGET', CALL .. id, 'durable') ~= '1' then  -- a run's call keeps it until it is journaled
    call('EXPIRE', RESULT .. id, DAY)
  end
  call('DEL', CALL .. id)
  call('LREM', PENDING .. name, 1, id)
  rq.finish(queue_of(name), id, 'run_call', failure)
  if call('HEXISTS', SANDBOX .. name, 'token') == 0 then
    rq.rest(queue_of(name))
    sync_open_job(name)
  end
end

-- A call whose job was cancelled or deleted with RQ's own tools ends as cancelled.
local function withdraw(name, id)
  local status = call('HGET', RQ_JOB .. id, 'status')
  if status and status ~= 'canceled' then return false end
  local error = {code = 'cancelled', message = "The call's job was cancelled or deleted in RQ."}
  finish(name, id, cjson.encode({content = error.message, error = error}), '')
  if not status then rq.delete(queue_of(name), id) end
  return true
end

-- Queue the unanswered calls afresh and in order, less those in the set `running`.
local function requeue(name, running)
  call('DEL', RQ_QUEUE .. queue_of(name))
  for _, id in ipairs(call('LRANGE', PENDING .. name, 0, -1)) do
    if not running[id] and not withdraw(name, id) then rq.requeue(queue_of(name), id) end
  end
end

local function end_lease(name)
  local worker = call('HGET', SANDBOX .. name, 'worker')
  if worker then
    call('SREM', HELD .. worker, name)
    call('HDEL', SANDBOX .. name, 'token', 'worker', 'note', 'saving')
    rq.listen(worker, queue_of(name), false)
    rq.rest(queue_of(name))
    requeue(name, {})
  end
  sync_open_job(name)
end

local function revoke(name)
  local token, worker = unpack(call('HMGET', SANDBOX .. name, 'token', 'worker'))
  if token then tell(worker, 'revoke', token) end
  end_lease(name)
end

-- A missed heartbeat gets a moment's grace, because an outage of Redis or a jump of its clock
-- expires them all at once.
local function is_dead(worker)
  local left = call('PTTL', WORKER .. worker)
  if left > LEASE then call('PEXPIRE', WORKER .. worker, LEASE) end  -- the clock went back
  if left ~= -2 then return false end
  local since = tonumber(call('HGET', LAPSED, worker))
  if not since or since > now() then call('HSET', LAPSED, worker, now()) return false end
  return now() - since >= GRACE
end

-- In version 1 each checkpoint was an object. Those that a fork may share are left to gc.
local function discard_deltas(name)
  local version, store, shared = unpack(call('HMGET', SANDBOX .. name, 'version', 'store', 'shared'))
  for _, checkpoint in ipairs(version == '1' and not shared and call('HVALS', CHECKPOINTS .. name) or {}) do
    call('SADD', TRASH .. store, cjson.decode(checkpoint).object)
  end
end

local function create(name, version, kind, policy, nonce)
  if call('HSETNX', SANDBOX .. name, 'version', version) == 1 then
    call('HSET', SANDBOX .. name, 'kind', kind, 'policy', policy, 'head', 0, 'last', 0, 'used', now(), 'nonce', nonce)
    call('SADD', SANDBOXES, name)
  end
end

local function grant(name, worker, token)
  call('HSET', SANDBOX .. name, 'token', token, 'worker', worker, 'used', now())
  call('SADD', HELD .. worker, name)
  call('SADD', WORKERS, worker)
  call('ZREM', WAITING, name)
  call('ZREM', RESTING_QUEUES, queue_of(name))
  rq.listen(worker, queue_of(name), true)
end

local function forget(read)
  for name, id in (read or ''):gmatch('(%S+) (%S+)') do
    call('DEL', RESULT .. id)
    call('SREM', UNREAD .. name, id)
  end
end

local function begin(name, token, id)
  local target, by, sent, attempts = unpack(call('HMGET', CALL .. id, 'box', 'token', 'sent', 'attempts'))
  if target ~= name then return false end
  attempts = (attempts or 0) + (by == token and 0 or 1)
  call('HSET', CALL .. id, 'token', token, 'attempts', attempts)
  call('HDEL', SANDBOX .. name, 'opens')
  return {attempts, math.max(now() - sent, 0), sent}
end

-- For callers ------------------------------------------------------------------------------------

function ops.create(a)
  create(a.sandbox, a.version, a.kind, a.policy, a.nonce)
  return call('HGETALL', SANDBOX .. a.sandbox)
end

function ops.set_policy(a)
  for _, lane in ipairs(LANES) do
    if call('EXISTS', SANDBOX .. a.sandbox .. lane) == 1 then
      call('HSET', SANDBOX .. a.sandbox .. lane, 'policy', a.policy)
      revoke(a.sandbox .. lane)
    end
  end
end

function ops.set_applied(a)
  if call('EXISTS', SANDBOX .. a.sandbox) == 1 then call('HSET', INPUTS .. a.sandbox, a.field, a.record) end
end

function ops.set_head(a)
  if call('HEXISTS', SANDBOX .. a.sandbox, 'token') + call('EXISTS', PENDING .. a.sandbox) > 0 then return 0 end
  if call('EXISTS', SANDBOX .. a.sandbox) == 1 then call('HSET', SANDBOX .. a.sandbox, 'head', a.checkpoint) end
  return 1
end

-- `nonce` tells a repeat of this very fork from another sandbox of that name.
function ops.fork(a)
  if call('HGET', SANDBOX .. a.sandbox, 'nonce') == a.nonce then return 'forked' end
  if call('EXISTS', SANDBOX .. a.sandbox, RUN .. a.sandbox) > 0 then return 'taken' end
  if call('EXISTS', SANDBOX .. a.source) == 0 then return 'removed' end
  if a.checkpoint and a.checkpoint ~= '0' and call('HEXISTS', CHECKPOINTS .. a.source, a.checkpoint) == 0 then return 'unknown' end
  call('HSET', SANDBOX .. a.source, 'shared', 1)
  for _, prefix in ipairs({SANDBOX, CHECKPOINTS, INPUTS}) do call('COPY', prefix .. a.source, prefix .. a.sandbox) end
  call('HDEL', SANDBOX .. a.sandbox, 'token', 'worker', 'note', 'opens', 'committed', 'saving', 'bytes')
  for _, pack in ipairs(call('HKEYS', USES .. a.source)) do pin(a.sandbox, pack, share_of(a.source, pack)) end
  call('HSET', SANDBOX .. a.sandbox, 'kind', a.kind, 'used', now(), 'nonce', a.nonce)
  if a.checkpoint then call('HSET', SANDBOX .. a.sandbox, 'head', a.checkpoint) end
  if a.policy then call('HSET', SANDBOX .. a.sandbox, 'policy', a.policy) end
  call('SADD', SANDBOXES, a.sandbox)
  call('HINCRBY', STACK, 'forks', 1)
  return 'forked'
end

function ops.remove(a)
  for _, id in ipairs(call('SMEMBERS', UNREAD .. a.sandbox)) do call('DEL', RESULT .. id, BLOB .. id) end
  for _, lane in ipairs(LANES) do
    local name = a.sandbox .. lane
    for _, id in ipairs(call('LRANGE', PENDING .. name, 0, -1)) do
      finish(name, id, a.result, a.failure)
      call('DEL', BLOB .. id)
      call('EXPIRE', RESULT .. id, 10)  -- for a caller that still waits
    end
    revoke(name)
    discard_deltas(name)
    unpin_all(name)
    call('DEL', SANDBOX .. name, CHECKPOINTS .. name, INPUTS .. name)
    call('SREM', SANDBOXES, name)
    rq.delete(open_job(name))
    rq.drop_queue(queue_of(name))
  end
  call('DEL', UNREAD .. a.sandbox)
end

function ops.forget(a) forget(a.read) end

-- `owner` fences a run's calls: a deposed orchestrator must not send an old call again.
function ops.submit(a)
  if a.owner and call('HGET', RUN .. a.sandbox, 'token') ~= a.owner then return 'deposed' end
  local version, policy = unpack(call('HMGET', SANDBOX .. a.sandbox, 'version', 'policy'))
  forget(a.read)
  if not version then return 'removed' end
  for index, new in ipairs(cjson.decode(a.calls)) do
    local name = a.sandbox .. new.suffix
    if new.suffix ~= '' then create(name, version, new.suffix:sub(2), policy, new.id) end
    if call('EXISTS', CALL .. new.id, RESULT .. new.id) == 0 then
      call('HSET', CALL .. new.id, 'box', name, 'run', new.run, 'durable', a.durable or 0, 'sent', now(),
        'timeout', new.timeout)
      call('RPUSH', PENDING .. name, new.id)
      rq.enqueue(queue_of(name), new.id, 'run_call', a['request' .. index], new.description, new.timeout)
      if call('HEXISTS', SANDBOX .. name, 'token') == 0 then sync_open_job(name) end
    end
  end
  return 'queued'
end

function ops.unanswered(a)
  local found = {}
  for _, lane in ipairs(LANES) do
    for _, id in ipairs(call('LRANGE', PENDING .. a.run .. lane, 0, -1)) do
      local run, durable = unpack(call('HMGET', CALL .. id, 'run', 'durable'))
      if run == a.run or durable == '1' then found[#found + 1] = id end
    end
  end
  return found
end

function ops.poll(a)
  local name, by, attempts = unpack(call('HMGET', CALL .. a.call, 'box', 'token', 'attempts'))
  if not name then return cjson.encode({state = call('EXISTS', RESULT .. a.call) == 1 and 'answered' or 'gone'}) end
  local worker = call('HGET', SANDBOX .. name, 'worker')
  if not worker or is_dead(worker) then end_lease(name) end
  if call('EXISTS', CALL .. a.call) == 0 or withdraw(name, a.call) then return cjson.encode({state = 'answered'}) end
  local token, note, policy = unpack(call('HMGET', SANDBOX .. name, 'token', 'note', 'policy'))
  local found = {state = token and 'opening' or 'unowned', note = note or '', workers = 0,
    may_have_acted = attempts and next(cjson.decode(policy).allow or {}) ~= nil}
  -- The call that this one depends on: itself if it runs, or else the first in line.
  local current = token and by == token and a.call or call('LINDEX', PENDING .. name, 0)
  local runner, timeout = unpack(call('HMGET', CALL .. current, 'token', 'timeout'))
  if token and runner == token then
    found.state, found.current, found.token, found.timeout = 'running', current, token, tonumber(timeout)
  end
  for _, id in ipairs(call('SMEMBERS', WORKERS)) do
    local state = cjson.decode(call('GET', WORKER .. id) or '{}')
    if (state.problem or '') ~= '' then
      found.problem = state.problem
    elseif state.draining then
      found.draining = true
    elseif state.id then
      found.workers = found.workers + 1
    end
  end
  return cjson.encode(found)
end

function ops.knock(a)
  local token, worker = unpack(call('HMGET', SANDBOX .. a.sandbox, 'token', 'worker'))
  if not token then return 0 end
  if a.writes then call('HSET', SANDBOX .. a.sandbox, 'background', 1) end
  tell(worker, a.what, token, a.visit)
  return 1
end

function ops.answer(a)
  local name, by = unpack(call('HMGET', CALL .. a.call, 'box', 'token'))
  if not name then return end
  local is_running = by and owns(name, by)
  if is_running then
    tell(call('HGET', SANDBOX .. name, 'worker'), 'cancel', by, a.call)
    if not a.force then return end
  end
  finish(name, a.call, a.result, a.failure)
  -- What the call did must not reach a checkpoint, and its worker may be stuck.
  if is_running and not name:find('/') then revoke(name) end
end

-- For workers ------------------------------------------------------------------------------------

function ops.beat(a)
  call('HSETNX', STACK, 'id', a.stack)
  call('SET', WORKER .. a.worker, a.state, 'PX', LEASE)
  call('SADD', WORKERS, a.worker)
  call('HDEL', LAPSED, a.worker)
  rq.beat(a.worker, a.identity, LEASE)
end

function ops.leave(a)
  for _, name in ipairs(call('SMEMBERS', HELD .. a.worker)) do end_lease(name) end
  call('DEL', WORKER .. a.worker, INBOX .. a.worker)
  call('SREM', WORKERS, a.worker)
  call('HDEL', LAPSED, a.worker)
  rq.bury(a.worker)
end

function ops.decline(a) sync_open_job(a.sandbox) end

function ops.discard_job(a) rq.delete(a.queue, a.job) end

function ops.claim(a)
  local name = a.sandbox
  if not owns(name, a.token) then
    if call('EXISTS', PENDING .. name) == 0 or call('HEXISTS', SANDBOX .. name, 'token') == 1 then
      sync_open_job(name)
      return false
    end
    grant(name, a.worker, a.token)
    call('HSETNX', SANDBOX .. name, 'nonce', a.token)
    call('HINCRBY', SANDBOX .. name, 'leases', 1)
    call('HINCRBY', SANDBOX .. name, 'opens', 1)
    call('HINCRBY', STACK, 'opens', 1)
    requeue(name, {})
    local queue, id = open_job(name)
    call('LREM', RQ_QUEUE .. queue, 0, id)
    call('LREM', RQ_QUEUE .. queue .. ':intermediate', 0, id)
    rq.start(queue, id, a.worker, a.token)
    rq.finish(queue, id, 'open_sandbox')
  end
  return {call('HGETALL', SANDBOX .. name), call('HGET', CHECKPOINTS .. name, call('HGET', SANDBOX .. name, 'head'))}
end

function ops.take(a)
  local token, worker = unpack(call('HMGET', SANDBOX .. a.sandbox, 'token', 'worker'))
  if token ~= a.token then return false end
  local queue = queue_of(a.sandbox)
  local id = call('LPOP', RQ_QUEUE .. queue)
  if not id then return {} end
  local target, data = call('HGET', CALL .. id, 'box'), call('HGET', RQ_JOB .. id, 'data')
  if target ~= a.sandbox or not data then  -- put there by hand, or a failed call sent again
    if not target then rq.delete(queue, id) end
    return {}
  end
  rq.start(queue, id, worker, token)
  return {id, data, a.begin and begin(a.sandbox, token, id)}
end

function ops.resync(a)
  if not owns(a.sandbox, a.token) then
    -- A Redis that has counted fewer leases than this one was restored from before it began.
    local nonce, leases = unpack(call('HMGET', SANDBOX .. a.sandbox, 'nonce', 'leases'))
    if nonce ~= a.identity or tonumber(leases or 0) >= tonumber(a.leases) then return 0 end
    revoke(a.sandbox)
    grant(a.sandbox, a.worker, a.token)
    call('HSET', SANDBOX .. a.sandbox, 'leases', a.leases)
    sync_open_job(a.sandbox)
  end
  requeue(a.sandbox, cjson.decode(a.running))
  return 1
end

function ops.note(a)
  if owns(a.sandbox, a.token) then call('HSET', SANDBOX .. a.sandbox, 'note', a.text) end
end

function ops.begin(a) return owns(a.sandbox, a.token) and begin(a.sandbox, a.token, a.call) end

function ops.show(a)
  if call('HGET', CALL .. a.call, 'token') == a.token then
    call('XADD', RESULT .. a.call, 'MAXLEN', '~', 200, '*', 'stream', a.stream, 'offset', a.offset, 'data', a.data)
  end
end

function ops.attach(a)
  if call('HGET', CALL .. a.call, 'token') == a.token then call('XADD', RESULT .. a.call, '*', 'attach', a.token) end
end

function ops.migrate(a)
  if not owns(a.sandbox, a.token) then return 0 end
  for _, checkpoint in ipairs(cjson.decode(a.checkpoints)) do
    call('HSET', CHECKPOINTS .. a.sandbox, checkpoint[1], checkpoint[2])
  end
  for _, id in ipairs(cjson.decode(a.inputs)) do call('HDEL', INPUTS .. a.sandbox, id) end
  call('HSET', SANDBOX .. a.sandbox, 'version', a.version)
  if a.store then call('HSET', SANDBOX .. a.sandbox, 'store', a.store) end
  return 1
end

-- The commit: the checkpoint and the result together, and only under the sandbox's lease.
function ops.commit(a)
  local name = a.sandbox
  local token, committed, head, last = unpack(call('HMGET', SANDBOX .. name, 'token', 'committed', 'head', 'last'))
  if token ~= a.token then return 'refused' end
  if committed == a.nonce then return 'committed' end
  if a.call and call('HGET', CALL .. a.call, 'token') ~= a.token then return 'refused' end  -- it has a result
  if a.after and a.after ~= head .. ' ' .. last then return 'behind' end
  call('HSET', SANDBOX .. name, 'committed', a.nonce, 'background', a.had_processes or 0, 'news', a.news, 'used', now())
  call('HDEL', SANDBOX .. name, 'opens', 'note', 'saving')
  if a.checkpoint then call('HSET', CHECKPOINTS .. name, a.head, a.checkpoint) end
  if a.head then call('HSET', SANDBOX .. name, 'head', a.head, 'last', a.last) end
  for number in (a.drops or ''):gmatch('%d+') do call('HDEL', CHECKPOINTS .. name, number) end
  if a.call then finish(name, a.call, a.result, a.failure) end
  return 'committed'
end

function ops.leases_of(a)
  local found = {}
  for _, name in ipairs(call('SMEMBERS', HELD .. a.worker)) do
    found[#found + 1] = {name, call('HGET', SANDBOX .. name, 'token') or ''}
  end
  return found
end

function ops.release(a)
  if owns(a.sandbox, a.token) then end_lease(a.sandbox) end
end

function ops.sweep()
  for _, worker in ipairs(call('SMEMBERS', WORKERS)) do
    if is_dead(worker) then ops.leave({worker = worker}) end
  end
  -- An "open" job may have died with the worker that had taken it.
  for _, name in ipairs(call('ZRANGE', WAITING, 0, 99)) do sync_open_job(name) end
  for _, queue in ipairs(call('ZRANGEBYSCORE', RESTING_QUEUES, 0, now(), 'LIMIT', 0, 100)) do
    if call('EXISTS', RQ_QUEUE .. queue) == 0 then rq.drop_queue(queue) else rq.rest(queue) end
  end
end

-- Looks at one page of the runs, oldest first. Returns where the next starts, and those removed.
function ops.expire_runs(a)
  local long_ago, removed = now() - a.age * 1000, {}
  local page = call('ZRANGEBYSCORE', RUNS, 0, string.format('%.0f', long_ago * 1000), 'LIMIT', a.start, 50)
  for _, run in ipairs(page) do
    local status, token, updated = unpack(call('HMGET', RUN .. run, 'status', 'token', 'updated'))
    local used, lease = unpack(call('HMGET', SANDBOX .. run, 'used', 'token'))
    local is_active = token or lease or status == 'queued' or status == 'running' or status == 'waiting'
    if not is_active and math.max(tonumber(updated or 0), tonumber(used or 0)) < long_ago then
      ops.remove({sandbox = run, result = a.result, failure = a.failure})
      call('DEL', RUN .. run, JOURNAL .. run, DECISIONS .. run, MAIL .. run)
      call('ZREM', RUNS, run)
      removed[#removed + 1] = run
    end
  end
  return {#page == 50 and a.start + 50 - #removed or -1, removed}
end

function ops.waiting()
  local oldest = call('ZRANGE', WAITING, 0, 0, 'WITHSCORES')[2]
  return {call('ZCARD', WAITING), oldest and math.max(now() - oldest, 0) or 0}
end
