-- One operation on a model's stored responses. As a script it is atomic, so replicas cannot disturb each other.
-- KEYS[1] starts all of the model's keys.
local prefix = KEYS[1]
local operation, owner, id, ttl = ARGV[1], ARGV[2], ARGV[3], tonumber(ARGV[4])

local time = redis.call("TIME")
local now = time[1] + time[2] / 1e6
local last_uses = prefix .. ":last-uses" -- A sorted set of all names, each "OWNER:ID".
local sizes = prefix .. ":sizes" -- A hash from each name to its bytes, and from "total" to their sum.
local owner_sizes = prefix .. ":owner-sizes" -- A sorted set of owners.
local name = owner .. ":" .. id

local function record_key(of_name)
  return prefix .. ":response:" .. of_name
end

local function owner_key(of_owner) -- A sorted set of that owner's names, by last use.
  return prefix .. ":owner:" .. of_owner
end

local function remove(of_name)
  local of_owner = string.match(of_name, "^[^:]*")
  local size = redis.call("HGET", sizes, of_name)
  redis.call("ZREM", last_uses, of_name)
  redis.call("ZREM", owner_key(of_owner), of_name)
  if size then
    redis.call("HDEL", sizes, of_name)
    redis.call("HINCRBY", sizes, "total", -size)
    if tonumber(redis.call("ZINCRBY", owner_sizes, -size, of_owner)) <= 0 then
      redis.call("ZREM", owner_sizes, of_owner)
    end
  end
  return redis.call("DEL", record_key(of_name))
end

local function mark_used()
  redis.call("ZADD", last_uses, now, name)
  redis.call("ZADD", owner_key(owner), now, name)
  -- The indexes expire too, so a deleted model leaves nothing behind.
  for _, key in ipairs({ record_key(name), owner_key(owner), last_uses, sizes, owner_sizes }) do
    redis.call("EXPIRE", key, ttl)
  end
end

local function make_room(size, max_bytes)
  for _, expired in ipairs(redis.call("ZRANGEBYSCORE", last_uses, "-inf", now - ttl, "LIMIT", 0, 1000)) do
    remove(expired)
  end
  while tonumber(redis.call("HGET", sizes, "total") or 0) + size > max_bytes do
    local largest_owner = redis.call("ZRANGE", owner_sizes, -1, -1)[1]
    local victim = largest_owner and redis.call("ZRANGE", owner_key(largest_owner), 0, 0)[1]
    -- The database may have evicted an index by itself.
    victim = victim or redis.call("ZRANGE", last_uses, 0, 0)[1]
    if not victim then
      redis.call("DEL", sizes, owner_sizes)
      return
    end
    remove(victim)
  end
end

if operation == "put" then
  local size, max_bytes = tonumber(ARGV[7]), tonumber(ARGV[8])
  remove(name)
  make_room(size, max_bytes)
  redis.call("HSET", record_key(name), "response", ARGV[5], "input", ARGV[6])
  redis.call("HSET", sizes, name, size)
  redis.call("HINCRBY", sizes, "total", size)
  redis.call("ZINCRBY", owner_sizes, size, owner)
  mark_used()
  return 1
elseif operation == "get" then
  local part = redis.call("HGET", record_key(name), ARGV[5])
  if part then
    mark_used()
  end
  return part
end
return remove(name)
