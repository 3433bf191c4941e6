# Installs the package, and has a client in a namespace of its own ask on a port of each tier.
client() { nsenter -t "$holder" -n "$@"; }
served() {
  for port in 8080 8081 8082 8083; do
    client timeout 10 wget -qO- "http://192.0.2.1:$port/page" >/dev/null 2>&1 && printf 'y' || printf 'n'
  done
}
check() {
  mkdir -p /var/lib/dpkg/info /www && touch /var/lib/dpkg/status /www/page && dpkg -i --force-depends /shedder.deb || return
  unshare -n sleep 1000 &
  holder=$!
  sleep 1
  ip link set eth1 netns "$holder" && ip address add 192.0.2.1/24 dev eth0 && ip link set eth0 up || return
  client ip address add 192.0.2.2/24 dev eth1 && client ip link set eth1 up || return
  for port in 8080 8081 8082 8083; do httpd -p $port -h /www; done
  for mode in native tc; do
    shedder run --iface eth0 --mode $mode --metrics off --action reset --port 8080=P0 --port 8081=P1 --port 8082=P2 --port 8083=P3 &
    daemon=$!
    until shedder status >/dev/null 2>&1; do kill -0 $daemon && sleep 1 || return; done
    for step in 3:yyyy 2:yyyn 1:yynn 0:ynnn; do
      shedder override --keep-tier "${step%:*}" --for 5m && [ "$(served)" = "${step#*:}" ] || return
    done
    shedder status | tee /tmp/status
    grep -q "eth0 attached ($mode)" /tmp/status && grep -q 'p50 response: P0' /tmp/status || return
    kill $daemon && wait $daemon || return
  done
}
uname -rm
check
echo "VERDICT package $?"
poweroff -f
