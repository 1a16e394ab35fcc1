"""Finds, pulls or builds a sandbox's image."""

import collections
import hashlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Iterable
from pathlib import Path

import docker

from fumehood.sandbox.config import settings
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.container.engine import ERRORS, Engine
from fumehood.sandbox.contract import requirements
from fumehood.sandbox.contract.layout import Layout
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.records import Pin
from fumehood.sandbox.guest.messages import Program
from fumehood.tools.result import Failure, Json
from fumehood.tools.text import one_line, readable

Progress = Callable[[str], object]

_DOCKERFILE = Path(__file__).with_name("Dockerfile.sandbox")
_building: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)

# --only-binary still builds a source archive that a wheel names by URL. A build needs a child
# process, so pip is denied those. And pip would judge markers by its own Python, not the image's.
_PIP = """
import json, runpy, sys
from pip._vendor.packaging import markers
environment = markers.default_environment() | json.loads(sys.argv.pop(1))
markers.default_environment = environment.copy
def refuse(event, _):
    if event == "subprocess.Popen":
        raise PermissionError("a package wants to be built from source, and only wheels are used")
sys.addaudithook(refuse)
runpy.run_module("pip", run_name="__main__")
"""
_PROBE = "import platform as p; print(p.python_version(), p.machine(), *p.libc_ver())"


def _digest(*parts: str) -> str:
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:12]


def _base() -> str:
    return settings.get("FUMEHOOD_BASE_IMAGE") or "debian:bookworm-slim"


def default_tag() -> str:
    return f"fumehood-sandbox:{_digest(_DOCKERFILE.read_text(), _base())}"


def prepare(
    engine: Engine,
    policy: Policy,
    progress: Progress,
    pin: Pin | None = None,
    has_system: bool = False,
) -> tuple[Json, Pin]:
    """Docker's description of the image for a policy, made first if need be. Raises `Failure`.

    A named image stays the one of the `pin`, until the policy names another. A sandbox that
    `has_system` holds changes to its image, so there not even that is possible.
    """
    if pin and has_system:
        if (pin.name, pin.packages) != (policy.image, policy.packages):
            raise Failure(
                "This sandbox's system files are changes to its image, so neither --image nor "
                "--with can change.",
                "invalid_input",
            )
        return _pinned(engine, pin, pin.final, progress), pin
    if pin and pin.name and pin.name == policy.image:
        base = _pinned(engine, pin, pin.id, progress)
    elif name := policy.image:
        base = _ensure(engine, name, lambda: _pull(engine, name, progress))
    else:
        base = _ensure(engine, default_tag(), lambda: _build_default(engine, progress))
    image, tag = base, f"fumehood-with:{_digest(base['Id'], *policy.packages)}"
    if policy.packages:
        image = _ensure(
            engine, tag, lambda: _build_with(engine, tag, base, policy.packages, progress)
        )
    digest = next(iter(base.get("RepoDigests") or ()), "")
    return image, Pin(policy.image, policy.packages, base["Id"], digest, image["Id"])


def _pinned(engine: Engine, pin: Pin, wanted: str, progress: Progress) -> Json:
    def fetch() -> None:
        if not pin.digest or wanted != pin.id:
            raise Failure(
                f"This sandbox's image is not on the Docker engine. It is {wanted[:19]}, which was "
                f"{pin.name or 'the default image'} when the sandbox began. Load it there, or name "
                "another with --image."
            )
        _pull(engine, pin.digest, progress)

    return _ensure(engine, wanted, fetch)


def with_system(engine: Engine, image: Json, system: str, make: Callable[[str], None]) -> Json:
    """The image with other files, and its own settings. `make` gets the tag if it is missing."""
    tag = f"fumehood-system:{_digest(image['Id'], system)}"
    return image | {"Id": _ensure(engine, tag, lambda: make(tag))["Id"]}


def _ensure(engine: Engine, name: str, make: Callable[[], None]) -> Json:
    try:
        with _building[name]:
            try:
                return dict(engine.api.inspect_image(name))
            except docker.errors.ImageNotFound:
                make()
                return dict(engine.api.inspect_image(name))
    except ERRORS as error:
        raise engine.failure(f"Docker could not provide the image {name}", error) from None


def _pull(engine: Engine, name: str, progress: Progress) -> None:
    progress(f"pulling the image {name}")
    try:
        _follow(engine.api.pull(name, stream=True, decode=True), lambda _: None)
    except ERRORS as error:
        what = (
            f"The image {name} is not on the Docker engine and could not be pulled. Check --image "
            "and FUMEHOOD_IMAGE. The cause"
        )
        raise engine.failure(what, error) from None


def _follow(steps: Iterable[Json], progress: Progress) -> None:
    recent: collections.deque[str] = collections.deque(maxlen=2)
    for step in steps:
        if "error" in step:
            raise docker.errors.DockerException(" ".join([*recent, step["error"]]))
        line = one_line(readable(step.get("stream", "")), 120)
        if line and not line.startswith(("--->", "Removing intermediate")):
            recent.append(line)
            if line.startswith(("Step", "Fetched", "Installing", "Processing triggers")):
                progress(line)


def _build(engine: Engine, folder: str, tag: str, progress: Progress, **options: object) -> None:
    steps = engine.api.build(folder, tag=tag, decode=True, rm=True, forcerm=True, **options)
    _follow(steps, lambda line: progress(f"building the image {tag}: {line}"))


def _has_bridge(engine: Engine) -> bool:
    return any(network["Name"] == "bridge" for network in engine.api.networks())


def _build_default(engine: Engine, progress: Progress) -> None:
    tag, base = default_tag(), _base()
    progress(f"building the image {tag}; this happens once")
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(_DOCKERFILE, f"{folder}/Dockerfile")
        network = None if _has_bridge(engine) else "host"
        _build(engine, folder, tag, progress, buildargs={"BASE_IMAGE": base}, network_mode=network)


def _build_with(
    engine: Engine, tag: str, image: Json, packages: tuple[str, ...], progress: Progress
) -> None:
    """Wheels are fetched with the worker's own pip settings, and unpacked with no network."""
    shown = one_line(",".join(map(requirements.short, packages)), 200)
    progress(f"fetching wheels for {shown}; this happens once")
    with tempfile.TemporaryDirectory() as folder:
        markers, options = _platform(engine, image)
        command = [sys.executable, "-I", "-c", _PIP, json.dumps(markers), "download", "--no-input"]
        command += ["--only-binary=:all:", "--dest=wheels", *options, "-r", "wanted.txt"]
        Path(folder, "wanted.txt").write_text("\n".join(packages))
        Path(folder, "wheels").mkdir()  # a marker may leave nothing to fetch
        fetched = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
        if fetched.returncode:
            reason = one_line(fetched.stderr.strip().rpartition("ERROR: ")[2], 300)
            raise Failure(f"No wheels for --with {shown}: {reason}", "invalid_input")
        wheels = [f"/wheels/{path.name}\n" for path in Path(folder, "wheels").iterdir()]
        Path(folder, "wheels/all.txt").write_text("".join(wheels))
        Path(folder, "Dockerfile").write_text(
            f"FROM {image['Id']}\nUSER 0\nCOPY wheels /wheels\n"
            "RUN PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-index --no-deps "
            "--ignore-installed --no-cache-dir -r /wheels/all.txt && rm -r /wheels\n"
            "RUN test ! -e /wheels  # as the default runtime, gVisor needs --overlay2=none\n"
            f"USER {image['Config'].get('User') or 0}\n"
        )
        _build(engine, folder, tag, progress, network_mode="none")


def _platform(engine: Engine, image: Json) -> tuple[Json, list[str]]:
    """The markers and pip's options for wheels that suit the image, not the worker."""
    container = engine.start(Policy(cpus=1), image, Layout())
    try:
        task = Program(op="program", argv=["python3", "-c", _PROBE], limit=200)
        answer = container.session.run(task, 30)["head"]
    except Broken:
        answer = ""
    finally:
        engine.destroy(container)
    found = re.match(r"((\d+\.\d+)\.\d+)\S* (\w+) (?:glibc 2\.(\d\d))?", answer)
    if not found:
        raise Failure("The image has no python3 that works, so --with cannot be used.")
    version, short, machine, glibc = found.groups()
    tags = ["musllinux_1_2", "musllinux_1_1"]
    if glibc:
        tags = [*(f"manylinux_2_{n}" for n in range(int(glibc), 4, -1)), "manylinux2014"]
    markers = {
        "python_version": short,
        "python_full_version": version,
        "platform_machine": machine,
        "platform_system": "Linux",
        "sys_platform": "linux",
    }
    return markers, [f"--python-version={version}", *(f"--platform={t}_{machine}" for t in tags)]
