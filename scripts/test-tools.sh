#!/usr/bin/env bash
# The programs that only the tests need: a C compiler, busybox, a browser, Compose, Redis, S3, a
# file system that ignores case, and the tools for network namespaces.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/apt.sh
source .dev/env

command -v valkey-server >/dev/null || need redis-server redis-server
need cc gcc
need busybox busybox-static
need lowntfs-3g ntfs-3g
need ip iproute2
command -v google-chrome >/dev/null || need chromium chromium
docker compose version >/dev/null 2>&1 || need docker-compose docker-compose

if ! command -v weed >/dev/null; then
    from_conda seaweedfs seaweedfs
    ln -sf "$PWD/.dev/seaweedfs/bin/weed" .venv/bin/weed
fi
