#!/bin/sh
# Starts the packaged unit with the packaged configuration, and checks that it works under its restrictions.
export PATH=/usr/bin:/bin
check() {
  ip link set lo up && ip link set eth0 up || return
  systemctl start web.service shedder.service && systemctl reload shedder.service || return
  sleep 3
  shedder status | tee /tmp/status
  grep -q 'eth0 attached (tc)' /tmp/status && grep -q 'read for .*web.service' /tmp/status || return
  ! grep -qE 'unknown|not timed' /tmp/status || return
  # The fortieth field of a thread's stat is its real-time priority.
  cut -d' ' -f2,40 /proc/"$(pidof shedder)"/task/*/stat | grep -qx '(tick) 1' || return
  grep -q '^VmLck:[^0-9]*[1-9]' /proc/"$(pidof shedder)"/status || return
  shedder override --keep-tier 2 --for 1s && sleep 3 && systemctl restart shedder.service || return
  shedder incidents | grep -q '^Incident 1: ' && shedder incidents --state-dir /var/lib/shedder 1 || return
  shedder pause && systemctl restart shedder.service && shedder status | grep -q PAUSED || return

  # With the drop-in, a proxy's worker can reach the socket for `decide`.
  printf 'root:x:0:\nwww-data:x:33:\n' >/etc/group
  cp /usr/share/shedder/decide.conf /etc/systemd/system/shedder.service.d/
  echo 'decide = { listen = "/run/shedder/shop.sock", group = "www-data" }' >>/etc/shedder/shedder.toml
  systemctl daemon-reload && systemctl restart shedder.service && shedder status | grep -q PAUSED || return
  [ "$(stat -c '%g %a' /run/shedder/shop.sock)" = '33 660' ] && [ "$(stat -c '%F %a' /run/shedder)" = 'directory 755' ]
}
check
status=$?
cat /run/log.txt
echo "VERDICT unit $status"
busybox poweroff -f
