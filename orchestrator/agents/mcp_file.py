"""Reads the usual file of MCP servers. No token in it gets further than this."""

import itertools
import os
import re
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from fumehood.sandbox.config import options, userfiles
from fumehood.sandbox.config.options import quoted
from fumehood.tools.result import InvalidInput, Json
from fumehood.tools.text import one_line

MAX_SERVERS = 32
STAND_IN = "bound"  # for a server that will not start without some token
_SECRET_NAME = re.compile(
    r"(?i)(?:token|secret|passw(?:or)?d|passphrase|credential|cookie|authorization|apikey|accesskey"
    r"|(?<!by)(?<!com)pass|(?<![a-z])(?:key|auth|pat|pwd?|sig))s?(?![a-z])"
    r"(?![_-](?:file|path|dir|url|limit|type|mode|method|provider|scheme))"
)
_HARMLESS = re.compile(rf"(?i)|{STAND_IN}|true|false|none|\.?/[\w./-]+\.(json|pem|txt|ya?ml)")
_COMMIT = re.compile(r"(?<=[@#:])(?:[0-9a-f]{64}|[0-9a-f]{40})\b")
_UUID = re.compile(r"(?i)[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}")
_TOKEN = re.compile(
    r"(?<![A-Za-z0-9])(?:gh[pousr]_|github_pat_|glpat-|sk[-_]|xox[a-z]-|AKIA|AIza|hf_|npm_|eyJ)[\w-]{12}"
    rf"|(?i:bearer|basic) +(?!{STAND_IN}\b)[\w+/=.-]{{8}}|://[^/\s:@]*:[^/\s@]+@|\w:[^/\s@:]{{1,99}}@\w+\("
)
_WORD = re.compile(r"[A-Za-z0-9]{24,}")
_PAIR = re.compile(r"""(?<![\w.-])([\w.-]{1,100})["']?(?:=|: ?)["']?(?=([^&\s;"']{0,99}))""")
_VARIABLE = re.compile(r"\$\{([^}:]*)(?::-([^}]*)|:[^}]*)?\}")
_BINDING = (
    "Take it out, and bind it to its host with [[secrets]] in the worker's file; the worker then "
    f'adds it to each request. Where a server needs some value, write "{STAND_IN}".'
)


def sources(value: Any, name: str) -> tuple[Any, ...]:
    """Parses files, and in Python also their content as a dict."""
    items = value if isinstance(value, list | tuple) else [value]
    files = options.strings([item for item in items if not isinstance(item, dict)], name)
    return (*files, *(item for item in items if isinstance(item, dict)))


def read(given: tuple[Any, ...]) -> dict[str, Json]:
    """Each server's `argv`, `env` and `cwd`, or its `url`, `headers` and `sse`, by name.

    Each also has the tools that are `off`.
    """
    servers: dict[str, Json] = {}
    for source in given:
        path = None if isinstance(source, dict) else Path(os.path.expanduser(source))
        text = userfiles.read_text(path, pipes=True) if path else ""
        with userfiles.naming(path or "mcp"):
            for name, entry in _entries(userfiles.parse_json(text) if path else source).items():
                with userfiles.naming(f"the server {quoted(name)}"):
                    if not isinstance(entry, dict):
                        raise InvalidInput('write it as an object, with "command" or "url"')
                    entry = {str(key).lower(): value for key, value in entry.items()}
                    off = options.strings(entry.get("disabledtools") or (), "disabledTools")
                    if not entry.get("disabled") and entry.get("enabled") is not False:
                        servers[plain_name(str(name))[:30]] = _server(entry) | {"off": list(off)}
    if len(servers) > MAX_SERVERS:
        raise InvalidInput(f"there are more than {MAX_SERVERS} MCP servers")
    return servers


def plain_name(name: str) -> str:
    """With only what the model API takes in a tool's name."""
    return re.sub(r"[^A-Za-z0-9_-]", "_", name)


def _entries(whole: Any) -> Json:
    keys = {str(key).lower(): v for key, v in whole.items()} if isinstance(whole, dict) else {}
    if not isinstance(entries := keys.get("mcpservers", keys.get("servers")), dict):
        raise InvalidInput('it must look like {"mcpServers": {"NAME": {"command": "..."}}}')
    if len({plain_name(str(name))[:30] for name in entries}) < len(entries):
        raise InvalidInput("the names of two servers are too much alike")
    return entries


def _server(entry: Json) -> Json:
    url = entry.get("url") or entry.get("serverurl") or entry.get("httpurl")
    if bool(url) == bool(entry.get("command")):
        raise InvalidInput('it needs either "command" or "url"')
    if url:
        return _remote(_text(url, "its url"), entry)
    if not isinstance(arguments := entry.get("args") or [], list):
        raise InvalidInput('"args" must be a list')
    argv = [_text(word, "its command") for word in (entry["command"], *arguments)]
    for flag, value in itertools.pairwise(argv):
        if re.fullmatch(r"--?[\w-]+", flag) and not value.startswith("-"):
            _refuse_named(flag, value, f"its argument {flag}")
    env = {}
    for name, value in _table(entry, "env").items():
        _refuse_named(name, value, where := f"its variable {one_line(name, 80)}")
        env[name] = _text(value, where)
    cwd = _text(entry["cwd"], "its cwd") if entry.get("cwd") else None
    return {"argv": argv, "env": env, "cwd": cwd}


def _remote(url: str, entry: Json) -> Json:
    if not re.match(r"(?i)https?://[^/@\s]+(/|\?|$)", url) or not _has_host(url):
        raise InvalidInput("its url must start with http:// or https://, and name only a host")
    if _UUID.search(url):
        raise InvalidInput(f"its url seems to hold a token. {_BINDING}")
    headers = {}
    for name, value in _table(entry, "headers").items():
        if not (_SECRET_NAME.search(name) and _VARIABLE.search(value)):  # the worker adds those
            _refuse_named(name, value, where := f"its header {one_line(name, 80)}")
            headers[name] = _text(value, where)
    is_sse = str(entry.get("type") or "sse" * url.endswith("/sse")).lower() == "sse"
    return {"url": url, "headers": headers, "sse": is_sse}


def _has_host(url: str) -> bool:
    try:
        return bool((parts := urlsplit(url)).hostname) and parts.port != 0
    except ValueError:
        return False


def _table(entry: Json, key: str) -> dict[str, str]:
    if not isinstance(table := entry.get(key) or {}, dict):
        raise InvalidInput(f'"{key}" must be an object')
    if not all(re.fullmatch(r"(?a)[\w.-]+", str(name)) for name in table):
        raise InvalidInput(f'a name in "{key}" has more than letters, digits, _, . and -')
    return {
        name: str(v).lower() if isinstance(v, bool) else str(v)
        for name, v in table.items()
        if v is not None
    }


def _text(value: Any, where: str) -> str:
    """No error quotes the value."""
    if not isinstance(value, str | int | float) or "\0" in str(value):
        raise InvalidInput(f"{where} must be text")

    def filled(found: re.Match[str]) -> str:
        if found[1] != "workspaceFolder" and found[2] is None:
            raise InvalidInput(
                f"{where} names a variable, and nothing is taken from your environment. Write the "
                f"value out, unless it is a secret. If it is: {_BINDING}"
            )
        return "." if found[2] is None else found[2]

    text = _VARIABLE.sub(filled, str(value))
    for name, paired in _PAIR.findall(text):
        _refuse_named(name, paired, where)
    if _TOKEN.search(text) or any(map(_is_random, _WORD.findall(_COMMIT.sub("", text)))):
        raise InvalidInput(f"{where} seems to hold a token. {_BINDING}")
    return text


def _is_random(word: str) -> bool:
    return sum(map(str.isdigit, word)) > 1 and not word.isdigit()


def _refuse_named(name: str, value: str, where: str) -> None:
    is_count = name.lower().endswith("tokens") and value.isdigit()
    is_plain = is_count or _HARMLESS.fullmatch(value.removeprefix("Bearer "))
    if _SECRET_NAME.search(re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)) and not is_plain:
        raise InvalidInput(f"{where} seems to hold a token. {_BINDING}")
