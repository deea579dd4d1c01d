-- Returns an entry of version 1, if 0.1 would have served it. Returns nil if 0.1 would have disowned them all.
local log, entry_key = KEYS[1], KEYS[2]
local HEADER = '>Bdc8ddH' -- version, epoch, id, sequence number, fresh until, number of slots
local NO_ENTRY = { '', '', 0, 0 }

local server = string.match(redis.call('INFO', 'replication'), 'master_replid:(%x+)')
local stamp = redis.call('ZMSCORE', log, 'epoch', 'server:' .. server)
if not (stamp[1] and stamp[2]) then return false end

local entry = redis.pcall('GET', entry_key)
if type(entry) ~= 'string' or #entry <= 35 then return NO_ENTRY end
local version, epoch, id, sequence, fresh_until, slots, at = struct.unpack(HEADER, entry)
if version ~= 1 or epoch ~= -stamp[1] or #entry < at + 4 * slots then return NO_ENTRY end

local expired = 0
for i = 0, slots - 1 do
  local slot = struct.unpack('>I4', entry, at + 4 * i)
  local marks = redis.call('ZMSCORE', log, 2 * slot, 2 * slot + 1)
  if tonumber(marks[1] or 0) > sequence then return NO_ENTRY end
  if tonumber(marks[2] or 0) > sequence then expired = 1 end
end

-- A stale entry is about to be replaced, and must not come back if its successor is removed.
local time = redis.call('TIME')
local now = time[1] * 1000000 + time[2]
if expired == 1 or now >= fresh_until then redis.call('DEL', entry_key) end
return { id, string.sub(entry, at + 4 * slots), now, expired }
