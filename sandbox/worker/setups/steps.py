"""Runs one step of a set-up, and brings a cached result up to date with the inputs."""

import time

from fumehood.sandbox.checkpoints.state import SetupRecord, State, overlay_inputs
from fumehood.sandbox.checkpoints.tree import Trees
from fumehood.sandbox.config.values import MIB
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.guest import wire
from fumehood.sandbox.guest.messages import Bash, KeepExports, Transfer
from fumehood.sandbox.worker import result_text
from fumehood.sandbox.worker.attempt import Attempt
from fumehood.sandbox.worker.handlers.json_tasks import run_json_task
from fumehood.sandbox.worker.lanes.workspace import Workspace
from fumehood.sandbox.worker.result_text import Executed
from fumehood.sandbox.worker.setups import reads
from fumehood.tools.result import Failure, Result
from fumehood.tools.spec import MAX_OUTPUT

# The caller hears that a step still runs whenever it has printed nothing for this long.
_QUIET_SECONDS = 15
_MAX_LISTING_BYTES = 256 * MIB


def run(attempt: Attempt, request: protocol.RunSetupStep) -> Executed:
    """Run a step in the shell. If it succeeds, end the container and record what the step used.

    The step and its record are one call, since a new container would have lost the times of access.
    """
    workspace = attempt.sandbox
    assert isinstance(workspace, Workspace)
    first = workspace.live_state
    executed = _run_command(attempt, request)
    if executed.result.error:
        return executed
    accessed = _accessed_paths(attempt)
    attempt.run(KeepExports(op="keep_exports"))

    def with_record(state: State, trees: Trees) -> State:
        """Return the state after the step, with its record, and as the base of later changes."""
        inputs = overlay_inputs(trees, state.inputs)
        used = reads.Reads.load(trees, state)
        used.add_step(trees, inputs, request.command, accessed, state.layout.workdir)
        before = state.setup.before if state.setup else first.with_workspace(inputs).roots
        record = SetupRecord(used.save(trees), before, state.roots)
        return state._replace(setup=record, base=state.workspace, shell=b"")

    workspace.replace_state(attempt.call_id, request.label, with_record)
    return executed


def _run_command(attempt: Attempt, request: protocol.RunSetupStep) -> Executed:
    """Run a step's command, and show its output, or else its time so far, to the caller."""
    assert attempt.container
    show = attempt.live_output_sink(wire.STDOUT)
    last_sign = time.monotonic()

    def show_output(data: bytes) -> None:
        """Pass some output on, which is a sign of life."""
        nonlocal last_sign
        last_sign = time.monotonic()
        show(data)

    def report_if_quiet() -> None:
        """Tell the caller how long the step has run, if it has given no sign for a while."""
        nonlocal last_sign
        if time.monotonic() - last_sign > _QUIET_SECONDS:
            last_sign = time.monotonic()
            attempt.sandbox.report(f"still setting up ({last_sign - attempt.began:.0f} s)")

    task = Bash(op="bash", command=request.command, restart=False, limit=MAX_OUTPUT, live=True)
    end = attempt.container.session.run(
        task,
        request.timeout,
        {wire.STDOUT: show_output},
        cancel=attempt.cancel,
        meanwhile=report_if_quiet,
    )
    return Executed(result_text.command_result(end, request.timeout, attempt.policy, MAX_OUTPUT))


def _accessed_paths(attempt: Attempt) -> list[bytes]:
    """Return the marked paths that the guest's `list_reads` gives. Raises `Failure`."""
    listing = bytearray()

    def collect(data: bytes) -> None:
        """Add a chunk to the listing, unless that has passed its limit."""
        listing.extend(data if len(listing) <= _MAX_LISTING_BYTES else b"")

    task = Transfer(op="transfer", name="list_reads", arguments={})
    run_json_task(attempt, task, stdout=collect).fields_or_raise()
    if len(listing) > _MAX_LISTING_BYTES:
        raise Failure("The set-up used too many files to record them.", "tool_failed")
    return bytes(listing).split(b"\0")[:-1]


def refresh(attempt: Attempt, request: protocol.RefreshSetup) -> Result:
    """Give a copy of a cached set-up new inputs, unless those make it stale. Say why they do."""
    workspace = attempt.sandbox
    assert isinstance(workspace, Workspace)
    inputs = [(stored["source"], bytes.fromhex(stored["tree"])) for stored in request.inputs]
    trees = workspace.history.trees()
    combined = overlay_inputs(trees, inputs)
    cached = workspace.history.current_state()
    if not cached.setup:
        return Result("Done.", "its cache has been changed")
    record = cached.setup
    if request.was_blind:
        record = record._replace(reads=reads.Reads().save(trees))
    elif why := reads.why_stale(trees, cached, combined, must_be_sure=True):
        return Result("Done.", why)

    def with_inputs(state: State, trees: Trees) -> State:
        """Return the cached state as if the set-up had run over the new inputs."""
        fresh = state.refreshed(trees, inputs)
        before = state._replace(roots=record.before).with_workspace(combined).roots
        return fresh._replace(setup=record._replace(before=before, after=fresh.roots))

    workspace.replace_state(attempt.call_id, request.label, with_inputs)
    return Result("Done.", "")
