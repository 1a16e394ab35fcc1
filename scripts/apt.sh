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
