# Runs the tests, then hands over to systemd to try the unit.
status=0
for filter in $FILTERS; do
  # These take tools or files that are not here, or frames that only a later kernel can split.
  CI=true SHEDDER_IN_VM=1 tests --color never --skip captured_frames --skip xdp_filter --skip across_fragments "$filter" || status=1
done
echo "VERDICT tests $status"

echo 'root:x:0:0::/:/bin/sh' >/etc/passwd
echo 'ID=test' >/etc/os-release
cd /etc/systemd/system || exit
for target in sysinit basic network-online; do printf '[Unit]\nDefaultDependencies=no\n' >$target.target; done
printf '[Service]\nExecStart=/bin/httpd -f -p 8080\n' >web.service
printf '[Service]\nExecStart=/bin/sh /check-unit\nStandardOutput=tty\nTTYPath=/dev/console\n' >check.service
mkdir shedder.service.d
printf '[Service]\nStandardOutput=append:/run/log.txt\n' >shedder.service.d/log.conf
exec /lib/systemd/systemd --unit=check.service --show-status=no --log-level=err
