-- Adds a node's invalidations to the log, and returns the records from its cursor on.
--
-- The log is a stream. A record's id is `<number>-<id of the call that added it>`. It has an event, which is a byte for
-- its kind and then a name, and the second at which it was added.
-- The version of a name is two tokens of 8 bytes: `invalidate` deletes both, and `expire` clears the second.
local log, seen_key, reset_key, scratch, version_of_all = KEYS[1], KEYS[2], KEYS[3], KEYS[4], KEYS[5]
local cursor, call_id, events, reset_unless_since, capacity, page, channel, log_ttl, seen_ttl, minimum_ttl = unpack(ARGV, 1, 10)
local FIXED_KEYS, FIXED_ARGS = 5, 10 -- a version's key follows for each event, and then the minimum versions
local RESET, NOTHING, NO_TOKEN = '\4\0\0\0\0\0\0\0\0', '\5', '\0\0\0\0\0\0\0\0'
local FAR_FUTURE = '8000000000000'

-- A full server lets a script write once it has written, and it always allows a DEL. Some servers refuse TIME.
redis.call('DEL', scratch)
redis.call('SET', scratch, '', 'PXAT', FAR_FUTURE)
local now = FAR_FUTURE - redis.call('PTTL', scratch)
local second = math.floor(now / 1000)
-- A lease needs GET too, so a sync fails without the right to it.
redis.call('GET', scratch)
redis.call('DEL', scratch)

local function text_of(key)
  local value = redis.pcall('GET', key)
  return type(value) == 'string' and value or ''
end

local newest = redis.pcall('XREVRANGE', log, '+', '-', 'COUNT', 1)
if newest.err and not string.find(newest.err, 'WRONGTYPE') then return newest end
local head = newest[1] and newest[1][1]
local number = head and tonumber(string.match(head, '%d+')) or 0

local function append(event)
  number = number + 1
  head = redis.call('XADD', log, 'MAXLEN', '~', capacity, string.format('%d-%s', number, call_id), 'event', event, 'at', second)
end

local function has(position)
  return position ~= '' and redis.pcall('XRANGE', log, position, position)[1] ~= nil
end

local function reply(is_lost, from, seen)
  return { is_lost, now, head, seen, redis.call('XRANGE', log, from, '+', 'COUNT', page) }
end

if not head then
  redis.call('DEL', log)
  append(NOTHING)
end
redis.call('PEXPIRE', log, log_ttl)
-- Every entry needs this version, so it must not look unused to a server that evicts.
text_of(version_of_all)

if cursor == 'end' or cursor == 'start' then
  cursor = cursor == 'end' and head or redis.call('XRANGE', log, '-', '+', 'COUNT', 1)[1][1]
  -- This call may be running late, after others of the same node.
  redis.call('SET', seen_key, cursor, 'NX', 'PX', seen_ttl)
elseif has(cursor) then
  redis.call('SET', seen_key, cursor, 'PX', seen_ttl)
else
  -- A log of one record says that nothing has ever been invalidated, which is now in doubt.
  if number == 1 then append(NOTHING) end
  local seen = text_of(seen_key)
  return reply(1, has(seen) and seen or '-', seen)
end

local previous, changes = head, #events / 9
for i = 1, changes do
  local event, version = string.sub(events, 9 * i - 8, 9 * i), KEYS[FIXED_KEYS + i]
  local tokens = string.byte(event) % 2 == 1 and text_of(version) or ''
  if #tokens == 16 then
    redis.call('SET', version, string.sub(tokens, 1, 8) .. NO_TOKEN, 'KEEPTTL')
  else
    redis.call('DEL', version)
  end
  append(event)
end

for i = 1, #ARGV - FIXED_ARGS do
  local key, new = KEYS[FIXED_KEYS + changes + i], ARGV[FIXED_ARGS + i]
  local old = text_of(key) -- of equal width, so they compare as text
  redis.call('SET', key, #old == #new and old > new and old or new, 'PX', minimum_ttl)
end

-- After a flush every node asks for a reset, and the first one does for all.
if reset_unless_since ~= '' and (tonumber(text_of(reset_key)) or 0) <= tonumber(reset_unless_since) then
  redis.call('DEL', version_of_all)
  redis.call('SET', reset_key, string.format('%d', now), 'PX', seen_ttl)
  append(RESET)
  events = events .. RESET
end

-- A node that has read up to `previous` takes these from the message, and need not ask.
if events ~= '' then redis.pcall('PUBLISH', channel, 'm' .. previous .. ' ' .. call_id .. ' ' .. events) end
return reply(0, cursor, '')
