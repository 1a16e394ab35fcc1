"""What a run was started with, and by whom, as its record stores that."""

from typing import NamedTuple

import pydantic
from typing_extensions import TypedDict

from fumehood.orchestrator.agents.agent import Agent
from fumehood.orchestrator.api.replies import RunPlace
from fumehood.orchestrator.api.requests import SharedBudget, TerminalSize
from fumehood.sandbox.config.models import Model
from fumehood.sandbox.contract.protocol import Call, LayInput
from fumehood.sandbox.contract.records import Source, StoredInput


class InputCall(TypedDict, total=False):
    """Holds the fields of the `LayInput` request that puts one of a run's inputs in place."""

    tree: str
    source: Source
    fresh: list[StoredInput]


# The keys are the ids of the calls. In version 1, a value is only the request's `archive`.
InputCalls = dict[str, InputCall | int]


def lay_input_calls(inputs: InputCalls) -> list[Call]:
    """Return the calls that put a run's inputs into its workspace."""
    calls = []
    for call_id, fields in inputs.items():
        request = LayInput(archive=fields) if isinstance(fields, int) else LayInput(**fields)
        calls.append(Call(request, call_id))
    return calls


class RunSetup(Model):
    """Holds what a run was started with."""

    task: str
    agent: Agent
    inputs: InputCalls = pydantic.Field(default_factory=dict)
    # These inputs are the hidden tests.
    check_inputs: InputCalls = pydantic.Field(default_factory=dict)
    # If this is set, the sandbox is not parked when the run comes to rest.
    warm: bool = False
    shared_budget: SharedBudget | None = None
    # Someone else's agent gets a terminal of this size. Without one it runs headless.
    terminal: TerminalSize | None = None
    # This is the traceparent of the span that all of the run's spans are below.
    trace: str = ""


class RunOrigin(NamedTuple):
    """Says who started a run and where, and who made up its id."""

    creator: str
    place: RunPlace | None = None
    # This is True if the user chose the id, which then may not be shortened.
    is_id_chosen: bool = False
