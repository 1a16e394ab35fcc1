"""The keywords of the client's methods, for type checkers. `make docs` writes this."""

import os
from collections.abc import Mapping, Sequence
from typing import TypedDict

from fumehood.tools.result import Json

Text = str | os.PathLike[str]
Strings = Text | Sequence[Text]


class SandboxKeywords(TypedDict, total=False):
    """The keywords of `Client.sandbox`. None stands for the default."""

    inputs: Strings | None
    in_secrets: bool | None
    let_in: Strings | None
    labels: Strings | Mapping[str, str] | None
    ttl: float | str | None
    start_from: str | None
    search: str | None
    approve: Strings | None
    timeout: float | str | None
    max_output: int | str | None
    tools: Strings | None
    mcp: Strings | Json | Sequence[Json] | None
    web: bool | None
    image: str | None
    memory: int | str | None
    disk: int | str | None
    cpus: float | str | None
    pids: int | str | None
    allow: Strings | None
    runtime: str | None
    packages: Strings | None
    root: bool | None
    workdir: str | None
    env: Strings | Mapping[str, str] | None
    setup: Strings | None
    setup_allow: Strings | None
    services: Strings | Mapping[str, str | Mapping[str, object]] | None
    entrypoint: bool | None


class RunKeywords(TypedDict, total=False):
    """The keywords of `Client.start` and `Client.submit`. None stands for the default."""

    inputs: Strings | None
    in_secrets: bool | None
    let_in: Strings | None
    labels: Strings | Mapping[str, str] | None
    ttl: float | str | None
    start_from: str | None
    id: str | None
    agent: Text | None
    model: str | None
    effort: str | None
    max_reply: int | str | None
    model_options: Strings | Mapping[str, object] | None
    check: str | None
    check_live: bool | None
    context_window: int | str | None
    system: str | None
    remember: str | None
    review: bool | None
    reviewer: Text | None
    review_rounds: int | str | None
    subagents: Strings | None
    handoffs: Strings | None
    description: str | None
    no_instructions: bool | None
    program: Mapping[str, object] | None
    max_turns: int | str | None
    max_tokens: int | str | None
    max_time: float | str | None
    max_cost: float | str | None
    search: str | None
    approve: Strings | None
    timeout: float | str | None
    max_output: int | str | None
    tools: Strings | None
    mcp: Strings | Json | Sequence[Json] | None
    web: bool | None
    image: str | None
    memory: int | str | None
    disk: int | str | None
    cpus: float | str | None
    pids: int | str | None
    allow: Strings | None
    runtime: str | None
    packages: Strings | None
    root: bool | None
    workdir: str | None
    env: Strings | Mapping[str, str] | None
    setup: Strings | None
    setup_allow: Strings | None
    services: Strings | Mapping[str, str | Mapping[str, object]] | None
    entrypoint: bool | None
    check_in: Strings | None


class ChangeKeywords(TypedDict, total=False):
    """The keywords of `Run.resume`. None stands for the default."""

    model: str | None
    effort: str | None
    max_reply: int | str | None
    model_options: Strings | Mapping[str, object] | None
    max_turns: int | str | None
    max_tokens: int | str | None
    max_time: float | str | None
    max_cost: float | str | None
    allow: Strings | None


class ForkKeywords(TypedDict, total=False):
    """The keywords of `Run.fork`. None stands for the default."""

    model: str | None
    effort: str | None
    max_reply: int | str | None
    model_options: Strings | Mapping[str, object] | None
    max_turns: int | str | None
    max_tokens: int | str | None
    max_time: float | str | None
    max_cost: float | str | None
    allow: Strings | None
    labels: Strings | Mapping[str, str] | None
    ttl: float | str | None


class GradeKeywords(TypedDict, total=False):
    """The keywords of `Run.check`. None stands for the default."""

    check: str | None
    check_live: bool | None
    check_in: Strings | None


class KeepingKeywords(TypedDict, total=False):
    """The keywords of `Sandbox.fork`. None stands for the default."""

    labels: Strings | Mapping[str, str] | None
    ttl: float | str | None
