import asyncio
import base64
import os

import anthropic
import mcp
import pytest
from anthropic.lib.environments import EnvironmentWorker
from anthropic.lib.tools import ToolError
from anthropic.lib.tools.agent_toolset import AgentToolContext

from fumehood.orchestrator import adapters
from tests.support.fake_api import DONE, bash, results
from tests.support.fleet import FUMEHOOD, until
from tests.support.helpers import PNG


def test_the_official_mcp_client_gets_the_sandboxed_tools(client, tmp_path):
    (tmp_path / "p.png").write_bytes(PNG)
    arguments = ["mcp", "--in", str(tmp_path / "p.png"), "--approve", "write"]
    server = mcp.StdioServerParameters(command=FUMEHOOD, args=arguments, env=dict(os.environ))
    before = {record.name for record in client.backend.sandboxes.all()}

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
    assert {record.name for record in client.backend.sandboxes.all()} <= before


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
    until(lambda: not client.backend.sandboxes.get("sesn_1").worker, 5)
    assert asyncio.run(run("sesn_1", "cat f")) == "one\n"
    with pytest.raises(ToolError, match="No such file"):
        asyncio.run(run("sesn_2", "cat f"))
