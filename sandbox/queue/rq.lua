-- These functions write RQ's records of jobs and workers, in the same step as the ledger's own.
-- So `rq info` and RQ's classes agree with the ledger. Two records come a moment later, because
-- they cost much: that a job is executing, and the list of the queues of a worker with many.

-- Each queue keeps this many finished jobs, and as many failed ones, for this long.
local KEEP_JOBS = 50
local KEEP_SECONDS = 3600
-- This long after its last heartbeat, stock RQ counts a started job as failed.
local ABANDONED_SECONDS = 60
-- With more queues than this, a worker's list of them is written only with its heartbeat.
local MAX_QUEUES_LISTED_AT_ONCE = 32
local rq = {}

-- Return milliseconds since 1970 as RQ writes a time, such as 2026-01-31T12:00:00.000000Z. Redis's
-- Lua has no calendar, so this counts from March, which puts the leap day at the end of the year.
function rq.timestamp(milliseconds)
  local floor = math.floor
  -- Return the number of the day on which a year's March begins.
  local function first_day(year) return year * 365 + floor(year / 4) - floor(year / 100) + floor(year / 400) end
  local milliseconds_in_day = 86400000
  local first_day_of_1970 = 719468
  local day = floor(milliseconds / milliseconds_in_day) + first_day_of_1970
  local year = floor(day / 365.2425) + 1
  while first_day(year) > day do year = year - 1 end
  local day_of_year = day - first_day(year)
  -- From March on, every five months have 153 days.
  local months_since_march = floor((5 * day_of_year + 2) / 153)
  local day_of_month = day_of_year - floor((153 * months_since_march + 2) / 5) + 1
  local month = (months_since_march + 2) % 12 + 1
  if month <= 2 then year = year + 1 end
  local time = milliseconds % milliseconds_in_day
  return string.format('%04d-%02d-%02dT%02d:%02d:%02d.%03d000Z', year, month, day_of_month,
    floor(time / 3600000), floor(time / 60000) % 60, floor(time / 1000) % 60, time % 1000)
end

-- Return an RQ job's data: a call of the function `func` of jobs.py, with one argument that is
-- given as JSON, or with none if that is empty.
local function job_data(func, argument)
  return '["fumehood.sandbox.jobs.' .. func .. '",null,[' .. argument .. '],{}]'
end

-- Return the key of the set of a worker's executions, which are the jobs that it is running.
local function executions_key(worker) return RQ_WORKER .. worker .. ':executions' end

-- Take a job out of RQ's registries of started and ended jobs. Return the worker that was running
-- it, or false if the job was not running.
function rq.stop(queue, id)
  local token, worker, status = unpack(call('HMGET', RQ_JOB .. id, 'token', 'worker_name', 'status'))
  if status == 'failed' or status == 'finished' or status == 'canceled' then
    for _, registry in ipairs({RQ_FINISHED, RQ_FAILED, RQ_CANCELED}) do call('ZREM', registry .. queue, id) end
    call('DEL', RQ_RESULTS .. id)
    call('PERSIST', RQ_JOB .. id)
  end
  if not token then return status == 'started' and worker end
  local execution = id .. ':' .. token
  call('ZREM', RQ_STARTED .. queue, execution)
  call('DEL', RQ_EXECUTION .. execution, RQ_EXECUTIONS .. id)
  call('SREM', executions_key(worker), execution)
  call('HDEL', RQ_JOB .. id, 'token')
  local is_listed = call('EXISTS', RQ_WORKER .. worker) == 1
  if is_listed and call('EXISTS', executions_key(worker)) == 0 then call('HSET', RQ_WORKER .. worker, 'state', 'idle') end
  return worker
end

-- Delete a job, and take it out of its queue and the registries.
function rq.delete(queue, id)
  if call('EXISTS', RQ_JOB .. id) == 0 then return end
  rq.stop(queue, id)
  call('LREM', RQ_QUEUE .. queue, 0, id)
  call('LREM', RQ_QUEUE .. queue .. ':intermediate', 0, id)
  call('DEL', RQ_JOB .. id)
end

-- Have RQ list a queue.
function rq.list_queue(queue) call('SADD', RQ_QUEUES, RQ_QUEUE .. queue) end

-- Make a new job at the end of a queue. `func` and `argument` are as for `job_data`, and `timeout`
-- is in seconds.
function rq.enqueue(queue, id, func, argument, description, timeout)
  local time = rq.timestamp(now())
  call('HSET', RQ_JOB .. id, 'status', 'queued', 'origin', queue, 'description', description,
    'created_at', time, 'enqueued_at', time, 'timeout', math.ceil(timeout), 'data', job_data(func, argument))
  call('RPUSH', RQ_QUEUE .. queue, id)
end

-- Put an existing job at the end of a queue, as if it had never started.
function rq.requeue(queue, id)
  rq.stop(queue, id)
  call('HSET', RQ_JOB .. id, 'status', 'queued', 'origin', queue)
  call('HDEL', RQ_JOB .. id, 'started_at', 'ended_at', 'worker_name')
  rq.list_queue(queue)
  call('RPUSH', RQ_QUEUE .. queue, id)
end

-- Record that a worker has started a job.
function rq.start(id, worker)
  call('HSET', RQ_JOB .. id, 'status', 'started', 'started_at', rq.timestamp(now()), 'worker_name', worker)
end

-- Record that a job is executing and its worker is busy, unless the job has ended. The lease's token
-- is the id of the execution.
function rq.add_execution(queue, id, worker, token)
  if call('HGET', RQ_JOB .. id, 'status') ~= 'started' then return end
  local execution = id .. ':' .. token
  local seconds = now() / 1000
  call('HSET', RQ_JOB .. id, 'token', token)
  call('ZADD', RQ_STARTED .. queue, seconds + ABANDONED_SECONDS, execution)
  call('ZADD', RQ_EXECUTIONS .. id, '+inf', token)
  call('HSET', RQ_EXECUTION .. execution, 'created_at', seconds, 'last_heartbeat', seconds, 'worker_name', worker)
  call('SADD', executions_key(worker), execution)
  if call('EXISTS', RQ_WORKER .. worker) == 1 then call('HSET', RQ_WORKER .. worker, 'state', 'busy') end
end

-- Record that a job has ended, and delete the oldest ended job if the queue keeps too many.
-- `failure` is RQ's encoded exc_string, or nil for a success. The job's argument is dropped, as it
-- may hold secrets.
function rq.finish(queue, id, func, failure)
  local status = 'finished'
  local result_type = '1'
  local registry = RQ_FINISHED .. queue
  local counter = 'successful_job_count'
  if failure then
    status = 'failed'
    result_type = '2'
    registry = RQ_FAILED .. queue
    counter = 'failed_job_count'
  end
  local worker = rq.stop(queue, id)
  if not worker then call('LREM', RQ_QUEUE .. queue, 0, id) end
  call('HSET', RQ_JOB .. id, 'status', status, 'ended_at', rq.timestamp(now()), 'data', job_data(func, ''))
  call('XADD', RQ_RESULTS .. id, '*', 'type', result_type, 'worker_name', worker or '', 'exc_string', failure or '')
  call('ZADD', registry, now() / 1000 + KEEP_SECONDS, id)
  call('EXPIRE', RQ_JOB .. id, KEEP_SECONDS)
  call('EXPIRE', RQ_RESULTS .. id, KEEP_SECONDS)
  if call('ZCARD', registry) > KEEP_JOBS then
    local oldest = call('ZPOPMIN', registry)[1]
    call('DEL', RQ_JOB .. oldest, RQ_RESULTS .. oldest)
  end
  if worker and call('EXISTS', RQ_WORKER .. worker) == 1 then call('HINCRBY', RQ_WORKER .. worker, counter, '1') end
end

-- Delete and unlist a queue, with its finished and failed jobs.
function rq.drop_queue(queue)
  for _, registry in ipairs({RQ_FINISHED, RQ_FAILED}) do
    for _, id in ipairs(call('ZRANGE', registry .. queue, 0, -1)) do call('DEL', RQ_JOB .. id, RQ_RESULTS .. id) end
    call('DEL', registry .. queue)
  end
  call('DEL', RQ_QUEUE .. queue)
  call('SREM', RQ_QUEUES, RQ_QUEUE .. queue)
  call('ZREM', RESTING_QUEUES, queue)
end

-- Have a later sweep drop a queue that has lost its worker. It stays listed for as long as its jobs
-- are kept.
function rq.drop_queue_later(queue) call('ZADD', RESTING_QUEUES, now() + KEEP_SECONDS * 1000, queue) end

-- Return the names of the queues that a worker listens to, and write them into RQ's record of it.
function rq.update_queues_of(worker)
  local names = {OPEN_QUEUE, OPEN_BARE_QUEUE}
  for _, name in ipairs(call('SMEMBERS', HELD .. worker)) do names[#names + 1] = CALL_QUEUE .. name end
  if call('EXISTS', RQ_WORKER .. worker) == 1 then call('HSET', RQ_WORKER .. worker, 'queues', table.concat(names, ',')) end
  return names
end

-- Bring the list of a worker's queues up to date if it is short, or else leave that to its heartbeat.
function rq.note_new_queues_of(worker)
  if call('SCARD', HELD .. worker) <= MAX_QUEUES_LISTED_AT_ONCE then
    rq.update_queues_of(worker)
  elseif call('EXISTS', RQ_WORKER .. worker) == 1 then
    call('HSET', RQ_WORKER .. worker, 'has_new_queues', 1)
  end
end

-- Record that a worker listens to a queue.
function rq.add_listener(worker, queue)
  call('SADD', RQ_WORKERS .. ':' .. queue, RQ_WORKER .. worker)
  rq.note_new_queues_of(worker)
end

-- Record that a worker no longer listens to a queue.
function rq.remove_listener(worker, queue)
  call('SREM', RQ_WORKERS .. ':' .. queue, RQ_WORKER .. worker)
  rq.note_new_queues_of(worker)
end

-- Renew RQ's record of a worker for so many milliseconds, and the heartbeats of its running jobs. A
-- new record is filled from `fields`, which is a JSON object.
function rq.beat(worker, fields, milliseconds)
  local key = RQ_WORKER .. worker
  local executions = call('SMEMBERS', executions_key(worker))
  -- A worker that is back after a lapse counts as new too.
  local is_new = call('EXISTS', key) == 0
  call('HSET', key, 'last_heartbeat', rq.timestamp(now()))
  call('PEXPIRE', key, milliseconds)
  if is_new then
    for name, value in pairs(cjson.decode(fields)) do call('HSET', key, name, value) end
    local state = 'idle'
    if #executions > 0 then state = 'busy' end
    call('HSET', key, 'state', state)
    call('SADD', RQ_WORKERS, key)
    for _, queue in ipairs(rq.update_queues_of(worker)) do
      rq.list_queue(queue)
      call('SADD', RQ_WORKERS .. ':' .. queue, key)
    end
  elseif call('HDEL', key, 'has_new_queues') == 1 then
    rq.update_queues_of(worker)
  end
  for _, execution in ipairs(executions) do
    local id = execution:match('[^:]*')
    local queue = call('HGET', RQ_JOB .. id, 'origin')
    if queue then
      call('ZADD', RQ_STARTED .. queue, 'XX', now() / 1000 + ABANDONED_SECONDS, execution)
      call('HSET', RQ_EXECUTION .. execution, 'last_heartbeat', now() / 1000)
    else
      -- The job was deleted with RQ's own tools.
      call('SREM', executions_key(worker), execution)
    end
  end
end

-- Delete RQ's record of a worker, and unlist the worker.
function rq.remove_worker(worker)
  for _, set in ipairs({RQ_WORKERS, RQ_WORKERS .. ':' .. OPEN_QUEUE, RQ_WORKERS .. ':' .. OPEN_BARE_QUEUE}) do
    call('SREM', set, RQ_WORKER .. worker)
  end
  call('DEL', RQ_WORKER .. worker, executions_key(worker))
end
