"""`stored/v1.json` is all that Redis and the store held for one run and one named sandbox.

It is never regenerated: whatever a release stored must open in every later one.
"""

import base64
import json

import pytest

from fumehood.orchestrator import Failure
from tests.support.fake_api import DONE, bash, results
from tests.support.helpers import ROOT, sh


@pytest.fixture
def stored(fleet):
    saved = json.loads((ROOT / "tests/stored/v1.json").read_text())
    for command in saved["redis"]:
        fleet.redis.execute_command(
            *(base64.b64decode(w["base64"]) if isinstance(w, dict) else w for w in command)
        )
    (folder := fleet.store / fleet.stack).mkdir(parents=True)
    for name, data in saved["store"].items():
        (folder / name).write_bytes(base64.b64decode(data))
    fleet.worker()
    return fleet


def test_version_1_opens_whole(stored, model):
    assert (
        sh(stored.client.sandbox("kept"), "echo $PWD $A; cat hard soft; ls ..")
        == "/workspace/d 1\ntwo\ntwo\nd\n"
    )
    assert "-before\n+after\n" in stored.cli("diff", "last").stdout
    assert "Done." in stored.cli("memory", "notes").stdout
    api = model([[bash("cat f")], DONE])
    assert stored.client.find_run("last").resume("More.").wait().turns == 4
    assert results(api.requests[1])[0]["content"] == "after\n"


def test_a_newer_version_is_refused_by_name(stored):
    run = stored.client.find_run("last")
    for key in ("fumehood:box:kept", f"fumehood:run:{run.id}"):
        stored.redis.hset(key, "version", 99)
    stored.redis.hset("fumehood:memory:notes", "other", '{"version": 99}')
    for opening in (
        run.state,
        lambda: stored.client.sandbox("kept"),
        lambda: stored.client.backend.memories.notes("notes"),
    ):
        with pytest.raises(Failure, match=r"format version 99\. Upgrade"):
            opening()
