#!/usr/bin/env bash
# Makes .dev/harnesses, which has fumehood with Harbor, Pydantic AI and deepagents. Harbor needs
# Python 3.12, and all three bring many libraries that the other tests do without.
set -euo pipefail
cd "$(dirname "$0")/.."
source scripts/apt.sh
source .dev/env

wanted=(harbor==0.26.0 pydantic-ai-slim==2.85.0 deepagents==0.7.32 langchain-tests==1.1.9
    pytest pytest-timeout types-pyyaml)
stamp="${wanted[*]} $(cksum <pyproject.toml) $PWD"
[ "$(cat .dev/harnesses/installed 2>/dev/null)" != "$stamp" ] || exit 0

python=$(command -v python)
if ! "$python" -c 'import sys; sys.exit(sys.version_info < (3, 12))'; then
    from_conda python3.12 python=3.12
    python=$PWD/.dev/python3.12/bin/python
fi
echo "setup: installing the harnesses in .dev/harnesses"
{
    uv venv --clear --python "$python" .dev/harnesses &&
        uv pip install --compile-bytecode --python .dev/harnesses/bin/python "${wanted[@]}" \
            -e '.[harbor,pydantic-ai,deepagents]'
} >.dev/uv.log 2>&1 || { tail -n 20 .dev/uv.log >&2; exit 1; }
echo "$stamp" >.dev/harnesses/installed
