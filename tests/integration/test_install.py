"""As a user installs it: outside the checkout, with no image yet."""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest

from tests.support.helpers import ROOT, derived, host


@pytest.fixture
def repository(tmp_path):
    for name in host("git ls-files --cached --others --exclude-standard", ROOT).splitlines():
        if os.path.lexists(ROOT / name):
            (tmp_path / "src" / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, tmp_path / "src" / name, follow_symlinks=False)
    host("git init -q; git add .; git commit -qm all", tmp_path / "src")
    return tmp_path / "src"


def run(*command, **options):
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done


def demo(folder, *flags, **settings):
    env = {
        name: value
        for name, value in os.environ.items()
        if not name.startswith(("FUMEHOOD_", "PYTHON"))
    }
    env |= {"FUMEHOOD_HOME": str(folder / "home"), **settings}
    try:
        return run(folder / "bin/fumehood", "demo", *flags, env=env, cwd=folder)
    finally:
        run(folder / "bin/fumehood", "down", env=env)


@pytest.mark.timeout(600)
def test_the_wheel_is_whole_and_builds_its_image_on_first_use(repository, engine, tmp_path):
    run(sys.executable, "-m", "build", repository, "-o", tmp_path / "dist")
    wheel = next(tmp_path.glob("dist/*.whl"))
    sources = {
        f"fumehood/{path}"
        for path in host("git ls-files orchestrator sandbox tools", repository).split()
    }
    assert sources == {
        name for name in zipfile.ZipFile(wheel).namelist() if name.startswith("fumehood/")
    }
    run(sys.executable, "-m", "venv", "--without-pip", tmp_path / "venv")
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        tmp_path / "venv/bin/python",
        "install",
        "-q",
        "--no-compile",
        "-c",
        ROOT / "constraints.txt",
        wheel,
    )
    unique = os.urandom(4).hex()  # so that nothing is cached
    base = derived(engine, f"fumehood-test:{unique}", f"RUN userdel sandbox # {unique}")
    done = demo(tmp_path / "venv", FUMEHOOD_BASE_IMAGE=base)
    assert done.stdout.startswith("Fixed")
    for image in (re.search(r"building the image (fumehood-sandbox:\w+)", done.stderr)[1], base):
        engine.images.remove(image)


def test_it_installs_from_a_git_url(repository, engine, tmp_path):
    venv = tmp_path / "venv"
    run(sys.executable, "-m", "venv", "--without-pip", venv)
    run(
        sys.executable,
        "-m",
        "pip",
        "--python",
        venv / "bin/python",
        "install",
        "-q",
        "--no-deps",
        f"git+file://{repository}",
    )
    shutil.rmtree(repository)
    # The wheel's test has checked the dependencies, so these are borrowed.
    (next(venv.glob("lib/*/site-packages")) / "borrowed.pth").write_text(
        sysconfig.get_path("purelib")
    )
    assert (
        str(venv)
        in run(
            venv / "bin/python", "-c", "import fumehood.tools as t; print(t.__file__)", cwd=venv
        ).stdout
    )
    no_bash = derived(
        engine, "fumehood-test:no-bash", "RUN rm /bin/bash"
    )  # so it needs the runtime
    assert demo(venv, "--image", no_bash).stdout.startswith("Fixed")
