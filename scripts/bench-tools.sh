#!/usr/bin/env bash
# The peers and the Redis server that only the benchmark needs.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/apt.sh

command -v valkey-server >/dev/null || need redis-server redis-server
.venv/bin/pip install -q -c constraints.txt -r bench/requirements.txt >.dev/pip.log 2>&1 ||
    { tail -n 20 .dev/pip.log >&2; exit 1; }

# The Docker back ends of Harbor and Inspect need Compose, as a plug-in of the docker command.
# Later builds give their version as "dev", which Inspect refuses.
from_conda compose docker-compose=2.29
mkdir -p .dev/docker-config/cli-plugins
ln -sf "$(find "$PWD/.dev/compose" -name docker-compose -type f | head -n 1)" \
    .dev/docker-config/cli-plugins/
