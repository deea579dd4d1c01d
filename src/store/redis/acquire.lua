-- Tries for a key's lease. Returns the outcome, the log's last record, the key's minimum version and the lease's holders.
-- A lease is the tokens of up to three holders, and a '+' if a node waits. The caller joins `overdue_holders`.
local log, entry_key, lease_key, minimum_key = KEYS[1], KEYS[2], KEYS[3], KEYS[4]
local cursor, entry_as_read, token, lease_ttl, overdue_holders = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4]), ARGV[5]
local LOST, CHANGED, ACQUIRED, HELD, PRIVATE, FULL = 0, 1, 2, 3, 4, 5

if not redis.pcall('XRANGE', log, cursor, cursor)[1] then return { LOST, cursor, '', '' } end
local head = redis.call('XREVRANGE', log, '+', '-', 'COUNT', 1)[1][1]

-- An entry begins with its format's version and its id.
local entry = redis.pcall('GETRANGE', entry_key, 0, 8)
if type(entry) == 'string' and entry ~= '' and entry ~= entry_as_read then return { CHANGED, head, '', '' } end

-- Whatever is in the lease's place and would not expire as a lease does is not one.
local outcome, remaining, lease = HELD, redis.call('PTTL', lease_key), redis.pcall('GET', lease_key)
local is_free = type(lease) ~= 'string' or remaining < 0 or remaining > lease_ttl
local holders = is_free and '' or string.sub(lease, 1, #lease - #lease % #token)
if is_free or (holders ~= '' and holders == overdue_holders) then
  local value = is_free and token or string.sub(holders, 1, 2 * #token) .. token .. '+'
  local set = redis.pcall('SET', lease_key, value, 'PX', lease_ttl)
  if set.err and not string.find(set.err, 'OOM') then return set end
  outcome = set.err and FULL or ACQUIRED
elseif lease == 'private' then
  outcome = PRIVATE
elseif lease == holders then
  redis.pcall('SET', lease_key, lease .. '+', 'KEEPTTL') -- asks the holder for a wake-up
end
local minimum = redis.pcall('GET', minimum_key)
return { outcome, head, type(minimum) == 'string' and minimum or '', holders }
