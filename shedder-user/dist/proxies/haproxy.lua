-- Asks shedder about each request. In `global`:  lua-load-per-thread /usr/share/shedder/proxies/haproxy.lua
-- In the backend, so that the frontend's access rules come first:  http-request lua.shedder 127.0.0.1:9474

local PATIENCE_SECONDS = 0.05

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
    "X-Forwarded-Uri: " .. txn.sf:url(),
    "X-Forwarded-For: " .. txn.sf:src(),
    "X-Forwarded-Port: " .. txn.sf:dst_port(),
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

---@param txn TXN
---@param address string
local function shedder(txn, address)
  local text = question(txn)
  -- First, because a request goes on if this script fails.
  for _, name in ipairs({ "x-priority", "x_priority", "x-retry-attempt" }) do
    txn.http:req_del_header(name)
  end
  local answer = ask(address, text)
  local wait, tier = answer:match("\r\nRetry%-After: (%d+)"), answer:match("\r\nX%-Priority: (P%d)")
  if wait then
    txn:done({ status = 503, headers = { ["retry-after"] = { wait }, ["x-reason"] = { "load-shedding" } } })
  elseif tier then
    txn.http:req_add_header("x-priority", tier)
  end
end

core.register_action("shedder", { "http-req" }, shedder, 1)
