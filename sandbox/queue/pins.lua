-- These functions record which sandboxes use which packs. A pack goes to the trash when its last
-- user has gone.
-- The user '*' stands for whoever may need a pack that Redis had forgotten; only gc ends it.

-- Return about how many of a pack's bytes a sandbox uses.
local function share_of(sandbox, pack) return tonumber(call('HGET', USES .. sandbox, pack) or 0) end

-- Record that a sandbox uses so many more bytes of a pack. Its share is the bytes that it has asked
-- for there, up to all of them.
local function pin(sandbox, pack, bytes)
  call('SADD', USERS .. pack, sandbox)
  -- The changed count tells a gc that is under way to leave the pack alone.
  call('HINCRBY', PACK .. pack, 'pins', 1)
  if sandbox == '*' then return end
  local before = share_of(sandbox, pack)
  local share = math.min(before + bytes, call('HGET', PACK .. pack, 'size'))
  call('HSET', USES .. sandbox, pack, share)
  call('HINCRBY', SANDBOX .. sandbox, 'bytes', share - before)
end

-- Add to the count of a store's bytes, if that is being kept.
local function count_store_bytes(store, bytes)
  if call('HEXISTS', STORE_BYTES, store) == 1 then call('HINCRBY', STORE_BYTES, store, bytes) end
end

-- Unlist a pack, take it from its users, and move it to the trash. Do nothing if it is not listed.
local function drop_pack(pack)
  local store = call('HGET', PACK .. pack, 'store')
  if not store then return end
  for _, sandbox in ipairs(call('SMEMBERS', USERS .. pack)) do
    local share = share_of(sandbox, pack)
    if call('HDEL', USES .. sandbox, pack) == 1 then call('HINCRBY', SANDBOX .. sandbox, 'bytes', 0 - share) end
  end
  count_store_bytes(store, 0 - call('HGET', PACK .. pack, 'size'))
  call('DEL', PACK .. pack, USERS .. pack)
  call('SREM', PACKS .. store, pack)
  call('SREM', SPARSE .. store, pack)
  call('SADD', TRASH .. store, pack)
end

-- Return whether a share of a pack, in bytes, is larger than that of each of the pack's users. It
-- never is while '*' uses the pack.
local function is_largest_share(pack, share)
  -- A block that is asked for twice counts twice, so a tie is worth a look too, unless it is small.
  local small_share = 65536
  if share > small_share then share = share + 1 end
  for _, other in ipairs(call('SMEMBERS', USERS .. pack)) do
    if other == '*' or share_of(other, pack) >= share then return false end
  end
  return true
end

-- End a sandbox's use of all its packs. A pack with no other user goes to the trash. One of which
-- the sandbox had the largest share is marked as sparse, for gc to shrink.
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
