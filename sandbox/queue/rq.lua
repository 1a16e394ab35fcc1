-- RQ's records of jobs and workers, written in the same step as the ledger's own.
-- So `rq info` and RQ's classes always agree with the ledger.

local KEEP_JOBS, KEEP_SECONDS = 50, 3600  -- of each queue: finished jobs, and as many failed ones
local ABANDONED_SECONDS = 60  -- after its last heartbeat, stock RQ counts a started job as failed
local rq = {}

-- As 2026-01-31T12:00:00.000000Z. Redis's Lua has no calendar, so this counts from March, which
-- puts the leap day at the end of the year.
function rq.timestamp(milliseconds)
  local floor = math.floor
  local day, rest = floor(milliseconds / 86400000) + 719468, milliseconds % 86400000
  local function first_day(year) return year * 365 + floor(year / 4) - floor(year / 100) + floor(year / 400) end
  local year = floor(day / 365.2425) + 1
  while first_day(year) > day do year = year - 1 end
  day = day - first_day(year)
  local month = floor((5 * day + 2) / 153)
  return string.format('%04d-%02d-%02dT%02d:%02d:%02d.%03d000Z', month < 10 and year or year + 1,
    (month + 2) % 12 + 1, day - floor((153 * month + 2) / 5) + 1,
    floor(rest / 3600000), floor(rest / 60000) % 60, floor(rest / 1000) % 60, rest % 1000)
end

local function job_data(func, argument)
  return '["fumehood.sandbox.jobs.' .. func .. '",null,[' .. argument .. '],{}]'
end

local function executions_of(worker) return RQ_WORKER .. worker .. ':executions' end

-- Take a job out of the started registry. Returns the worker that had it, and if RQ lists it.
function rq.stop(queue, id)
  local token, worker, status = unpack(call('HMGET', RQ_JOB .. id, 'token', 'worker_name', 'status'))
  if status == 'failed' or status == 'finished' or status == 'canceled' then
    for _, registry in ipairs({RQ_FINISHED, RQ_FAILED, RQ_CANCELED}) do call('ZREM', registry .. queue, id) end
    call('DEL', RQ_RESULTS .. id)
    call('PERSIST', RQ_JOB .. id)
  end
  if not token then return false end
  local execution = id .. ':' .. token
  call('ZREM', RQ_STARTED .. queue, execution)
  call('DEL', RQ_EXECUTION .. execution, RQ_EXECUTIONS .. id)
  call('SREM', executions_of(worker), execution)
  call('HDEL', RQ_JOB .. id, 'token')
  local is_listed = call('EXISTS', RQ_WORKER .. worker) == 1
  if is_listed and call('EXISTS', executions_of(worker)) == 0 then call('HSET', RQ_WORKER .. worker, 'state', 'idle') end
  return worker, is_listed
end

function rq.delete(queue, id)
  rq.stop(queue, id)
  call('LREM', RQ_QUEUE .. queue, 0, id)
  call('LREM', RQ_QUEUE .. queue .. ':intermediate', 0, id)
  call('DEL', RQ_JOB .. id)
end

function rq.enqueue(queue, id, func, argument, description, timeout)
  if call('EXISTS', RQ_JOB .. id) == 1 then rq.delete(queue, id) end
  local time = rq.timestamp(now())
  call('HSET', RQ_JOB .. id, 'status', 'queued', 'origin', queue, 'description', description,
    'created_at', time, 'enqueued_at', time, 'timeout', math.ceil(timeout), 'data', job_data(func, argument))
  call('SADD', RQ_QUEUES, RQ_QUEUE .. queue)
  call('RPUSH', RQ_QUEUE .. queue, id)
end

function rq.requeue(queue, id)
  rq.stop(queue, id)
  call('HSET', RQ_JOB .. id, 'status', 'queued', 'origin', queue)
  call('HDEL', RQ_JOB .. id, 'started_at', 'ended_at', 'worker_name')
  call('SADD', RQ_QUEUES, RQ_QUEUE .. queue)
  call('RPUSH', RQ_QUEUE .. queue, id)
end

-- The lease's token is the id of the execution.
function rq.start(queue, id, worker, token)
  local execution, seconds, time = id .. ':' .. token, now() / 1000, rq.timestamp(now())
  call('HSET', RQ_JOB .. id, 'status', 'started', 'started_at', time, 'worker_name', worker, 'token', token)
  call('ZADD', RQ_STARTED .. queue, seconds + ABANDONED_SECONDS, execution)
  call('ZADD', RQ_EXECUTIONS .. id, '+inf', token)
  call('HSET', RQ_EXECUTION .. execution, 'created_at', seconds, 'last_heartbeat', seconds, 'worker_name', worker)
  call('SADD', executions_of(worker), execution)
  if call('EXISTS', RQ_WORKER .. worker) == 1 then call('HSET', RQ_WORKER .. worker, 'state', 'busy') end
end

-- `failure` is RQ's encoded exc_string, or nil. The argument is dropped, as it may hold secrets.
function rq.finish(queue, id, func, failure)
  local worker, is_listed = rq.stop(queue, id)
  if not worker then call('LREM', RQ_QUEUE .. queue, 0, id) end
  call('HSET', RQ_JOB .. id, 'status', failure and 'failed' or 'finished',
    'ended_at', rq.timestamp(now()), 'data', job_data(func, ''))
  call('XADD', RQ_RESULTS .. id, '*', 'type', failure and 2 or 1, 'worker_name', worker or '', 'exc_string', failure or '')
  local registry = (failure and RQ_FAILED or RQ_FINISHED) .. queue
  call('ZADD', registry, now() / 1000 + KEEP_SECONDS, id)
  for _, key in ipairs({RQ_JOB .. id, RQ_RESULTS .. id, registry}) do call('EXPIRE', key, KEEP_SECONDS) end
  if call('ZCARD', registry) > KEEP_JOBS then
    local oldest = call('ZPOPMIN', registry)[1]
    call('DEL', RQ_JOB .. oldest, RQ_RESULTS .. oldest)
  end
  if is_listed then call('HINCRBY', RQ_WORKER .. worker, failure and 'failed_job_count' or 'successful_job_count', 1) end
end

function rq.drop_queue(queue)
  for _, registry in ipairs({RQ_FINISHED, RQ_FAILED}) do
    for _, id in ipairs(call('ZRANGE', registry .. queue, 0, -1)) do call('DEL', RQ_JOB .. id, RQ_RESULTS .. id) end
    call('DEL', registry .. queue)
  end
  call('DEL', RQ_QUEUE .. queue)
  call('SREM', RQ_QUEUES, RQ_QUEUE .. queue)
  call('ZREM', RESTING_QUEUES, queue)
end

-- A queue that has lost its worker stays listed for as long as its jobs are kept.
function rq.rest(queue) call('ZADD', RESTING_QUEUES, now() + KEEP_SECONDS * 1000, queue) end

function rq.list_queues_of(worker)
  local names = {OPEN_QUEUE, OPEN_BARE_QUEUE}
  for _, name in ipairs(call('SMEMBERS', HELD .. worker)) do names[#names + 1] = CALL_QUEUE .. name end
  if call('EXISTS', RQ_WORKER .. worker) == 1 then call('HSET', RQ_WORKER .. worker, 'queues', table.concat(names, ',')) end
  return names
end

function rq.listen(worker, queue, listens)
  call(listens and 'SADD' or 'SREM', RQ_WORKERS .. ':' .. queue, RQ_WORKER .. worker)
  rq.list_queues_of(worker)
end

function rq.beat(worker, fields, milliseconds)
  local key, executions = RQ_WORKER .. worker, call('SMEMBERS', executions_of(worker))
  local is_new = call('EXISTS', key) == 0  -- or back after a lapse
  call('HSET', key, 'last_heartbeat', rq.timestamp(now()))
  call('PEXPIRE', key, milliseconds)
  if is_new then
    for name, value in pairs(cjson.decode(fields)) do call('HSET', key, name, value) end
    call('HSET', key, 'state', #executions > 0 and 'busy' or 'idle')
    call('SADD', RQ_WORKERS, key)
    for _, queue in ipairs(rq.list_queues_of(worker)) do
      call('SADD', RQ_QUEUES, RQ_QUEUE .. queue)
      call('SADD', RQ_WORKERS .. ':' .. queue, key)
    end
  end
  for _, execution in ipairs(executions) do
    local queue = call('HGET', RQ_JOB .. execution:match('[^:]*'), 'origin')
    if queue then
      call('ZADD', RQ_STARTED .. queue, 'XX', now() / 1000 + ABANDONED_SECONDS, execution)
      call('HSET', RQ_EXECUTION .. execution, 'last_heartbeat', now() / 1000)
    else  -- the job was deleted with RQ's own tools
      call('SREM', executions_of(worker), execution)
    end
  end
end

function rq.bury(worker)
  for _, set in ipairs({RQ_WORKERS, RQ_WORKERS .. ':' .. OPEN_QUEUE, RQ_WORKERS .. ':' .. OPEN_BARE_QUEUE}) do
    call('SREM', set, RQ_WORKER .. worker)
  end
  call('DEL', RQ_WORKER .. worker, executions_of(worker))
end
