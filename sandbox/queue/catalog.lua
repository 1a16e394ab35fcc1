-- The catalog records where each block is. Each op is atomic, safe to repeat, and takes the arguments
-- of the method of the same name in catalog.py. A block's place is the text "pack offset length".

local DIGEST_BYTES = 32
-- An entry of a pack's table is a block's SHA-256, and then its length in four bytes.
local ENTRY_BYTES = 36

-- Return the name of the pack in a block's place, or false if the block has no place.
local function pack_of(place) return place and place:match('%S+') end

-- Record the store of a lane's sandbox, and for the workspace lane that a save is under way: until
-- its next commit, the sandbox uses blocks that none of its checkpoints shows. Return the sandbox's
-- name, or false if the lease is lost.
local function begin_saving(a)
  if call('HGET', SANDBOX .. a.lane, 'token') ~= a.token then return false end
  local sandbox = a.lane:match('[^/]*')
  if sandbox == a.lane then call('HSETNX', SANDBOX .. sandbox, 'saving', 1) end
  call('HSETNX', SANDBOX .. sandbox, 'store', a.store)
  return sandbox
end

-- Return whether a sandbox may use blocks that nothing shows yet, because its workspace is in the
-- middle of a save, or its containerless lane has an unanswered call.
local function is_saving(sandbox)
  if call('HEXISTS', SANDBOX .. sandbox, 'saving') == 1 then return true end
  return call('EXISTS', PENDING .. sandbox .. '/bare') == 1
end

-- Return a function that tells whether a pack is registered, and asks Redis once for each pack.
local function new_registration_check()
  local known = {}
  return function(pack)
    if pack and known[pack] == nil then known[pack] = call('EXISTS', PACK .. pack) == 1 end
    return pack and known[pack]
  end
end

-- Return a function that tells whether the block with a hash is known to be corrupt.
local function new_damage_check(store)
  local has_damage = call('EXISTS', DAMAGED .. store) == 1
  return function(digest) return has_damage and call('SISMEMBER', DAMAGED .. store, digest) == 1 end
end

-- Call `should_list` for each block in the table of `a.pack`, with the pack that the catalog has
-- for the block now, its length and its hash. If that returns true, list the block as in `a.pack`.
local function each_block(a, should_list)
  local offset = tonumber(a.start)
  local page_bytes = ENTRY_BYTES * 1000
  for first = 1, #a.table, page_bytes do
    local digests = {}
    local places = {}
    local lengths = {}
    for at = first, math.min(first + page_bytes - 1, #a.table), ENTRY_BYTES do
      local length = struct.unpack('>I4', a.table, at + DIGEST_BYTES)
      digests[#digests + 1] = a.table:sub(at, at + DIGEST_BYTES - 1)
      places[#places + 1] = a.pack .. ' ' .. offset .. ' ' .. length
      lengths[#lengths + 1] = length
      offset = offset + length
    end
    local writes = {}
    for index, place in ipairs(call('HMGET', BLOCKS .. a.store, unpack(digests))) do
      if should_list(pack_of(place), lengths[index], digests[index]) then
        writes[#writes + 1] = digests[index]
        writes[#writes + 1] = places[index]
      end
    end
    if #writes > 0 then call('HSET', BLOCKS .. a.store, unpack(writes)) end
  end
end

-- Add a pack, with its size, to the list of its store's packs.
local function register(a)
  call('HSET', PACK .. a.pack, 'store', a.store, 'size', a.size)
  if call('SADD', PACKS .. a.store, a.pack) == 1 then count_store_bytes(a.store, a.size) end
end

-- Return the bytes of all the packs of a store. They are counted once, and then kept up to date.
local function bytes_of_store(store)
  if call('HEXISTS', STORE_BYTES, store) == 0 then
    call('HSET', STORE_BYTES, store, 0)
    for _, pack in ipairs(call('SMEMBERS', PACKS .. store)) do
      count_store_bytes(store, call('HGET', PACK .. pack, 'size'))
    end
  end
  return tonumber(call('HGET', STORE_BYTES, store))
end

-- Tell a client how many bytes all the packs of a store have.
function ops.size(a) return bytes_of_store(a.store) end

-- Have a sandbox start to use those of the given blocks that are stored. Return a text with a '1'
-- or a '0' for each block, followed by the packs used. A corrupt block counts as not stored. Return
-- false if the lease is lost and any block is stored.
function ops.claim(a)
  local digests = {}
  for at = 1, #a.digests, DIGEST_BYTES do digests[#digests + 1] = a.digests:sub(at, at + DIGEST_BYTES - 1) end
  local is_registered = new_registration_check()
  local is_damaged = new_damage_check(a.store)
  local found = {}
  local bytes_by_pack = {}
  for index, place in ipairs(call('HMGET', BLOCKS .. a.store, unpack(digests))) do
    local pack = pack_of(place)
    if is_registered(pack) and not is_damaged(digests[index]) then
      found[index] = '1'
      local length = place:match('%d+$')
      bytes_by_pack[pack] = (bytes_by_pack[pack] or 0) + length
    else
      found[index] = '0'
    end
  end
  local reply = {table.concat(found)}
  if next(bytes_by_pack) then
    local sandbox = begin_saving(a)
    if not sandbox then return false end
    for pack, bytes in pairs(bytes_by_pack) do
      pin(sandbox, pack, bytes)
      reply[#reply + 1] = pack
    end
  end
  return reply
end

-- List a pack that was just stored, and have a sandbox use its blocks. A block that another writer
-- stored meanwhile stays where it is, and this writer uses that one. A corrupt block is replaced,
-- for all who used its pack. Return 1, false if the lease is lost, or 0 if the pack is over the quota
-- of the sandbox's tenant.
function ops.add(a)
  local sandbox = begin_saving(a)
  if not sandbox then return false end
  local quota = call('EXISTS', PACK .. a.pack) == 0 and setting_of(tenant_of(sandbox), 'max_storage')
  if quota and bytes_of_store(a.store) + a.size > quota then
    call('SADD', TRASH .. a.store, a.pack)
    return 0
  end
  local is_registered = new_registration_check()
  local bytes_by_pack = {}
  local is_damaged = new_damage_check(a.store)
  local mended_packs = {}
  each_block(a, function(pack, length, digest)
    local is_new = not is_registered(pack)
    if is_damaged(digest) then
      call('SREM', DAMAGED .. a.store, digest)
      if not is_new then mended_packs[pack] = length end
      is_new = true
    end
    if is_new then pack = a.pack end
    bytes_by_pack[pack] = (bytes_by_pack[pack] or 0) + length
    return is_new
  end)
  register(a)
  for pack, bytes in pairs(bytes_by_pack) do pin(sandbox, pack, bytes) end
  for pack, length in pairs(mended_packs) do
    for _, user in ipairs(call('SMEMBERS', USERS .. pack)) do pin(user, a.pack, length) end
  end
  if not bytes_by_pack[a.pack] then drop_pack(a.pack) end
  return 1
end

-- List a pack that was found in the store, for the user '*', unless it is known or in the trash.
function ops.adopt(a)
  if call('EXISTS', PACK .. a.pack) == 1 or call('SISMEMBER', TRASH .. a.store, a.pack) == 1 then return end
  local is_registered = new_registration_check()
  each_block(a, function(pack) return not is_registered(pack) end)
  register(a)
  pin('*', a.pack)
end

-- Keep a tree for as long as a sandbox exists. Return 1, or false if the lease is lost.
function ops.stage(a)
  local sandbox = begin_saving(a)
  if not sandbox then return false end
  call('HSET', INPUTS .. sandbox, 'tree:' .. a.tree, '')
  return 1
end

-- Unlist a pack that the store no longer has.
function ops.drop(a) drop_pack(a.pack) end

-- Return a pack's size, its count of pins and its users. Return false if the pack is not listed, or
-- if one of its users is in the middle of a save.
function ops.inspect(a)
  local size, pins = unpack(call('HMGET', PACK .. a.pack, 'size', 'pins'))
  local users = call('SMEMBERS', USERS .. a.pack)
  for _, sandbox in ipairs(users) do
    if is_saving(sandbox) then return false end
  end
  return size and {size, pins, users}
end

-- Trash the pack `old`, give its users the new pack if there is one, and return 1. Return 0 if the
-- lease is lost or the old pack has been pinned since. Without a lane, the lock "tidy" stands in
-- for the lease.
function ops.replace(a)
  if a.pack and call('EXISTS', PACK .. a.pack) == 1 then return 1 end
  local token
  if a.lane == '' then
    token = call('GET', LOCK .. 'tidy')
  else
    token = call('HGET', SANDBOX .. a.lane, 'token')
  end
  if token ~= a.token or call('HGET', PACK .. a.old, 'pins') ~= a.pins then return 0 end
  if a.pack then
    each_block(a, function(pack) return pack == a.old end)
    register(a)
    for _, sandbox in ipairs(call('SMEMBERS', USERS .. a.old)) do pin(sandbox, a.pack, share_of(sandbox, a.old)) end
  end
  drop_pack(a.old)
  return 1
end

-- Forget the places of a trashed pack's blocks, unless the pack is listed again.
function ops.unlist(a)
  if call('EXISTS', PACK .. a.pack) == 1 then return end
  each_block(a, function(pack, _, digest)
    if pack == a.pack then call('HDEL', BLOCKS .. a.store, digest) end
  end)
end

-- Go through one page of a store's blocks, and forget each place in a pack that is not listed.
-- Return the cursor of the next page, which is '0' after the last.
function ops.prune(a)
  local cursor, fields = unpack(call('HSCAN', BLOCKS .. a.store, a.cursor, 'COUNT', 2000))
  local is_registered = new_registration_check()
  for at = 1, #fields, 2 do
    local digest = fields[at]
    local place = fields[at + 1]
    if not is_registered(pack_of(place)) then call('HDEL', BLOCKS .. a.store, digest) end
  end
  return cursor
end
