#!/usr/bin/env bash
# Turns a fresh Debian tree into a guest that boots straight to sshd. All else comes with each boot
# on a second disk, whose `boot.sh` runs first.
set -euo pipefail
cd "$1"

echo guest >etc/hostname
echo '127.0.0.1 localhost guest' >etc/hosts
: >etc/resolv.conf
echo 0123456789abcdef0123456789abcdef >etc/machine-id
mkdir -p payload

cat >etc/systemd/system/rig.service <<'UNIT'
[Unit]
Description=Mount the rig's disk and run its boot script

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=/bin/sh -c 'mount -o ro /dev/vdb /payload && exec sh /payload/boot.sh'
StandardOutput=journal+console
UNIT

cat >etc/systemd/system/rig.target <<'UNIT'
[Unit]
Requires=basic.target
Wants=rig.service dbus.service
After=basic.target
UNIT
ln -sf rig.target etc/systemd/system/default.target

# Nothing that wakes up later and disturbs a measurement, or that waits for udev.
for unit in timers.target systemd-{firstboot,random-seed,binfmt,modules-load,update-done,journal-catalog-update}.service \
  {ldconfig,sshd-keygen,kmod-static-nodes}.service {dev-hugepages,dev-mqueue,sys-fs-fuse-connections}.mount; do
  ln -sf /dev/null "etc/systemd/system/$unit"
done
rm -f usr/lib/systemd/system-generators/*
