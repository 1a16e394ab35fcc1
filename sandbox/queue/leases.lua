-- This file has the one rule for leases. A lease is a key that expires unless its holder renews it.
-- Workers, the owners of runs, locks and open chats all have one.

-- Return how many milliseconds a lease lasts. The whole stack shares this setting.
local function lease_length()
  local default = 4000
  return tonumber(call('HGET', STACK, 'lease') or default)
end

-- Return the milliseconds that a lease of the given length has left, or false if it has lapsed.
-- After the clock has gone back, a dead holder would seem to have hours left, so that is cut back.
local function lease_left(key, length)
  local left = call('PTTL', key)
  if left > length then
    call('PEXPIRE', key, length)
    return length
  end
  local no_such_key = -2
  if left == no_such_key then return false end
  return left
end

-- Return whether the holder of a lease of the usual length has renewed it in time.
local function is_leased(key)
  return lease_left(key, lease_length()) ~= false
end

-- Tell a client how many milliseconds a lease lasts.
function ops.lease_length()
  return lease_length()
end

-- Take, renew or release a lock. Return its length in milliseconds, or 0 if the token does not
-- have it. A lock lasts longer than other leases, since its holder may be busy with a large input.
function ops.lock(a)
  local key = LOCK .. a.name
  local length = math.floor(lease_length() * 2.5)
  local is_free = not lease_left(key, length)
  local is_acquiring = is_free and a.acquire
  if not is_acquiring and call('GET', key) ~= a.token then return 0 end
  if a.release then
    call('DEL', key)
  else
    call('SET', key, a.token, 'PX', length)
  end
  return length
end
