#!/bin/sh
# Runs once in the guest.
set -eu
cp /payload/runc /usr/local/bin/
mkdir -p /run/sshd /root/.ssh
install -m 600 /payload/key.pub /root/.ssh/authorized_keys
ip link set lo up
ip link set eth0 up
ip address add 10.0.2.15/24 dev eth0
# Newer kernels apply a cgroup's whole weight on each CPU, so a lone thread gets a fraction of its
# request. That would flatter every comparison with EEVDF.
if mountpoint -q /sys/kernel/debug || mount -t debugfs none /sys/kernel/debug; then
  [ ! -e /sys/kernel/debug/sched/cgroup_mode ] || echo smp >/sys/kernel/debug/sched/cgroup_mode
fi
# In a unit of its own, as on a real node.
cp /payload/rig-sshd.service /etc/systemd/system/
systemctl start rig-sshd
sh /payload/node.sh
echo "rig: ready"
