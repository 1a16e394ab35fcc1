import asyncio
import base64
import json
import os
import subprocess

import anthropic
import mcp
import pytest
from anthropic.lib.environments import EnvironmentWorker
from anthropic.lib.tools import ToolError
from anthropic.lib.tools.agent_toolset import AgentToolContext

from fumehood.orchestrator import adapters
from tests.support.fake_api import DONE, bash, results
from tests.support.fleet import FUMEHOOD, backend_of, until
from tests.support.helpers import PNG


def test_the_official_mcp_client_gets_the_sandboxed_tools(client, tmp_path):
    (tmp_path / "p.png").write_bytes(PNG)
    arguments = ["mcp", "--in", str(tmp_path / "p.png"), "--approve", "write"]
    server = mcp.StdioServerParameters(command=FUMEHOOD, args=arguments, env=dict(os.environ))
    before = {record.name for record in backend_of(client).ledger.records()}

    async def main():
        async with mcp.Client(server) as session:
            assert {"bash", "read", "edit"} < {
                tool.name for tool in (await session.list_tools()).tools
            }
            await session.call_tool("bash", {"command": "kept=$(hostname)"})
            assert (await session.call_tool("bash", {"command": "echo $kept"})).content[
                0
            ].text == "sandbox\n"
            assert (
                base64.b64decode(
                    (await session.call_tool("read", {"file_path": "p.png"})).content[1].data
                )
                == PNG
            )
            for name, given in (
                ("bash", {"command": "false"}),
                ("bash", {}),
                ("nope", {}),
                ("write", {"file_path": "f", "content": ""}),
            ):
                assert (await session.call_tool(name, given)).is_error

    asyncio.run(main())
    assert {record.name for record in backend_of(client).ledger.records()} <= before


REQUEST = {
    "model": "claude-sonnet-5-6",
    "max_tokens": 100,
    "messages": [{"role": "user", "content": "Go."}],
}


@pytest.mark.parametrize("kind", ["sync", "async"])
def test_the_sdks_tool_runner_uses_a_sandbox(box, model, kind):
    api = model([[bash("hostname"), bash("echo no; false")], DONE])
    if kind == "sync":
        anthropic.Anthropic().beta.messages.tool_runner(
            tools=adapters.tools(box), **REQUEST
        ).until_done()
    else:
        runner = anthropic.AsyncAnthropic().beta.messages.tool_runner(
            tools=adapters.async_tools(box), **REQUEST
        )
        asyncio.run(runner.until_done())
    good, bad = results(api.requests[1])
    assert (good["content"], bad["is_error"], bad["content"]) == (
        "sandbox\n",
        True,
        "no\n[Exit status 1.]",
    )


def test_each_managed_agents_session_gets_its_own_lasting_sandbox(client, model):
    model([])
    worker = EnvironmentWorker(anthropic.AsyncAnthropic(), tools=adapters.session_tools(client))

    async def run(session, command):
        tools = {
            tool.name: tool for tool in worker._tools_for(AgentToolContext(session_id=session))
        }
        try:
            return await tools["bash"].call({"command": command})
        finally:
            await tools["bash"].aclose()

    asyncio.run(run("sesn_1", "echo one >f"))
    until(lambda: not client.sandbox_info("sesn_1").worker, 5)
    assert asyncio.run(run("sesn_1", "cat f")) == "one\n"
    with pytest.raises(ToolError, match="No such file"):
        asyncio.run(run("sesn_2", "cat f"))


def test_the_mcp_server_sends_progress_and_hints_and_ends_at_sigterm(fleet):
    fleet.worker()
    server = fleet.spawn([FUMEHOOD, "mcp"], stdin=subprocess.PIPE, stdout=subprocess.PIPE)

    def ask(method, **params):
        message = {"jsonrpc": "2.0", "id": method, "method": method, "params": params}
        server.stdin.write(json.dumps(message).encode() + b"\n")
        server.stdin.flush()
        return json.loads(server.stdout.readline())

    with server.stdin, server.stdout:
        about = {"name": "test", "version": "1"}
        ask("initialize", protocolVersion="2025-06-18", capabilities={}, clientInfo=about)
        server.stdin.write(b'{"jsonrpc": "2.0", "method": "notifications/initialized"}\n')
        tools = ask("tools/list")["result"]["tools"]
        only_read = [tool["name"] for tool in tools if tool["annotations"]["readOnlyHint"]]
        assert only_read == ["read", "glob", "grep"]
        arguments = {"command": "sleep 1000"}
        news = ask("tools/call", name="bash", arguments=arguments, _meta={"progressToken": 7})
        assert (news["method"], news["params"]["progressToken"]) == ("notifications/progress", 7)
        server.terminate()
        assert server.wait(30) == 143
    until(lambda: not fleet.containers() and not fleet.ledger.records())
