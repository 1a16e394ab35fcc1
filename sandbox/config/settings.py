"""Every environment variable that fumehood reads."""

import os
from pathlib import Path

from fumehood.sandbox.config.options import number
from fumehood.tools.result import InvalidInput

POLICY_FILE = "fumehood.toml"  # in the current folder
NO_KEY = "There is no model key. Set ANTHROPIC_API_KEY, or try `fumehood demo`, which needs none."
PROVIDERS = ("anthropic", "bedrock", "vertex", "foundry")
_CREDENTIALS = [
    f"ANTHROPIC_{name}" for name in ("API_KEY", "AUTH_TOKEN", "PROFILE", "FEDERATION_RULE_ID")
]
VARIABLES = {
    "FUMEHOOD_HOME": "The folder for all local state. Default: the user's data folder.",
    "FUMEHOOD_REDIS_URL": "A fleet's Redis, such as `rediss://:password@redis.example.com`. "
    "Unset: a private Redis and worker start by themselves.",
    "FUMEHOOD_STORE": "Where workers keep checkpoints: a folder or `s3://bucket/prefix`. "
    "Default: `store` in FUMEHOOD_HOME.",
    "FUMEHOOD_IMAGE": "The image for new sandboxes that name none. Default: built on first use.",
    "FUMEHOOD_BASE_IMAGE": "What that image is built on. Default: `debian:bookworm-slim`.",
    "FUMEHOOD_REDIS_IMAGE": "The local Redis, if no server is on PATH. Default: `redis:7-alpine`.",
    "FUMEHOOD_WORKER_CONFIG": "A worker's TOML file. Default: `worker.toml` in FUMEHOOD_HOME.",
    "FUMEHOOD_WAIT": "Seconds that a call waits for a worker. Default: 600, or 20 with none alive.",
    "FUMEHOOD_IDLE": "Seconds after which the idle local stack stops. Default: 300.",
    "FUMEHOOD_MODEL": "The model for runs that name none. Default: `claude-sonnet-5-6`.",
    "FUMEHOOD_PROVIDER": "Where the model loop runs: `anthropic` (default), `bedrock`, `vertex` or "
    "`foundry`.",
    "FUMEHOOD_EMBEDDINGS": "With the `memory` extra: the embedding model, as a name on the model "
    "hub or a folder. Default: `Xenova/all-MiniLM-L6-v2`.",
    "FUMEHOOD_PRICES": "Dollars per million tokens, as `input,output[,cache read,cache write]`. "
    "Default: from the genai-prices library.",
    "FUMEHOOD_SEARCH": "For web_search: `duckduckgo` (default), `brave`, or a SearXNG URL.",
    "BRAVE_API_KEY": "On workers: the key for Brave search.",
    "DOCKER_HOST": "On workers: the Docker engine.",
    "HTTPS_PROXY": "On workers: a proxy for allowed hosts, with `HTTP_PROXY` and `NO_PROXY`.",
    "OTEL_EXPORTER_OTLP_ENDPOINT": "With the `otel` extra: where spans go, over HTTP.",
    "ANTHROPIC_API_KEY": "Where the model loop runs: the key for the Messages API.",
    "ANTHROPIC_BASE_URL": "Where the model loop runs: another address for that API.",
}


def get(name: str) -> str | None:
    """One of `VARIABLES`. An empty one counts as unset."""
    assert name in VARIABLES, name
    return os.environ.get(name, "").strip() or None


def seconds(name: str) -> float | None:
    """A variable that is a time. Raises `InvalidInput` if it is not."""
    return float(number(0, 10**9)(value, name)) if (value := get(name)) else None


def has_model_key() -> bool:
    """Whether this process can ask the model."""
    if provider() != "anthropic" or any(os.environ.get(name, "").strip() for name in _CREDENTIALS):
        return True
    # As the SDK looks for a profile. Importing it to ask would take over a second.
    folder = os.environ.get("ANTHROPIC_CONFIG_DIR") or os.path.expanduser("~/.config/anthropic")
    return any(os.path.exists(f"{folder}/{n}") for n in ("active_config", "configs/default.json"))


def provider() -> str:
    """One of `PROVIDERS`. Raises `InvalidInput`."""
    if (name := (get("FUMEHOOD_PROVIDER") or "anthropic").lower()) not in PROVIDERS:
        raise InvalidInput(f"FUMEHOOD_PROVIDER must be one of {', '.join(PROVIDERS)}, not {name!r}")
    return name


def home() -> Path:
    """The folder for all local state. It may not exist yet."""
    if folder := get("FUMEHOOD_HOME"):
        return Path(os.path.expanduser(folder)).absolute()
    import platformdirs

    return platformdirs.user_data_path("fumehood")


def store() -> str:
    """The folder or the URL of the checkpoint store."""
    place = get("FUMEHOOD_STORE") or str(home() / "store")
    return place if "://" in place else str(Path(os.path.expanduser(place)).absolute())


def worker_config() -> Path | None:
    """A worker's TOML file, if there is one."""
    if path := get("FUMEHOOD_WORKER_CONFIG"):
        return Path(path).absolute()
    return default if (default := home() / "worker.toml").exists() else None
