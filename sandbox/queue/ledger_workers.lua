-- These are the workers' steps of the ledger. ledger.lua has its states and invariants.

-- Record a worker's heartbeat, which renews all its leases. Return for how many milliseconds, and
-- 1 if the last one had lapsed. A Redis without an id gets the one that the worker knows.
function ops.beat(a)
  call('HSETNX', STACK, 'id', a.stack)
  local length = lease_length()
  local was_missed = 1 - call('EXISTS', WORKER .. a.worker)
  call('SET', WORKER .. a.worker, a.state, 'PX', length)
  call('SADD', WORKERS, a.worker)
  call('HDEL', LAPSED, a.worker)
  rq.beat(a.worker, a.identity, length)
  return {length, was_missed}
end

-- End all of a worker's leases, and unlist the worker.
function ops.leave(a)
  for _, lane in ipairs(call('SMEMBERS', HELD .. a.worker)) do end_lease(lane) end
  call('DEL', WORKER .. a.worker, INBOX .. a.worker)
  call('SREM', WORKERS, a.worker)
  call('HDEL', LAPSED, a.worker)
  rq.remove_worker(a.worker)
end

-- Put a lane's "open" job back for another worker.
function ops.decline(a) sync_open_job(a.sandbox) end

-- Delete an RQ job that is not one of ours.
function ops.discard_job(a) rq.delete(a.queue, a.job) end

-- Give a worker a lane's lease under a new token. Return the fields of the lane's record and the
-- JSON of its current checkpoint, or false if another token holds the lane or no call waits.
function ops.claim(a)
  local lane = a.sandbox
  if not owns(lane, a.token) then
    if not has_pending_calls(lane) or is_held(lane) then
      sync_open_job(lane)
      return false
    end
    grant_lease(lane, a.worker, a.token)
    call('HSETNX', SANDBOX .. lane, 'nonce', a.token)
    call('HINCRBY', SANDBOX .. lane, 'leases', 1)
    call('HINCRBY', SANDBOX .. lane, 'opens', 1)
    call('HINCRBY', STACK, 'opens', 1)
    requeue(lane, {})
    local queue, id = open_job_of(lane)
    call('LREM', RQ_QUEUE .. queue, 0, id)
    call('LREM', RQ_QUEUE .. queue .. ':intermediate', 0, id)
    rq.start(queue, id, a.worker, a.token)
    rq.finish(queue, id, 'open_sandbox')
  end
  local head = call('HGET', SANDBOX .. lane, 'head')
  return {call('HGETALL', SANDBOX .. lane), call('HGET', CHECKPOINTS .. lane, head)}
end

-- Take the next job from a lane's queue. Return its id, its data and, with `begin`, the reply of
-- `begin_attempt`. Return an empty list if there is no call, and false if the lease is lost.
function ops.take(a)
  local token, worker = unpack(call('HMGET', SANDBOX .. a.sandbox, 'token', 'worker'))
  if token ~= a.token then return false end
  local queue = queue_of(a.sandbox)
  local id = call('LPOP', RQ_QUEUE .. queue)
  if not id then return {} end
  local call_lane = call('HGET', CALL .. id, 'box')
  local data = call('HGET', RQ_JOB .. id, 'data')
  if call_lane ~= a.sandbox or not data then
    -- The job was put there by hand, or it is a failed call that was sent again with RQ's tools.
    if not call_lane then rq.delete(queue, id) end
    return {}
  end
  rq.start(queue, id, worker, token)
  if not a.begin then return {id, data} end
  return {id, data, begin_attempt(a.sandbox, token, id)}
end

-- Queue a lane's unanswered calls afresh, less those in `running`, and return 1. Return 0 if the
-- lease is lost. A lease that Redis has forgotten is granted again.
function ops.resync(a)
  if not owns(a.sandbox, a.token) then
    -- A Redis that has counted fewer leases than this one was restored from before it began.
    local nonce, leases = unpack(call('HMGET', SANDBOX .. a.sandbox, 'nonce', 'leases'))
    if nonce ~= a.identity or tonumber(leases or 0) >= tonumber(a.leases) then return 0 end
    revoke(a.sandbox)
    grant_lease(a.sandbox, a.worker, a.token)
    call('HSET', SANDBOX .. a.sandbox, 'leases', a.leases)
    sync_open_job(a.sandbox)
  end
  requeue(a.sandbox, cjson.decode(a.running))
  return 1
end

-- Record what a lane is busy with, for callers that wait, unless the lease is lost.
function ops.note(a)
  if owns(a.sandbox, a.token) then call('HSET', SANDBOX .. a.sandbox, 'note', a.text) end
end

-- Count a call's attempt and return the reply of `begin_attempt`, or false if the lease is lost.
function ops.begin(a)
  if not owns(a.sandbox, a.token) then return false end
  return begin_attempt(a.sandbox, a.token, a.call)
end

-- Add live output to a call's RESULT stream, if the call still runs under this token.
function ops.publish_output(a)
  local kept_entries = 200
  if call('HGET', CALL .. a.call, 'token') == a.token then
    call('XADD', RESULT .. a.call, 'MAXLEN', '~', kept_entries, '*',
      'stream', a.stream, 'offset', a.offset, 'data', a.data)
  end
end

-- Tell a call's caller that the worker listens on the stream of this attempt, if the call still
-- runs under this token.
function ops.announce_stream(a)
  if call('HGET', CALL .. a.call, 'token') == a.token then call('XADD', RESULT .. a.call, '*', 'attach', a.token) end
end

-- Replace a sandbox's version 1 checkpoints with their converted form, and delete their inputs'
-- records. Return 1, or 0 if the lease is lost.
function ops.migrate(a)
  if not owns(a.sandbox, a.token) then return 0 end
  for _, checkpoint in ipairs(cjson.decode(a.checkpoints)) do
    local number, json = unpack(checkpoint)
    call('HSET', CHECKPOINTS .. a.sandbox, number, json)
  end
  for _, id in ipairs(cjson.decode(a.inputs)) do call('HDEL', INPUTS .. a.sandbox, id) end
  call('HSET', SANDBOX .. a.sandbox, 'version', a.version)
  if a.store then call('HSET', SANDBOX .. a.sandbox, 'store', a.store) end
  return 1
end

-- Write a checkpoint and a call's result together, and return 'committed'. Write nothing and return
-- 'refused' if the lease is lost or the call has another result, or 'behind' if the lane's head and
-- last checkpoint are not those in `after`.
function ops.commit(a)
  local lane = a.sandbox
  local token, committed, head, last = unpack(call('HMGET', SANDBOX .. lane, 'token', 'committed', 'head', 'last'))
  if token ~= a.token then return 'refused' end
  -- The nonce shows a repeat of this very commit, after its reply was lost.
  if committed == a.nonce then return 'committed' end
  -- A call whose record lacks this token already has a result.
  if a.call and call('HGET', CALL .. a.call, 'token') ~= a.token then return 'refused' end
  if a.after and a.after ~= head .. ' ' .. last then return 'behind' end
  call('HSET', SANDBOX .. lane, 'committed', a.nonce, 'background', a.had_processes or 0, 'news', a.news, 'used', now())
  call('HDEL', SANDBOX .. lane, 'opens', 'note', 'saving')
  if a.first_image then call('HSET', SANDBOX .. lane, 'image', a.first_image) end
  if a.checkpoint then call('HSET', CHECKPOINTS .. lane, a.head, a.checkpoint) end
  if a.head then call('HSET', SANDBOX .. lane, 'head', a.head, 'last', a.last) end
  for number in (a.drops or ''):gmatch('%d+') do call('HDEL', CHECKPOINTS .. lane, number) end
  if a.call then finish(lane, a.call, a.result, a.failure) end
  return 'committed'
end

-- Return the name and the token of each lane that a worker holds.
function ops.leases_of(a)
  local leases = {}
  for _, lane in ipairs(call('SMEMBERS', HELD .. a.worker)) do
    leases[#leases + 1] = {lane, call('HGET', SANDBOX .. lane, 'token') or ''}
  end
  return leases
end

-- End a lane's lease, if it is still that of this token.
function ops.release(a)
  if owns(a.sandbox, a.token) then end_lease(a.sandbox) end
end

-- End the leases of dead workers, enqueue lost "open" jobs again, and drop the RQ queues that have
-- long had no worker.
function ops.sweep()
  local batch_size = 100
  for _, worker in ipairs(call('SMEMBERS', WORKERS)) do
    if is_dead(worker) then ops.leave({worker = worker}) end
  end
  -- An "open" job may have died with the worker that had taken it.
  for _, lane in ipairs(call('ZRANGE', WAITING, 0, batch_size - 1)) do sync_open_job(lane) end
  for _, queue in ipairs(call('ZRANGEBYSCORE', RESTING_QUEUES, 0, now(), 'LIMIT', 0, batch_size)) do
    if call('EXISTS', RQ_QUEUE .. queue) == 0 then rq.drop_queue(queue) else rq.drop_queue_later(queue) end
  end
end

-- Look at one page of the runs, oldest first, and delete those that ended long ago and are not in
-- use. Return where the next page starts, or -1 after the last one, and the ids that were deleted.
function ops.expire_runs(a)
  local page_size = 50
  local long_ago = now() - a.age * 1000
  local removed = {}
  local long_ago_microseconds = string.format('%.0f', long_ago * 1000)
  local page = call('ZRANGEBYSCORE', RUNS, 0, long_ago_microseconds, 'LIMIT', a.start, page_size)
  for _, run in ipairs(page) do
    local status, updated = unpack(call('HMGET', RUN .. run, 'status', 'updated'))
    local used = math.max(tonumber(updated or 0), tonumber(call('HGET', SANDBOX .. run, 'used') or 0))
    if status ~= 'running' and used < long_ago and not is_in_use({run}) then
      ops.remove({sandbox = run, result = a.result, failure = a.failure})
      removed[#removed + 1] = run
    end
  end
  if #page < page_size then return {-1, removed} end
  return {a.start + page_size - #removed, removed}
end
