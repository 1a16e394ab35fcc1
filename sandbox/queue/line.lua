-- These functions keep the line of lanes that wait for a container, and decide whose turn it is.
--
-- A free slot goes to the user who has the fewest. That user's clients take turns, and each
-- client's sandboxes keep their order. So a large batch holds up neither a colleague nor its own
-- user's chat. A tenant other than the default one counts as one user, whose clients are its people.

-- Return the user and the client that a lane counts for. Each is '' if none was recorded.
local function caller_of(lane)
  local user, client = unpack(call('HMGET', SANDBOX .. lane, 'creator', 'client'))
  return user or '', client or ''
end

-- Return the user and the client in whose turns a lane waits.
local function turn_taker_of(lane)
  local user, client = caller_of(lane)
  local tenant = tenant_of(lane)
  if tenant == 'default' then return user, client end
  return tenant .. '~', user
end

-- Put a lane in the line, unless it is there. It gets the turn after its client's last one.
local function join_line(lane)
  call('ZADD', WAITING, 'NX', now(), lane)
  local user, client = turn_taker_of(lane)
  if call('ZSCORE', LINE .. user, lane) then return end
  local current_turn = call('ZRANGE', LINE .. user, 0, 0, 'WITHSCORES')[2] or 0
  local last_turn = call('HGET', TURNS .. user, client) or 0
  local turn = math.max(current_turn, last_turn) + 1
  call('HSET', TURNS .. user, client, turn)
  call('ZADD', LINE .. user, turn, lane)
  call('SADD', WAITING_USERS, user)
end

-- Take a lane out of one user's line, and forget a line that is then empty.
local function leave_line_of(user, lane)
  if call('ZREM', LINE .. user, lane) == 1 and call('EXISTS', LINE .. user) == 0 then
    call('DEL', TURNS .. user)
    call('SREM', WAITING_USERS, user)
  end
end

-- Take a lane out of the line, if it is there.
local function leave_line(lane)
  if call('ZREM', WAITING, lane) == 1 then leave_line_of((turn_taker_of(lane)), lane) end
end

-- Return the first lane of a user's line that is not a key of `skipped`, and since when it waits.
local function first_in_line(user, skipped)
  local place = 0
  while true do
    local lane = call('ZRANGE', LINE .. user, place, place)[1]
    if not lane then return nil end
    local since = call('ZSCORE', WAITING, lane)
    if not since then
      -- A process of an earlier release has taken or removed the lane.
      leave_line_of(user, lane)
    elseif skipped[lane] then
      place = place + 1
    else
      return lane, tonumber(since)
    end
  end
end

-- Return the lane whose turn it is and since when it waits, or nil. The keys of `skipped` are left
-- out. If `tenants` has any keys, so are the lanes of all other tenants.
local function next_in_line(skipped, tenants)
  local best = {slots = math.huge}
  for _, user in ipairs(call('SMEMBERS', WAITING_USERS)) do
    local lane, since
    if not next(tenants) or tenants[tenant_of(user)] then lane, since = first_in_line(user, skipped) end
    local slots = call('SCARD', SLOTS .. user)
    local is_ahead = lane and (slots < best.slots or (slots == best.slots and since < best.since))
    if is_ahead then best = {lane = lane, since = since, slots = slots} end
  end
  return best.lane, best.since
end

-- Return how many of a user's lanes wait.
local function count_waiting(user) return call('ZCARD', LINE .. user) end

-- Count a lane among the slots that its user has.
local function take_slot(lane) call('SADD', SLOTS .. turn_taker_of(lane), lane) end

-- No longer count a lane among the slots that its user has.
local function free_slot(lane) call('SREM', SLOTS .. turn_taker_of(lane), lane) end
