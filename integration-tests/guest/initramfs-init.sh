#!/busybox sh
# shellcheck shell=sh
for module in /modules/*.ko; do /busybox insmod "$module"; done
/busybox mount -t devtmpfs dev /dev
/busybox mount -t ext4 /dev/vda /root
exec /busybox switch_root /root /sbin/init
