-- Renews or ends a lease, if the caller is still one of its holders. To `fill` is to end it by storing the entry.
local entry_key, lease_key, log = KEYS[1], KEYS[2], KEYS[3]
local token, action, lease_ttl, channel, digest, entry, expires_at, entry_ttl, cursor, names = unpack(ARGV)
local FIXED_KEYS = 3 -- a version's key follows for each of `names`, which are 9 bytes each: a state, then the name
local EXPIRED, INVALID, RESET, NOTHING = 1, 2, 4, 5
local NO_TOKEN, MAX_UNREAD = '\0\0\0\0\0\0\0\0', 10000

-- What has been invalidated or expired since the holder's cursor. It is nil if that cannot be told.
local function unread_changes()
  local records, states = redis.pcall('XRANGE', log, cursor, '+', 'COUNT', MAX_UNREAD), {}
  if not records[1] or records[1][1] ~= cursor or #records == MAX_UNREAD then return nil end
  for i = 2, #records do
    local event = records[i][2][2]
    local kind, name = string.byte(event), string.sub(event, 2)
    if kind == RESET then return nil end
    if kind ~= NOTHING then states[name] = math.max(states[name] or 0, kind % 2 == 1 and EXPIRED or INVALID) end
  end
  return states
end

-- The entry ends with the tokens of its names. It gets none for a name that has been invalidated during its load.
local function fill()
  local changes, tokens, versions = unread_changes(), {}, {}
  for i = 1, #names / 9 do
    local key, name = KEYS[FIXED_KEYS + i], string.sub(names, 9 * i - 7, 9 * i)
    local state = changes and math.max(string.byte(names, 9 * i - 8), changes[name] or 0) or INVALID
    local old = redis.pcall('GET', key)
    local new = type(old) == 'string' and #old == 16 and old or token .. token
    if string.sub(new, 9) == NO_TOKEN then new = string.sub(new, 1, 8) .. token end
    tokens[i] = state == INVALID and NO_TOKEN .. NO_TOKEN or state == EXPIRED and string.sub(new, 1, 8) .. NO_TOKEN or new
    if state ~= INVALID then versions[#versions + 1] = { key = key, new = new ~= old and new } end
  end

  -- This is the first write, so a full server refuses it.
  local stored = redis.pcall('SET', entry_key, entry .. table.concat(tokens), 'PXAT', expires_at)
  if stored.err then return stored end
  for _, version in ipairs(versions) do
    if version.new then redis.call('SET', version.key, version.new, 'KEEPTTL') end
    if redis.call('PTTL', version.key) < tonumber(entry_ttl) then redis.call('PEXPIRE', version.key, entry_ttl) end
  end
end

local lease, index = redis.pcall('GET', lease_key), nil
for i = 1, type(lease) == 'string' and #lease or 0, #token do
  if string.sub(lease, i, i + #token - 1) == token then index = i end
end
if not index then
  -- If there is an entry, another holder has finished first.
  local is_lost = action == 'fill' and redis.call('PTTL', entry_key) == -2
  return is_lost and redis.error_reply('LEASE the lease had ended before its load did') or 0
end
if action == 'renew' then return redis.call('PEXPIRE', lease_key, lease_ttl) end

local other_holders = string.sub(lease, 1, index - 1) .. string.sub(lease, index + #token)
if action == 'release' and #other_holders >= #token then
  redis.pcall('SET', lease_key, other_holders, 'KEEPTTL')
  return 1
end

-- An answer that cannot be stored still ends the old one.
local failure = action == 'fill' and fill()
if failure or action == 'remove' or action == 'private' then redis.call('DEL', entry_key) end
redis.call('DEL', lease_key)

local is_awaited = #lease > #token
if is_awaited then
  -- Those who waited for a private answer each need their own, so they go together rather than in turn.
  if action == 'private' then redis.pcall('SET', lease_key, 'private', 'PX', lease_ttl) end
  redis.pcall('PUBLISH', channel, 'l' .. digest)
end
return failure or 1
