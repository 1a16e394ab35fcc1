-- Every change to a run. Each op is atomic, safe to repeat if its reply is lost, and takes the
-- arguments of the method of the same name in journal.py.

local function owns(a) return call('HGET', RUN .. a.run, 'token') == a.token end

-- Milliseconds, or -2 with no owner. After the clock went back, a dead one would seem to have hours.
local function lease_left(run, lease)
  if call('PTTL', OWNER .. run) > tonumber(lease) then call('PEXPIRE', OWNER .. run, lease) end
  return call('PTTL', OWNER .. run)
end

local function push(run, event)
  call('PUBLISH', NEWS .. run, '{"after":' .. call('RPUSH', JOURNAL .. run, event) .. '}')
end

local function release(run, status)
  call('HSET', RUN .. run, 'status', status)
  call('HDEL', RUN .. run, 'token')
  call('DEL', OWNER .. run)
  if status == 'queued' then call('ZADD', QUEUED, 'NX', now(), run) else call('ZREM', QUEUED, run) end
  call('PUBLISH', NEWS .. run, '{"after":' .. call('LLEN', JOURNAL .. run) .. '}')
end

function ops.create(a)
  if call('HSETNX', RUN .. a.run, 'version', a.version) == 0 then return end
  local time = call('TIME')
  call('HSET', RUN .. a.run, 'task', a.task, 'setup', a.setup, 'created', now(), 'status', 'running', 'token', a.token)
  call('SET', OWNER .. a.run, a.token, 'PX', a.lease)
  call('ZADD', RUNS, time[1] .. string.format('%06d', time[2]), a.run)
  if a.source then
    call('COPY', JOURNAL .. a.source, JOURNAL .. a.run)
    call('LTRIM', JOURNAL .. a.run, 0, a.count - 1)
  else
    push(a.run, a.first)
  end
end

-- A run is in QUEUED only while orchestrators are meant to drive it. So one that a person has
-- taken up is not picked up again, unattended, if that person's process dies.
function ops.claim(a)
  if owns(a) then return 1 end
  if call('EXISTS', RUN .. a.run) == 0 or lease_left(a.run, a.lease) ~= -2 then return 0 end
  if not a.as_orchestrator then
    call('HDEL', RUN .. a.run, 'cancel')
    call('ZREM', QUEUED, a.run)
  elseif not call('ZSCORE', QUEUED, a.run) then
    return 0
  end
  call('SET', OWNER .. a.run, a.token, 'PX', a.lease)
  call('HSET', RUN .. a.run, 'token', a.token, 'status', 'running')
  call('HDEL', RUN .. a.run, 'closed')
  return 1
end

function ops.renew(a)
  if not owns(a) then return 'deposed' end
  call('SET', OWNER .. a.run, a.token, 'PX', a.lease)
  return call('HEXISTS', RUN .. a.run, 'cancel') == 1 and 'cancelled' or ''
end

function ops.set_setup(a)
  if owns(a) then call('HSET', RUN .. a.run, 'setup', a.setup) end
end

-- A result leaves the ledger in the same step as it enters the journal.
function ops.append(a)
  if call('LINDEX', JOURNAL .. a.run, a.index) == a.event then return 1 end
  if not owns(a) or call('LLEN', JOURNAL .. a.run) ~= tonumber(a.index) then return 0 end
  push(a.run, a.event)
  if a.takes_mail then call('LPOP', MAIL .. a.run) end
  call('HSET', RUN .. a.run, 'totals', a.totals, 'status', a.status, 'updated', now())
  for _, id in ipairs(cjson.decode(a.answered)) do
    call('DEL', RESULT .. id, BLOB .. id)
    call('SREM', UNREAD .. a.run, id)
  end
  if a.status ~= 'running' and a.status ~= 'waiting' then
    call('HDEL', RUN .. a.run, 'cancel')
    release(a.run, a.status)
  end
  return 1
end

function ops.hand_over(a)
  if owns(a) then release(a.run, a.queued and 'queued' or 'running') end
end

function ops.pause(a)
  if not owns(a) then return 1 end
  if call('HEXISTS', DECISIONS .. a.run, a.call) + call('HEXISTS', RUN .. a.run, 'cancel') > 0 then return 0 end
  release(a.run, 'waiting')
  return 1
end

-- Only an orchestrator leaves a run while it waits. One that still has a token stays its driver's.
function ops.decide(a)
  local is_first = call('HSETNX', DECISIONS .. a.run, a.call, a.decision) == 1
  local status, token = unpack(call('HMGET', RUN .. a.run, 'status', 'token'))
  if is_first and status == 'waiting' then
    if token then call('HSET', RUN .. a.run, 'status', 'running') else release(a.run, 'queued') end
  end
  return call('HGET', DECISIONS .. a.run, a.call)
end

-- A message is taken only while some loop is sure to read it. A note waits for the next message.
function ops.post(a)
  local status, closed, cancel = unpack(call('HMGET', RUN .. a.run, 'status', 'closed', 'cancel'))
  local is_driven = call('EXISTS', OWNER .. a.run) == 1 or call('ZSCORE', QUEUED, a.run) or status == 'waiting'
  if call('LPOS', MAIL .. a.run, a.mail) then return 'posted' end
  if not status or not (a.is_quiet or is_driven and not closed and not cancel) then return 'closed' end
  if call('LLEN', MAIL .. a.run) >= 100 then return 'full' end
  call('RPUSH', MAIL .. a.run, a.mail)
  return 'posted'
end

function ops.close_mail(a)
  if not owns(a) then return 1 end
  for _, mail in ipairs(a.unless_waiting and call('LRANGE', MAIL .. a.run, 0, -1) or {}) do
    if mail:sub(1, 18) == '{"kind": "message"' then return 0 end
  end
  call('HSET', RUN .. a.run, 'closed', 1)
  return 1
end

function ops.lease_left(a) return lease_left(a.run, a.lease) end

function ops.cancel(a)
  if call('EXISTS', RUN .. a.run) == 1 then call('HSET', RUN .. a.run, 'cancel', 1) end
end

function ops.unowned(a)
  local found = {}
  for _, run in ipairs(call('ZRANGE', QUEUED, 0, 4999)) do
    if lease_left(run, a.lease) == -2 then found[#found + 1] = run end
    if #found >= tonumber(a.limit) then break end
  end
  return found
end

function ops.info(a)
  local used, bytes = unpack(call('HMGET', SANDBOX .. a.run, 'used', 'bytes'))
  for _, at in ipairs(call('HMGET', RUN .. a.run, 'created', 'updated')) do used = math.max(used or 0, at or 0) end
  if not bytes and call('HGET', SANDBOX .. a.run, 'version') == '1' then
    for _, checkpoint in ipairs(call('HVALS', CHECKPOINTS .. a.run)) do bytes = (bytes or 0) + cjson.decode(checkpoint).size end
  end
  return {call('HMGET', RUN .. a.run, 'status', 'task', 'created', 'totals'), lease_left(a.run, a.lease) ~= -2 and 1 or 0,
    call('ZSCORE', QUEUED, a.run) and 1 or 0, call('LLEN', JOURNAL .. a.run), used, tonumber(bytes or 0)}
end

function ops.remove(a)
  call('DEL', RUN .. a.run, JOURNAL .. a.run, OWNER .. a.run, DECISIONS .. a.run, MAIL .. a.run)
  call('ZREM', RUNS, a.run)
  call('ZREM', QUEUED, a.run)
end

function ops.orchestrators(a)
  if a.alive then call('ZADD', ORCHESTRATORS, now(), a.alive) end
  if a.gone then call('ZREM', ORCHESTRATORS, a.gone) end
  call('ZREMRANGEBYSCORE', ORCHESTRATORS, 0, now() - 5000)
  call('ZREMRANGEBYSCORE', ORCHESTRATORS, now() + 5000, '+inf')
  return call('ZRANGE', ORCHESTRATORS, 0, -1)
end
