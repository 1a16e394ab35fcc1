"""What the local stack's processes inherit, and which changes call for a new one."""

import hashlib
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Literal

from fumehood.sandbox.config import settings

Role = Literal["redis", "worker", "orchestrator"]

_PROXIES = ("HTTP_PROXY", "HTTPS_PROXY", "NO_PROXY", "http_proxy", "https_proxy", "no_proxy")
# The model key is not here: only the orchestrator gets it.
_INHERITED = (
    *("PATH", "HOME", "USER", "LANG", "LC_", "TMPDIR", "XDG_", "PYTHONPATH", "LD_LIBRARY_PATH"),
    *("DOCKER_", "AWS_", "SSL_CERT_", "REQUESTS_CA_BUNDLE", "PIP_", "OTEL_", "BRAVE_API_KEY"),
    *_PROXIES,
    *("FUMEHOOD_BASE_IMAGE", "FUMEHOOD_REDIS_IMAGE", "FUMEHOOD_IDLE", "FUMEHOOD_WAIT"),
)
_FOR_THE_MODEL = (
    *("ANTHROPIC_", "FUMEHOOD_PROVIDER", "FUMEHOOD_EMBEDDINGS", "CLOUD_ML_REGION", "HF_"),
    *("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_CLOUD_PROJECT", "AWS_BEARER_TOKEN_BEDROCK"),
)
_WORKER_READS = (
    *("DOCKER_HOST", "DOCKER_TLS_VERIFY", "DOCKER_CERT_PATH", "DOCKER_CONTEXT"),
    *("SSL_CERT_FILE", "SSL_CERT_DIR", "BRAVE_API_KEY", "FUMEHOOD_BASE_IMAGE"),
    *("OTEL_EXPORTER_OTLP_ENDPOINT", "OTEL_EXPORTER_OTLP_TRACES_ENDPOINT"),
    *_PROXIES,
)


def inherited(role: Role, home: Path) -> dict[str, str]:
    """The variables for a new process."""
    names = _INHERITED + _FOR_THE_MODEL * (role == "orchestrator")
    withheld = () if role == "orchestrator" else _FOR_THE_MODEL
    chosen = {"FUMEHOOD_HOME": str(home), "FUMEHOOD_STORE": settings.store()}
    if role != "redis" and (config := settings.worker_config()):
        chosen["FUMEHOOD_WORKER_CONFIG"] = str(config)
        chosen |= {name: os.environ[name] for name in _secret_names(config) if name in os.environ}
    wanted = [name for name in os.environ if name.startswith(names)]
    return {name: os.environ[name] for name in wanted if not name.startswith(withheld)} | chosen


def wishes(role: Role, home: Path) -> dict[str, str]:
    """Hashes of the settings that this caller asks of a process. An empty one stands for none.

    A variable that the caller lacks asks nothing of a worker, since an editor or an MCP client
    starts commands with a bare environment.
    """
    if role == "orchestrator":  # all of them, or a key could go to an address set for another
        read = _FOR_THE_MODEL + ("AWS_",) * (settings.provider() == "bedrock")
        model = sorted(pair for pair in os.environ.items() if pair[0].startswith(read))
        return {"model": _digest(repr(model))}
    names, config = list(_WORKER_READS), settings.worker_config()
    if settings.store().startswith("s3://"):
        names += [name for name in os.environ if name.startswith("AWS_")]
    found = {f"file {config or home / 'worker.toml'}": ""}
    if config:
        from fumehood.sandbox.contract import worker_config

        names += _secret_names(config)
        found[f"file {config}"] = _digest(repr(sorted(worker_config.read(config).items())))
    found["store"] = _digest(settings.store())  # also by default, or files would go astray
    return found | {name: _digest(value) for name in names if (value := os.environ.get(name))}


def code_version() -> str:
    """A hash of this installation's source."""
    digest = hashlib.sha256()
    for path in _sources():
        with open(path, "rb") as file:
            digest.update(file.read())
    return digest.hexdigest()


def code_stamp() -> str:
    """While this stays the same, so does `code_version`, which takes longer to work out."""
    return _digest(repr([(path, os.stat(path).st_ctime_ns) for path in _sources()]))


def _sources() -> Iterator[str]:
    for package in ("orchestrator", "sandbox", "tools"):
        for folder, inner, names in os.walk(Path(__file__).parents[2] / package):
            inner[:] = sorted(set(inner) - {"__pycache__"})
            yield from (f"{folder}/{n}" for n in sorted(names) if n.endswith((".py", ".lua")))


def _digest(text: str) -> str:
    return hashlib.sha256(os.fsencode(text)).hexdigest()[:16]


def _secret_names(config: Path) -> list[str]:
    from fumehood.sandbox.contract import worker_config

    bindings = worker_config.read(config).get("secrets", ())
    return [binding["env"] for binding in bindings if "env" in binding]
