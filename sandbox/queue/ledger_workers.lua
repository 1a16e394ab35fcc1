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

-- Return the id and the data of the "open" job whose turn it is, and for how many milliseconds its
-- lane has waited, or false if there is none. The job stays in its queue until its lane is claimed.
-- The lanes that are keys of the JSON object `skipped` are passed over, as `next_in_line` says.
function ops.next_open_job(a)
  local id
  local since = now()
  if a.queue == OPEN_QUEUE and call('EXISTS', WAITING_USERS) == 1 then
    local lane
    lane, since = next_in_line(cjson.decode(a.skipped), cjson.decode(a.tenants))
    if not lane then return false end
    sync_open_job(lane)
    id = select(2, open_job_of(lane))
  else
    id = call('LINDEX', RQ_QUEUE .. a.queue, 0)
  end
  if not id then return false end
  return {id, call('HGET', RQ_JOB .. id, 'data') or '', now() - since}
end

-- Leave a lane to another worker. A containerless one goes to the end of its queue, and any other
-- to the end of its client's turns.
function ops.decline(a)
  if is_containerless(a.sandbox) then
    rq.delete(open_job_of(a.sandbox))
  else
    leave_line_of((turn_taker_of(a.sandbox)), a.sandbox)
  end
  sync_open_job(a.sandbox)
end

-- Delete an RQ job that is not one of ours.
function ops.discard_job(a)
  rq.delete(a.queue, a.job)
  call('LREM', RQ_QUEUE .. a.queue, 0, a.job)
end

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
    call('LREM', RQ_QUEUE .. queue, 1, id)
    rq.start(id, a.worker)
    rq.finish(queue, id, 'open_sandbox')
  end
  local head = call('HGET', SANDBOX .. lane, 'head')
  return {call('HGETALL', SANDBOX .. lane), call('HGET', CHECKPOINTS .. lane, head)}
end

-- Count a lane's memory for its tenant until its lease ends, and return 1. Return 0 if the tenant's
-- lanes would then have more than `quota` bytes.
function ops.reserve_memory(a)
  local key = TENANT_MEMORY .. tenant_of(a.sandbox)
  if not owns(a.sandbox, a.token) or call('HEXISTS', key, a.sandbox) == 1 then return 1 end
  local total = tonumber(a.bytes)
  for _, bytes in ipairs(call('HVALS', key)) do total = total + bytes end
  if total > tonumber(a.quota) then return 0 end
  call('HSET', key, a.sandbox, a.bytes)
  return 1
end

-- Take the next job from a lane's queue. Return its id, its data and, with `begin`, the reply of
-- `begin_attempt`. Return false if the lease is lost. Return an empty list if there is no call, and
-- mark the lane as resting, so that the next call's caller wakes its worker.
function ops.take(a)
  local token, worker, resting, opens =
    unpack(call('HMGET', SANDBOX .. a.sandbox, 'token', 'worker', 'resting', 'opens'))
  if token ~= a.token then return false end
  local queue = queue_of(a.sandbox)
  local id = call('LPOP', RQ_QUEUE .. queue)
  local data = id and call('HGET', RQ_JOB .. id, 'data')
  while id and not (data and call('HGET', CALL .. id, 'box') == a.sandbox) do
    -- The job was put there by hand, or it is a failed call that was sent again with RQ's tools.
    if call('EXISTS', CALL .. id) == 0 then rq.delete(queue, id) end
    id = call('LPOP', RQ_QUEUE .. queue)
    data = id and call('HGET', RQ_JOB .. id, 'data')
  end
  if not id then
    call('HSET', SANDBOX .. a.sandbox, 'resting', 1)
    return {}
  end
  if resting then call('HDEL', SANDBOX .. a.sandbox, 'resting') end
  if opens and a.begin then call('HDEL', SANDBOX .. a.sandbox, 'opens') end
  rq.start(id, worker)
  if not a.begin then return {id, data} end
  return {id, data, begin_attempt(a.sandbox, token, id)}
end

-- Have RQ list some calls as executing. `calls` is JSON, with the lane, token and id of each.
function ops.list_as_executing(a)
  for _, running in ipairs(cjson.decode(a.calls)) do
    local lane, token, id = unpack(running)
    if owns(lane, token) then rq.add_execution(queue_of(lane), id, a.worker, token) end
  end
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
  call('HDEL', SANDBOX .. a.sandbox, 'opens')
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
-- last checkpoint are not those in `after`. The lane was last used `idle` milliseconds ago.
function ops.commit(a)
  local lane = a.sandbox
  local token, committed, head, last, opens, note, saving =
    unpack(call('HMGET', SANDBOX .. lane, 'token', 'committed', 'head', 'last', 'opens', 'note', 'saving'))
  if token ~= a.token then return 'refused' end
  -- The nonce shows a repeat of this very commit, after its reply was lost.
  if committed == a.nonce then return 'committed' end
  -- A call whose record lacks this token already has a result.
  local attempt = a.call and call('HMGET', CALL .. a.call, 'token', 'durable')
  if attempt and attempt[1] ~= a.token then return 'refused' end
  if a.after and a.after ~= head .. ' ' .. last then return 'behind' end
  call('HSET', SANDBOX .. lane, 'committed', a.nonce, 'background', a.had_processes or '0', 'news', a.news,
    'used', now() - (a.idle or 0))
  if opens or note or saving then call('HDEL', SANDBOX .. lane, 'opens', 'note', 'saving') end
  if a.first_image then call('HSET', SANDBOX .. lane, 'image', a.first_image) end
  if a.checkpoint then call('HSET', CHECKPOINTS .. lane, a.head, a.checkpoint) end
  if a.head then call('HSET', SANDBOX .. lane, 'head', a.head, 'last', a.last) end
  for number in (a.drops or ''):gmatch('%d+') do call('HDEL', CHECKPOINTS .. lane, number) end
  if a.call then write_result(lane, a.call, a.result, a.failure, attempt[2] == '1') end
  return 'committed'
end

-- Make the record of a stored image if need be, and let a token store blocks for it. The token is a
-- lock's, and belongs to no lease.
function ops.hold_image_record(a)
  create_lane(a.name, a.version, 'image', '{}', a.token, '', '')
  call('HSET', SANDBOX .. a.name, 'token', a.token, 'used', now())
end

-- Take a token from the record of a stored image.
function ops.release_image_record(a)
  if owns(a.name, a.token) then call('HDEL', SANDBOX .. a.name, 'token', 'saving') end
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
  -- An "open" job may have been deleted with RQ's tools.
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
