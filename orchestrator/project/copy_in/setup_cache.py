"""Uploads the inputs of a set-up, and has the service run those of its steps that are stale."""

import contextlib
from collections.abc import Iterable, Iterator

from fumehood.orchestrator.api import requests
from fumehood.orchestrator.api.interface import Api, Report
from fumehood.orchestrator.project.copy_in import intake
from fumehood.orchestrator.project.copy_in.input_plan import Inputs
from fumehood.sandbox.contract.policy import Policy


@contextlib.contextmanager
def prepared(api: Api, policy: Policy, inputs: Iterable[Inputs], report: Report) -> Iterator[str]:
    """Yield the name of a sandbox that has the inputs, and the result of any set-up of a policy.

    The sandbox is removed when the block ends. Raises `Failure` if a step fails.
    """
    empty = requests.OpenSandbox(
        policy=policy.without("setup", "setup_allow", "install_steps", "services")
    )
    with contextlib.ExitStack() as cleanup:
        holder = api.sandboxes.open(empty).name
        cleanup.callback(api.sandboxes.remove, holder)
        stored = []
        for each in inputs:
            stored += intake.upload(api.files, holder, each, report)
        if not policy.setup:
            api.files.add_inputs(holder, requests.AddInputs(inputs=stored))
            api.sandboxes.park(holder)
            yield holder
            return
        ready = api.sandboxes.set_up(requests.SetUp(policy=policy, sandbox=holder, inputs=stored))
        if ready != holder:
            cleanup.callback(api.sandboxes.remove, ready)
        yield ready
