"""Finds, pulls or builds a sandbox's image."""

import collections
import contextlib
import hashlib
import json
import re
import shutil
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import NamedTuple

import docker

from fumehood.sandbox.config import settings
from fumehood.sandbox.container import contents, registry
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.container.docker_connection import ERRORS, STACK_LABEL
from fumehood.sandbox.container.engine import Engine
from fumehood.sandbox.contract import requirements
from fumehood.sandbox.contract.layout import Layout
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.records import Pin
from fumehood.sandbox.guest.messages import Program
from fumehood.tools.result import Failure, Json
from fumehood.tools.text import one_line, readable

# Such a function shows the user one line about a slow step.
Progress = Callable[[str], object]

# The default image of any release, and of any base, is in this repository.
_DEFAULT_REPOSITORY = "fumehood-sandbox"
_DOCKERFILE = Path(__file__).with_name("Dockerfile.sandbox")
# Each image's name has a lock, so that only one thread pulls or builds that image.
_image_locks: dict[str, threading.Lock] = collections.defaultdict(threading.Lock)

# The images that fumehood makes are in these repositories. Each maps to a word for their kind.
_OWN_KINDS = {
    "fumehood-system": "system",
    "fumehood-with": "packages",
    _DEFAULT_REPOSITORY: "default",
}
# This has the monotonic time at which each of our images was last tagged anew, to mark its use.
_marked_at: dict[str, float] = {}
_MARK_SECONDS = 300

_TAG_HASH_LENGTH = 12
# A message shows this much of an image's id, which is "sha256:" and 12 digits.
_SHORT_ID_LENGTH = 19
_MAX_PROGRESS_CHARACTERS = 120
_MAX_PACKAGE_LIST_CHARACTERS = 200
_MAX_PIP_ERROR_CHARACTERS = 300
_MAX_PROBE_OUTPUT = 200
_PROBE_TIMEOUT_SECONDS = 30
# The oldest manylinux wheels are for glibc 2.5.
_OLDEST_GLIBC_MINOR = 5

# This script runs pip with two changes. First, pip may start no child process, which any build
# needs, since --only-binary still builds a source archive that a wheel names by URL. Second, pip
# judges markers by the image's values, which the first argument gives, and not by its own Python.
_PIP_SCRIPT = """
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
_PLATFORM_PROBE = "import platform as p; print(p.python_version(), p.machine(), *p.libc_ver())"


def _short_hash(*parts: str) -> str:
    """Return a short hexadecimal hash of some strings, for use as an image's tag."""
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:_TAG_HASH_LENGTH]


def _default_base_name() -> str:
    """Return the name of the image that the default image is built on."""
    return settings.get("FUMEHOOD_BASE_IMAGE") or "debian:bookworm-slim"


def default_tag() -> str:
    """Return the name of the default image, which changes with all that it is built from."""
    sources = (_DOCKERFILE.read_text(), _default_base_name(), registry.wanted_platform() or "")
    return f"{_DEFAULT_REPOSITORY}:{_short_hash(*sources)}"


def prepare(
    engine: Engine,
    policy: Policy,
    progress: Progress,
    pin: Pin | None = None,
    has_system: bool = False,
) -> tuple[Json, Pin]:
    """Return Docker's description of a policy's image, and the `Pin` that records the choice.

    The image is pulled or built first if need be. `pin` is the sandbox's earlier choice, if any: a
    named image stays the pinned one until the policy names another. The checkpoint of a sandbox
    that `has_system` holds changes to its image, so there the policy may not name another.
    Raises `Failure`.
    """
    if pin and has_system:
        if (pin.name, pin.packages) != (policy.image, policy.packages):
            raise Failure(
                "This sandbox's system files are changes to its image, so neither --image nor "
                "--with can change.",
                "invalid_input",
            )
        pinned = _pinned_image(engine, pin, progress, True)
        return contents.with_account(engine, pinned, policy.account), pin
    base = _base_image(engine, policy.image, pin, progress)
    image = base
    if policy.packages:
        stack = engine.labels.get(STACK_LABEL, "")
        tag = f"fumehood-with:{_short_hash(base['Id'], stack, *policy.packages)}"
        image = _ensure_image(
            engine, tag, lambda: _build_with_packages(engine, tag, base, policy.packages, progress)
        )
    digests = base.get("RepoDigests")
    digest = digests[0] if digests else ""
    pin = Pin(policy.image, policy.packages, base["Id"], digest, image["Id"])
    return contents.with_account(engine, image, policy.account), pin


def _base_image(engine: Engine, name: str | None, pin: Pin | None, progress: Progress) -> Json:
    """Return the image that a policy names, before any packages are added. Raises `Failure`.

    The default image is built, never pulled, since anyone could publish one under its name. If
    the engine lacks the very one that a sandbox began with, today's takes its place.
    """
    if pin and pin.name != name:
        # The policy now names another image, so the pin no longer applies.
        pin = None
    if name:
        is_default = name.partition(":")[0] == _DEFAULT_REPOSITORY
        if not is_default:
            if pin:
                return _pinned_image(engine, pin, progress)
            return _named_image(engine, name, progress)
        if found := _find_image(engine, pin.id if pin else name):
            return found
    return _ensure_image(engine, default_tag(), lambda: _build_default(engine, progress))


def _find_image(engine: Engine, name: str) -> Json | None:
    """Return Docker's description of an image, or None if the engine lacks it. Raises `Failure`."""
    try:
        return dict(engine.api.inspect_image(name))
    except docker.errors.ImageNotFound:
        return None
    except ERRORS as error:
        raise engine.failure(f"Docker could not provide the image {name}", error) from None


def _named_image(engine: Engine, name: str, progress: Progress) -> Json:
    """Return Docker's description of the image called `name`. Raises `Failure`.

    The image is pulled first if the engine lacks it, or has pulled it only for another platform.
    """
    image = _ensure_image(engine, name, lambda: _pull(engine, name, progress))
    if registry.has_wanted_platform(image) or not image.get("RepoDigests"):
        return image
    _pull(engine, name, progress)
    return _find_image(engine, name) or image


def _pinned_image(engine: Engine, pin: Pin, progress: Progress, has_system: bool = False) -> Json:
    """Return Docker's description of a pin's image, with its packages if the sandbox `has_system`.

    Raises `Failure` if the engine and the store lack the image, and the pin has no digest to pull.
    """
    image_id = pin.final if has_system else pin.id

    def fetch() -> None:
        """Pull the pinned image, or load it from the store. Raises `Failure` if neither has it."""
        if pin.digest and image_id == pin.id:
            _pull(engine, pin.digest, progress)
        elif not engine.load_stored_image(image_id, progress):
            other_way = "" if has_system else ", or name another with --image"
            raise Failure(
                f"This sandbox's image is not on the Docker engine. It is "
                f"{image_id[:_SHORT_ID_LENGTH]}, which was {pin.name or 'the default image'} when "
                f"the sandbox began. Load it there{other_way}."
            )

    return _ensure_image(engine, image_id, fetch)


def save(engine: Engine, image_id: str) -> Iterator[bytes]:
    """Yield an image as `docker save` writes it. Raises `Failure`."""
    try:
        with engine.patient_api() as api:
            yield from api.get_image(image_id)
    except ERRORS as error:
        raise engine.failure("Docker could not save the sandbox's image", error) from None


def load(engine: Engine, image_id: str, saved: Iterator[bytes]) -> None:
    """Give the engine an image that `save` has written, under a tag. Raises Docker's errors."""
    with engine.patient_api() as api:
        _follow_steps(api.load_image(saved), lambda _: None)
    engine.api.tag(image_id, _DEFAULT_REPOSITORY, f"stored-{_short_hash(image_id)}")


def system_tag(image_id: str, system: str) -> str:
    """Return the name of the image that is another image with some stored system files."""
    return f"fumehood-system:{_short_hash(image_id, system)}"


def with_system(engine: Engine, image: Json, system: str, make: Callable[[str], None]) -> Json:
    """Return the description of `image`, with the id of an image that has a sandbox's system files.

    The settings stay those of `image`. `system` is the ref of the stored system files. If the
    engine lacks the image of those files, `make` is called with the tag that it must create.
    """
    tag = system_tag(image["Id"], system)
    system_image = _ensure_image(engine, tag, lambda: make(tag))
    return image | {"Id": system_image["Id"]}


def _ensure_image(engine: Engine, name: str, make: Callable[[], None]) -> Json:
    """Return Docker's description of an image, after calling `make` if the engine lacks it."""
    with _image_locks[name]:
        if image := _find_image(engine, name):
            _mark_as_used(engine, name)
            return image
        try:
            make()
            return dict(engine.api.inspect_image(name))
        except ERRORS as error:
            raise engine.failure(f"Docker could not provide the image {name}", error) from None


def _mark_as_used(engine: Engine, name: str) -> None:
    """Tag one of our cached images anew now and then, since Docker records the time of that."""
    repository, _, tag = name.partition(":")
    is_cache = _OWN_KINDS.get(repository, "default") != "default"
    if is_cache and time.monotonic() - _marked_at.get(name, -_MARK_SECONDS) >= _MARK_SECONDS:
        _marked_at[name] = time.monotonic()
        with contextlib.suppress(*ERRORS):
            engine.api.tag(name, repository, tag)


class OwnImage(NamedTuple):
    """An image that fumehood has made."""

    tag: str
    id: str
    kind: str
    # This leaves out the bytes of the image that it is built on, unless it is a default image.
    size: int
    # This is about the Unix time of its last use.
    used: float


def list_own(engine: Engine) -> list[OwnImage]:
    """Return the default images, and those that this stack has made. Raises `Failure`."""
    found = []
    try:
        for row in engine.api.images(filters={"reference": "fumehood-*"}):
            is_ours = (row["Labels"] or {}).get(STACK_LABEL) == engine.labels.get(STACK_LABEL)
            for tag in row["RepoTags"] or ():
                kind = _OWN_KINDS.get(tag.partition(":")[0])
                if kind == "default":
                    found.append(OwnImage(tag, row["Id"], kind, row["Size"], row["Created"]))
                elif kind and is_ours:
                    found.append(_describe_cached(engine, tag, kind, row))
    except ERRORS as error:
        raise engine.failure("Docker could not list its images", error) from None
    return found


def _describe_cached(engine: Engine, tag: str, kind: str, row: Json) -> OwnImage:
    """Return one of this stack's images, given its row in Docker's list. Raises Docker's errors."""
    tagged = (engine.api.inspect_image(row["Id"]).get("Metadata") or {}).get("LastTagTime")
    tagged_at = datetime.fromisoformat(tagged).timestamp() if tagged else 0
    size = 0
    for number, layer in enumerate(engine.api.history(row["Id"])):
        if number and layer["Tags"]:  # From here on, the layers are those of another image.
            break
        size += layer["Size"]
    return OwnImage(tag, row["Id"], kind, size, max(tagged_at, row["Created"]))


def remove(engine: Engine, image: OwnImage) -> bool:
    """Remove one of our images, and return whether that worked. Docker keeps one that is in use."""
    with _image_locks[image.tag], contextlib.suppress(*ERRORS):
        engine.api.remove_image(image.tag)
        return True
    return False


def _pull(engine: Engine, name: str, progress: Progress) -> None:
    """Pull an image from its registry. Raises `Failure`."""
    progress(f"pulling the image {name}")
    try:
        _follow_steps(registry.pull(engine.api, name), lambda _: None)
    except ERRORS as error:
        what = (
            f"The image {name} is not on the Docker engine and could not be pulled. Check --image "
            "and FUMEHOOD_IMAGE. The cause"
        )
        raise engine.failure(what, error) from None


def _follow_steps(steps: Iterable[Json], progress: Progress) -> None:
    """Read Docker's messages from a pull or a build, and pass the notable lines to `progress`.

    Raises `DockerException`, with the last two lines of output, if a message reports an error.
    """
    recent: collections.deque[str] = collections.deque(maxlen=2)
    for step in steps:
        if "error" in step:
            raise docker.errors.DockerException(" ".join([*recent, step["error"]]))
        line = one_line(readable(step.get("stream", "")), _MAX_PROGRESS_CHARACTERS)
        if line and not line.startswith(("--->", "Removing intermediate")):
            recent.append(line)
            if line.startswith(("Step", "Fetched", "Installing", "Processing triggers")):
                progress(line)


def _build(engine: Engine, folder: str, tag: str, progress: Progress, **options: object) -> None:
    """Build the Dockerfile in `folder` as the image `tag`. Raises Docker's errors."""
    steps = registry.build(engine.api.api_version, folder, tag, **options)
    _follow_steps(steps, lambda line: progress(f"building the image {tag}: {line}"))


def _has_bridge_network(engine: Engine) -> bool:
    """Return whether the engine has the bridge network, which a build uses by default."""
    return any(network["Name"] == "bridge" for network in engine.api.networks())


def _build_default(engine: Engine, progress: Progress) -> None:
    """Build the default image, after pulling its base. Raises `Failure` or Docker's errors."""
    tag = default_tag()
    base = _default_base_name()
    progress(f"building the image {tag}; this happens once")
    _named_image(engine, base, progress)
    with tempfile.TemporaryDirectory() as folder:
        shutil.copy(_DOCKERFILE, f"{folder}/Dockerfile")
        network = None if _has_bridge_network(engine) else "host"
        _build(engine, folder, tag, progress, buildargs={"BASE_IMAGE": base}, network_mode=network)


def _build_with_packages(
    engine: Engine, tag: str, image: Json, packages: tuple[str, ...], progress: Progress
) -> None:
    """Build the image `tag`, which is `image` with Python packages installed.

    Wheels are fetched with the worker's own pip settings, and unpacked with no network. Raises
    `Failure` or Docker's errors.
    """
    progress(f"fetching wheels for {_show_packages(packages)}; this happens once")
    with tempfile.TemporaryDirectory() as folder:
        _download_wheels(engine, image, packages, folder)
        wheels = [f"/wheels/{path.name}\n" for path in Path(folder, "wheels").iterdir()]
        Path(folder, "wheels/all.txt").write_text("".join(wheels))
        Path(folder, "Dockerfile").write_text(
            f"FROM {image['Id']}\nUSER 0\nCOPY wheels /wheels\n"
            "RUN PIP_BREAK_SYSTEM_PACKAGES=1 python3 -m pip install --no-index --no-deps "
            "--ignore-installed --no-cache-dir -r /wheels/all.txt && rm -r /wheels\n"
            "RUN test ! -e /wheels  # as the default runtime, gVisor needs --overlay2=none\n"
            f"USER {image['Config'].get('User') or 0}\n"
        )
        labels = {STACK_LABEL: engine.labels.get(STACK_LABEL, "")}
        _build(engine, folder, tag, progress, network_mode="none", labels=labels)


def _show_packages(packages: tuple[str, ...]) -> str:
    """Return a list of requirements as one short line, for a message."""
    return one_line(",".join(map(requirements.short, packages)), _MAX_PACKAGE_LIST_CHARACTERS)


def _download_wheels(engine: Engine, image: Json, packages: tuple[str, ...], folder: str) -> None:
    """Download wheels of `packages` that suit `image`, into a new folder "wheels" in `folder`.

    Raises `Failure` if pip finds no such wheels.
    """
    markers, platform_options = _wheel_platform(engine, image)
    pip = [sys.executable, "-I", "-c", _PIP_SCRIPT, json.dumps(markers)]
    options = ["--no-input", "--only-binary=:all:", "--dest=wheels", *platform_options]
    command = [*pip, "download", *options, "-r", "wanted.txt"]
    Path(folder, "wanted.txt").write_text("\n".join(packages))
    # The folder must exist even if the packages' markers leave nothing to fetch.
    Path(folder, "wheels").mkdir()
    fetched = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)
    if fetched.returncode:
        last_error = fetched.stderr.strip().rpartition("ERROR: ")[2]
        reason = one_line(last_error, _MAX_PIP_ERROR_CHARACTERS)
        raise Failure(f"No wheels for --with {_show_packages(packages)}: {reason}", "invalid_input")


def _probe_python(engine: Engine, image: Json) -> str:
    """Run an image's python3 in a new container, and return what it prints of its platform.

    A working Python prints a line such as "3.11.2 x86_64 glibc 2.36". The result is "" if the
    container breaks.
    """
    container = engine.start(Policy(cpus=1), image, Layout())
    try:
        argv = ["python3", "-c", _PLATFORM_PROBE]
        task = Program(op="program", argv=argv, limit=_MAX_PROBE_OUTPUT)
        return container.session.run(task, _PROBE_TIMEOUT_SECONDS)["head"]
    except Broken:
        return ""
    finally:
        engine.destroy(container)


def _wheel_platform(engine: Engine, image: Json) -> tuple[Json, list[str]]:
    """Return the values of markers, and pip's options, that choose wheels for an image's Python.

    Without them, pip would choose for the worker's. Raises `Failure` if the image has no Python.
    """
    answer = _probe_python(engine, image)
    found = re.match(r"((\d+\.\d+)\.\d+)\S* (\w+) (?:glibc 2\.(\d\d))?", answer)
    if not found:
        raise Failure("The image has no python3 that works, so --with cannot be used.")
    full_version, short_version, machine, glibc_minor = found.groups()
    if glibc_minor:
        minors = reversed(range(_OLDEST_GLIBC_MINOR, int(glibc_minor) + 1))
        tags = [f"manylinux_2_{minor}" for minor in minors]
        tags.append("manylinux2014")
    else:
        tags = ["musllinux_1_2", "musllinux_1_1"]
    markers = {
        "python_version": short_version,
        "python_full_version": full_version,
        "platform_machine": machine,
        "platform_system": "Linux",
        "sys_platform": "linux",
    }
    platforms = [f"--platform={tag}_{machine}" for tag in tags]
    return markers, [f"--python-version={full_version}", *platforms]
