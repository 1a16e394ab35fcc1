"""Chooses what the local stack's processes inherit, and which changes call for a new process."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from fumehood.sandbox.config import settings
from fumehood.sandbox.contract import worker_config

Role = Literal["redis", "worker", "orchestrator"]

_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy")
# Every process inherits the variables that start with these, except for the model's.
_INHERITED_PREFIXES = (
    *("PATH", "HOME", "USER", "LANG", "LC_", "TMPDIR", "XDG_", "PYTHONPATH", "LD_LIBRARY_PATH"),
    *("DOCKER_", "AWS_", "SSL_CERT_", "REQUESTS_CA_BUNDLE", "PIP_", "OTEL_", "BRAVE_API_KEY"),
    *_PROXIES,
    *("FUMEHOOD_BASE_IMAGE", "FUMEHOOD_REDIS_IMAGE", "FUMEHOOD_IDLE", "FUMEHOOD_WAIT"),
)
# Variables that start with these say how the model is reached. Only the orchestrator gets them.
_MODEL_PREFIXES = (
    *("ANTHROPIC_", "FUMEHOOD_PROVIDER", "FUMEHOOD_EMBEDDINGS", "CLOUD_ML_REGION", "HF_"),
    *("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_CLOUD_PROJECT", "AWS_BEARER_TOKEN_BEDROCK"),
    "OPENAI_",
)
# A worker is replaced when a caller has another value for one of these variables.
_WORKER_VARIABLES = (
    *("DOCKER_HOST", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH", "DOCKER_CONTEXT"),
    "DOCKER_DEFAULT_PLATFORM",
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "BRAVE_API_KEY", "FUMEHOOD_BASE_IMAGE"),
    *("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"),
    *_PROXIES,
)


def variables_for(role: Role, home: Path) -> dict[str, str]:
    """Return the environment variables for a new process of the local stack in `home`."""
    variables = {name: value for name, value in os.environ.items() if _inherits(role, name)}
    variables["FUMEHOOD_HOME"] = str(home)
    variables["FUMEHOOD_STORE"] = settings.store()
    config = None if role == "redis" else settings.worker_config()
    if config:
        variables["FUMEHOOD_WORKER_CONFIG"] = str(config)
        for name in _secret_variables(config):
            if name in os.environ:
                variables[name] = os.environ[name]
    return variables


def _inherits(role: Role, variable: str) -> bool:
    """Return whether a process of the local stack gets a variable of its starter's environment."""
    if variable.startswith(_MODEL_PREFIXES):
        return role == "orchestrator"
    return variable.startswith(_INHERITED_PREFIXES)


def wanted_settings(role: Role, home: Path) -> dict[str, str]:
    """Return a hash of each setting that this caller wants a worker or an orchestrator to have.

    An empty hash asks for the setting to be absent. A variable that the caller lacks asks nothing
    of a worker, since an editor or an MCP client starts commands with a bare environment.
    """
    if role == "orchestrator":
        return {"model": model_digest()}
    names = list(_WORKER_VARIABLES)
    config = settings.worker_config()
    if settings.store().startswith("s3://"):
        names += [name for name in os.environ if name.startswith("AWS_")]
    digests = {}
    if config:
        names += _secret_variables(config)
        digests[f"file {config}"] = _digest(repr(worker_config.read(config).given()))
    else:
        digests[f"file {home / 'worker.toml'}"] = ""
    # Even the default store is asked for, or files would go to another caller's store.
    digests["store"] = _digest(settings.store())
    for name in names:
        if value := os.environ.get(name):
            digests[name] = _digest(value)
    return digests


def model_digest() -> str:
    """Return one hash of all the variables that say how the model is reached.

    They count together, or a key could go to an address that was set for another.
    """
    prefixes = (*_MODEL_PREFIXES, "AWS_") if settings.provider() == "bedrock" else _MODEL_PREFIXES
    variables = [(name, value) for name, value in os.environ.items() if name.startswith(prefixes)]
    return _digest(repr(sorted(variables)))


def code_version() -> str:
    """Return a hash of this installation's source code."""
    digest = hashlib.sha256()
    for path in _source_paths():
        with open(path, "rb") as file:
            digest.update(file.read())
    return digest.hexdigest()


def _source_paths() -> Iterator[str]:
    """Yield the path of each Python and Lua file of this installation, in a fixed order."""
    for package in ("orchestrator", "sandbox", "tools"):
        for folder, subfolders, names in os.walk(Path(__file__).parents[2] / package):
            subfolders[:] = sorted(set(subfolders) - {"__pycache__"})
            for name in sorted(names):
                if name.endswith((".py", ".lua")):
                    yield f"{folder}/{name}"


def _digest(text: str) -> str:
    """Return a short hash of a text, so that a setting can be compared without being stored."""
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _secret_variables(config: Path) -> list[str]:
    """Return the names of the environment variables that a worker's config takes secrets from."""
    bindings = worker_config.read(config).secrets
    return [binding["env"] for binding in bindings if "env" in binding]
