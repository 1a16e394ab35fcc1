"""Every environment variable that fumehood reads, and how it reads its TOML files."""

import os
import tomllib
from pathlib import Path

from fumehood.tools.result import InvalidInput, Json

POLICY_FILE = "fumehood.toml"  # in the current folder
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
    "FUMEHOOD_PRICES": "Dollars per million tokens, as `input,output[,cache read,cache write]`. "
    "Default: from the genai-prices library.",
    "FUMEHOOD_SEARCH": "For web_search: `duckduckgo` (default), `brave`, or a SearXNG URL.",
    "BRAVE_API_KEY": "On workers: the key for Brave search.",
    "DOCKER_HOST": "On workers: the Docker engine.",
    "ANTHROPIC_API_KEY": "Where the model loop runs: the key for the Messages API.",
    "ANTHROPIC_BASE_URL": "Where the model loop runs: another address for that API.",
}


def get(name: str) -> str | None:
    assert name in VARIABLES, name
    return os.environ.get(name, "").strip() or None


def seconds(name: str) -> float | None:
    try:
        return float(value) if (value := get(name)) else None
    except ValueError:
        raise InvalidInput(f"{name} must be a number of seconds, not {get(name)!r}") from None


def home() -> Path:
    if folder := get("FUMEHOOD_HOME"):
        return Path(folder).expanduser().absolute()
    import platformdirs

    return platformdirs.user_data_path("fumehood")


def store() -> str:
    place = get("FUMEHOOD_STORE") or str(home() / "store")
    return place if "://" in place else str(Path(place).expanduser().absolute())


def worker_config() -> Path | None:
    if path := get("FUMEHOOD_WORKER_CONFIG"):
        return Path(path).absolute()
    return default if (default := home() / "worker.toml").exists() else None


def read_text(path: Path, limit: int = 1_000_000) -> str:
    try:
        if path.stat().st_size > limit:
            raise InvalidInput(f"{path} is larger than the limit of {limit:,} bytes")
        return path.read_text("utf-8-sig")
    except OSError as error:
        raise InvalidInput(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InvalidInput(f"{path} is not UTF-8; save it in that encoding") from None


def read_toml(path: Path) -> Json:
    try:
        return normal_keys(tomllib.loads(read_text(path)))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InvalidInput(f"{path} is not valid TOML: {error}") from None


def normal_keys(table: Json) -> Json:
    """Keys as Python spells them, so that `Max-Turns` is `max_turns`."""
    normal = {key.strip().lower().replace("-", "_"): value for key, value in table.items()}
    if len(normal) < len(table):
        raise InvalidInput(f"a key is given twice, in different spellings: {', '.join(table)}")
    return normal


def refuse_unknown(table: Json, known: list[str]) -> None:
    if unknown := sorted(table.keys() - set(known)):
        raise InvalidInput(f"unknown key '{unknown[0]}'; the keys are: {', '.join(known)}")
