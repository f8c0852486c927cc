#!/bin/sh
# Runs containerd and the plugin as kind does: in a cgroup, with namespaces that make it the root.
set -eu
case ${1:-} in
  "")
    mkdir /sys/fs/cgroup/node
    exec unshare --mount --pid --fork --mount-proc sh "$0" enter
    ;;
  enter)
    echo 0 >/sys/fs/cgroup/node/cgroup.procs
    exec unshare --cgroup sh "$0" inside
    ;;
esac
umount /sys/fs/cgroup
mount -t cgroup2 none /sys/fs/cgroup
mkdir /sys/fs/cgroup/init
echo 0 >/sys/fs/cgroup/init/cgroup.procs
sh /payload/kubepods.sh
temper run --scheduler required 2>>/var/log/temper.log &
containerd &
wait
