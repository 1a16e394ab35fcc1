"""Lists and reads every environment variable that fumehood uses."""

import os
from pathlib import Path
from typing import Literal, get_args

from fumehood.sandbox.config.values import number
from fumehood.tools.result import InvalidInput

# This file is looked for in the current folder.
POLICY_FILE = "fumehood.toml"
# The API of one of these makers answers a run, at their own address or at another's.
Maker = Literal["anthropic", "openai"]
PROVIDERS = ("anthropic", "bedrock", "vertex", "foundry")
_CREDENTIALS = [
    f"ANTHROPIC_{name}" for name in ("API_KEY", "AUTH_TOKEN", "PROFILE", "FEDERATION_RULE_ID")
]
# Any of these files in the Anthropic SDK's folder shows that the user has a profile.
_PROFILE_FILES = ("active_config", "configs/default.json")
_MAX_SECONDS = 10**9
VARIABLES = {
    "FUMEHOOD_HOME": "The folder for all local state. Default: the user's data folder.",
    "FUMEHOOD_URL": "A service, such as `https://fumehood.example.com`. With it, you need no "
    "Docker, Redis or model key.",
    "FUMEHOOD_TOKEN": "Your token for that service.",
    "FUMEHOOD_REDIS_URL": "A fleet's Redis, such as `rediss://:password@redis.example.com`, or "
    "its Sentinels, as `redis+sentinel://:password@host1,host2/name`. "
    "Unset: a private Redis and worker start by themselves.",
    "FUMEHOOD_USER": "Who you are, in records and for `last`. Default: your login name, and on a "
    "fleet `@` and this machine's name.",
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
    "DOCKER_DEFAULT_PLATFORM": "On workers: the platform of images to pull, such as `linux/amd64`.",
    "HTTPS_PROXY": "On workers: a proxy for allowed hosts, with `HTTP_PROXY` and `NO_PROXY`.",
    "OTEL_EXPORTER_OTLP_ENDPOINT": "With the `otel` extra: where spans go, over HTTP.",
    "ANTHROPIC_API_KEY": "Where the model loop runs: the key for the Messages API.",
    "ANTHROPIC_BASE_URL": "Where the model loop runs: another address for that API.",
    "OPENAI_API_KEY": "Where the model loop runs: the key for Codex, and for other agents that ask "
    "OpenAI's API.",
    "OPENAI_BASE_URL": "Where the model loop runs: another address for that API, ending in `/v1`.",
}


def get(name: str) -> str | None:
    """Return the value of an environment variable in `VARIABLES`, or None if unset or blank."""
    assert name in VARIABLES, name
    return os.environ.get(name, "").strip() or None


def seconds(name: str) -> float | None:
    """Return an environment variable as a number of seconds, or None if it is unset.

    Raises `InvalidInput` if it is not such a number.
    """
    value = get(name)
    if not value:
        return None
    parse_seconds = number(0, _MAX_SECONDS)
    return float(parse_seconds(value, name))


def missing_key(*makers: Maker) -> str:
    """Return the sentences for a user who has a key for none of some makers' APIs."""
    names = " or ".join(f"{maker.upper()}_API_KEY" for maker in makers)
    return f"There is no model key. Set {names}, or try `fumehood demo`, which needs none."


def has_any_model_key() -> bool:
    """Return whether this process seems to have credentials for the API of any maker."""
    return any(map(has_model_key, get_args(Maker)))


def has_model_key(maker: Maker) -> bool:
    """Return whether this process seems to have credentials with which to ask a maker's API.

    A cloud that provides Anthropic's is taken to have its own.
    """
    if maker == "openai":
        return bool(get("OPENAI_API_KEY"))
    if provider() != "anthropic" or any(os.environ.get(name, "").strip() for name in _CREDENTIALS):
        return True
    # Look for a profile as the SDK does. Importing the SDK to ask would take over a second.
    folder = os.environ.get("ANTHROPIC_CONFIG_DIR") or os.path.expanduser("~/.config/anthropic")
    return any(os.path.exists(f"{folder}/{name}") for name in _PROFILE_FILES)


def provider() -> str:
    """Return which of `PROVIDERS` serves the model. Raises `InvalidInput` for an unknown one."""
    name = (get("FUMEHOOD_PROVIDER") or "anthropic").lower()
    if name not in PROVIDERS:
        raise InvalidInput(f"FUMEHOOD_PROVIDER must be one of {', '.join(PROVIDERS)}, not {name!r}")
    return name


def home() -> Path:
    """Return the folder for all local state. It may not exist yet."""
    if folder := get("FUMEHOOD_HOME"):
        return Path(os.path.expanduser(folder)).absolute()
    import platformdirs

    return platformdirs.user_data_path("fumehood")


def store() -> str:
    """Return the absolute folder or the URL of the checkpoint store."""
    place = get("FUMEHOOD_STORE") or str(home() / "store")
    return place if "://" in place else str(Path(os.path.expanduser(place)).absolute())


def worker_config() -> Path | None:
    """Return the path of a worker's TOML file, or None if none is named or in the home folder."""
    if path := get("FUMEHOOD_WORKER_CONFIG"):
        return Path(path).absolute()
    default = home() / "worker.toml"
    return default if default.exists() else None
