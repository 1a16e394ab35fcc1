#!/usr/bin/env bash
# The programs that only the tests need: a C compiler, busybox, a browser, Compose, Redis, S3, a
# file system that ignores case, the tools for network namespaces, and more of E2B's SDKs.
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

# E2B's SDK at the release that OpenAI's Agents SDK pins, and its SDK for JavaScript.
if [ ! -e .dev/e2b-2.31/installed ]; then
    python -m venv .dev/e2b-2.31
    .dev/e2b-2.31/bin/pip install -q e2b==2.31.0
    touch .dev/e2b-2.31/installed
fi
if ! node -e 'process.exit(+(parseInt(process.versions.node) < 20))' 2>/dev/null || ! command -v npm >/dev/null; then
    from_conda nodejs 'nodejs>=20'
    ln -sf "$PWD"/.dev/nodejs/bin/{node,npm} .venv/bin/
fi
[ -d .dev/e2b-js/node_modules/e2b ] || npm install --silent --ignore-scripts --prefix .dev/e2b-js e2b@2.52

# The packages of Claude Code and Codex, which a loopback registry gives to sandboxes. They are
# never run outside one.
cpu=$(node -p process.arch)
agents=(@anthropic-ai/claude-code{,-linux-$cpu}@2.1.358 @openai/codex@0.177.4{,-linux-$cpu})
if [ "$(cat .dev/agents/packed 2>/dev/null)" != "${agents[*]}" ]; then
    rm -rf .dev/agents && mkdir .dev/agents
    npm pack --silent --ignore-scripts --pack-destination .dev/agents "${agents[@]}" >/dev/null
    echo "${agents[*]}" >.dev/agents/packed
fi

# This checks the console's pages for accessibility.
[ -d .dev/axe/node_modules/axe-core ] || npm install --silent --ignore-scripts --prefix .dev/axe axe-core@4.14
