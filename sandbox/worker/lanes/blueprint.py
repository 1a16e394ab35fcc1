"""Works out what container a sandbox needs, from its policy and its checkpoint."""

import contextlib
import os
import shlex
from collections.abc import Callable
from typing import NamedTuple, Protocol

from fumehood.sandbox.checkpoints import archives
from fumehood.sandbox.checkpoints.builder import Allowance, Builder
from fumehood.sandbox.checkpoints.state import SYSTEM, State
from fumehood.sandbox.checkpoints.tree import Trees, folder_ref
from fumehood.sandbox.container import contents, images
from fumehood.sandbox.container.channel import Broken
from fumehood.sandbox.container.engine import Engine
from fumehood.sandbox.container.pool import Recipe, plain_recipe
from fumehood.sandbox.contract.layout import Layout
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.records import Pin
from fumehood.sandbox.worker.bases.shared_base import SharedBase
from fumehood.sandbox.worker.facilities import Facilities
from fumehood.sandbox.worker.image_listings import MAX_LISTING_BYTES, ImageListing
from fumehood.sandbox.worker.lanes.mirror import Mirror
from fumehood.tools.result import Failure, Json
from fumehood.tools.text import one_line

_STORING_IMAGE = "putting the image into the store; this happens once"


class OpeningSandbox(Protocol):
    """What this module needs of the sandbox that is being opened."""

    facilities: Facilities

    @property
    def policy(self) -> Policy:
        """Return the policy that the worker granted to the sandbox."""

    def report(self, text: str) -> None:
        """Tell waiting callers what the sandbox is busy with."""

    def progress_reporter(self, doing: str) -> Callable[[], None]:
        """Return a function to call at each step of the long work that `doing` describes."""


class Blueprint(NamedTuple):
    """The plan for a container: what to start, and the state to give it."""

    policy: Policy
    # This is Docker's description of the image.
    image: Json
    state: State
    # These notes about the image go with the next result.
    notes: tuple[str, ...] = ()
    # A new sandbox takes its environment from the start-up files, of the system and of this home.
    login_home: str | None = None
    # The container's large folders are overlays on this base. Without one, all files are copied.
    base: SharedBase | None = None

    def recipe(self, engine: Engine) -> Recipe:
        """Return how the container is started."""
        if self.base:
            return self.base.recipe(self.policy, self.image)
        return plain_recipe(engine, self.policy, self.image, self.layout)

    @property
    def layout(self) -> Layout:
        """Return where the container has its workspace and its other saved folders."""
        return self.state.layout


def for_new(
    sandbox: OpeningSandbox, first_image: Pin | None, trees: Callable[[], Trees]
) -> Blueprint:
    """Return the plan for a sandbox without a checkpoint, which starts with its image's files.

    `first_image` is the image that the sandbox has started from before, if any. `trees` opens the
    store. Raises `Failure` if the image cannot be prepared, or its files do not fit.
    """
    policy = sandbox.policy
    engine = sandbox.facilities.engine
    image, pin = images.prepare(engine, policy, sandbox.report, first_image)
    if policy.root:
        sandbox.facilities.stored_images.keep(pin, sandbox.progress_reporter(_STORING_IMAGE))
    survey = contents.survey(engine, image, policy)
    state = State.empty(survey.layout)._replace(image=pin)
    # With root, empty folders are copied too, since even they have an owner.
    folders = survey.layout.saved if policy.root else survey.filled
    if folders:
        state = _with_image_files(sandbox, image, folders, state, trees())
    notes = survey.notes
    entrypoint = (image.get("Config") or {}).get("Entrypoint")
    if entrypoint and not policy.entrypoint:
        shown = one_line(shlex.join(entrypoint), 100)
        notes += (f"The image's ENTRYPOINT, {shown}, was not run. --entrypoint runs it.",)
    return Blueprint(policy, image, state._replace(base=state.workspace), notes, survey.image_home)


def _with_image_files(
    sandbox: OpeningSandbox, image: Json, folders: tuple[str, ...], state: State, trees: Trees
) -> State:
    """Store what `image` has in `folders`, and return `state` with those files added.

    Raises `Failure` if they do not fit the sandbox's disk.
    """
    policy = sandbox.policy
    listings = sandbox.facilities.image_listings
    key = ("folders", image["Id"], state.layout, folders, policy.root, policy.disk)
    if known := listings.get(key):
        return state._replace(roots=known.put_into(trees.blocks))
    builder = Builder(trees, state.roots, Allowance(policy), {})
    tick = sandbox.progress_reporter("copying the image's files")
    try:
        with (
            contents.opened(sandbox.facilities.engine, image) as files,
            trees.blocks.recording(MAX_LISTING_BYTES) as blocks,
        ):
            for folder in folders:
                with files.archive(folder) as archive:
                    if archive:
                        parent = os.fsencode(folder).rpartition(b"/")[0]
                        archives.add(builder, archive, parent, tick, keeps_owners=policy.root)
            roots = builder.finish()
        if blocks or not any(map(folder_ref, roots.values())):
            listings.keep(key, ImageListing(roots, blocks))
        return state._replace(roots=roots)
    except ValueError as error:
        raise Failure(f"The image's files cannot be copied: {error}. Raise --disk.") from None


def for_stored(
    sandbox: OpeningSandbox, policy: Policy, state: State, trees: Callable[[], Trees]
) -> Blueprint:
    """Return the plan for a container with `policy` that continues from a stored `state`.

    `trees` opens the store. Raises `Failure` if the image cannot be prepared, or if the policy
    does not suit what is stored.
    """
    if policy.workdir not in (None, state.layout.workdir):
        raise Failure(
            f"The workspace is {state.layout.workdir}, and cannot move to {policy.workdir}.",
            "invalid_input",
        )
    has_system = SYSTEM in state.roots
    image, pin = images.prepare(
        sandbox.facilities.engine, policy, sandbox.report, state.image, has_system
    )
    if has_system or policy.root:
        # A store that is full must not keep anyone from a sandbox whose image is here.
        with contextlib.suppress(Failure):
            sandbox.facilities.stored_images.keep(pin, sandbox.progress_reporter(_STORING_IMAGE))
    if has_system and not policy.root:
        image = _image_with_system(sandbox, policy, image, state, trees)
    return Blueprint(policy, image, state._replace(image=pin))


def _image_with_system(
    sandbox: OpeningSandbox, policy: Policy, image: Json, state: State, trees: Callable[[], Trees]
) -> Json:
    """Return Docker's description of an image that is `image` plus the system files of `state`.

    A container without root cannot restore system files, so they become an image. It is made once
    for each engine. Raises `Failure` if that fails, or if the worker does not allow root.
    """
    engine = sandbox.facilities.engine
    config = sandbox.facilities.config

    def make_image(tag: str) -> None:
        """Restore the system files in a container with root, and commit it as the image `tag`."""
        # This raises `Failure` if the worker does not allow root.
        config.options.grant(Policy(root=True), config.unlimited)
        as_root = policy.replace(root=True, env=())
        tick = sandbox.progress_reporter("making an image of the system")
        container = engine.start(as_root, image, state.layout)
        try:
            mirror = Mirror(container.session, as_root, trees, State.empty(state.layout))
            mirror.index_system(tick)
            wanted = mirror.state._replace(roots=mirror.state.roots | {SYSTEM: state.roots[SYSTEM]})
            if problem := mirror.push(wanted, tick):
                raise Failure(f"The sandbox's system could not be restored: {problem}.")
            sandbox.report("making an image of the system; this happens once")
            engine.commit(container, tag)
        except Broken as error:
            cause = engine.post_mortem(container, error).cause
            raise Failure(f"The sandbox's system could not be restored, because {cause}.") from None
        finally:
            engine.destroy(container)

    return images.with_system(engine, image, state.roots[SYSTEM].hex(), make_image)
