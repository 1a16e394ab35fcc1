#!/usr/bin/env bash
# Runs a command in a virtual machine with cgroup v2: `cgroup2-vm.sh COMMAND...`.
#
# The machine has Debian's kernel, no network, and 1.9 GiB of memory, as Colima's default has. It
# sees this machine's files read-only. Its private engine starts inside a cgroup namespace, as one
# in a container does.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/apt.sh
source .dev/env
can_install || { echo "This needs root, on Debian or Ubuntu." >&2; exit 1; }
need qemu-system-x86_64 qemu-system-x86
need busybox busybox-static
need modprobe kmod

export ENGINE_NAME=vm
vm=/var/lib/fumehood-dev/vm
data=/var/lib/fumehood-$ENGINE_NAME

unpack_kernel() {
    [ -d $vm/kernel/boot ] && return
    local package
    package=$(apt-cache depends linux-image-amd64 | awk '/Depends: linux-image/ {print $2; exit}')
    (cd $vm && apt-get download -qq "$package" 2>/dev/null && dpkg -x "$package"_*.deb kernel)
    rm $vm/*.deb
    [ -d $vm/kernel/lib ] || ln -s usr/lib $vm/kernel/lib
    depmod -b $vm/kernel "$(ls $vm/kernel/lib/modules)"
}

# The disk gets the sandbox image here, where that is many times quicker than under emulation.
make_engines_disk() {
    rm -f $vm/disk
    truncate -s 20G $vm/disk
    mkfs.ext4 -q $vm/disk
    mkdir -p $data
    mount -o loop $vm/disk $data
    scripts/engine.sh start
    docker save "$FUMEHOOD_IMAGE" | docker -H "$(scripts/engine.sh host)" load -q
    scripts/engine.sh stop
    umount --recursive $data
}

# The first process lays a writable layer over this machine's files, and then runs the command.
make_initial_ramdisk() {
    local root=$vm/initrd version
    version=$(ls $vm/kernel/lib/modules)
    rm -rf $root
    mkdir -p $root/{bin,modules,host,layer,new}
    cp "$(command -v busybox)" $root/bin
    modprobe -d $vm/kernel -S "$version" --show-depends --all \
        virtio_pci virtio_blk 9pnet_virtio 9p overlay crc32c_generic ext4 loop |
        awk '$1 == "insmod" && !seen[$2]++ {print $2}' | nl -nrz |
        while read -r order module; do cp "$module" "$root/modules/$order-${module##*/}"; done
    cat >$root/init <<END
#!/bin/busybox sh
/bin/busybox --install -s /bin
for module in /modules/*; do insmod \$module; done
mount -t 9p -o trans=virtio,ro,cache=loose,msize=512000 host /host
mount -t tmpfs layer /layer && mkdir /layer/upper /layer/work
mount -t overlay -o lowerdir=/host,upperdir=/layer/upper,workdir=/layer/work root /new
cp /outer /inner /new/
exec switch_root /new /bin/bash /outer
END
    cat >$root/outer <<END
export PATH=$(printf %q "$PATH") HOME=/root LANG=C.UTF-8 ENGINE_NAME=$ENGINE_NAME
mount -t proc proc /proc; mount -t sysfs sys /sys; mount -t devtmpfs dev /dev
mkdir /dev/pts /dev/shm; mount -t devpts pts /dev/pts; ln -s /proc/self/fd /dev/fd
mount -t tmpfs run /run
mount /dev/vda $data; mkdir -m 1777 $data/tmp; export TMPDIR=$data/tmp
busybox ip link set lo up
mount -t cgroup2 cgroup /sys/fs/cgroup
echo +cpu +cpuset +io +memory +pids >/sys/fs/cgroup/cgroup.subtree_control
mkdir /sys/fs/cgroup/container
(echo \$BASHPID >/sys/fs/cgroup/container/cgroup.procs; exec unshare --cgroup --mount bash -e /inner)
echo "exit status \$?"
busybox poweroff -f
END
    cat >$root/inner <<END
umount /sys/fs/cgroup; mount -t cgroup2 cgroup /sys/fs/cgroup; mount --make-rshared /
cd $(printf %q "$PWD")
scripts/engine.sh start
export DOCKER_HOST=\$(scripts/engine.sh host) FUMEHOOD_IMAGE=$FUMEHOOD_IMAGE
docker info -f 'Docker {{.ServerVersion}}, cgroup v{{.CgroupVersion}}, Linux {{.KernelVersion}}'
$(printf '%q ' "$@")
END
    chmod +x $root/init
    (cd $root && find . | busybox cpio -o -H newc 2>/dev/null) >$vm/initrd.cpio
}

mkdir -p $vm
unpack_kernel
make_engines_disk
make_initial_ramdisk "$@"

# The processor is emulated, so this works inside another virtual machine too. Its clock counts
# instructions, one for each nanosecond, so no time limit needs to be relaxed.
qemu-system-x86_64 -accel tcg -cpu Nehalem -icount shift=0 -m 2000 -nographic -no-reboot -nic none \
    -kernel $vm/kernel/boot/vmlinuz-* -initrd $vm/initrd.cpio \
    -append "console=ttyS0 loglevel=1 panic=-1 mitigations=off apparmor=0" \
    -drive file=$vm/disk,format=raw,if=virtio,cache=unsafe \
    -virtfs local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap \
    </dev/null | tee $vm/console.log
rm $vm/disk
grep -q '^exit status 0' $vm/console.log
