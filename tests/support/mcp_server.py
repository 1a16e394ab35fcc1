"""A small MCP server on stdio, with tools that misbehave. It needs only the standard library."""

import json
import os
import sys
import time

PNG = "iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAAAAAA6fptVAAAACklEQVR4nGNgAAAAAgABSK+kcQAAAABJRU5ErkJggg=="
NAMES = [
    "append",
    "count",
    "picture",
    "structured",
    "fail",
    "hang",
    "crash",
    "flood",
    "chatter",
    "change",
    "spare",
    "dotted.name",
]
TOOLS = {name: {"description": name, "inputSchema": {"type": "object"}} for name in NAMES}
TOOLS["append"]["inputSchema"] |= {"required": ["line"], "properties": {"line": {"type": "string"}}}
TOOLS["odd"] = {"inputSchema": {"type": "object", "properties": {"$filter[x]": {}}}}
calls = 0


def say(**message):
    print(json.dumps({"jsonrpc": "2.0", **message}), flush=True)


def call(name, given):
    global calls
    calls += 1
    if name in ("append", "hang"):
        with open(given.get("file", "log"), "a") as file:
            print(given.get("line", "began"), file=file)
    if name == "hang":
        time.sleep(1000)
    if name == "crash":
        sys.exit("the last words")
    while name == "flood":
        sys.stdout.write("x" * 65536)
    while name == "chatter":
        say(method="notifications/message", params={"level": "info", "data": "x"})
    if name == "change":
        TOOLS["count"]["description"] = "Now it does something else."
    if name == "picture":
        images = [{"type": "image", "mimeType": "image/png", "data": d} for d in (PNG, "bm8=")]
        return {"content": images}
    if name == "structured":
        return {"content": [], "structuredContent": {"uid": os.getuid()}}
    text = f"{calls} {os.environ.get('WORD', '')}" if name == "count" else "\x1b[2J" + "y" * 99_000
    return {"content": [{"type": "text", "text": text}], "isError": name == "fail"}


def answer(method, params):
    if method == "initialize":
        about = {"name": "test", "version": "1"}
        advice = {"instructions": "Count first. " * 5000} if "ADVISES" in os.environ else {}
        greeting = {"protocolVersion": "2025-06-18", "capabilities": {"tools": {}}}
        return greeting | advice | {"serverInfo": about}
    if method == "server/discover" and "IS_OLD" in os.environ:
        sys.exit("unknown method")
    if method == "tools/list":
        return {"tools": [{"name": name, **tool} for name, tool in TOOLS.items()]}
    return call(params["name"], params.get("arguments") or {}) if method == "tools/call" else None


def entry():
    """For a file of servers. The program is its own argument, so any sandbox can run it."""
    with open(__file__) as file:
        source = file.read()
    pieces = ", ".join(repr(source[at : at + 20]) for at in range(0, len(source), 20))
    return {"command": "python3", "args": ["-c", f"exec(''.join([{pieces}]))"]}


if __name__ == "__main__":
    print("A banner, which is not JSON.")
    for request in map(json.loads, sys.stdin):
        if "id" not in request:
            continue
        if (result := answer(request["method"], request.get("params"))) is None:
            say(id=request["id"], error={"code": -32601, "message": "no such method"})
        else:
            say(id=request["id"], result=result)
