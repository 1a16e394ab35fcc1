-- These are the callers' steps of the ledger. ledger.lua has its states and invariants.

-- Count a new sandbox among its tenant's and return true, or return false if that has its quota.
local function count_for_tenant(sandbox)
  local tenant = tenant_of(sandbox)
  local quota = setting_of(tenant, 'max_sandboxes')
  if quota and call('SCARD', TENANT_SANDBOXES .. tenant) >= quota then return false end
  call('SADD', TENANT_SANDBOXES .. tenant, sandbox)
  return true
end

-- Make a sandbox unless it exists, and return the fields of its record, or false if it is over quota.
function ops.create(a)
  if call('EXISTS', SANDBOX .. a.sandbox) == 0 then
    if not (a.is_exempt or count_for_tenant(a.sandbox)) then return false end
    create_lane(a.sandbox, a.version, a.kind, a.policy, a.nonce, a.creator, a.client)
  end
  return call('HGETALL', SANDBOX .. a.sandbox)
end

-- Change the policy of each of a sandbox's lanes, and revoke their leases.
function ops.set_policy(a)
  for _, suffix in ipairs(LANES) do
    local lane = a.sandbox .. suffix
    if call('EXISTS', SANDBOX .. lane) == 1 then
      call('HSET', SANDBOX .. lane, 'policy', a.policy)
      revoke(lane)
    end
  end
end

-- Have a sandbox expire once it has gone unused for its time to live, if it has one.
local function schedule_expiry(sandbox)
  local ttl = call('HGET', SANDBOX .. sandbox, 'ttl')
  if ttl then call('ZADD', EXPIRING, now() + ttl, sandbox) end
end

-- Count a sandbox as used for its time to live, though nothing happens in its workspace.
local function touch(sandbox) call('HSET', SANDBOX .. sandbox, 'touched', now()) end

-- Replace a sandbox's labels, and its time to live in milliseconds, unless the sandbox is gone.
function ops.set_keeping(a)
  if call('EXISTS', SANDBOX .. a.sandbox) == 0 then return end
  call('HSET', SANDBOX .. a.sandbox, 'labels', a.labels, 'used', now())
  call('HDEL', SANDBOX .. a.sandbox, 'ttl')
  if a.ttl then call('HSET', SANDBOX .. a.sandbox, 'ttl', a.ttl) end
  local token, worker = unpack(call('HMGET', SANDBOX .. a.sandbox, 'token', 'worker'))
  if worker then notify_worker(worker, 'ttl', token) end
  schedule_expiry(a.sandbox)
end

-- Keep a sandbox from being parked for idleness before a time, unless the sandbox is gone.
function ops.keep_awake(a)
  if call('EXISTS', SANDBOX .. a.sandbox) == 0 then return end
  call('HSET', SANDBOX .. a.sandbox, 'awake_until', a.time)
  local token, worker = unpack(call('HMGET', SANDBOX .. a.sandbox, 'token', 'worker'))
  if worker then notify_worker(worker, 'ttl', token) end
end

-- Leave a sandbox to one worker for as long as that lives, unless the sandbox is gone.
function ops.assign(a)
  if call('EXISTS', SANDBOX .. a.sandbox) == 1 then call('HSET', SANDBOX .. a.sandbox, 'assignee', a.worker) end
end

-- Count the records of `apply` that `source` has, and so many more bytes, as a sandbox's. Return
-- whether its tenant has room for them. Small ones are not counted.
local function count_applied(sandbox, source, more_bytes)
  local small_bytes, max_bytes = 16 * 1024, 128 * 1024 * 1024
  local tenant, bytes = tenant_of(sandbox), more_bytes
  if tenant == 'default' then return true end
  for _, record in ipairs(call('HVALS', INPUTS .. source)) do bytes = bytes + #record + 100 end
  if bytes <= small_bytes then return true end
  local total, counted = bytes, call('HGETALL', TENANT_APPLIED .. tenant)
  for i = 1, #counted, 2 do
    if call('EXISTS', SANDBOX .. counted[i]) == 0 then
      call('HDEL', TENANT_APPLIED .. tenant, counted[i])
    elseif counted[i] ~= sandbox then
      total = total + counted[i + 1]
    end
  end
  if total > max_bytes then return false end
  call('HSET', TENANT_APPLIED .. tenant, sandbox, bytes)
  return true
end

-- Store the record of what a target has been given from a sandbox, unless the sandbox is gone.
-- Return 'records_full' if its tenant has no room for that.
function ops.set_applied(a)
  if call('EXISTS', SANDBOX .. a.sandbox) == 0 then return false end
  local growth = #a.record - #(call('HGET', INPUTS .. a.sandbox, a.field) or '')
  if not count_applied(a.sandbox, a.sandbox, growth) then return 'records_full' end
  call('HSET', INPUTS .. a.sandbox, a.field, a.record)
  return false
end

-- Make a checkpoint the current one and return 1, or return 0 if the sandbox is held or a call waits.
function ops.set_head(a)
  if is_held(a.sandbox) or has_pending_calls(a.sandbox) then return 0 end
  if call('EXISTS', SANDBOX .. a.sandbox) == 1 then call('HSET', SANDBOX .. a.sandbox, 'head', a.checkpoint) end
  return 1
end

-- Have a sandbox use all the packs that `source` uses, unless the sandbox is gone.
function ops.share_packs(a)
  if call('EXISTS', SANDBOX .. a.sandbox) == 0 then return end
  for _, pack in ipairs(call('HKEYS', USES .. a.source)) do
    local more_bytes = share_of(a.source, pack) - share_of(a.sandbox, pack)
    pin(a.sandbox, pack, math.max(more_bytes, 0))
  end
end

-- Give a new fork only the current checkpoint of its source, as its first, and nothing of the past.
local function copy_head_only(source, sandbox)
  local head = call('HGET', SANDBOX .. source, 'head')
  local checkpoint = cjson.decode(call('HGET', CHECKPOINTS .. source, head))
  checkpoint.number = 1
  call('HSET', CHECKPOINTS .. sandbox, 1, cjson.encode(checkpoint))
  call('HSET', SANDBOX .. sandbox, 'head', 1, 'last', 1)
  call('HDEL', SANDBOX .. sandbox, 'news', 'background')
  call('HSET', SANDBOX .. source, 'used', now())
end

-- Make a sandbox that shares the checkpoints of `source`, and return 'forked'. Otherwise return
-- 'taken' if the name is, 'removed' if the source is, 'unknown' if the checkpoint is, 'over_quota' or
-- 'records_full'.
function ops.fork(a)
  -- The nonce tells a repeat of this very fork from another sandbox of that name.
  if call('HGET', SANDBOX .. a.sandbox, 'nonce') == a.nonce then return 'forked' end
  if call('EXISTS', SANDBOX .. a.sandbox, RUN .. a.sandbox) > 0 then return 'taken' end
  if call('EXISTS', SANDBOX .. a.source) == 0 then return 'removed' end
  -- Checkpoint 0 is the empty sandbox, which is not stored.
  local must_be_stored = a.checkpoint and a.checkpoint ~= '0'
  if must_be_stored and call('HEXISTS', CHECKPOINTS .. a.source, a.checkpoint) == 0 then return 'unknown' end
  if not count_applied(a.sandbox, a.source, 0) then return 'records_full' end
  if not (a.is_exempt or count_for_tenant(a.sandbox)) then return 'over_quota' end
  call('HSET', SANDBOX .. a.source, 'shared', 1)
  call('HSETNX', SANDBOX .. a.source, 'family', a.nonce)
  touch(a.source)
  call('COPY', SANDBOX .. a.source, SANDBOX .. a.sandbox)
  if a.head_only and call('HGET', SANDBOX .. a.source, 'head') ~= '0' then
    copy_head_only(a.source, a.sandbox)
  else
    for _, prefix in ipairs({CHECKPOINTS, INPUTS}) do call('COPY', prefix .. a.source, prefix .. a.sandbox) end
  end
  call('HDEL', SANDBOX .. a.sandbox, 'token', 'worker', 'note', 'opens', 'committed', 'saving', 'bytes',
    'resting', 'assignee', 'awake_until')
  ops.share_packs(a)
  call('HSET', SANDBOX .. a.sandbox, 'kind', a.kind, 'used', now(), 'nonce', a.nonce, 'creator', a.creator,
    'client', a.client)
  -- A name is given to keep something, so that fork does not expire with its source.
  if a.kind == 'named' then call('HDEL', SANDBOX .. a.sandbox, 'ttl') end
  schedule_expiry(a.sandbox)
  if a.checkpoint then call('HSET', SANDBOX .. a.sandbox, 'head', a.checkpoint) end
  if a.policy then call('HSET', SANDBOX .. a.sandbox, 'policy', a.policy) end
  call('SADD', SANDBOXES, a.sandbox)
  call('HINCRBY', STACK, 'forks', 1)
  return 'forked'
end

-- Delete the results that a caller has read.
function ops.forget(a) forget_results(a.read) end

-- Put another result in the place of a call's output and result, if those are still there.
function ops.replace_result(a)
  if call('DEL', RESULT .. a.call) == 0 then return end
  call('XADD', RESULT .. a.call, '*', 'result', a.result)
  call('EXPIRE', RESULT .. a.call, DAY)
end

-- Record a call and enqueue its RQ job, unless its id is known. Have a worker hear of it: the lane's
-- own if that has stopped waiting for calls, or any if the lane has none.
local function enqueue_call(lane, header, request, is_durable, token, worker, is_resting)
  if call('EXISTS', CALL .. header.id, RESULT .. header.id) > 0 then return end
  call('HSET', CALL .. header.id, 'box', lane, 'run', header.run, 'durable', is_durable or '0',
    'sent', now(), 'timeout', header.timeout)
  call('RPUSH', PENDING .. lane, header.id)
  -- Only a run's call can have had an earlier job.
  if is_durable then rq.delete(queue_of(lane), header.id) end
  rq.enqueue(queue_of(lane), header.id, 'run_call', request, header.description, header.timeout)
  if not token then
    rq.list_queue(queue_of(lane))
    sync_open_job(lane)
  elseif is_resting then
    notify_worker(worker, 'wake', token)
  end
end

-- Record calls and enqueue their RQ jobs, leaving a known id as it is, and return 'queued'. Return
-- 'removed' if the sandbox is gone, and 'lease_lost' if `owner` is not the token of its run: an
-- orchestrator that has lost the run's lease must not send an old call again. Return 'line_full' if
-- too many of its user's lanes wait for a worker, and 'lane_full' if too many calls wait in it. A
-- run's calls are never refused for that, since runs have a bound of their own.
function ops.submit(a)
  if a.owner and call('HGET', RUN .. a.sandbox, 'token') ~= a.owner then return 'lease_lost' end
  local version, token, worker, resting =
    unpack(call('HMGET', SANDBOX .. a.sandbox, 'version', 'token', 'worker', 'resting'))
  forget_results(a.read)
  if not version then return 'removed' end
  for index, header in ipairs(cjson.decode(a.calls)) do
    local lane = a.sandbox .. header.suffix
    if index > 1 or header.suffix ~= '' then
      local policy = call('HGET', SANDBOX .. a.sandbox, 'policy')
      create_lane(lane, version, header.suffix:sub(2), policy, header.id, caller_of(a.sandbox))
      if not header.is_upkeep then touch(a.sandbox) end
      token, worker, resting = unpack(call('HMGET', SANDBOX .. lane, 'token', 'worker', 'resting'))
    end
    if not a.durable then
      local pending = call('LLEN', PENDING .. lane)
      if pending >= tonumber(a.bound) then return 'lane_full' end
      local joins_line = not token and pending == 0 and not is_containerless(lane)
      if joins_line and count_waiting((turn_taker_of(lane))) >= tonumber(a.bound) then return 'line_full' end
    end
    enqueue_call(lane, header, a['request' .. index], a.durable, token, worker, resting)
  end
  return 'queued'
end

-- Return the ids of a run's calls that have no result, in every lane of its sandbox.
function ops.unanswered(a)
  local ids = {}
  for _, suffix in ipairs(LANES) do
    for _, id in ipairs(call('LRANGE', PENDING .. a.run .. suffix, 0, -1)) do
      local run, durable = unpack(call('HMGET', CALL .. id, 'run', 'durable'))
      if run == a.run or durable == '1' then ids[#ids + 1] = id end
    end
  end
  return ids
end

-- Fill in a call's status from the workers' heartbeats: how many are fit to take a sandbox, whether
-- one is draining, and the problem of one that is unfit.
local function describe_workers(status, tenant)
  status.workers = 0
  for _, worker in ipairs(call('SMEMBERS', WORKERS)) do
    local state = cjson.decode(call('GET', WORKER .. worker) or '{}')
    if not serves(state, tenant) then
      -- This worker is reserved for other tenants.
    elseif (state.problem or '') ~= '' then
      status.problem = state.problem
    elseif state.draining then
      status.draining = true
    elseif state.id then
      status.workers = status.workers + 1
    end
  end
end

-- Return how a call stands, as the JSON of a `CallStatus`. If the worker of its lane is dead, first
-- end that lease.
function ops.poll(a)
  local lane, attempt_token, attempts = unpack(call('HMGET', CALL .. a.call, 'box', 'token', 'attempts'))
  if not lane then
    if call('EXISTS', RESULT .. a.call) == 1 then return cjson.encode({state = 'answered'}) end
    return cjson.encode({state = 'gone'})
  end
  local worker = call('HGET', SANDBOX .. lane, 'worker')
  -- A lane that waits is left to the sweep, since looking for its job would scan the whole queue.
  local is_waiting = not worker and call('ZSCORE', WAITING, lane)
  if not is_waiting and (not worker or is_dead(worker)) then end_lease(lane) end
  if call('EXISTS', CALL .. a.call) == 0 or finish_if_withdrawn(lane, a.call) then
    return cjson.encode({state = 'answered'})
  end
  local token, note, policy = unpack(call('HMGET', SANDBOX .. lane, 'token', 'note', 'policy'))
  local status = {state = 'unowned', note = note or '', may_have_acted = false}
  if token then status.state = 'opening' end
  if attempts then
    local allowed_hosts = cjson.decode(policy).allow or {}
    status.may_have_acted = next(allowed_hosts) ~= nil
  end
  -- A call that is not running depends on the first in line.
  local is_running = token and attempt_token == token
  local current = a.call
  if not is_running then current = call('LINDEX', PENDING .. lane, 0) end
  local current_token, timeout = unpack(call('HMGET', CALL .. current, 'token', 'timeout'))
  if token and current_token == token then
    status.state = 'running'
    status.current = current
    status.token = token
    status.timeout = tonumber(timeout)
  end
  if token then status.store_problem = cjson.decode(call('GET', WORKER .. worker) or '{}').store_problem end
  describe_workers(status, tenant_of(lane))
  return cjson.encode(status)
end

-- Ask a sandbox's worker to serve or to cancel an attachment. Return the token of its lease, or
-- false if no worker holds it.
function ops.notify_attachment(a)
  local token, worker = unpack(call('HMGET', SANDBOX .. a.sandbox, 'token', 'worker'))
  if not token then return false end
  if a.writes then call('HSET', SANDBOX .. a.sandbox, 'background', 1) end
  notify_worker(worker, a.what, token, a.attachment)
  return token
end

-- Return whether a lease still holds. If its worker is dead, first end it.
function ops.check_lease(a)
  local worker = call('HGET', SANDBOX .. a.sandbox, 'worker')
  if worker and is_dead(worker) then end_lease(a.sandbox) end
  return owns(a.sandbox, a.token)
end

-- Give a call a result in its worker's place. A running call is told to stop, and gets the result
-- only with `force`.
function ops.answer(a)
  local lane, attempt_token = unpack(call('HMGET', CALL .. a.call, 'box', 'token'))
  if not lane then return end
  local is_running = attempt_token and owns(lane, attempt_token)
  if is_running then
    notify_worker(call('HGET', SANDBOX .. lane, 'worker'), 'cancel', attempt_token, a.call)
    if not a.force then return end
  end
  finish(lane, a.call, a.result, a.failure)
  -- What the call did must not reach a checkpoint, and its worker may be stuck.
  local is_workspace = not lane:find('/')
  if is_running and is_workspace then revoke(lane) end
end

-- Take, renew or give up a client's mark that it has a sandbox open. Return the lease's length.
function ops.keep_open(a)
  local key = KEPT_OPEN .. a.sandbox
  if a.release then
    call('SREM', key, a.token)
  elseif call('EXISTS', SANDBOX .. a.sandbox) == 1 then
    call('SADD', key, a.token)
    call('PEXPIRE', key, lease_length())
  end
  return lease_length()
end
