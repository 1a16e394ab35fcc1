-- A timer is a line of words that says what a server must do, with the time at which that is due.

-- Have a timer come due in so many milliseconds, whether or not it is set already.
function ops.set(a) call('ZADD', TIMERS, now() + a.delay, a.timer) end

-- Return some timers that are due, and the time at which they come due again unless they are ended.
-- This also records for some milliseconds that a server is running.
function ops.take(a)
  local batch_size = 100
  call('SET', SERVING, 1, 'PX', a.serving)
  local again = now() + a.lease
  local due = call('ZRANGEBYSCORE', TIMERS, 0, now(), 'LIMIT', 0, batch_size)
  for _, timer in ipairs(due) do call('ZADD', TIMERS, again, timer) end
  return {due, again}
end

-- Delete a timer, unless it has been set anew since it was taken.
function ops.finish(a)
  if tonumber(call('ZSCORE', TIMERS, a.timer)) == tonumber(a.again) then call('ZREM', TIMERS, a.timer) end
end
