import contextlib
import json
import random

import pytest

from fumehood.orchestrator import InvalidInput
from fumehood.orchestrator.agents import mcp_file

TOKEN = "a1B2c3D4e5F6g7H8i9J0k1L2"
URL = "https://example.com/mcp"


def read(entry):
    return mcp_file.read(({"mcpServers": {"s": entry}},))["s"]


@pytest.mark.parametrize(
    "entry",
    [
        {"command": "x", "env": {"GITHUB_PERSONAL_ACCESS_TOKEN": "hunter2"}},
        {"command": "x", "env": {"braveApiKey": "hunter2"}},
        {"command": "x", "env": {"PGPASSWORD": "hunter2"}},
        {"command": "x", "env": {"OTHER": f"ghp_hunter2{TOKEN}"}},
        {"command": "x", "env": {"HEADERS": '{"Authorization": "Bearer hunter2"}'}},
        {"command": "x", "args": ["postgresql://me:hunter2@example.com/db"]},
        {"command": "x", "args": ["--api-key", "hunter2"]},
        {"command": "x", "args": ["--access-token=hunter2"]},
        {"command": "x", "args": ["--header", "X-Api-Key: hunter2"]},
        {"command": "x", "args": ["-e", "API_TOKEN=hunter2"]},
        {"command": "x", "env": {"ANY": "${MISSING:-sk-hunter2hunter2hunter2}"}},
        {"command": "x", "env": {"DB_PW": "hunter2"}},
        {"command": "x", "env": {"DBPASS": "hunter2"}},
        {"command": "x", "env": {"API_KEYS": "hunter2"}},
        {"command": "x", "args": ["me:hunter2@tcp(db:3306)/x"]},
        {"command": "x", "args": ["-t", "1a" * 20]},
        {"url": f"{URL}/123e4567-e89b-12d3-a456-426614174000"},
        {"url": f"{URL}?apiKey=hunter2"},
        {"url": f"{URL}/hunter2{TOKEN}/sse"},
        {"url": URL, "headers": {"Cookie": "hunter2"}},
        {"url": URL, "headers": {"X-Other": "Bearer hunter2hunter2"}},
    ],
)
def test_a_token_is_refused_and_not_repeated(entry):
    with pytest.raises(InvalidInput, match=r"\[\[secrets\]\]") as refusal:
        read(entry)
    assert "hunter2" not in str(refusal.value)


def test_ordinary_entries_pass():
    arguments = ["-y", "@scope/server-keyboard@1.2", "--max-tokens", "500", "--auth", "none"]
    arguments += [
        f"git+https://example.com/r@{'1a' * 20}",
        "--token-file",
        "t",
        "${workspaceFolder}/d",
    ]
    env = {
        "LOG": "${LEVEL:-info}",
        "PORT": 80,
        "API_KEY": "bound",
        "AUTHOR": "me",
        "AUTH_METHOD": "oidc",
        "APP_CREDENTIALS": "/workspace/a.json",
        "PATH": "/bin",
    }
    found = read({"Command": "npx", "args": arguments, "env": env})
    assert (found["argv"][-1], found["env"]) == ("./d", env | {"LOG": "info", "PORT": "80"})
    headers = {"Authorization": "Bearer ${env:T}", "X-Team": "a"}
    assert read({"type": "http", "url": URL, "headers": headers})["headers"] == {"X-Team": "a"}
    assert mcp_file.read(({"servers": {"a": {"disabled": True}, "b": {"enabled": False}}},)) == {}


@pytest.mark.parametrize("seed", range(3))
def test_any_file_gives_servers_or_a_short_refusal(seed, tmp_path):
    chance = random.Random(seed)

    def value(depth):
        plain = [None, 1, True, "", "x", URL, "http://[", "${", "\0", "a=" * 5000, "-k"]
        keys = ["command", "url", "args", "env", "headers", "cwd", "type", "é"]
        if not depth or chance.random() < 0.4:
            return chance.choice(plain)
        if chance.random() < 0.3:
            return [value(depth - 1) for _ in range(2)]
        return {key: value(depth - 1) for key in chance.sample(keys, 2)}

    for _ in range(500):
        (tmp_path / "f").write_text(json.dumps({"mcpServers": {"s": value(3)}}))
        try:
            outcome = mcp_file.read((str(tmp_path / "f"),))["s"].keys() & {"argv", "url"}
        except InvalidInput as refusal:
            outcome = len(str(refusal)) < 600
        assert outcome


def test_comments_and_trailing_commas_are_read_and_strings_keep_theirs(tmp_path):
    text = """// mine
    {"mcpServers": {"s": {"command": "x", /* , ] */ "args": ["a//b", "/*c*/", ",]",],},},}"""
    (tmp_path / "f").write_text(text)
    assert mcp_file.read((str(tmp_path / "f"),))["s"]["argv"] == ["x", "a//b", "/*c*/", ",]"]


def test_an_unknown_key_that_seems_to_limit_is_refused():
    with pytest.raises(InvalidInput, match="seems to limit"):
        read({"command": "x", "toolFilter": {"deny": ["rm"]}})


@pytest.mark.timeout(10)
@pytest.mark.parametrize("flood", ["${", "${a:-", '"', "/*", ", "])
def test_a_flood_of_openings_costs_no_more_than_its_length(tmp_path, flood):
    with contextlib.suppress(InvalidInput):
        assert read({"command": "x", "args": [flood * 200_000]})
    (tmp_path / "f").write_text(flood * 190_000)
    with pytest.raises(InvalidInput, match="not valid JSON"):
        mcp_file.read((str(tmp_path / "f"),))


def test_limits_at_the_top_of_the_file_hold_for_each_server():
    servers = {"s": {"command": "x"}, "off": {"command": "x", "enabled": "false"}}
    content = {"mcpServers": servers, "includeTools": ["a"], "permissions": {"deny": ["mcp__s__b"]}}
    (server,) = mcp_file.read((content,)).values()
    assert (server["only"], server["off"]) == (["a"], ["mcp__s__b"])
