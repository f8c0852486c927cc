-- Makes wrk write the benchmark's progress log, with a line for each request.
-- wrk does not say which request a response is for, so nginx sends back the time of the request.
local ffi = require("ffi")
ffi.cdef([[
struct timespec { long seconds, nanoseconds; };
int clock_gettime(int clock, struct timespec *time);
]])

local CLOCK_MONOTONIC, LINES_PER_WRITE = 1, 32
local time, lines = ffi.new("struct timespec"), {}
local log = assert(io.open("/run/load/progress", "a"))
log:setvbuf("no")

local function now()
  ffi.C.clock_gettime(CLOCK_MONOTONIC, time)
  return tonumber(time.seconds) * 1e9 + tonumber(time.nanoseconds)
end

function request()
  return string.format("GET /?%d HTTP/1.1\r\nHost: localhost\r\n\r\n", now())
end

function response(_, _, sent_at)
  local ended = now()
  lines[#lines + 1] = string.format("%d %d 0 1\n", ended, ended - tonumber(sent_at))
  if #lines == LINES_PER_WRITE then
    log:write(table.concat(lines))
    lines = {}
  end
end
