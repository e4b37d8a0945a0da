#!/bin/sh
# Makes a small arm64 system's kernel and initramfs in the current folder, from sources.list there.
# It runs as root. $1 is Debian's release. This machine cannot run arm64's programs, so the packages
# are only unpacked, and there is no systemd.
set -eu

mmdebstrap --variant=extract --architectures=arm64 --skip=check/qemu \
    --include=linux-image-arm64,busybox-static,libc-bin,libgcc-s1,iproute2 \
    --include=dpkg,dash,coreutils,diffutils,debianutils,init-system-helpers,perl-base \
    "$1" root - <sources.list

mv root/boot/vmlinuz-* vmlinuz
modules=$(find root -maxdepth 4 -name '*-arm64' -path '*/lib/modules/*')
mv "$modules/kernel" all-modules
mkdir "$modules/kernel"
(cd all-modules && cp -r --parents crypto lib net fs/9p fs/fscache fs/netfs drivers/virtio \
    drivers/char/virtio* drivers/net/virtio_net* drivers/net/net_failover* "../$modules/kernel")
rm -r all-modules root/usr/share/doc root/usr/share/locale root/usr/share/man
busybox depmod -b "${modules%/lib/modules/*}" "${modules##*/}"

cat >root/init <<'INIT'
#!/bin/busybox sh
/bin/busybox mkdir -p /applets /dev /mnt /proc /run /sys /tmp /var/lib/dpkg/info /var/lib/dpkg/updates
/bin/busybox mount -t proc proc /proc
/bin/busybox --install -s /applets
export PATH=/usr/sbin:/usr/bin:/sbin:/bin:/applets
mount -t sysfs sysfs /sys
mount -t devtmpfs devtmpfs /dev
mount -t bpf bpf /sys/fs/bpf
echo /applets/modprobe >/proc/sys/kernel/modprobe
/applets/modprobe -a virtio_pci virtio_console virtio_net 9pnet_virtio 9p
until port=$(ls /dev/vport*p1); do sleep 1; done
exec <>"$port" >&0 2>&0
echo the guest is ready
# The sh of busybox would prefer its own ip and dpkg.
exec /bin/dash
INIT
chmod +x root/init
(cd root && find . | busybox cpio -o -H newc) >initrd
