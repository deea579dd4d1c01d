-- Asks for the paths that a file lists, in turn, and ends with one line of totals.
local requests, sent = {}, 0

function init(args)
  for path in io.lines(args[1]) do
    requests[#requests + 1] = wrk.format('GET', path)
  end
end

function request()
  sent = sent + 1
  return requests[sent % #requests + 1]
end

function done(summary)
  local errors = 0
  for _, count in pairs(summary.errors) do errors = errors + count end
  print(string.format('%d %d %d', summary.requests, summary.duration, errors))
end
