"""Gives a new container its sandbox's files, shell and environment."""

import logging
import time
from collections.abc import Callable

from fumehood.sandbox.checkpoints.state import SYSTEM, State
from fumehood.sandbox.checkpoints.tree import Trees
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.container.docker_connection import Container
from fumehood.sandbox.container.session import STALL_SECONDS, Session
from fumehood.sandbox.guest.messages import Login
from fumehood.sandbox.worker.image_listings import MAX_LISTING_BYTES, ImageListing
from fumehood.sandbox.worker.lanes.blueprint import Blueprint
from fumehood.sandbox.worker.lanes.live_sandbox import LiveSandbox
from fumehood.sandbox.worker.lanes.mirror import Mirror, Tick, adopt_index, describe_index
from fumehood.tools.result import Failure
from fumehood.tools.text import one_line

_MAX_NOTE_CHARACTERS = 300
log = logging.getLogger("fumehood")


def fill(
    sandbox: LiveSandbox, container: Container, plan: Blueprint, trees: Callable[[], Trees]
) -> tuple[Mirror, list[str]]:
    """Restore the state of `plan` in a new container. Return its mirror, and notes for a reader.

    Raises `Failure` if the files do not fit, or if the container ends meanwhile.
    """
    policy = sandbox.policy
    initial = State.empty(plan.layout)._replace(image=plan.state.image)
    if plan.base:
        initial = plan.base.laid_into(initial)
    if SYSTEM in plan.state.roots:
        # Without root, the stored system is already in the container's image.
        initial = initial._replace(roots=initial.roots | {SYSTEM: plan.state.roots[SYSTEM]})
    mirror = Mirror(container.session, policy, trees, initial)
    tick = sandbox.progress_reporter("restoring the files")
    problem = ""
    notes: list[str] = []
    try:
        if policy.root:
            _index_system(sandbox, container.session, mirror, plan, trees(), tick)
        if plan.state != initial or policy.root:
            problem = _restore(sandbox, mirror, plan.state, tick)
        if not problem:
            notes = _log_in(sandbox, container.session, mirror, plan, tick)
    except Broken as error:
        cause = sandbox.facilities.engine.post_mortem(container, error).cause
        problem = f"the container ended because {cause}"
    if problem:
        raise Failure(
            f"The checkpoint could not be restored with disk {policy.show('disk')} and "
            f"memory {policy.show('memory')}: {problem}."
        )
    return mirror, notes


def _index_system(
    sandbox: LiveSandbox,
    session: Session,
    mirror: Mirror,
    plan: Blueprint,
    trees: Trees,
    tick: Tick,
) -> None:
    """Give a root container and its mirror a listing of the system. An image is read only once."""
    listings = sandbox.facilities.image_listings
    key = ("system", plan.image["Id"], plan.layout, plan.policy.runtime)
    known = listings.get(key)
    if known and not adopt_index(session, [], known.description, tick):
        mirror.state = mirror.state._replace(
            roots=mirror.state.roots | known.put_into(trees.blocks)
        )
        return
    with trees.blocks.recording(MAX_LISTING_BYTES) as blocks:
        mirror.index_system(tick)
    if blocks and not known:
        system = {SYSTEM: mirror.state.roots[SYSTEM]}
        listings.keep(key, ImageListing(system, blocks, describe_index(session, [], tick)))


def _restore(sandbox: LiveSandbox, mirror: Mirror, state: State, tick: Tick) -> str:
    """Write the files and shell of `state` through `mirror`. Return why that failed, or ""."""
    started = time.monotonic()
    problem = mirror.push(state._replace(roots=mirror.state.roots | state.roots), tick)
    if not problem:
        seconds = round(time.monotonic() - started, 3)
        sandbox.facilities.metrics.record_restore(seconds)
        log.info("restored", extra={"sandbox": sandbox.name, "seconds": seconds})
    return problem


def _log_in(
    sandbox: LiveSandbox, session: Session, mirror: Mirror, plan: Blueprint, tick: Tick
) -> list[str]:
    """Give a new sandbox the environment of its image's start-up files, and return any notes.

    Most images have files that set nothing, and the worker remembers those.
    """
    plain_logins = sandbox.facilities.plain_logins
    policy = plan.policy
    key = (plan.image["Id"], plan.layout, policy.root, policy.env)
    if plan.login_home is None or key in plain_logins:
        return []
    end = session.run(Login(op="login", home=plan.login_home), STALL_SECONDS)
    if end["unsaved"]:
        mirror.pull(tick)
    if not end["exit_code"] and not mirror.state.session:
        plain_logins.add(key)
    return [one_line(note, _MAX_NOTE_CHARACTERS) for note in end["notes"][:1]]
