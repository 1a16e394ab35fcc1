-- Which sandboxes use which packs. A pack goes to the trash when its last user has gone.
-- The user '*' stands for whoever may need a pack that Redis had forgotten; only gc ends it.

local function pin(sandbox, pack)
  if call('SADD', USERS .. pack, sandbox) == 1 and sandbox ~= '*' then
    call('SADD', USES .. sandbox, pack)
    call('HINCRBY', SANDBOX .. sandbox, 'bytes', call('HGET', PACK .. pack, 'size'))
  end
  call('HINCRBY', PACK .. pack, 'pins', 1)  -- tells a gc that is under way to leave it alone
end

local function drop_pack(pack)
  local store, size = unpack(call('HMGET', PACK .. pack, 'store', 'size'))
  if not store then return end
  for _, sandbox in ipairs(call('SMEMBERS', USERS .. pack)) do
    if call('SREM', USES .. sandbox, pack) == 1 then call('HINCRBY', SANDBOX .. sandbox, 'bytes', -size) end
  end
  call('DEL', PACK .. pack, USERS .. pack)
  call('SREM', PACKS .. store, pack)
  call('SADD', TRASH .. store, pack)
end

local function unpin_all(sandbox)
  for _, pack in ipairs(call('SMEMBERS', USES .. sandbox)) do
    call('SREM', USERS .. pack, sandbox)
    if call('EXISTS', USERS .. pack) == 0 then drop_pack(pack) end
  end
  call('DEL', USES .. sandbox)
end
