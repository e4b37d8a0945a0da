#!/bin/sh
# Makes a Debian system's disk and kernels in the current folder, from sources.list there.
# It runs as root. $1 is Debian's release.
set -eu

# The initramfs has only what finds the disk. Hooks get the system's folder as $1.
# shellcheck disable=SC2016
mmdebstrap --variant=apt \
    --include=systemd-sysv,udev,dbus,iproute2,nftables,iptables,firewalld,curl,iputils-ping \
    --include=linux-image-amd64,linux-image-6.12-amd64,zstd \
    --essential-hook='cd "$1/etc" && mkdir -p initramfs-tools/conf.d && cd initramfs-tools &&
        echo MODULES=list >conf.d/guest &&
        printf "%s\n" virtio_pci virtio_blk crc32c_generic ext4 >modules' \
    "$1" root - <sources.list

cat >root/etc/systemd/system/test-shell.service <<'UNIT'
[Unit]
Description=The shell through which the tests give their commands

[Service]
ExecStartPre=sh -c 'until [ -e /dev/virtio-ports/shell ]; do sleep 1; done'
ExecStart=sh -c 'exec <>/dev/virtio-ports/shell >&0 2>&0; echo the guest is ready; exec sh'

[Install]
WantedBy=multi-user.target
UNIT
chroot root systemctl enable test-shell
chroot root systemctl disable firewalld apt-daily.timer apt-daily-upgrade.timer
# The guest has no way out, and knows nothing of this machine.
rm -f root/etc/resolv.conf root/etc/apt/sources.list
echo guest >root/etc/hostname

for series in 6.1 6.12; do
    cp root/boot/vmlinuz-"$series".* "vmlinuz-$series"
    cp root/boot/initrd.img-"$series".* "initrd-$series"
done
mke2fs -q -t ext4 -d root disk 3G
