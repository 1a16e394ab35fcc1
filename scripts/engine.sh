#!/usr/bin/env bash
# A private Docker engine for machines that have none: `engine.sh start | stop | host`.
# It has its own folders and no bridge, so it leaves the machine's network alone.
set -euo pipefail

run=/run/fumehood-dev          # short, because socket paths are limited to about 100 bytes
data=/var/lib/fumehood-dev
host=unix://$run/docker.sock
base=debian:bookworm-slim

answers() { docker -H "$host" info >/dev/null 2>&1; }

running_pid() {
    local pid
    pid=$(cat "$run/docker.pid" 2>/dev/null) || return 1
    grep -qa -- "$data" "/proc/$pid/cmdline" 2>/dev/null && echo "$pid"
}

start() {
    mkdir -p "$run" "$data"
    exec 9>"$run/lock"
    flock 9
    if ! answers; then
        echo "setup: starting a private Docker engine at $host (log: $data/dockerd.log)"
        if ! running_pid >/dev/null; then
            # A killed engine leaves pid files that would stop the next one.
            rm -f "$run/docker.pid" "$run/exec/containerd/containerd.pid"
            setsid dockerd --data-root "$data/docker" --exec-root "$run/exec" \
                --pidfile "$run/docker.pid" -H "$host" \
                --iptables=false --ip-forward=false --ip-masq=false --bridge=none \
                >"$data/dockerd.log" 2>&1 </dev/null 9>&- &
        fi
        for _ in $(seq 240); do answers && break; sleep 0.25; done
        answers || { tail -n 20 "$data/dockerd.log" >&2; exit 1; }
    fi
    if ! docker -H "$host" image inspect "$base" >/dev/null 2>&1; then
        echo "setup: making a Debian base image locally, tagged $base in the private engine"
        mmdebstrap --quiet --variant=minbase bookworm "$data/base.tar"
        docker -H "$host" import "$data/base.tar" "$base" >/dev/null
        rm "$data/base.tar"
    fi
}

stop() {
    local pid
    pid=$(running_pid) || return 0
    echo "stop: the private Docker engine"
    kill "$pid"
    for _ in $(seq 120); do running_pid >/dev/null || break; sleep 0.25; done
}

case "${1:-}" in
    start) start ;;
    stop) stop ;;
    host) echo "$host" ;;
    *) echo "usage: $0 start | stop | host" >&2; exit 2 ;;
esac
