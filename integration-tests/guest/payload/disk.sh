#!/bin/sh
# Mounts an encrypted disk at /run/load/disk. It is in memory, and a timer completes each request after
# 100 µs, so that its speed owes nothing to the host's disk.
set -eu
! mountpoint -q /run/load/disk || exit 0
# A guest has loaded its modules at boot.
[ -d /sys/module/null_blk ] || modprobe null_blk nr_devices=0
mountpoint -q /sys/kernel/config || mount -t configfs none /sys/kernel/config
mkdir /sys/kernel/config/nullb/rig
cd /sys/kernel/config/nullb/rig
for setting in size=128 memory_backed=1 irqmode=2 completion_nsec=100000 power=1; do
  echo "${setting#*=}" >"${setting%=*}"
done
key=$(od -An -tx1 -N32 /dev/urandom | tr -d ' \n')
dmsetup create --noudevsync rig --table "0 $(blockdev --getsz /dev/rig) crypt aes-xts-plain64 $key 0 /dev/rig 0"
dmsetup mknodes rig
mke2fs -q -t ext4 -b 4096 -E lazy_itable_init=0,lazy_journal_init=0 /dev/mapper/rig
mkdir -p /run/load/disk
mount /dev/mapper/rig /run/load/disk
