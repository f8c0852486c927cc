#!/bin/sh
# Runs once in the guest.
set -eu
cp /payload/runc /usr/local/bin/
mkdir -p /run/sshd /root/.ssh
install -m 600 /payload/key.pub /root/.ssh/authorized_keys
ip link set lo up
ip link set eth0 up
ip address add 10.0.2.15/24 dev eth0
# In a unit of its own, as on a real node.
cp /payload/rig-sshd.service /etc/systemd/system/
systemctl start rig-sshd
sh /payload/node.sh
echo "rig: ready"
