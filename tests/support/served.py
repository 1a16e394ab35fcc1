"""A fleet behind `fumehood serve`, with a model that runs the commands in its task."""

import contextlib
import itertools
import os
import re

import httpx

from fumehood.orchestrator import Client
from tests.support.fake_api import FakeApi, bash, text
from tests.support.fleet import Fleet, free_port, fumehood

ALL_SCOPES = ("read", "use", "approve", "admin")
_numbers = itertools.count(1)


def obey(request):
    """Run each "$ command" of the user's messages in turn, and then repeat the last result."""
    blocks = [
        block if isinstance(block, dict) else text(message["content"])
        for message in request["messages"]
        for block in ([None] if isinstance(message["content"], str) else message["content"])
    ]
    said = "\n".join(block["text"] for block in blocks if block["type"] == "text")
    commands = re.findall(r"^\$ (.*)", said, re.M)
    outputs = [block["content"] for block in blocks if block["type"] == "tool_result"]
    if len(outputs) < len(commands):
        return [bash(commands[len(outputs)])]
    return [text(f"Result: {outputs[-1].strip() if outputs else 'none'}")]


class Member:
    """One user of one tenant, who has nothing but the address and a token."""

    def __init__(self, served, made):
        self.served, self.tenant, self.token, self.id = served, made.tenant, made.token, made.id
        self.client = served.stack.enter_context(Client(served.url, token=made.token))
        headers = {"Authorization": f"Bearer {made.token}"}
        self.http = httpx.Client(base_url=served.url, headers=headers, timeout=60, verify=False)
        served.stack.callback(self.http.close)
        self.e2b = {"api_key": made.token, "api_url": served.url, "sandbox_url": served.url}
        self.env = {name: value for name, value in os.environ.items() if "ANTHROPIC" not in name}
        self.env |= {"FUMEHOOD_URL": served.url, "FUMEHOOD_TOKEN": made.token}
        self.env |= {"FUMEHOOD_HOME": str(served.fleet.folder / f"home-{made.id}")}
        self.env |= {"DOCKER_HOST": "unix:///nowhere"}
        self.env |= {f"E2B_{name.upper()}": value for name, value in self.e2b.items()}

    def cli(self, *arguments, **options):
        return fumehood(*arguments, env=self.env, **options)


class Served:
    def __init__(self, folder, *worker_flags, server_flags=(), fleet=None):
        self.stack = contextlib.ExitStack()
        self.fleet = fleet or self.stack.enter_context(Fleet(folder))
        self.model = self.stack.enter_context(FakeApi(obey))
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self.server = self.start_server(self.port, *server_flags)
        self.worker = self.fleet.worker("--root", *worker_flags)
        self.orchestrator = self.fleet.orchestrator(self.model)
        self.accounts = self.fleet.client.accounts

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stack.close()

    def start_server(self, port, *flags):
        return self.fleet.serve("serve", "--port", port, *flags)

    def member(self, tenant=None, user="ana", scopes=None, expires=None, **settings):
        """Return a member of a tenant, by default of a new one with these settings."""
        tenant = tenant or f"team{next(_numbers)}"
        if settings:
            self.accounts.set_tenant(tenant, **settings)
        made = self.accounts.add_token(user, tenant=tenant, scopes=scopes, expires=expires)
        return Member(self, made)

    def failures_logged(self):
        logs = (process.log.read_text() for process in self.fleet.processes)
        return [line for log in logs for line in log.splitlines() if "Traceback" in line]
