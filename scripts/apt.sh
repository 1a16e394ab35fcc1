# Sourced by the other scripts.

can_install() { [ "$(id -u)" = 0 ] && command -v apt-get >/dev/null; }

apt_install() {
    echo "setup: installing $*"
    { apt-get update -qq || true; DEBIAN_FRONTEND=noninteractive apt-get install -y -qq "$@"; } \
        >.dev/apt.log 2>&1 || { tail -n 20 .dev/apt.log >&2; exit 1; }
}

# need COMMAND PACKAGE: install a program that is missing, or say what to install.
need() {
    command -v "$1" >/dev/null && return
    can_install || { echo "setup: $1 is missing. Install the package $2." >&2; exit 1; }
    apt_install "$2"
}

# from_conda FOLDER PACKAGE: install a package of conda-forge in .dev/FOLDER, unless it is there.
from_conda() {
    [ -d ".dev/$1/bin" ] && return
    command -v micromamba >/dev/null ||
        { echo "setup: $2 comes from conda-forge. Install micromamba." >&2; exit 1; }
    echo "setup: installing $2 from conda-forge"
    micromamba create -q -y -p "$PWD/.dev/$1" -c conda-forge "$2" >.dev/conda.log 2>&1 ||
        { tail -n 20 .dev/conda.log >&2; exit 1; }
}
