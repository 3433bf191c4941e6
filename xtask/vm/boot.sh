#!/usr/bin/busybox sh
# How each virtual machine's first process begins.
export PATH=/usr/bin:/bin
if [ ! -e /moved ]; then
  # Sandboxes cannot pivot away from the initial file system.
  busybox mkdir /new && busybox mount -t tmpfs -o mode=755 root /new
  for entry in /*; do [ "$entry" = /new ] || busybox cp -a "$entry" /new/; done
  busybox touch /new/moved
  exec busybox switch_root /new /init
fi
busybox mkdir -p /bin /proc /sys /dev /tmp /run /var/tmp /etc/systemd/system
busybox mount -t proc proc /proc
busybox --install -s /bin
chmod 1777 /tmp /var/tmp
mount -t sysfs sysfs /sys
mount -t devtmpfs dev /dev
mount -t cgroup2 cgroup2 /sys/fs/cgroup
for module in /modules/*; do insmod "$module"; done
# busybox's shell prefers its own applets, and its `ip` cannot make a veth pair.
rm /bin/sh
ln -s /usr/bin/dash /bin/sh

