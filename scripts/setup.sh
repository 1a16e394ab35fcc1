#!/usr/bin/env bash
# Makes the virtual environment, the sandbox image and .dev/env. Safe to run again.
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir -p .dev
source scripts/apt.sh

python=${PYTHON:-python3}
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    { echo "setup: Python 3.11 or later is needed. Name it with PYTHON=..." >&2; exit 1; }

wanted=$(cat pyproject.toml constraints.txt | cksum)$PWD
if [ "$(cat .venv/installed 2>/dev/null)" != "$wanted" ]; then
    echo "setup: installing fumehood and its test tools in .venv"
    "$python" -c 'import ensurepip' 2>/dev/null || need ensurepip python3-venv
    "$python" -m venv .venv
    .venv/bin/pip install -q -c constraints.txt -e '.[dev]' >.dev/pip.log 2>&1 ||
        { tail -n 20 .dev/pip.log >&2; exit 1; }
    echo "$wanted" >.venv/installed
fi
.venv/bin/python -m compileall -q orchestrator sandbox tools

private=$(scripts/engine.sh host)
if [ "${DOCKER_HOST:-}" != "$private" ] && docker info >/dev/null 2>&1; then
    DOCKER_HOST=${DOCKER_HOST:-$(docker context inspect -f '{{.Endpoints.docker.Host}}')}
elif can_install; then
    need dockerd docker.io
    need docker docker-cli
    need mmdebstrap mmdebstrap
    command -v valkey-server >/dev/null || need redis-server redis-server
    scripts/engine.sh start
    DOCKER_HOST=$private
else
    echo "setup: no Docker engine answers. Install and start Docker Engine or Docker Desktop," \
        "and make sure that \`docker info\` works for you. Then run this again." >&2
    exit 1
fi
export DOCKER_HOST
need git git

image=$(.venv/bin/python scripts/build_image.py)
printf 'export PATH=%q:"$PATH"\nexport DOCKER_HOST=%q\nexport FUMEHOOD_IMAGE=%q\n' \
    "$PWD/.venv/bin" "$DOCKER_HOST" "$image" >.dev/env
echo "setup: ready, with the engine at $DOCKER_HOST. For your shell: source $PWD/.dev/env"
