"""Pulls and builds images, without letting a broken credential helper get in the way."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from typing import Any

import docker
import docker.auth
import docker.utils
from docker.credentials.errors import StoreError

from fumehood.sandbox.config import settings
from fumehood.tools.result import Json

# Docker's library reads the user's configuration again if the one that it was given is empty,
# so this one has an entry that logs in nowhere.
_NO_LOGINS: Json = {"auths": {"example.com": {}}}
_BUILD_TIMEOUT_SECONDS = 60


def wanted_platform() -> str | None:
    """Return the platform that images are to have, such as linux/amd64, if the user named one."""
    return settings.get("DOCKER_DEFAULT_PLATFORM")


def has_wanted_platform(image: Json) -> bool:
    """Return whether an image, as Docker describes it, is for the platform that the user named.

    Any image is, if the user named none.
    """
    wanted = wanted_platform()
    if not wanted:
        return True
    aliases = {"x86_64": "amd64", "aarch64": "arm64"}
    parts = [aliases.get(part, part) for part in wanted.lower().split("/")]
    return image.get("Architecture") in parts


def pull(api: Any, name: str) -> Iterator[Json]:
    """Pull an image, and yield Docker's messages of progress. Raises Docker's errors.

    If the user's credential helper fails, the pull is anonymous, as a public image needs no login.
    """
    repository, _ = docker.utils.parse_repository_tag(name)
    registry, _ = docker.auth.resolve_repository_name(repository)
    helper_problem = ""
    try:
        login = docker.auth.load_config().resolve_authconfig(registry)
    except (StoreError, docker.errors.DockerException) as error:
        login = None
        helper_problem = f" No login was sent, as Docker's credential helper failed: {error}"
    try:
        yield from api.pull(
            name, stream=True, decode=True, auth_config=login or {}, platform=wanted_platform()
        )
    except docker.errors.APIError as error:
        raise docker.errors.DockerException(f"{error.explanation}{helper_problem}") from None


def build(api_version: str, folder: str, tag: str, **options: Any) -> Iterator[Json]:
    """Build the Dockerfile in a folder, and yield Docker's messages. Raises Docker's errors.

    The base image must be on the engine. The build is sent no login, since the library would run
    every credential helper of the user's for it, and fail with the first that does.
    """
    client = docker.from_env(timeout=_BUILD_TIMEOUT_SECONDS, version=api_version)
    with contextlib.closing(client):
        with tempfile.NamedTemporaryFile("w", suffix=".json") as config:
            json.dump(_NO_LOGINS, config)
            config.flush()
            client.api.reload_config(config.name)
        yield from client.api.build(folder, tag=tag, decode=True, rm=True, forcerm=True, **options)
