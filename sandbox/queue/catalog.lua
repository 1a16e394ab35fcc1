-- Where each block is. Each op is atomic, safe to repeat, and takes the arguments of the method of
-- the same name in catalog.py. A place is "pack offset length".

local function pack_of(place) return place and place:match('%S+') end

-- Until its next commit, a sandbox uses blocks that none of its checkpoints shows.
local function begin_saving(a)
  if call('HGET', SANDBOX .. a.lane, 'token') ~= a.token then return false end
  local sandbox = a.lane:match('[^/]*')
  if sandbox == a.lane then call('HSETNX', SANDBOX .. sandbox, 'saving', 1) end
  call('HSETNX', SANDBOX .. sandbox, 'store', a.store)
  return sandbox
end

local function is_saving(sandbox)
  return call('HEXISTS', SANDBOX .. sandbox, 'saving') + call('EXISTS', PENDING .. sandbox .. '/bare') > 0
end

-- Tells whether packs are registered, and asks Redis once for each.
local function registry()
  local known = {}
  return function(pack)
    if pack and known[pack] == nil then known[pack] = call('EXISTS', PACK .. pack) == 1 end
    return pack and known[pack]
  end
end

-- Calls `visit` with each block of a pack's table: its pack now, its length and its hash.
-- Those for which it returns true are listed as being in this pack.
local function each_block(a, visit)
  local offset = tonumber(a.start)
  for first = 1, #a.table, 36 * 1000 do
    local digests, places, lengths = {}, {}, {}
    for at = first, math.min(first + 36 * 1000 - 1, #a.table), 36 do
      local length = struct.unpack('>I4', a.table, at + 32)
      digests[#digests + 1], places[#places + 1] = a.table:sub(at, at + 31), a.pack .. ' ' .. offset .. ' ' .. length
      lengths[#lengths + 1], offset = length, offset + length
    end
    local writes = {}
    for index, place in ipairs(call('HMGET', BLOCKS .. a.store, unpack(digests))) do
      if visit(pack_of(place), lengths[index], digests[index]) then
        writes[#writes + 1] = digests[index]
        writes[#writes + 1] = places[index]
      end
    end
    if #writes > 0 then call('HSET', BLOCKS .. a.store, unpack(writes)) end
  end
end

local function register(a)
  call('HSET', PACK .. a.pack, 'store', a.store, 'size', a.size)
  call('SADD', PACKS .. a.store, a.pack)
end

function ops.claim(a)
  local digests, found, packs, is_registered = {}, {}, {}, registry()
  for at = 1, #a.digests, 32 do digests[#digests + 1] = a.digests:sub(at, at + 31) end
  for index, place in ipairs(call('HMGET', BLOCKS .. a.store, unpack(digests))) do
    found[index] = is_registered(pack_of(place)) and '1' or '0'
    if found[index] == '1' then packs[pack_of(place)] = (packs[pack_of(place)] or 0) + place:match('%d+$') end
  end
  local reply = {table.concat(found)}
  if next(packs) then
    local sandbox = begin_saving(a)
    if not sandbox then return false end
    for pack, bytes in pairs(packs) do pin(sandbox, pack, bytes) reply[#reply + 1] = pack end
  end
  return reply
end

-- A block that another writer stored meanwhile stays where it is, and this writer uses that one.
function ops.add(a)
  local sandbox = begin_saving(a)
  if not sandbox then return false end
  local is_registered, used = registry(), {}
  each_block(a, function(pack, length)
    local is_new = not is_registered(pack)
    pack = is_new and a.pack or pack
    used[pack] = (used[pack] or 0) + length
    return is_new
  end)
  register(a)
  for pack, bytes in pairs(used) do pin(sandbox, pack, bytes) end
  if not used[a.pack] then drop_pack(a.pack) end
  return 1
end

function ops.adopt(a)
  if call('EXISTS', PACK .. a.pack) + call('SISMEMBER', TRASH .. a.store, a.pack) > 0 then return end
  local is_registered = registry()
  each_block(a, function(pack) return not is_registered(pack) end)
  register(a)
  pin('*', a.pack)
end

function ops.stage(a)
  local sandbox = begin_saving(a)
  if sandbox then call('HSET', INPUTS .. sandbox, 'tree:' .. a.tree, '') end
  return sandbox and 1
end

function ops.drop(a) drop_pack(a.pack) end

function ops.inspect(a)
  local size, pins = unpack(call('HMGET', PACK .. a.pack, 'size', 'pins'))
  local users = call('SMEMBERS', USERS .. a.pack)
  for _, sandbox in ipairs(users) do
    if is_saving(sandbox) then return false end
  end
  return size and {size, pins, users}
end

function ops.replace(a)
  if a.pack and call('EXISTS', PACK .. a.pack) == 1 then return 1 end
  local token = a.lane == '' and call('GET', TURN .. 'tidy') or call('HGET', SANDBOX .. a.lane, 'token')
  if token ~= a.token or call('HGET', PACK .. a.old, 'pins') ~= a.pins then return 0 end
  if a.pack then
    each_block(a, function(pack) return pack == a.old end)
    register(a)
    for _, sandbox in ipairs(call('SMEMBERS', USERS .. a.old)) do pin(sandbox, a.pack, share_of(sandbox, a.old)) end
  end
  drop_pack(a.old)
  return 1
end

function ops.unlist(a)
  if call('EXISTS', PACK .. a.pack) == 1 then return end
  each_block(a, function(pack, _, digest)
    if pack == a.pack then call('HDEL', BLOCKS .. a.store, digest) end
  end)
end

function ops.prune(a)
  local page, is_registered = call('HSCAN', BLOCKS .. a.store, a.cursor, 'COUNT', 2000), registry()
  for at = 1, #page[2], 2 do
    if not is_registered(pack_of(page[2][at + 1])) then call('HDEL', BLOCKS .. a.store, page[2][at]) end
  end
  return page[1]
end

function ops.take_turn(a)
  if call('PTTL', TURN .. a.name) > 10000 then call('PEXPIRE', TURN .. a.name, 10000) end  -- the clock went back
  if (call('GET', TURN .. a.name) or a.begins and a.token) ~= a.token then return 0 end
  if a.ends then call('DEL', TURN .. a.name) else call('SET', TURN .. a.name, a.token, 'PX', 10000) end
  return 1
end
