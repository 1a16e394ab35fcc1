"""Works out what container a sandbox needs, from its policy and its checkpoint."""

import os
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple, Protocol

from fumehood.sandbox.checkpoints import archives
from fumehood.sandbox.checkpoints.builder import Allowance, Builder
from fumehood.sandbox.checkpoints.state import SYSTEM, State
from fumehood.sandbox.checkpoints.tree import Trees
from fumehood.sandbox.container import contents, images
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.contract.layout import Layout
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.worker.lanes.mirror import Mirror
from fumehood.sandbox.worker.services import Services
from fumehood.tools.result import Failure, Json


class Opener(Protocol):
    """The sandbox that is being opened."""

    services: Services

    @property
    def policy(self) -> Policy: ...

    def note(self, text: str) -> None: ...

    def progress(self, doing: str) -> Callable[[], None]: ...


class Blueprint(NamedTuple):
    """What to start, and the state to give it."""

    policy: Policy
    image: Json
    state: State
    notes: tuple[str, ...] = ()

    @property
    def layout(self) -> Layout:
        return self.state.layout


def for_new(sandbox: Opener, trees: Callable[[], Trees]) -> Blueprint:
    """Its first content is what the image has in its folders. Raises `Failure`."""
    policy, engine = sandbox.policy, sandbox.services.engine
    image, pin = images.prepare(engine, policy, sandbox.note)
    survey = contents.survey(engine, image, policy)
    state = State.empty(survey.layout)._replace(image=pin)
    if (
        filled := survey.layout.saved if policy.root else survey.filled
    ):  # even an empty one has an owner
        builder = Builder(trees(), state.roots, Allowance(policy), {})
        tick = sandbox.progress("copying the image's files")
        try:
            with contents.opened(engine, image) as files:
                for path in filled:
                    with files.archive(path) as archive:
                        if archive:
                            below = os.fsencode(path).rpartition(b"/")[0]
                            archives.add(builder, archive, below, tick, keeps_owners=policy.root)
            state = state._replace(roots=builder.finish())
        except ValueError as error:
            raise Failure(f"The image's files cannot be copied: {error}. Raise --disk.") from None
    return Blueprint(policy, image, state._replace(base=state.workspace), survey.notes)


def for_stored(
    sandbox: Opener, policy: Policy, state: State, trees: Callable[[], Trees]
) -> Blueprint:
    """Raises `Failure`, also if the policy does not suit what is stored."""
    if policy.workdir not in (None, state.layout.workdir):
        raise Failure(
            f"The workspace is {state.layout.workdir}, and cannot move to {policy.workdir}.",
            "invalid_input",
        )
    has_system = SYSTEM in state.roots
    image, pin = images.prepare(
        sandbox.services.engine, policy, sandbox.note, state.image, has_system
    )
    if has_system and not policy.root:
        image = _baked(sandbox, policy, image, state, trees)
    return Blueprint(policy, image, state._replace(image=pin))


def _baked(
    sandbox: Opener, policy: Policy, image: Json, state: State, trees: Callable[[], Trees]
) -> Json:
    """Without root a system cannot be restored, so it becomes an image, once for each engine."""
    engine, config = sandbox.services.engine, sandbox.services.config

    def make(tag: str) -> None:
        config.ceiling.grant({"root": True}, config.unlimited)
        as_root, tick = (
            replace(policy, root=True, env=()),
            sandbox.progress("making an image of the system"),
        )
        container = engine.start(as_root, image, state.layout)
        try:
            mirror = Mirror(container.session, as_root, trees, State.empty(state.layout))
            mirror.take_in_system(tick)
            wanted = mirror.state._replace(roots=mirror.state.roots | {SYSTEM: state.roots[SYSTEM]})
            if problem := mirror.push(wanted, tick):
                raise Failure(f"The sandbox's system could not be restored: {problem}.")
            sandbox.note("making an image of the system; this happens once")
            engine.commit(container, tag)
        except Broken as error:
            cause = engine.post_mortem(container, error)
            raise Failure(f"The sandbox's system could not be restored, because {cause}.") from None
        finally:
            engine.destroy(container)

    return images.with_system(engine, image, state.roots[SYSTEM].hex(), make)
