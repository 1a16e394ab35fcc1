"""The harnesses' own suites. test_harnesses.py runs this file with the Python that has them."""

import asyncio

import pytest
from langchain_tests.integration_tests import SandboxIntegrationTests
from pydantic_ai import Agent, RunContext
from pydantic_ai.models.test import TestModel
from pydantic_ai.workspaces.conformance import WorkspaceBackendSuite

from fumehood.orchestrator import Client
from fumehood.orchestrator.integrations.deepagents_backend import FumehoodBackend
from fumehood.orchestrator.integrations.pydantic_workspace import FumehoodWorkspace


class TestPydanticAi(WorkspaceBackendSuite):
    @pytest.fixture
    def anyio_backend(self):
        return "asyncio"

    @pytest.fixture(scope="class")
    def backend(self):
        workspace = FumehoodWorkspace()
        yield workspace
        asyncio.run(workspace.destroy())

    @pytest.fixture
    def fresh_backend(self):
        return lambda: FumehoodWorkspace(ttl="5m")

    @pytest.fixture
    def attach_backend(self):
        return FumehoodWorkspace

    @pytest.fixture
    def destroy_environment(self):
        return FumehoodWorkspace.destroy


class TestLangChain(SandboxIntegrationTests):
    @pytest.fixture(scope="class")
    def sandbox(self):
        with Client() as client, client.sandbox() as box:
            yield FumehoodBackend(box)


def test_an_agents_tool_gets_the_workspace():
    agent = Agent(TestModel())

    @agent.tool
    async def where(context: RunContext) -> str:
        return (await context.workspace.run(["hostname"])).stdout

    assert "sandbox" in agent.run_sync("Where?", workspace=FumehoodWorkspace(ttl="5m")).output
