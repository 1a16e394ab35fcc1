-- Every change to a sandbox or a call. Each op is atomic, and safe to repeat if its reply is lost.

local DAY, GRACE = 86400, 1500
local OPEN = RQ_QUEUE .. OPEN_QUEUE

local function queue_of(token) return RQ_QUEUE .. QUEUE_NAME .. token end
local function open_job(box) return 'open-' .. redis.sha1hex(box) end
local function owns(box, token) return call('HGET', BOX .. box, 'token') == token end

local function tell(worker, ...)
  if call('EXISTS', WORKER .. worker) == 0 then return end
  call('RPUSH', INBOX .. worker, cjson.encode({...}))
end

local function store_job(id, func, argument, description, queue)
  call('HSET', RQ_JOB .. id, 'status', 'queued', 'origin', queue, 'description', description,
    'data', '["fumehood.sandbox.jobs.' .. func .. '",null,[' .. argument .. '],{}]')
end

local function drop_job(queue, id)
  if call('LREM', queue .. ':intermediate', 0, id) == 0 then call('LREM', queue, 0, id) end
  call('DEL', RQ_JOB .. id)
end

-- An unowned sandbox has an "open" job exactly while it has unanswered calls.
local function sync_open(box)
  local id = open_job(box)
  if call('EXISTS', PENDING .. box) == 0 or call('HEXISTS', BOX .. box, 'token') == 1 then
    call('ZREM', WAITING, box)
    call('LREM', OPEN, 0, id)
    drop_job(OPEN, id)
  elseif not call('LPOS', OPEN, id) then
    call('ZADD', WAITING, 'NX', now(), box)
    store_job(id, 'open_sandbox', cjson.encode(box), 'open ' .. box, OPEN_QUEUE)
    call('SADD', RQ_QUEUES, OPEN)
    call('RPUSH', OPEN, id)
  end
end

local function disown(box)
  local token, worker = unpack(call('HMGET', BOX .. box, 'token', 'worker'))
  if token then
    call('DEL', queue_of(token), queue_of(token) .. ':intermediate')
    call('SREM', RQ_QUEUES, queue_of(token))
    call('SREM', HELD .. worker, box)
    call('HDEL', BOX .. box, 'token', 'worker', 'doubted', 'note')
  end
  sync_open(box)
end

local function revoke(box)
  local token, worker = unpack(call('HMGET', BOX .. box, 'token', 'worker'))
  if token then tell(worker, 'revoke', token) end
  disown(box)
end

-- A lapsed lease gets a moment's grace: after an outage of Redis itself, every lease has lapsed.
local function rescue(box)
  local worker, doubted = unpack(call('HMGET', BOX .. box, 'worker', 'doubted'))
  if not worker then
    sync_open(box)
  elseif call('EXISTS', WORKER .. worker) == 1 then
    if doubted then call('HDEL', BOX .. box, 'doubted') end
  elseif not doubted then
    call('HSET', BOX .. box, 'doubted', now())
  elseif now() - doubted >= GRACE then
    disown(box)
  end
end

-- The only place where a call gets its result. It ends the call, so the first result wins.
local function finish(box, id, result)
  call('XADD', REPLY .. id, '*', 'result', result)
  call('SADD', UNREAD .. box:match('[^/]*'), id)
  if call('HGET', CALL .. id, 'durable') ~= '1' then  -- a run's call keeps both until it is journaled
    call('EXPIRE', REPLY .. id, DAY)
    call('DEL', BLOB .. id)
  end
  call('DEL', CALL .. id, RQ_JOB .. id)
  call('LREM', PENDING .. box, 1, id)
  local token = call('HGET', BOX .. box, 'token')
  if token then drop_job(queue_of(token), id) else sync_open(box) end
end

local function refill(box, token)
  call('DEL', queue_of(token), queue_of(token) .. ':intermediate')
  for _, id in ipairs(call('LRANGE', PENDING .. box, 0, -1)) do call('RPUSH', queue_of(token), id) end
end

-- Objects that a fork may share are left to gc.
local function discard(box, point)
  local store, shared = unpack(call('HMGET', BOX .. box, 'store', 'shared'))
  if not shared then call('SADD', TRASH .. store, cjson.decode(point).object) end
end

local function remove(box, result)
  for _, id in ipairs(call('SMEMBERS', UNREAD .. box)) do call('DEL', REPLY .. id, BLOB .. id) end
  for _, id in ipairs(call('LRANGE', PENDING .. box, 0, -1)) do
    finish(box, id, result)
    call('DEL', BLOB .. id)
    call('EXPIRE', REPLY .. id, 10)  -- for a caller that still waits
  end
  revoke(box)
  for _, point in ipairs(call('HVALS', POINTS .. box)) do discard(box, point) end
  call('DEL', BOX .. box, POINTS .. box, INPUTS .. box)
  call('SREM', BOXES, box)
end

-- For callers ------------------------------------------------------------------------------------

function ops.create(box, version, kind, policy)
  if call('HSETNX', BOX .. box, 'version', version) == 1 then
    call('HSET', BOX .. box, 'kind', kind, 'policy', policy, 'head', 0, 'last', 0, 'used', now())
    call('SADD', BOXES, box)
  end
  return call('HMGET', BOX .. box, 'version', 'policy')
end

-- Change what a container is built from. Its holder loses it, so the next call starts afresh.
function ops.reset(box, field, value)
  if call('EXISTS', BOX .. box) == 0 then return end
  call('HSET', BOX .. box, field, value)
  revoke(box)
end

function ops.fork(source, box, kind, head)
  if call('EXISTS', BOX .. source) == 0 then return 0 end
  if call('EXISTS', BOX .. box) == 1 then return 1 end
  call('HSET', BOX .. source, 'shared', 1)
  for _, prefix in ipairs({BOX, POINTS, INPUTS}) do call('COPY', prefix .. source, prefix .. box) end
  call('HDEL', BOX .. box, 'token', 'worker', 'doubted', 'note', 'opens', 'committed')
  call('HSET', BOX .. box, 'kind', kind, 'used', now())
  if head ~= '' then call('HSET', BOX .. box, 'head', head) end
  call('SADD', BOXES, box)
  call('HINCRBY', STACK, 'forks', 1)
  return 1
end

function ops.remove(box, side, result)
  remove(box, result)
  remove(side, result)
  call('DEL', UNREAD .. box)
end

function ops.forget(seen)
  for box, id in seen:gmatch('(%S+) (%S+)') do
    call('DEL', REPLY .. id)
    call('SREM', UNREAD .. box, id)
  end
end

-- `run` and `owner` fence a run's calls: a deposed orchestrator must not send an old call again.
function ops.submit(box, run, owner, seen, ...)
  if run ~= '' and call('HGET', RUN .. run, 'token') ~= owner then return 'deposed' end
  ops.forget(seen)
  local calls = {...}
  for i = 1, #calls, 7 do
    local id, lane, durable, request, description, bulk, timeout = unpack(calls, i, i + 6)
    local target = box .. lane
    if call('EXISTS', BOX .. target) == 0 then
      local version, policy = unpack(call('HMGET', BOX .. box, 'version', 'policy'))
      if not version then return 'removed' end
      ops.create(target, version, 'side', policy)
    end
    if call('EXISTS', CALL .. id, REPLY .. id) == 0 then
      local token = call('HGET', BOX .. target, 'token')
      call('HSET', CALL .. id, 'box', target, 'durable', durable, 'bulk', bulk, 'sent', now(),
        'timeout', timeout)
      store_job(id, 'run_call', request, description, token and QUEUE_NAME .. token or '')
      call('PERSIST', BLOB .. id)
      call('RPUSH', PENDING .. target, id)
      if token then call('RPUSH', queue_of(token), id) else sync_open(target) end
    end
  end
  return 'ok'
end

-- Reopen the call's sandbox if it is orphaned, and say how the call stands.
function ops.nudge(id)
  local box, by, attempts = unpack(call('HMGET', CALL .. id, 'box', 'token', 'attempts'))
  if not box then return cjson.encode({state = call('EXISTS', REPLY .. id) == 1 and 'answered' or 'gone'}) end
  rescue(box)
  local token, note, policy = unpack(call('HMGET', BOX .. box, 'token', 'note', 'policy'))
  -- The call that this one depends on: itself if it runs, or else the first in line.
  local current = token and by == token and id or call('LINDEX', PENDING .. box, 0)
  local runner, began, timeout = unpack(call('HMGET', CALL .. current, 'token', 'began', 'timeout'))
  local state, workers, late = token and 'opening' or 'unowned', 0, 0
  if token and runner == token then
    state, late = 'running', (now() - began) / 1000 - timeout
  end
  for _, worker in ipairs(call('SMEMBERS', WORKERS)) do workers = workers + call('EXISTS', WORKER .. worker) end
  return cjson.encode({state = state, workers = workers, note = note or '', policy = policy,
    attempts = tonumber(attempts or 0), current = current, late = late})
end

-- Answer in the worker's place. Unless `force`d, a running call is only asked to stop.
function ops.answer(id, result, force)
  local box, by = unpack(call('HMGET', CALL .. id, 'box', 'token'))
  if not box then return end
  if by and owns(box, by) then
    tell(call('HGET', BOX .. box, 'worker'), 'cancel', by, id)
    if force ~= '1' then return end
    finish(box, id, result)
    -- What the call did must not reach a checkpoint, and its holder may be stuck.
    if call('HGET', BOX .. box, 'kind') ~= 'side' then revoke(box) end
  else
    finish(box, id, result)
  end
end

-- For workers ------------------------------------------------------------------------------------

function ops.beat(worker, state, milliseconds, stack)
  call('HSETNX', STACK, 'id', stack)
  call('SET', WORKER .. worker, state, 'PX', milliseconds)
  call('SADD', WORKERS, worker)
end

function ops.decline(box)
  call('LREM', OPEN .. ':intermediate', 0, open_job(box))
  sync_open(box)
end

function ops.claim(box, worker, token)
  if not owns(box, token) then
    if call('EXISTS', PENDING .. box) == 0 or call('HEXISTS', BOX .. box, 'token') == 1 then
      sync_open(box)
      return false
    end
    call('HSET', BOX .. box, 'token', token, 'worker', worker, 'used', now())
    call('HINCRBY', BOX .. box, 'opens', 1)
    call('HINCRBY', STACK, 'opens', 1)
    call('SADD', HELD .. worker, box)
    call('SADD', WORKERS, worker)
    call('SADD', RQ_QUEUES, queue_of(token))
    sync_open(box)
    refill(box, token)
  end
  local chain, point = {}, call('HGET', POINTS .. box, call('HGET', BOX .. box, 'head'))
  while point do
    table.insert(chain, 1, point)
    point = call('HGET', POINTS .. box, cjson.decode(point).parent)
  end
  return {call('HGETALL', BOX .. box), chain}
end

-- A dequeue whose reply was lost has left its job in limbo.
function ops.resync(box, token)
  if not owns(box, token) then return 0 end
  refill(box, token)
  return 1
end

function ops.note(box, token, text)
  if owns(box, token) then call('HSET', BOX .. box, 'note', text) end
end

function ops.begin(box, token, id)
  if not owns(box, token) then return false end
  local target, by, bulk, sent = unpack(call('HMGET', CALL .. id, 'box', 'token', 'bulk', 'sent'))
  if target ~= box then
    call('LREM', queue_of(token) .. ':intermediate', 0, id)
    return false
  end
  local attempts = call('HINCRBY', CALL .. id, 'attempts', by == token and 0 or 1)
  call('HSET', CALL .. id, 'token', token, 'began', now())
  call('HDEL', BOX .. box, 'opens')
  return {attempts, bulk, now() - sent}
end

-- Sent behind a holder's dequeue: the job that it took, and `begin` too if it is `ready`.
function ops.take(box, token, ready)
  if not owns(box, token) then return false end
  local id = call('LINDEX', queue_of(token) .. ':intermediate', -1)
  if not id then return {{}, false} end
  return {call('HGETALL', RQ_JOB .. id), ready == '1' and ops.begin(box, token, id)}
end

function ops.progress(id, token, stream, offset, data)
  if call('HGET', CALL .. id, 'token') == token then
    call('XADD', REPLY .. id, 'MAXLEN', '~', 200, '*', 'stream', stream, 'offset', offset, 'data', data)
  end
end

-- The commit: the checkpoint and the result together, and only by the sandbox's holder.
-- The arguments after `point` are checkpoints that it replaces for good.
function ops.commit(box, token, id, result, background, store, point, ...)
  if not owns(box, token) then return 0 end
  if id ~= '' and call('EXISTS', CALL .. id) == 0 then
    return call('HGET', BOX .. box, 'committed') == id and 1 or 0
  end
  call('HSET', BOX .. box, 'committed', id, 'background', background, 'used', now())
  call('HDEL', BOX .. box, 'opens')
  if point ~= '' then
    local number = cjson.decode(point).number
    call('HSET', POINTS .. box, number, point)
    call('HSET', BOX .. box, 'head', number, 'last', number, 'store', store)
    if call('EXISTS', INPUTS .. box) == 0 then
      for _, old in ipairs({...}) do
        local replaced = call('HGET', POINTS .. box, old)
        if replaced then discard(box, replaced) call('HDEL', POINTS .. box, old) end
      end
    end
  end
  if id ~= '' then finish(box, id, result) end
  return 1
end

function ops.release(box, token)
  if owns(box, token) then disown(box) end
end

-- Take over from dead workers, and send again the "open" jobs that died with them.
function ops.sweep()
  for _, worker in ipairs(call('SMEMBERS', WORKERS)) do
    if call('EXISTS', WORKER .. worker) == 0 then
      for _, box in ipairs(call('SMEMBERS', HELD .. worker)) do rescue(box) end
      if call('EXISTS', HELD .. worker) == 0 then
        call('SREM', WORKERS, worker)
        call('DEL', INBOX .. worker)
      end
    end
  end
  for _, box in ipairs(call('ZRANGE', WAITING, 0, 99)) do sync_open(box) end
end

function ops.oldest_wait()
  local oldest = call('ZRANGE', WAITING, 0, 0, 'WITHSCORES')[2]
  return {call('ZCARD', WAITING), oldest and now() - oldest or 0}
end
