-- Cycles through the requests in a file. Each is its length, a newline, then its bytes.
-- Ten @ signs stand for a number that no other request has, and @address@ for such an address.
-- With a count, as in @address100@, there are only so many addresses.
local requests, sent = {}, 0

function init(args)
  local file = assert(io.open(args[1], "rb"))
  for length in file:lines() do
    local text, parts, from = file:read(tonumber(length)), {}, 1
    while from do
      local at = text:find("@@@@@@@@@@", from, true)
      parts[#parts + 1] = text:sub(from, (at or 0) - 1)
      from = at and at + 10
    end
    for index, part in ipairs(parts) do
      local before, count, after = part:match("^(.-)@address(%d*)@(.*)$")
      if before then
        parts.at, parts.before, parts.after = index, before, after
        parts.count = tonumber(count) or math.huge
      end
    end
    requests[#requests + 1] = parts
  end
end

function request()
  sent = sent + 1
  local parts = requests[sent % #requests + 1]
  if parts.before then
    local n = math.fmod(sent, parts.count) * 69069 % 2 ^ 32 -- an odd factor, so each comes once
    parts[parts.at] = string.format("%s%d.%d.%d.%d%s", parts.before,
      n % 256, bit.rshift(n, 8) % 256, bit.rshift(n, 16) % 256, bit.rshift(n, 24), parts.after)
  end
  return #parts == 1 and parts[1] or table.concat(parts, string.format("%010d", sent))
end

function done(summary, latency)
  local errors = summary.errors
  print(string.format('{"replies": %d, "refused": %d, "broken": %d, "p50_ms": %f, "p99_ms": %f}',
    summary.requests, errors.status, errors.connect + errors.read + errors.write + errors.timeout,
    latency:percentile(50) / 1000, latency:percentile(99) / 1000))
end
