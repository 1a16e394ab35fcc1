-- Which sandboxes use which packs. A pack goes to the trash when its last user has gone.
-- The user '*' stands for whoever may need a pack that Redis had forgotten; only gc ends it.

local function share_of(sandbox, pack) return tonumber(call('HGET', USES .. sandbox, pack) or 0) end

-- A sandbox's share of a pack is the bytes that it has asked for there, up to all of them.
local function pin(sandbox, pack, bytes)
  call('SADD', USERS .. pack, sandbox)
  call('HINCRBY', PACK .. pack, 'pins', 1)  -- tells a gc that is under way to leave it alone
  if sandbox == '*' then return end
  local before = share_of(sandbox, pack)
  local share = math.min(before + bytes, call('HGET', PACK .. pack, 'size'))
  call('HSET', USES .. sandbox, pack, share)
  call('HINCRBY', SANDBOX .. sandbox, 'bytes', share - before)
end

local function drop_pack(pack)
  local store = call('HGET', PACK .. pack, 'store')
  if not store then return end
  for _, sandbox in ipairs(call('SMEMBERS', USERS .. pack)) do
    local share = share_of(sandbox, pack)
    if call('HDEL', USES .. sandbox, pack) == 1 then call('HINCRBY', SANDBOX .. sandbox, 'bytes', 0 - share) end
  end
  call('DEL', PACK .. pack, USERS .. pack)
  call('SREM', PACKS .. store, pack)
  call('SREM', SPARSE .. store, pack)
  call('SADD', TRASH .. store, pack)
end

-- A block that is asked for twice counts twice, so in a pack of any size a tie is worth a look too.
local function is_largest_share(pack, share)
  if share > 65536 then share = share + 1 end
  for _, other in ipairs(call('SMEMBERS', USERS .. pack)) do
    if other == '*' or share_of(other, pack) >= share then return false end
  end
  return true
end

local function unpin_all(sandbox)
  for _, pack in ipairs(call('HKEYS', USES .. sandbox)) do
    call('SREM', USERS .. pack, sandbox)
    if call('EXISTS', USERS .. pack) == 0 then
      drop_pack(pack)
    elseif is_largest_share(pack, share_of(sandbox, pack)) then
      call('SADD', SPARSE .. call('HGET', PACK .. pack, 'store'), pack)
    end
  end
  call('DEL', USES .. sandbox)
end
