"""The adapters beside their harnesses' own Docker back ends, and a batch beside release 0.2.0."""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from bench.checkpoints import source_files
from bench.measure import show, stack, timed
from tests.support.fake_api import DONE, FakeApi, bash, turn_of
from tests.support.helpers import ROOT, host

_RELEASE = "ceebbe9"
_TASKS, _SAMPLES = 20, 8


def adapters() -> None:
    """A command in each harness, on fumehood and on the harness's own Docker back end."""
    harnesses = ROOT / ".dev/harnesses/bin/python"
    with stack() as fleet, tempfile.NamedTemporaryFile() as result:
        fleet.worker("--root", "--allow", "*")
        env = fleet.env | {"DOCKER_CONFIG": str(ROOT / ".dev/docker-config")}
        env |= {"DOCKER_HOST": os.environ["DOCKER_HOST"], "LITELLM_LOCAL_MODEL_COST_MAP": "True"}
        for name in ("harbor", "inspect", "others"):
            if name == "inspect" and int(fleet.docker.version()["Version"].split(".")[0]) < 25:
                print("inspect needs a newer Docker: use scripts/other-engine.sh")
                continue
            python = sys.executable if name == "inspect" else harnesses
            command = [python, "-P", ROOT / "bench/harness_commands.py", name, result.name]
            subprocess.run(command, env=env, check=True)
            samples = json.loads(Path(result.name).read_text())
            print(name)
            show(samples, next(iter(samples)))


def samples() -> None:
    """20 tasks with 8 samples and a check, on the project of 500 MB, beside release 0.2.0."""
    with source_files(30_000, 500_000_000) as project, tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        host(
            f"mkdir source; git -C {ROOT} archive {_RELEASE} | tar x -C source\n"
            f"{sys.executable} -m pip install -q --no-deps --target release ./source",
            folder,
        )
        line = {"task": "Edit.", "in": str(project), "check": "grep -q mended 0/0/0.py"}
        now = _batch(folder / "now", [line] * _TASKS, ["--samples", str(_SAMPLES)], {})
        print(f"this release: {now:.0f} s")
        # That release has no --samples, so each task is written out eight times.
        old_code = {"PYTHONPATH": str(folder / "release")}
        before = _batch(folder / "before", [line] * _TASKS * _SAMPLES, [], old_code)
        print(f"release 0.2.0: {before:.0f} s, so this one is {before / now:.2f}x as fast")


def _batch(
    folder: Path, lines: list[dict[str, str]], flags: list[str], env: dict[str, str]
) -> float:
    """Return the seconds of a batch on a local stack of its own, whose samples must all pass."""
    folder.mkdir()
    (folder / "tasks.jsonl").write_text("\n".join(map(json.dumps, lines)))
    edit = [bash("echo '# mended' >>0/0/0.py")]
    with FakeApi(lambda request: DONE if turn_of(request) else edit) as model:
        env = os.environ | model.env | env | {"FUMEHOOD_HOME": str(folder / "home")}

        def fumehood(*arguments: str) -> None:
            command = [Path(sys.executable).with_name("fumehood"), *arguments]
            subprocess.run(command, cwd=folder, env=env, check=True, capture_output=True)

        try:
            fumehood("exec", "--", "true")
            took = timed(lambda: fumehood("batch", "tasks.jsonl", "--out", "out", *flags))
        finally:
            fumehood("down")
    results = (folder / "out/results.jsonl").read_text().splitlines()
    if [json.loads(result)["exit_code"] for result in results] != [0] * _TASKS * _SAMPLES:
        raise RuntimeError("not every sample passed")
    return took / 1000
