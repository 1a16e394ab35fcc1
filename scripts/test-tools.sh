#!/usr/bin/env bash
# The programs that only the tests need: a C compiler, busybox, a browser, Compose, Redis and S3.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/apt.sh
source .dev/env

command -v valkey-server >/dev/null || need redis-server redis-server
need cc gcc
need busybox busybox-static
command -v google-chrome >/dev/null || need chromium chromium
docker compose version >/dev/null 2>&1 || need docker-compose docker-compose

if ! command -v weed >/dev/null; then
    command -v micromamba >/dev/null || {
        echo "setup: the S3 test needs SeaweedFS. Put weed on PATH, or install micromamba." >&2
        exit 1
    }
    echo "setup: installing SeaweedFS from conda-forge"
    micromamba create -q -y -p "$PWD/.dev/seaweedfs" -c conda-forge seaweedfs >.dev/conda.log 2>&1 ||
        { tail -n 20 .dev/conda.log >&2; exit 1; }
    ln -sf "$PWD/.dev/seaweedfs/bin/weed" .venv/bin/weed
fi
