-- The ledger is what Redis holds about sandboxes, calls and workers. These files make every change.
--
-- This file has the steps that both sides share. ledger_callers.lua and ledger_workers.lua have the
-- rest. Each op is atomic, and takes the arguments of the Python method of the same name. All but
-- `take` are safe to repeat if their reply is lost.
--
-- A sandbox has three lanes, each with a record, a queue and a lease of its own. A lane is in one of
-- three states:
--
--   parked    No worker holds it, and no call waits.
--   waiting   No worker holds it, and calls wait. It has an "open" job on a shared RQ queue.
--   held      Its record has the `token` of one worker's lease.
--
--   parked --submit--> waiting --claim--> held --release, revoke or death--> waiting or parked
--
-- A call is in one of four states:
--
--   queued    It has a CALL record, and its RQ job is in the lane's queue.
--   running   Its record also has the token under which an attempt has begun.
--   answered  Its record is gone, and its RESULT stream ends with the result.
--   gone      The caller has read the result, and it is deleted.
--
--   queued --take, begin--> running --commit or answer--> answered --forget--> gone
--   A running call is queued again when its lane's lease ends. A queued one can be answered too.
--
-- The invariants:
--
--   1. A call gets one result. Only `write_result` writes it, and in the same step deletes the
--      record that any other writer would need.
--   2. A lane has at most one token. Every write of a worker names its token, so a worker that has
--      lost its lease changes nothing.
--   3. A checkpoint and the result that showed it are written in one step, by `commit`.
--   4. PENDING lists exactly the lane's calls that are queued or running, in the order of their
--      submission. The RQ queue can always be made again from it.
--   5. A lane has an "open" job exactly while it is waiting. `sync_open_job` keeps that so.
--   6. All of a worker's leases last as long as its heartbeat. Whoever finds it dead ends them.

local DAY = 86400
-- A lane's name is its sandbox's name with one of these suffixes.
local LANES = {'', '/side', '/bare'}

-- Return the name of the RQ queue that has a lane's calls.
local function queue_of(lane) return CALL_QUEUE .. lane end

-- Return whether a token is that of the lane's current lease.
local function owns(lane, token) return call('HGET', SANDBOX .. lane, 'token') == token end

-- Return whether any worker holds a lane.
local function is_held(lane) return call('HEXISTS', SANDBOX .. lane, 'token') == 1 end

-- Return whether a lane has a call that is queued or running.
local function has_pending_calls(lane) return call('EXISTS', PENDING .. lane) == 1 end

-- Return whether a lane is a sandbox's containerless one.
local function is_containerless(lane) return lane:sub(-5) == '/bare' end

-- Return the shared RQ queue that takes a lane's "open" job, and that job's id.
local function open_job_of(lane)
  local id = 'open-' .. redis.sha1hex(lane)
  if is_containerless(lane) then return OPEN_BARE_QUEUE, id end
  return OPEN_QUEUE, id
end

-- Put a notice in a worker's inbox, unless its heartbeat has lapsed. `what` is 'wake', 'cancel',
-- 'revoke', 'attach' or 'ttl'. `token` names the lease, and `id` is that of a call or an attachment.
local function notify_worker(worker, what, token, id)
  if call('EXISTS', WORKER .. worker) == 1 then
    call('RPUSH', INBOX .. worker, cjson.encode({what, token, id or ''}))
  end
end

-- Enqueue or delete a lane's "open" job, so that it has one exactly while it has unanswered calls
-- and no worker.
local function sync_open_job(lane)
  local queue, id = open_job_of(lane)
  if not has_pending_calls(lane) or is_held(lane) then
    leave_line(lane)
    if call('HGET', RQ_JOB .. id, 'status') == 'queued' then rq.delete(queue, id) end
    return
  end
  if not is_containerless(lane) then join_line(lane) end
  if call('HGET', RQ_JOB .. id, 'status') ~= 'queued' or not call('LPOS', RQ_QUEUE .. queue, id) then
    local no_timeout = -1
    rq.delete(queue, id)
    rq.list_queue(queue)
    rq.enqueue(queue, id, 'open_sandbox', cjson.encode(lane), 'open ' .. lane, no_timeout)
  end
end

-- Give a call its result, which is JSON. This is the only place that does so, and it deletes the
-- call's record, so the first result wins. `failure` is as for `rq.finish`.
local function write_result(lane, id, result, failure, is_durable)
  local sandbox = lane:match('[^/]*')
  call('XADD', RESULT .. id, '*', 'result', result)
  call('SADD', UNREAD .. sandbox, id)
  -- A run's call is durable, which means that its result is kept until it is journaled.
  if not is_durable then call('EXPIRE', RESULT .. id, DAY) end
  call('DEL', CALL .. id)
  call('LREM', PENDING .. lane, 1, id)
  rq.finish(queue_of(lane), id, 'run_call', failure)
end

-- Give a call a result that does not come from its worker, and bring its lane's queues up to date.
local function finish(lane, id, result, failure)
  write_result(lane, id, result, failure, call('HGET', CALL .. id, 'durable') == '1')
  if not is_held(lane) then
    rq.drop_queue_later(queue_of(lane))
    sync_open_job(lane)
  end
end

-- End a call as cancelled if its job was cancelled or deleted with RQ's own tools. Return whether
-- the call was ended.
local function finish_if_withdrawn(lane, id)
  local status = call('HGET', RQ_JOB .. id, 'status')
  if status and status ~= 'canceled' then return false end
  local error = {code = 'cancelled', message = "The call's job was cancelled or deleted in RQ."}
  finish(lane, id, cjson.encode({content = error.message, error = error}), '')
  if not status then rq.delete(queue_of(lane), id) end
  return true
end

-- Queue a lane's unanswered calls afresh and in order, less those whose ids are keys of `running`.
local function requeue(lane, running)
  call('DEL', RQ_QUEUE .. queue_of(lane))
  for _, id in ipairs(call('LRANGE', PENDING .. lane, 0, -1)) do
    if not running[id] and not finish_if_withdrawn(lane, id) then rq.requeue(queue_of(lane), id) end
  end
end

-- End a lane's lease, if it has one, and offer its unanswered calls to the next worker.
local function end_lease(lane)
  local worker = call('HGET', SANDBOX .. lane, 'worker')
  if worker then
    call('SREM', HELD .. worker, lane)
    free_slot(lane)
    call('HDEL', TENANT_MEMORY .. tenant_of(lane), lane)
    call('HDEL', SANDBOX .. lane, 'token', 'worker', 'note', 'saving', 'resting')
    rq.remove_listener(worker, queue_of(lane))
    rq.drop_queue_later(queue_of(lane))
    requeue(lane, {})
  end
  sync_open_job(lane)
end

-- End a lane's lease, and tell the worker that held it.
local function revoke(lane)
  local token, worker = unpack(call('HMGET', SANDBOX .. lane, 'token', 'worker'))
  if worker then notify_worker(worker, 'revoke', token) end
  end_lease(lane)
end

-- Return whether a worker's heartbeat has lapsed for good, and record when it was first missed.
-- A missed heartbeat gets a moment's grace, because an outage of Redis or a jump of its clock
-- expires them all at once.
local function is_dead(worker)
  if is_leased(WORKER .. worker) then return false end
  local missed_at = tonumber(call('HGET', LAPSED, worker))
  if not missed_at or missed_at > now() then
    call('HSET', LAPSED, worker, now())
    return false
  end
  local grace = lease_length() * 3 / 8
  return now() - missed_at >= grace
end

-- Move a lane's checkpoints to the trash if it is in format version 1, where each was an object of
-- the store. Checkpoints that a fork may share are left to gc.
local function trash_v1_checkpoints(lane)
  local version, store, shared = unpack(call('HMGET', SANDBOX .. lane, 'version', 'store', 'shared'))
  if version ~= '1' or shared then return end
  for _, checkpoint in ipairs(call('HVALS', CHECKPOINTS .. lane)) do
    call('SADD', TRASH .. store, cjson.decode(checkpoint).object)
  end
end

-- Make a lane's record, unless it exists. `nonce` tells it from an earlier one of the same name. It
-- counts for the user `creator` and that user's `client`.
local function create_lane(lane, version, kind, policy, nonce, creator, client)
  if call('HSETNX', SANDBOX .. lane, 'version', version) == 1 then
    call('HSET', SANDBOX .. lane, 'kind', kind, 'policy', policy, 'head', 0, 'last', 0,
      'used', now(), 'nonce', nonce, 'creator', creator, 'client', client)
    call('SADD', SANDBOXES, lane)
  end
end

-- Give a worker a lane's lease, under a token.
local function grant_lease(lane, worker, token)
  call('HSET', SANDBOX .. lane, 'token', token, 'worker', worker, 'used', now())
  call('SADD', HELD .. worker, lane)
  call('SADD', WORKERS, worker)
  leave_line(lane)
  if not is_containerless(lane) then take_slot(lane) end
  call('ZREM', RESTING_QUEUES, queue_of(lane))
  rq.add_listener(worker, queue_of(lane))
end

-- Delete the results that a caller has read. `read` is "SANDBOX CALL SANDBOX CALL ...", or nil.
local function forget_results(read)
  for sandbox, id in (read or ''):gmatch('(%S+) (%S+)') do
    call('DEL', RESULT .. id)
    call('SREM', UNREAD .. sandbox, id)
  end
end

-- Mark a call as running under a token, and count one attempt for each token. Return the number of
-- attempts, the milliseconds since the call was submitted, and the time of that. Return false if the
-- lane has no such unanswered call.
local function begin_attempt(lane, token, id)
  local call_lane, last_token, sent, attempts =
    unpack(call('HMGET', CALL .. id, 'box', 'token', 'sent', 'attempts'))
  if call_lane ~= lane then return false end
  attempts = tonumber(attempts or 0)
  if last_token ~= token then attempts = attempts + 1 end
  call('HSET', CALL .. id, 'token', token, 'attempts', attempts)
  return {attempts, math.max(now() - sent, 0), sent}
end

-- Delete a lane with its checkpoints, and end its unanswered calls with the given result.
local function remove_lane(lane, result, failure)
  -- A caller that still waits has this long to read its result.
  local result_seconds = 10
  for _, id in ipairs(call('LRANGE', PENDING .. lane, 0, -1)) do
    finish(lane, id, result, failure)
    call('DEL', BLOB .. id)
    call('EXPIRE', RESULT .. id, result_seconds)
  end
  revoke(lane)
  trash_v1_checkpoints(lane)
  unpin_all(lane)
  call('DEL', SANDBOX .. lane, CHECKPOINTS .. lane, INPUTS .. lane)
  call('SREM', SANDBOXES, lane)
  rq.delete(open_job_of(lane))
  rq.drop_queue(queue_of(lane))
end

-- Delete a run's record, journal, lease, decisions and mail, if there is such a run.
local function remove_run(run)
  local creator, adopter = unpack(call('HMGET', RUN .. run, 'creator', 'adopter'))
  call('ZREM', RECENT .. (creator or adopter or ''), run)
  call('DEL', RUN .. run, JOURNAL .. run, OWNER .. run, DECISIONS .. run, MAIL .. run)
  call('ZREM', RUNS, run)
  call('ZREM', AWAITING, run)
  call('ZREM', HISTORIES, run)
  call('ZREM', QUEUED, run)
end

-- Delete a sandbox with its lanes, and the run of that name if there is one.
function ops.remove(a)
  for _, id in ipairs(call('SMEMBERS', UNREAD .. a.sandbox)) do call('DEL', RESULT .. id, BLOB .. id) end
  for _, suffix in ipairs(LANES) do remove_lane(a.sandbox .. suffix, a.result, a.failure) end
  call('DEL', UNREAD .. a.sandbox, KEPT_OPEN .. a.sandbox)
  call('ZREM', EXPIRING, a.sandbox)
  call('SREM', TENANT_SANDBOXES .. tenant_of(a.sandbox), a.sandbox)
  remove_run(a.sandbox)
end

-- Return whether anyone is at work in a sandbox or its run, or has it open in a chat.
local function is_at_work(name)
  if is_leased(OWNER .. name) or is_leased(KEPT_OPEN .. name) then return true end
  if call('ZSCORE', QUEUED, name) or call('HGET', RUN .. name, 'status') == 'waiting' then return true end
  for _, suffix in ipairs(LANES) do
    if has_pending_calls(name .. suffix) then return true end
  end
  return is_held(name)
end

-- Return whether a sandbox or run is in use, so that no filter and no expiry may delete it.
-- `family` lists its name, and then the children that would go with it. A child is in use as long
-- as its parent exists, because the parent may be resumed and take its work.
local function is_in_use(family)
  local parent = family[1]:match('(.*)%.')
  if parent and call('EXISTS', RUN .. family[1], RUN .. parent) == 2 then return true end
  for _, name in ipairs(family) do
    if is_at_work(name) then return true end
  end
  return false
end

-- Delete a sandbox or run with its children and return 1, or return 0 if any of them is in use.
-- A dry run gives the same reply, and deletes nothing.
function ops.remove_unused(a)
  local family = cjson.decode(a.family)
  if is_in_use(family) then return 0 end
  if a.dry_run then return 1 end
  for _, name in ipairs(family) do
    ops.remove({sandbox = name, result = a.result, failure = a.failure})
  end
  return 1
end

-- Delete the sandboxes and runs that have gone unused for their time to live, and return their names.
-- One that is in use is looked at again a second later.
function ops.expire(a)
  local batch_size = 200
  local removed = {}
  for _, name in ipairs(call('ZRANGEBYSCORE', EXPIRING, 0, now(), 'LIMIT', 0, batch_size)) do
    local ttl, used, touched = unpack(call('HMGET', SANDBOX .. name, 'ttl', 'used', 'touched'))
    local last_use = math.max(used or 0, touched or 0, call('HGET', RUN .. name, 'updated') or 0)
    if not ttl then
      call('ZREM', EXPIRING, name)
    elseif last_use + ttl > now() or is_in_use({name}) then
      call('ZADD', EXPIRING, math.max(last_use + ttl, now() + 1000), name)
    else
      ops.remove({sandbox = name, result = a.result, failure = a.failure})
      removed[#removed + 1] = name
    end
  end
  return removed
end

-- Return how many lanes wait for a container, and for how many milliseconds the first has waited.
function ops.waiting()
  local since = call('ZRANGE', WAITING, 0, 0, 'WITHSCORES')[2]
  local waited = 0
  if since then waited = math.max(now() - since, 0) end
  return {call('ZCARD', WAITING), waited}
end
