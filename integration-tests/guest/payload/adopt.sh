#!/bin/sh
# Runs on a real machine before the rig changes anything there. It refuses one that is in use.
set -eu
refuse() {
  echo "$1" >&2
  exit 1
}
[ "$(id -u)" = 0 ] || refuse "log in as root"
for program in containerd crun busybox; do
  command -v $program >/dev/null || refuse "install $program first"
done
containerd --version | grep -qv " v\?1\." || refuse "install containerd 2"
! pgrep -x kubelet >/dev/null || refuse "it runs a kubelet; use a spare machine"
if [ ! -e /payload/node.sh ]; then
  ! pgrep containerd-shim >/dev/null || refuse "it runs containers; use a spare machine"
  for file in /payload /etc/temper /usr/local/bin/temper; do
    [ ! -e $file ] || refuse "it has $file, which the rig would overwrite"
  done
  [ ! -e /etc/containerd/config.toml ] || cp -n /etc/containerd/config.toml /etc/containerd/config.toml.before-rig
fi
