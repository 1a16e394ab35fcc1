"""The options with which a sandbox or a run starts, as flags and as keywords."""

from typing import Annotated

from fumehood.orchestrator.agents.agent import AgentChanges, CheckSettings
from fumehood.orchestrator.agents.agent_files import AgentOptions, ToolOptions
from fumehood.orchestrator.api.requests import parse_run_id
from fumehood.orchestrator.project.copy_in.input_plan import Inputs
from fumehood.sandbox.config.models import Option, Options
from fumehood.sandbox.config.values import strings, switch, text
from fumehood.sandbox.contract.keeping import Keeping
from fumehood.sandbox.contract.policy import Policy


class InputOptions(Options):
    """Which of the user's files go into a sandbox."""

    inputs: Annotated[
        tuple[str, ...],
        Option(strings, "PATH", "Copy a folder or a file into the workspace.", alias="in"),
    ] = ()
    in_secrets: Annotated[
        bool, Option(switch, "", "Also copy .env files, private keys and credentials.")
    ] = False
    let_in: Annotated[
        tuple[str, ...],
        Option(strings, "PATH", "Copy this one in, though it is secret or ignored."),
    ] = ()

    def chosen_inputs(self) -> Inputs:
        """Return the paths, with the secrets that are let in: all, none, or those at some paths."""
        if self.let_in and not self.in_secrets:
            return Inputs(self.inputs, self.let_in)
        return Inputs(self.inputs, self.in_secrets)


class StartOptions(Keeping, InputOptions):
    """What a new sandbox holds at first, and how it is kept."""

    start_from: Annotated[
        str | None,
        Option(
            text,
            "NAME",
            "Start from a copy of this sandbox, without its root or hosts.",
            alias="from",
        ),
    ] = None


class CheckInputOptions(Options):
    """The hidden tests of a run."""

    check_in: Annotated[
        tuple[str, ...],
        Option(strings, "PATH", "Hidden tests, which only --check gets."),
    ] = ()


class RunIdOptions(Options):
    """The id that a user gives to a run."""

    id: Annotated[
        str | None,
        Option(parse_run_id, "NAME", "The run's id. If it exists, no second run starts."),
    ] = None


class SandboxOptions(Policy, ToolOptions, StartOptions):
    """The keywords of `Client.sandbox`."""


class RunOptions(CheckInputOptions, AgentOptions, RunIdOptions, StartOptions):
    """The keywords of `Client.start` and `Client.submit`."""


class GradeOptions(CheckInputOptions, CheckSettings):
    """The keywords of `Run.check`."""


class ForkOptions(Keeping, AgentChanges):
    """The keywords of `Run.fork`."""
