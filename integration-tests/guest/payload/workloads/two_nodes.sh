#!/bin/sh
# Training on two nodes, of which the second is the guest's second socket in a network namespace.
#
#   two_nodes.sh start-other   starts the second node's trainer, outside any pod
#   two_nodes.sh join NODE     is the trainer of node 1 or 2
set -eu
case $1 in
  start-other)
    ip netns add other
    ip link add node1 type veth peer name node2 netns other
    ip address add 10.9.0.1/24 dev node1
    ip link set node1 up
    ip -n other address add 10.9.0.2/24 dev node2
    ip -n other link set node2 up
    ip -n other link set lo up
    systemd-run -q -u other-node taskset -c "$(cat /sys/devices/system/node/node1/cpulist)" \
      ip netns exec other sh "$0" join 2
    ;;
  join)
    # Debian builds PyTorch without libuv, and torchrun's own TCP store cannot do without it.
    export GLOO_SOCKET_IFNAME="node$2" USE_LIBUV=0 TORCH_DISABLE_SHARE_RDZV_TCP_STORE=1
    exec /usr/bin/torchrun --nnodes 2 --nproc-per-node 1 --local-addr "10.9.0.$2" --rdzv-backend c10d \
      --rdzv-id two --rdzv-endpoint /run/load/rendezvous --rdzv-conf store_type=file \
      "${0%/*}/cpu_trainer.py" 1
    ;;
esac
