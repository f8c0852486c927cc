#!/bin/sh
# Makes the cgroups that a kubelet would.
set -eu
for cgroup in . kubepods kubepods/burstable kubepods/besteffort; do
  mkdir -p "/sys/fs/cgroup/$cgroup"
  echo +cpu +cpuset +memory +pids >"/sys/fs/cgroup/$cgroup/cgroup.subtree_control"
done
echo $((39 * $(nproc) + 1)) >/sys/fs/cgroup/kubepods/cpu.weight
echo 1 >/sys/fs/cgroup/kubepods/besteffort/cpu.weight
