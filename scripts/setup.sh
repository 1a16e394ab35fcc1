#!/usr/bin/env bash
# Makes the virtual environment, the sandbox image and .dev/env. Safe to run again.
# `setup.sh demo` leaves out the test tools and the extras, some of which lack wheels on many
# machines. With ENGINE_NAME, the private engine of that name is used even if another one answers.
set -euo pipefail
cd "$(dirname "$0")/.."
mkdir -p .dev
source scripts/apt.sh

python=${PYTHON:-python3}
"$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' ||
    { echo "setup: Python 3.11 or later is needed. Name it with PYTHON=..." >&2; exit 1; }
"$python" -c 'import ensurepip' 2>/dev/null || need ensurepip python3-venv

install_packages() {
    local purpose=$1 stamp
    stamp=$(cat pyproject.toml constraints.txt | cksum)$PWD
    case "$(cat .venv/installed 2>/dev/null)" in "$stamp tests" | "$stamp $purpose") return ;; esac
    local wanted=(-c constraints.txt -e '.[dev]')
    [ "$purpose" = tests ] || wanted=(-e .)
    echo "setup: installing fumehood in .venv, for the $purpose"
    "$python" -m venv .venv
    .venv/bin/pip install -q "${wanted[@]}" >.dev/pip.log 2>&1 ||
        { tail -n 20 .dev/pip.log >&2; exit 1; }
    echo "$stamp $purpose" >.venv/installed
}
install_packages "${1:-tests}" &  # The engine is prepared meanwhile.
installing=$!
trap wait EXIT

private=$(scripts/engine.sh host)
if [ -z "${ENGINE_NAME:-}" ] && [ "${DOCKER_HOST:-}" != "$private" ] && docker info >/dev/null 2>&1
then
    DOCKER_HOST=${DOCKER_HOST:-$(docker context inspect -f '{{.Endpoints.docker.Host}}')}
elif can_install; then
    need dockerd docker.io
    need docker docker-cli
    need mmdebstrap mmdebstrap
    command -v valkey-server >/dev/null || need redis-server redis-server
    scripts/engine.sh start
    scripts/engine.sh base
    DOCKER_HOST=$private
elif [ -n "${ENGINE_NAME:-}" ]; then
    echo "setup: a private Docker engine needs root, on Debian or Ubuntu." >&2
    exit 1
else
    echo "setup: no Docker engine answers. Install and start Docker Engine or Docker Desktop," \
        "and make sure that \`docker info\` works for you. Then run this again." >&2
    exit 1
fi
export DOCKER_HOST
need git git

wait $installing
.venv/bin/python -m compileall -q orchestrator sandbox tools
image=$(.venv/bin/python scripts/build_image.py)
printf 'export PATH=%q:"$PATH"\nexport DOCKER_HOST=%q\nexport FUMEHOOD_IMAGE=%q\n' \
    "$PWD/.venv/bin" "$DOCKER_HOST" "$image" >.dev/env
echo "setup: ready, with the engine at $DOCKER_HOST. For your shell: source $PWD/.dev/env"
