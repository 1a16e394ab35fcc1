"""Makes a sandbox that is empty, or a copy of another sandbox or of a set-up's cached result."""

from fumehood.orchestrator.api.requests import FirstContent
from fumehood.orchestrator.service.backend.backend import Backend
from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.keeping import Keeping
from fumehood.sandbox.contract.policy import Policy
from fumehood.sandbox.contract.records import Kind, SandboxRecord
from fumehood.tools.result import InvalidInput, Missing

# Only the user's own word loosens a sandbox, so a copy does not get these from its source.
_NOT_INHERITED = ("allow", "root", "setup_allow")


def create(
    backend: Backend,
    name: str,
    kind: Kind,
    user: str,
    asked: Policy,
    content: FirstContent,
    keeping: Keeping,
) -> SandboxRecord:
    """Make a sandbox with the `asked` policy and its first `content`, and return its record.

    It gets the labels and the time to live of `keeping`, not those of a source. Nothing is left if
    that fails.
    """
    record = _create(backend, name, kind, user, asked, content)
    if content != FirstContent():
        backend.ledger.set_keeping(name, keeping=keeping)
    else:
        backend.sandboxes.change_keeping(record, keeping)
    return record


def _create(
    backend: Backend, name: str, kind: Kind, user: str, asked: Policy, content: FirstContent
) -> SandboxRecord:
    """Make a sandbox that is empty or a copy, as `content` says, and return its record."""
    if content.start_from and asked.setup:
        raise InvalidInput("--from and --setup each say how the sandbox starts; give only one")
    if asked.setup and not content.set_up_in:
        raise InvalidInput("a policy with a set-up starts from that set-up's result")
    if content.start_from and content.set_up_in:
        raise InvalidInput("a sandbox starts as a copy of only one other")
    source_name = content.start_from or content.set_up_in
    if not source_name:
        return backend.sandboxes.create(name, kind, asked.with_default_image(), user)
    source = backend.sandboxes.find(source_name)
    if not source:
        raise Missing(f"there is no sandbox {source_name!r}; `fumehood ps -s` lists them")
    if content.set_up_in:
        policy = asked.with_default_image()
        backend.sandboxes.fork(source_name, name, kind, user, policy=policy, head_only=True)
        return backend.sandboxes.get(name)
    policy = source.policy.without(*_NOT_INHERITED).layered_with(asked)
    backend.sandboxes.fork(source_name, name, kind, user, policy=policy)
    with backend.sandboxes.removed_on_failure(name):
        backend.calls.call(name, protocol.Call(protocol.Rebase())).checked()
        return backend.sandboxes.get(name)
