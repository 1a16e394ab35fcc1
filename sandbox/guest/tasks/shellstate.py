"""The state of a bash, as it prints it (a dump) and as a script that brings it back."""

from __future__ import annotations

import re

# This script prints four sections, each ended by a NUL: the directory; the variables; the
# functions, aliases, traps and umask; and the directory stack. It uses only builtins, since the
# shell must answer when no process can be started. The backslashes keep aliases out of it.
DUMP = r"""
\builtin printf '%s\0' "${PWD-}"; \builtin declare -p; \builtin printf '\0'; \builtin declare -f
\builtin alias -p; \builtin trap -p; \builtin umask -p; \builtin printf '\0'
\builtin printf '%q\n' "${DIRSTACK[@]:1}"; \builtin printf '\0'
"""
_DUMP_SECTIONS = 4
MAX_DUMP_SIZE = 2 * 1024 * 1024

# This matches where the shell is in its input, the one thing that differs after every command.
_LINE_NUMBER = re.compile(rb"^declare -a BASH_LINENO=.*\n", re.M)
# This matches one variable in the output of `declare -p`. Its first group is the name.
_DECLARATION = re.compile(
    rb"""declare -\S+ (\w+)(?:=("[^"\\]*(?:\\.[^"\\]*)*"|\$'[^'\\]*(?:\\.[^'\\]*)*'|[^\n])*)?\n""",
    re.S,
)
# Bash maintains these variables itself, so they are not restored.
_BUILTIN_VARIABLE = re.compile(
    rb"BASH_(ALIASES|ARG[CV]0?|CMDS|COMMAND|LINENO|MONOSECONDS|REMATCH|SOURCE|SUBSHELL|VERSI\w+)"
    rb"|BASH(OPTS|PID)?|COMP_WORDBREAKS|COPROC(_PID)?|DIRSTACK|EPOCH\w+|E?UID|FUNCNAME"
    rb"|GROUPS|HISTCMD|LINENO|PIPESTATUS|PPID|S?RANDOM|SECONDS|SHELLOPTS|SHLVL|_"
)
# These options are not restored, since each would end the next shell.
_FATAL_OPTIONS = {b"errexit", b"noexec", b"onecmd"}


def without_line_number(dump: bytes) -> bytes:
    """Remove bash's line number from a dump, so that two dumps of one state are equal."""
    return _LINE_NUMBER.sub(b"", dump, 1)


def export_lines(script: bytes) -> bytes:
    """Return the lines that export variables, out of a script made by `state_from_dump`."""
    lines = (found[0] for found in _DECLARATION.finditer(script))
    return b"".join(line for line in lines if line.startswith(b"declare -x "))


def state_from_dump(dump: bytes) -> bytes | None:
    """Turn the output of `DUMP` into bash's directory, a NUL, and a script to restore the rest.

    Return None if the dump was cut off.
    """
    sections = dump.split(b"\0")[:-1]
    if len(sections) != _DUMP_SECTIONS:
        return None
    directory, variables, definitions, directory_stack = sections
    # With extglob on, bash can parse any function that the last shell had.
    lines = [rb"\builtin shopt -u ${BASHOPTS//:/ }; \builtin shopt -s extglob" + b"\n"]
    builtin_values = {}
    for found in _DECLARATION.finditer(variables):
        declaration = found[0]
        name = found[1]
        if _BUILTIN_VARIABLE.fullmatch(name):
            _, _, value = declaration.partition(b"=")
            builtin_values[name] = value.strip(b'"\n')
        else:
            lines.append(declaration)
    for folder in reversed(directory_stack.split(b"\n")):
        if folder.strip(b"'"):
            lines.append(rb"\builtin pushd -n -- " + folder + b"\n")
    lines.append(definitions)
    lines += _option_lines(builtin_values)
    return directory + b"\0" + b"".join(lines)


def _option_lines(builtin_values: dict[bytes, bytes]) -> list[bytes]:
    """Return the script lines that restore bash's options, given its BASHOPTS and SHELLOPTS."""
    lines = [rb"\builtin set +o braceexpand +o hashall; \builtin shopt -u extglob" + b"\n"]
    for name in builtin_values.get(b"BASHOPTS", b"").split(b":"):
        if name:
            lines.append(rb"\builtin shopt -s " + name + b"\n")
    for name in builtin_values.get(b"SHELLOPTS", b"").split(b":"):
        if name and name not in _FATAL_OPTIONS:
            lines.append(rb"\builtin set -o " + name + b"\n")
    return lines
