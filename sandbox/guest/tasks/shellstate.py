"""The state of a bash, as it prints it and as a script that brings it back."""

from __future__ import annotations

import re

# Builtins only: the shell must answer when no process can be started. The backslashes keep
# aliases out of it.
DUMP = r"""
\builtin printf '%s\0' "${PWD-}"; \builtin declare -p; \builtin printf '\0'; \builtin declare -f
\builtin alias -p; \builtin trap -p; \builtin umask -p; \builtin printf '\0'
\builtin printf '%q\n' "${DIRSTACK[@]:1}"; \builtin printf '\0'
"""
MAX_SIZE = 2 * 1024 * 1024

# Where the shell is in its input, which is the one thing that differs after every command.
_POSITION = re.compile(rb"^declare -a BASH_LINENO=.*\n", re.M)
_DECLARATION = re.compile(
    rb"""declare -\S+ (\w+)(?:=("[^"\\]*(?:\\.[^"\\]*)*"|\$'[^'\\]*(?:\\.[^'\\]*)*'|[^\n])*)?\n""",
    re.S,
)
_BASHS_OWN = re.compile(
    rb"BASH_(ALIASES|ARG[CV]0?|CMDS|COMMAND|LINENO|MONOSECONDS|REMATCH|SOURCE|SUBSHELL|VERSI\w+)"
    rb"|BASH(OPTS|PID)?|COMP_WORDBREAKS|COPROC(_PID)?|DIRSTACK|EPOCH\w+|E?UID|FUNCNAME"
    rb"|GROUPS|HISTCMD|LINENO|PIPESTATUS|PPID|S?RANDOM|SECONDS|SHELLOPTS|SHLVL|_"
)
_NOT_KEPT = {b"errexit", b"noexec", b"onecmd"}  # each would end the next shell


def steady(dump: bytes) -> bytes:
    """A dump that equals the last one unless the state has changed."""
    return _POSITION.sub(b"", dump, 1)


def exports(script: bytes) -> bytes:
    """The lines of a script from `restoring` that export variables."""
    lines = (found[0] for found in _DECLARATION.finditer(script))
    return b"".join(line for line in lines if line.startswith(b"declare -x "))


def restoring(dump: bytes) -> bytes | None:
    """The directory, a NUL, and the script. None if the dump was cut off."""
    parts = dump.split(b"\0")
    if len(parts) != 5:
        return None
    lines, special = [rb"\builtin shopt -u ${BASHOPTS//:/ }; \builtin shopt -s extglob" + b"\n"], {}
    for found in _DECLARATION.finditer(parts[1]):
        if _BASHS_OWN.fullmatch(found[1]):
            special[found[1]] = found[0].partition(b"=")[2].strip(b'"\n')
        else:
            lines.append(found[0])
    shopts = special.get(b"BASHOPTS", b"").split(b":")
    options = [o for o in special.get(b"SHELLOPTS", b"").split(b":") if o not in _NOT_KEPT]
    lines += [
        *(
            rb"\builtin pushd -n -- " + at + b"\n"
            for at in parts[3].split(b"\n")[::-1]
            if at.strip(b"'")
        ),
        parts[2],
        rb"\builtin set +o braceexpand +o hashall; \builtin shopt -u extglob" + b"\n",
        *(rb"\builtin shopt -s " + name + b"\n" for name in shopts if name),
        *(rb"\builtin set -o " + name + b"\n" for name in options if name),
    ]
    return parts[0] + b"\0" + b"".join(lines)
