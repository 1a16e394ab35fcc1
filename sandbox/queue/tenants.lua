-- These functions tell whose a name is, and read a tenant's settings. See tenant_names.py.

-- Return the tenant that a sandbox, a lane or a run belongs to.
local function tenant_of(name) return name:match('^(.-)~') or 'default' end

-- Return one of a tenant's settings, or nil if it has no such limit or no record.
local function setting_of(tenant, name)
  local stored = call('HGET', TENANTS, tenant)
  return stored and cjson.decode(stored)[name] or nil
end

-- Return whether the worker with a heartbeat takes a tenant's sandboxes, as records.py does.
local function serves(worker, tenant)
  local tenants = worker.tenants or {'default'}
  for _, each in ipairs(tenants) do
    if each == tenant then return true end
  end
  return #tenants == 0
end
