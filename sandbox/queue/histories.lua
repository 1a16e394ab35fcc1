-- These ops move the journals of runs that have ended to the store and back, so that they do not fill
-- Redis's memory. Each takes the arguments of the method of the same name in histories.py.
--
-- While a run's journal and setup are in the store, its record has the field `history`, which is the
-- ref of their tree. Nobody may then read or claim the run. HISTORIES lists every other run.

-- Return whether a run has come to rest, and no process drives it or is meant to. One that seems to
-- have crashed has not: a jump of the clock ends a living owner's lease and makes its run look old.
local function has_ended(run)
  local status, token = unpack(call('HMGET', RUN .. run, 'status', 'token'))
  local is_active = status == 'waiting' or status == 'running'
  return status and not is_active and not call('ZSCORE', QUEUED, run) and
    not (token and is_leased(OWNER .. run))
end

-- Record the time in milliseconds from which a run counts as left alone.
local function note_last_use(run, time) call('ZADD', HISTORIES, string.format('%.0f', time * 1000), run) end

-- Return some runs that have ended, and whose journals have not changed or been fetched for `age`
-- seconds. They do not come up again for as long.
function ops.due(a)
  local batch_size = 50
  if call('HSETNX', STACK, 'histories', 1) == 1 then call('COPY', RUNS, HISTORIES, 'REPLACE') end
  local long_ago = now() - a.age * 1000
  local due = {}
  local bound = string.format('%.0f', long_ago * 1000)
  for _, run in ipairs(call('ZRANGEBYSCORE', HISTORIES, 0, bound, 'LIMIT', 0, batch_size)) do
    local updated = tonumber(call('HGET', RUN .. run, 'updated') or 0)
    if call('EXISTS', RUN .. run) == 0 then
      call('ZREM', HISTORIES, run)
    elseif updated > long_ago then
      note_last_use(run, updated)
    else
      note_last_use(run, now())
      if has_ended(run) then due[#due + 1] = run end
    end
  end
  return due
end

-- Delete a run's journal and setup, which the tree `tree` now has, and return 1. Return 0 if the run
-- has gone on since they were read.
function ops.move_out(a)
  local history, setup = unpack(call('HMGET', RUN .. a.run, 'history', 'setup'))
  if history then return history == a.tree and 1 or 0 end
  local is_unchanged = call('LLEN', JOURNAL .. a.run) == tonumber(a.length) and setup == a.setup
  if not is_unchanged or not has_ended(a.run) then return 0 end
  local earlier_tree = call('HGET', RUN .. a.run, 'earlier_history')
  if earlier_tree and earlier_tree ~= a.tree then call('HDEL', INPUTS .. a.run, 'tree:' .. earlier_tree) end
  -- The later version keeps earlier releases from taking the missing journal for an empty one.
  call('HSET', RUN .. a.run, 'history', a.tree, 'length', a.length, 'children', a.children,
    'version', a.version)
  call('HDEL', RUN .. a.run, 'setup', 'token')
  call('DEL', JOURNAL .. a.run)
  call('ZREM', HISTORIES, a.run)
  return 1
end

-- Put some events, which are lines of `events`, back into a run's journal from the index `start` on.
function ops.put_back(a)
  if call('HGET', RUN .. a.run, 'history') ~= a.tree then return end
  local length = call('LLEN', JOURNAL .. a.run)
  local index = tonumber(a.start)
  for event in a.events:gmatch('[^\n]+') do
    if index == length then length = call('RPUSH', JOURNAL .. a.run, event) end
    index = index + 1
  end
end

-- Make a run readable again, if its whole journal is back.
function ops.move_in(a)
  local history, length = unpack(call('HMGET', RUN .. a.run, 'history', 'length'))
  if history ~= a.tree or call('LLEN', JOURNAL .. a.run) ~= tonumber(length) then return end
  call('HSET', RUN .. a.run, 'setup', a.setup, 'version', a.version, 'earlier_history', a.tree)
  call('HDEL', RUN .. a.run, 'history', 'length', 'children')
  note_last_use(a.run, now())
end
