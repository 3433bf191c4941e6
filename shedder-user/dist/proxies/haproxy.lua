-- Asks shedder about each request. In `global`:  lua-load-per-thread /usr/share/shedder/proxies/haproxy.lua
-- In the backend, so that the frontend's access rules come first:  http-request lua.shedder-ask 127.0.0.1:9474

local major, minor = core.get_info().Version:match("(%d+)%.(%d+)")
assert(tonumber(major) * 100 + tonumber(minor) >= 206, "shedder needs HAProxy 2.6 or later")

local PATIENCE_SECONDS = 0.04

-- What HAProxy says for itself, and what would promise shedder a body.
---@type table<string, boolean>
local NOT_PASSED = {
  ["x-forwarded-method"] = true, ["x-forwarded-uri"] = true, ["x-forwarded-host"] = true,
  ["x-forwarded-for"] = true, ["x-forwarded-port"] = true, ["connection"] = true,
  ["content-length"] = true, ["transfer-encoding"] = true, ["expect"] = true, ["upgrade"] = true,
}

---@param txn TXN
---@return string
local function question(txn)
  local lines = {
    "GET / HTTP/1.1",
    "Connection: close",
    "X-Forwarded-Method: " .. txn.sf:method(),
    "X-Forwarded-Uri: " .. (txn:get_var("txn.shedder_uri") or txn.sf:url()),
    "X-Forwarded-For: " .. txn.sf:src(),
    "X-Forwarded-Port: " .. (txn:get_var("sess.shedder_port") or txn.sf:dst_port()),
  }
  for name, values in pairs(txn.http:req_get_headers()) do
    if not NOT_PASSED[name] then
      -- HAProxy numbers them from 0.
      for index = 0, #values do
        lines[#lines + 1] = (name == "host" and "X-Forwarded-Host" or name) .. ": " .. values[index]
      end
    end
  end
  return table.concat(lines, "\r\n") .. "\r\n\r\n"
end

---@param address string
---@param text string
---@return string answer Empty if shedder is absent or slow.
local function ask(address, text)
  local socket = core.tcp()
  socket:settimeout(PATIENCE_SECONDS)
  local answer = socket:connect(address) and socket:send(text) and socket:receive("*a")
  socket:close()
  return answer or ""
end

--- Hands on the tier. If the request is refused, it sets `txn.shedder_wait` to the seconds for Retry-After.
--- A gRPC call has no error page, and is refused here.
---@param txn TXN
---@param address string
local function judge(txn, address)
  if txn.f:res_cache_hit() == 1 then
    return
  end
  local text = question(txn)
  -- First, because a request goes on if this script fails.
  for _, name in ipairs({ "x-priority", "x_priority", "x-retry-attempt" }) do
    txn.http:req_del_header(name)
  end
  ---@type table<string, string[]>
  local answer = {}
  for name, value in ask(address, text):gmatch("\n([%w-]+): ([^\r]*)") do
    answer[name:lower()] = { value }
  end
  if answer["grpc-status"] then
    answer["connection"], answer["content-length"] = nil, nil
    txn:done({ status = 200, headers = answer })
  elseif answer["retry-after"] then
    txn:set_var("txn.shedder_wait", answer["retry-after"][1])
  elseif answer["x-priority"] then
    txn.http:req_add_header("x-priority", answer["x-priority"][1])
  end
end

--- The same, and refuses with an empty 503.
---@param txn TXN
---@param address string
local function shed(txn, address)
  judge(txn, address)
  local wait = txn:get_var("txn.shedder_wait")
  if wait then
    txn:done({ status = 503, headers = { ["retry-after"] = { wait }, ["x-reason"] = { "load-shedding" } } })
  end
end

core.register_action("shedder-ask", { "http-req" }, judge, 1)
core.register_action("shedder", { "http-req" }, shed, 1)
