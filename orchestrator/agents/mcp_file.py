"""Reads the usual file of MCP servers. No token in it gets further than this."""

import itertools
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fumehood.orchestrator.agents.toolbox import MAX_SERVERS
from fumehood.sandbox.config import userfiles, values
from fumehood.sandbox.config.values import quoted
from fumehood.tools.result import InvalidInput, Json
from fumehood.tools.spec import McpServer
from fumehood.tools.text import one_line

# The user writes this in place of a token, for a server that will not start without one.
STAND_IN = "bound"
# A server's name is cut to this length, as it starts the names of its tools.
_MAX_NAME_LENGTH = 30
# A variable, header or flag whose name matches this is taken to have a secret as its value.
_SECRET_NAME = re.compile(
    r"(?i)(?:token|secret|passw(?:or)?d|passphrase|credential|cookie|authorization|apikey|accesskey"
    r"|(?<!by)(?<!com)pass|(?<![a-z])(?:key|auth|pat|pwd?|sig))s?(?![a-z])"
    r"(?![_-](?:file|path|dir|url|limit|type|mode|method|provider|scheme))"
)
# These values are no secrets under any name: nothing, the stand-in, a switch, or a file's path.
_HARMLESS = re.compile(rf"(?i)|{STAND_IN}|true|false|none|\.?/[\w./-]+\.(json|pem|txt|ya?ml)")
# The hash of a commit or of an image looks random, but is no secret.
_COMMIT = re.compile(r"(?<=[@#:])(?:[0-9a-f]{64}|[0-9a-f]{40})\b")
_UUID = re.compile(r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
# This matches the tokens of well-known services, HTTP credentials, and a password in an address.
_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])(?:gh[pousr]_|github_pat_|glpat-|sk[-_]|xox[a-z]-|AKIA|AIza|hf_|npm_|eyJ)[\w-]{12}"
    rf"|(?i:bearer|basic) +(?!{STAND_IN}\b)[\w+/=.-]{{8}}|://[^/\s:@]*:[^/\s@]+@|\w:[^/\s@:]{{1,99}}@\w+\("
)
_LONG_WORD = re.compile(r"[A-Za-z0-9]{24,}")
# This matches NAME=VALUE or NAME: VALUE within a text.
_PAIR = re.compile(r"""(?<![\w.-])([\w.-]{1,100})["']?(?:=|: ?)["']?(?=([^&\s;"']{0,99}))""")
# This matches ${NAME}, ${NAME:-DEFAULT} and ${KIND:NAME}. Group 2 is the default.
# No part of a variable holds the start of another, so a text full of "${" is read only once.
_VARIABLE = re.compile(
    r"\$\{((?:(?!\$\{)[^}:])*+)(?::-((?:(?!\$\{)[^}])*+)|:(?:(?!\$\{)[^}])*+)?\}"
)
# Other clients turn tools or whole servers off with these keys, in lower case and without "_".
_TOOLS_OFF = ("disabledtools", "excludetools", "deniedtools", "disallowedtools", "blockedtools")
_TOOLS_ON = ("includetools", "enabledtools", "allowedtools", "tools")
_SERVERS_OFF = ("excluded", "excludemcpservers", "disabledmcpservers", "disabledmcpjsonservers")
_SERVERS_ON = ("allowed", "allowmcpservers", "enabledmcpjsonservers")
# These keys sound like limits, but only spare another client's questions, or are heeded elsewhere.
_NOT_LIMITS = ("alwaysallow", "disabled", "enabled")
_SOUNDS_LIKE_A_LIMIT = re.compile("tool|allow|den[yi]|block|clude|abled|only|restrict|permi|filter")
_HOW_TO_BIND = (
    "Take it out, and bind it to its host with [[secrets]] in the worker's file; the worker then "
    f'adds it to each request. Where a server needs some value, write "{STAND_IN}".'
)


def parse_sources(value: Any, name: str) -> tuple[Any, ...]:
    """Return the value of the option `name` as a tuple of MCP files. Raises `InvalidInput`.

    Each is a file's path or, from Python, its content as a dict. The paths come first.
    """
    items = value if isinstance(value, list | tuple) else [value]
    files = values.strings([item for item in items if not isinstance(item, dict)], name)
    return (*files, *(item for item in items if isinstance(item, dict)))


def read(sources: tuple[Any, ...]) -> dict[str, McpServer]:
    """Return the servers that are turned on, by name. A source is a file's path, or its content.

    Raises `InvalidInput` that names the file and the server.
    """
    servers: dict[str, McpServer] = {}
    for source in sources:
        if isinstance(source, dict):
            with userfiles.naming("mcp"):
                servers |= _servers_in(source)
        else:
            path = Path(os.path.expanduser(source))
            text = userfiles.read_text(path, pipes=True)
            with userfiles.naming(path):
                servers |= _servers_in(userfiles.parse_json_with_comments(text))
    if len(servers) > MAX_SERVERS:
        raise InvalidInput(f"there are more than {MAX_SERVERS} MCP servers")
    return servers


def _servers_in(content: Any) -> dict[str, McpServer]:
    """Return the servers that one file turns on, by a name that can start their tools' names."""
    whole = _with_plain_keys(content) if isinstance(content, dict) else {}
    entries = _entries(whole)
    # Some clients keep the lists of servers in a section of their own.
    lists = whole
    if isinstance(whole.get("mcp"), dict):
        lists = whole | _with_plain_keys(whole["mcp"])
    servers_off = _names_off(lists, _SERVERS_OFF)
    servers_on = _names_on(lists, _SERVERS_ON)
    off_everywhere = _names_off(whole, _TOOLS_OFF)
    if isinstance(whole.get("tools"), dict):
        off_everywhere += _names_off(_with_plain_keys(whole["tools"]), ("exclude",))
    if isinstance(whole.get("permissions"), dict):
        off_everywhere += _names_off(_with_plain_keys(whole["permissions"]), ("deny",))
    on_everywhere = _names_on(whole, ("includetools", "enabledtools"))
    servers = {}
    for name, given in entries.items():
        with userfiles.naming(f"the server {quoted(name)}"):
            if not isinstance(given, dict):
                raise InvalidInput('write it as an object, with "command" or "url"')
            entry = _with_plain_keys(given)
            is_listed = name not in servers_off and (servers_on is None or name in servers_on)
            if is_listed and not entry.get("disabled") and _is_enabled(entry):
                server = _parse_server(entry)
                _add_tool_limits(server, entry, off_everywhere, on_everywhere)
                servers[_server_name(name)] = server
    return servers


def _is_enabled(entry: Json) -> bool:
    """Return whether a server's entry lacks the key "enabled", or has it set to true."""
    return entry.get("enabled") in (None, True, "true")


def _with_plain_keys(table: dict[Any, Any]) -> Json:
    """Return an object with its keys in lower case and without "_" or "-", as clients differ."""
    return {re.sub("[_-]", "", str(key).lower()): value for key, value in table.items()}


def _listed_names(value: Any, key: str) -> list[str]:
    """Return the names in a list of tools or servers, without any arguments in parentheses."""
    return [name.partition("(")[0].strip() for name in values.strings(value, key)]


def _names_off(table: Json, keys: tuple[str, ...]) -> list[str]:
    """Return every name of a tool or server that `table` lists under any of `keys`."""
    return [name for key in keys for name in _listed_names(table.get(key) or (), key)]


def _names_on(table: Json, keys: tuple[str, ...]) -> list[str] | None:
    """Return the names that `table` allows under all of `keys`, or None if none limits them."""
    lists = [_listed_names(table[key], key) for key in keys if table.get(key) is not None]
    limits = [set(names) for names in lists if "*" not in names]
    return sorted(set.intersection(*limits)) if limits else None


def _add_tool_limits(
    server: McpServer, entry: Json, off_everywhere: list[str], on_everywhere: list[str] | None
) -> None:
    """Note which of a server's tools its entry turns off, or are the only ones that it turns on.

    Raises `InvalidInput` for an unknown key that seems to limit them, rather than ignore it.
    """
    for key, value in entry.items():
        is_known = key in (*_TOOLS_OFF, *_TOOLS_ON, *_NOT_LIMITS)
        is_set = value is not None and value is not False
        if is_set and not is_known and _SOUNDS_LIKE_A_LIMIT.search(key):
            raise InvalidInput(
                f"its key {quoted(key)} seems to limit it in a way that fumehood does not know. "
                'Write that with "includeTools" or "excludeTools", or take the key out'
            )
    server["off"] = [*_names_off(entry, _TOOLS_OFF), *off_everywhere]
    only = _names_on(entry, _TOOLS_ON)
    if on_everywhere is not None:
        if only is not None:
            raise InvalidInput(
                "both it and the whole file list the tools to include; keep one list"
            )
        only = on_everywhere
    if only is not None:
        server["only"] = only


def plain_name(name: str) -> str:
    """Return a name with "_" for each character that the model API refuses in a tool's name."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def _server_name(key: Any) -> str:
    """Return the name of the server under a key of the file, as it starts its tools' names."""
    return plain_name(str(key))[:_MAX_NAME_LENGTH]


def _entries(whole: Json) -> Json:
    """Return each server's entry in a file, by its name. Raises `InvalidInput`."""
    entries = whole.get("mcpservers", whole.get("servers"))
    if not isinstance(entries, dict):
        raise InvalidInput('it must look like {"mcpServers": {"NAME": {"command": "..."}}}')
    if len({_server_name(name) for name in entries}) < len(entries):
        raise InvalidInput("the names of two servers are too much alike")
    return entries


def _parse_server(entry: Json) -> McpServer:
    """Return the server that an entry of the file describes, by a command or by a URL.

    Raises `InvalidInput` if the entry is malformed, or seems to contain a secret.
    """
    url = entry.get("url") or entry.get("serverurl") or entry.get("httpurl")
    if bool(url) == bool(entry.get("command")):
        raise InvalidInput('it needs either "command" or "url"')
    if url:
        return _parse_remote_server(_checked_text(url, "its url"), entry)
    arguments = entry.get("args") or []
    if not isinstance(arguments, list):
        raise InvalidInput('"args" must be a list')
    argv = [_checked_text(word, "its command") for word in (entry["command"], *arguments)]
    for flag, value in itertools.pairwise(argv):
        if re.fullmatch(r"--?[\w-]+", flag) and not value.startswith("-"):
            _refuse_secret_by_name(flag, value, f"its argument {flag}")
    env = {}
    for name, value in _string_table(entry, "env").items():
        where = f"its variable {one_line(name, 80)}"
        _refuse_secret_by_name(name, value, where)
        env[name] = _checked_text(value, where)
    cwd = _checked_text(entry["cwd"], "its cwd") if entry.get("cwd") else None
    return {"argv": argv, "env": env, "cwd": cwd}


def _parse_remote_server(url: str, entry: Json) -> McpServer:
    """Return the server at `url`, with the headers and the transport of its entry.

    Raises `InvalidInput` if the URL is malformed, or it or a header seems to contain a secret.
    """
    if not re.match(r"(?i)https?://[^/@\s]+(/|\?|$)", url) or not _has_host(url):
        raise InvalidInput("its url must start with http:// or https://, and name only a host")
    if _UUID.search(url):
        raise InvalidInput(f"its url seems to hold a token. {_HOW_TO_BIND}")
    headers = {}
    for name, value in _string_table(entry, "headers").items():
        if _SECRET_NAME.search(name) and _VARIABLE.search(value):
            continue  # The worker adds such a header, from the secret that is bound to the host.
        where = f"its header {one_line(name, 80)}"
        _refuse_secret_by_name(name, value, where)
        headers[name] = _checked_text(value, where)
    transport = entry.get("type")
    is_sse = str(transport).lower() == "sse" if transport else url.endswith("/sse")
    return {"url": url, "headers": headers, "sse": is_sse}


def _has_host(url: str) -> bool:
    """Return whether a URL names a host, with a valid port if it has one."""
    try:
        parts = urlsplit(url)
        return bool(parts.hostname) and parts.port != 0
    except ValueError:
        return False


def _string_table(entry: Json, key: str) -> dict[str, str]:
    """Return the object under `key` of a server's entry, with its values as text, less nulls.

    Raises `InvalidInput` if it is no object, or a name in it has an odd character.
    """
    table = entry.get(key) or {}
    if not isinstance(table, dict):
        raise InvalidInput(f'"{key}" must be an object')
    if not all(re.fullmatch(r"(?a)[\w.-]+", str(name)) for name in table):
        raise InvalidInput(f'a name in "{key}" has more than letters, digits, _, . and -')
    texts = {}
    for name, value in table.items():
        if isinstance(value, bool):
            texts[name] = str(value).lower()
        elif value is not None:
            texts[name] = str(value)
    return texts


def _checked_text(value: Any, where: str) -> str:
    """Return a value of the file as text, with each ${variable} replaced by its default.

    Raises `InvalidInput` if the value is no text, needs the user's environment, or seems to contain
    a secret. The error says `where` the value is, and never quotes it.
    """
    if not isinstance(value, str | int | float) or "\0" in str(value):
        raise InvalidInput(f"{where} must be text")

    def default_of(found: re.Match[str]) -> str:
        """Return a variable's default, or "." for `workspaceFolder`. Any other is refused."""
        variable, default = found.groups()
        if variable != "workspaceFolder" and default is None:
            raise InvalidInput(
                f"{where} names a variable, and nothing is taken from your environment. Write the "
                f"value out, unless it is a secret. If it is: {_HOW_TO_BIND}"
            )
        return "." if default is None else default

    text = _VARIABLE.sub(default_of, str(value))
    for name, paired in _PAIR.findall(text):
        _refuse_secret_by_name(name, paired, where)
    long_words = _LONG_WORD.findall(_COMMIT.sub("", text))
    if _TOKEN.search(text) or any(map(_looks_random, long_words)):
        raise InvalidInput(f"{where} seems to hold a token. {_HOW_TO_BIND}")
    return text


def _looks_random(word: str) -> bool:
    """Return whether a long word mixes letters with several digits, as a token does."""
    digits = [character for character in word if character.isdigit()]
    return 1 < len(digits) < len(word)


def _refuse_secret_by_name(name: str, value: str, where: str) -> None:
    """Raise `InvalidInput` if `name` sounds like a secret's, unless `value` is plainly none.

    The error says `where` the value is.
    """
    is_count = name.lower().endswith("tokens") and value.isdigit()
    is_plain = is_count or _HARMLESS.fullmatch(value.removeprefix("Bearer "))
    split_at_capitals = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    if _SECRET_NAME.search(split_at_capitals) and not is_plain:
        raise InvalidInput(f"{where} seems to hold a token. {_HOW_TO_BIND}")
