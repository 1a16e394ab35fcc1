#!/usr/bin/env bash
# Runs a command whose tests use another Redis: `other-redis.sh 6.2 | 8 | valkey | tls COMMAND...`.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/apt.sh
source .dev/env

case "${1:-}" in
    6.2 | 8)
        from_conda "redis-$1" "redis-server=$1"
        export TEST_REDIS_SERVER=$PWD/.dev/redis-$1/bin/redis-server ;;
    valkey)
        from_conda valkey valkey-server
        export TEST_REDIS_SERVER=$PWD/.dev/valkey/bin/valkey-server ;;
    tls) export TEST_REDIS_TLS=1 ;;
    *) echo "usage: $0 6.2 | 8 | valkey | tls COMMAND..." >&2; exit 2 ;;
esac
shift
"${TEST_REDIS_SERVER:-redis-server}" --version
"$@"
