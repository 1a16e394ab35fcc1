#!/usr/bin/env bash
# Runs a command against Debian 13's Docker, gVisor or Podman: `other-engine.sh ENGINE COMMAND...`.
# The engine gets a root folder and a network namespace of its own, and ends with the command.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/apt.sh
source .dev/env

root=/var/lib/fumehood-dev/trixie
run=/run/fumehood-dev/other
docker=(dockerd -H "unix://$run/s" --iptables=false --ip6tables=false --bridge=none
    --config-file /etc/docker/fumehood.json)
case "${1:-}" in
    docker) daemon=("${docker[@]}") ;;
    unconfined) daemon=("${docker[@]}" --seccomp-profile unconfined) ;;  # as Docker Desktop has it
    gvisor) daemon=("${docker[@]}" --default-runtime runsc) ;;
    podman) daemon=(env BUILDAH_ISOLATION=chroot podman --runtime runc --cgroup-manager cgroupfs
        system service -t 0 "unix://$run/s") ;;
    *) echo "usage: $0 docker | unconfined | gvisor | podman COMMAND..." >&2; exit 2 ;;
esac
shift
can_install || { echo "This needs root, on Debian or Ubuntu." >&2; exit 1; }

if [ ! -x $root/usr/bin/runsc ]; then
    echo "setup: making a Debian 13 root with Docker, gVisor and Podman in $root"
    need mmdebstrap mmdebstrap
    rm -rf --one-file-system $root
    mmdebstrap --quiet --mode=root --variant=apt \
        --include=mount,docker.io,docker-cli,containerd,runc,podman,runsc trixie $root
fi
mkdir -p $run $root/etc/docker
echo '{"runtimes": {"runsc": {"path": "/usr/bin/runsc",
    "runtimeArgs": ["--network=none", "--platform=systrap", "--overlay2=none"]}}}' >$root/etc/docker/fumehood.json
# Podman's builds would otherwise raise these limits, which not every host lets root do.
printf '[containers]\ndefault_ulimits = ["nofile=%s:%s", "nproc=%s:%s"]\n' \
    "$(ulimit -n)" "$(ulimit -n)" "$(ulimit -u)" "$(ulimit -u)" >$root/etc/containers/containers.conf

rm -f $run/s
unshare --mount --net bash -ec '
    root=$1 run=$2; shift 2
    mount --bind $root $root; cd $root
    mount -t proc proc proc; mount --rbind /sys sys; mount --rbind /dev dev
    mount -t tmpfs run run; mkdir -p .$run old; mount --bind $run .$run
    pivot_root . old; hash -r; umount --lazy /old; mount --make-rshared /
    exec "$@"' - $root $run "${daemon[@]}" >$root.log 2>&1 </dev/null &
engine=$!
trap 'kill $engine; wait $engine || true' EXIT

main=$DOCKER_HOST
export DOCKER_HOST=unix://$run/s
for _ in $(seq 120); do docker info >/dev/null 2>&1 && break; sleep 0.25; done
docker info >/dev/null 2>&1 || { tail -n 20 $root.log >&2; exit 1; }
docker image inspect "$FUMEHOOD_IMAGE" >/dev/null 2>&1 ||
    docker -H "$main" save "$FUMEHOOD_IMAGE" | docker load -q
"$@"
