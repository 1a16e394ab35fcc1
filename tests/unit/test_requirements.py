import random

import pytest

from fumehood.orchestrator.agents.agent_files import AgentOptions
from fumehood.sandbox.contract import requirements
from fumehood.sandbox.contract.policy import Ceiling, Policy
from fumehood.tools import InvalidInput

TEXT = """# tools
Flask == 3.1.0  # pinned

-r sub/more.in
click==8.1.7 \\
    --hash=sha256:ab \\
    --hash=sha256:cd
    # via flask
colorama>=0.4,<1 ; sys_platform == "win32" and python_version in "3.9, 3.10"
"""
PARSED = (
    "click==8.1.7 --hash=sha256:ab --hash=sha256:cd",
    'colorama>=0.4,<1; sys_platform == "win32" and python_version in "3.9, 3.10"',
    "flask==3.1.0",
    "rich[jupyter]",
)


@pytest.fixture
def folder(tmp_path):
    (tmp_path / "sub").mkdir()
    (tmp_path / "sub/more.in").write_text("rich[jupyter]\n-r ../Dev.txt")
    (tmp_path / "Dev.txt").write_bytes(b"\xef\xbb\xbf" + TEXT.replace("\n", "\r\n").encode())
    return tmp_path


def test_a_file_gives_its_packages_and_an_agents_file_finds_it_beside_itself(folder):
    (folder / "a.toml").write_text('with = "Dev.txt"')
    assert AgentOptions.load({"agent": folder / "a.toml"}).read_agent().policy.packages == PARSED
    assert Ceiling(packages=("*",)).grant(Policy(packages=PARSED)).packages == PARSED


def test_a_worker_reads_no_file_for_a_job(folder):
    with pytest.raises(InvalidInput, match="reads no requirements file"):
        Policy.parse({"packages": str(folder / "Dev.txt")})


@pytest.mark.parametrize(
    "line", ["-e .", "-i https://me:secret@example.com", "a @ file:///a", "a; b --no-binary :all:"]
)
def test_what_is_no_wheel_from_the_index_is_refused_by_name(tmp_path, line):
    (tmp_path / "r.txt").write_text(line)
    with pytest.raises(InvalidInput, match=r"r\.txt: .*--setup") as refusal:
        requirements.read_files(tmp_path / "r.txt", "with")
    assert "secret" not in str(refusal.value).rpartition("r.txt")[2]


def test_what_was_parsed_parses_to_itself_and_holds_no_option_but_hashes():
    rng, count = random.Random(1), 0
    pieces = [
        "a",
        "B",
        "==1",
        ">=2",
        ",",
        ";",
        " ",
        "[x]",
        '"',
        " --hash=sha256:0",
        " --pre",
        "\n",
        "-",
    ]
    for _ in range(20_000):
        try:
            once = requirements.parse("".join(rng.choices(pieces, k=rng.randint(1, 6))), "with")
        except InvalidInput:
            continue
        count += 1
        assert requirements.parse(once, "with") == once
        assert not any("\n" in r or " -" in f" {r}".replace(" --hash=sha", "") for r in once), once
    assert count > 1000
