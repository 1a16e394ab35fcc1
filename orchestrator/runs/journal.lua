-- Every change to a run. Each op is atomic, and safe to repeat if its reply is lost.

local function owns(run, token) return call('HGET', RUN .. run, 'token') == token end

local function push(run, event)
  call('PUBLISH', NEWS .. run, '{"after":' .. call('RPUSH', JOURNAL .. run, event) .. '}')
end

local function release(run, status)
  call('HSET', RUN .. run, 'status', status)
  call('HDEL', RUN .. run, 'token')
  call('DEL', OWNER .. run)
  if status ~= 'queued' then call('ZREM', QUEUED, run) end
  call('PUBLISH', NEWS .. run, '{"after":' .. call('LLEN', JOURNAL .. run) .. '}')
end

-- A run starts with its `first` event, or as a fork with the first `count` events of its source.
function ops.create(run, version, task, setup, token, milliseconds, source, count, first)
  if call('HSETNX', RUN .. run, 'version', version) == 0 then return end
  local t = call('TIME')
  call('HSET', RUN .. run, 'task', task, 'setup', setup, 'created', now(), 'status', 'running', 'token', token)
  call('SET', OWNER .. run, token, 'PX', milliseconds)
  call('ZADD', RUNS, t[1] .. string.format('%06d', t[2]), run)
  if source ~= '' then
    call('COPY', JOURNAL .. source, JOURNAL .. run)
    call('LTRIM', JOURNAL .. run, 0, count - 1)
  else
    push(run, first)
  end
end

-- An orchestrator takes only what is still queued.
function ops.claim(run, token, milliseconds, queued_only)
  if owns(run, token) then return 1 end
  if call('EXISTS', RUN .. run) == 0 or call('EXISTS', OWNER .. run) == 1 then return 0 end
  if queued_only == '1' and not call('ZSCORE', QUEUED, run) then return 0 end
  if queued_only ~= '1' then call('HDEL', RUN .. run, 'cancel') end
  call('SET', OWNER .. run, token, 'PX', milliseconds)
  call('HSET', RUN .. run, 'token', token, 'status', 'running')
  return 1
end

function ops.renew(run, token, milliseconds)
  if not owns(run, token) then return 'deposed' end
  call('SET', OWNER .. run, token, 'PX', milliseconds)
  return call('HEXISTS', RUN .. run, 'cancel') == 1 and 'cancelled' or ''
end

function ops.set(run, token, ...)
  if owns(run, token) then call('HSET', RUN .. run, ...) end
end

-- A result leaves the reply stream in the same step as it enters the journal.
function ops.append(run, token, index, event, status, totals, ...)
  if call('LINDEX', JOURNAL .. run, index) == event then return 1 end
  if not owns(run, token) or call('LLEN', JOURNAL .. run) ~= tonumber(index) then return 0 end
  push(run, event)
  call('HSET', RUN .. run, 'totals', totals, 'status', status)
  for _, id in ipairs({...}) do
    call('DEL', REPLY .. id, BLOB .. id)
    call('SREM', UNREAD .. run, id)
  end
  if status ~= 'running' and status ~= 'waiting' then
    call('HDEL', RUN .. run, 'cancel')
    release(run, status)
  end
  return 1
end

function ops.hand_over(run, token)
  if not owns(run, token) then return end
  call('ZADD', QUEUED, 'NX', now(), run)
  release(run, 'queued')
end

-- Leave a run until its call is decided. Refused if that happened meanwhile.
function ops.pause(run, token, id)
  if not owns(run, token) then return 1 end
  if call('HEXISTS', DECISIONS .. run, id) + call('HEXISTS', RUN .. run, 'cancel') > 0 then return 0 end
  release(run, 'waiting')
  return 1
end

function ops.decide(run, id, decision)
  call('HSETNX', DECISIONS .. run, id, decision)
  if call('HGET', RUN .. run, 'status') == 'waiting' then
    call('ZADD', QUEUED, 'NX', now(), run)
    if call('EXISTS', OWNER .. run) == 0 then release(run, 'queued') end
  end
  return call('HGET', DECISIONS .. run, id)
end

function ops.cancel(run)
  if call('EXISTS', RUN .. run) == 1 then call('HSET', RUN .. run, 'cancel', 1) end
end

function ops.unowned(limit)
  local found = {}
  for _, run in ipairs(call('ZRANGE', QUEUED, 0, 4999)) do
    if call('EXISTS', OWNER .. run) == 0 then found[#found + 1] = run end
    if #found >= tonumber(limit) then break end
  end
  return found
end

function ops.info(run)
  return {call('HGETALL', RUN .. run), call('EXISTS', OWNER .. run), call('ZSCORE', QUEUED, run) and 1 or 0,
    call('LLEN', JOURNAL .. run)}
end

function ops.remove(run)
  call('DEL', RUN .. run, JOURNAL .. run, OWNER .. run, DECISIONS .. run)
  call('ZREM', RUNS, run)
  call('ZREM', QUEUED, run)
end

function ops.orchestrators(id, alive)
  if alive == '1' then call('ZADD', ORCHESTRATORS, now(), id) elseif id ~= '' then call('ZREM', ORCHESTRATORS, id) end
  call('ZREMRANGEBYSCORE', ORCHESTRATORS, 0, now() - 5000)
  return call('ZRANGE', ORCHESTRATORS, 0, -1)
end
