#!/usr/bin/env bash
# A private Docker engine for machines that have none.
# It has its own folders and no bridge, so it leaves the machine's network alone.
# ENGINE_NAME picks those folders, so that several engines can stand side by side.
set -euo pipefail

name=fumehood-${ENGINE_NAME:-dev}
run=/run/$name  # This is short, because socket paths are limited to about 100 bytes.
data=/var/lib/$name
host=unix://$run/docker.sock
base=debian:bookworm-slim
cgroups=/sys/fs/cgroup

answers() { docker -H "$host" info >/dev/null 2>&1; }

running_pid() {
    local pid
    pid=$(cat "$run/docker.pid" 2>/dev/null) || return 1
    grep -qa -- "$data" "/proc/$pid/cmdline" 2>/dev/null && echo "$pid"
}

# Under cgroup v2, a cgroup that has processes cannot pass controllers on. Inside a container the
# top cgroup is such a one, so its processes move into a child. The real top has no cgroup.type.
pass_controllers_on() {
    [ -e $cgroups/cgroup.type ] || return 0
    local pid
    mkdir -p $cgroups/init
    for _ in $(seq 20); do  # A process may start while the others are moved.
        for pid in $(<$cgroups/cgroup.procs); do
            echo "$pid" >$cgroups/init/cgroup.procs 2>/dev/null || true
        done
        sed -E 's/[^ ]+/+&/g' $cgroups/cgroup.controllers >$cgroups/cgroup.subtree_control && return
    done
    echo "setup: cannot share out $cgroups. Give this container --privileged --cgroupns=private." >&2
    exit 1
}

start() {
    mkdir -p "$run" "$data"
    exec 9>"$run/lock"
    flock 9
    answers && return
    echo "setup: starting a private Docker engine at $host (log: $data/dockerd.log)"
    if ! running_pid >/dev/null; then
        pass_controllers_on
        # A killed engine leaves pid files that would stop the next one.
        rm -f "$run/docker.pid" "$run/exec/containerd/containerd.pid"
        setsid dockerd --data-root "$data/docker" --exec-root "$run/exec" \
            --pidfile "$run/docker.pid" -H "$host" \
            --iptables=false --ip-forward=false --ip-masq=false --bridge=none \
            >"$data/dockerd.log" 2>&1 </dev/null 9>&- &
    fi
    for _ in $(seq 240); do answers && return; sleep 0.25; done
    tail -n 20 "$data/dockerd.log" >&2
    exit 1
}

make_base_image() {
    docker -H "$host" image inspect "$base" >/dev/null 2>&1 && return
    echo "setup: making a Debian base image locally, tagged $base in the private engine"
    mmdebstrap --quiet --variant=minbase bookworm "$data/base.tar"
    docker -H "$host" import "$data/base.tar" "$base" >/dev/null
    rm "$data/base.tar"
}

stop() {
    local pid
    pid=$(running_pid) || return 0
    echo "stop: the private Docker engine"
    kill "$pid"
    for _ in $(seq 120); do running_pid >/dev/null || break; sleep 0.25; done
}

remove() {
    stop
    umount --lazy "$run/exec/netns/default" 2>/dev/null || true
    rm -rf --one-file-system "$run" "$data"
}

case "${1:-}" in
    start) start ;;
    base) make_base_image ;;
    stop) stop ;;
    remove) remove ;;
    host) echo "$host" ;;
    *) echo "usage: $0 start | base | stop | remove | host" >&2; exit 2 ;;
esac
