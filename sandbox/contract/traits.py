"""How each kind of request is handled: its lane, its container, and whether it may run again."""

from typing import NamedTuple, get_args

from fumehood.sandbox.contract import protocol
from fumehood.sandbox.contract.protocol import Lane, Request


class Traits(NamedTuple):
    """How a request is handled. The defaults are the careful ones."""

    lane: Lane = "workspace"
    needs_container: bool = True
    # A repeatable request has no effect outside the sandbox, so it may run again after its worker
    # is lost. Any other runs again only where the sandbox has no network, as the first attempt
    # then left no trace.
    repeatable: bool = False
    # If true, the sandbox's services are started first, since the request runs programs.
    needs_services: bool = True
    # If true, a new container gets no shared base, whose files would keep no times of access.
    needs_own_files: bool = False


_REPEATABLE = Traits(repeatable=True)
_ON_FILES = Traits(repeatable=True, needs_services=False)
_ON_CHECKPOINTS = Traits(needs_container=False, repeatable=True)
_IN_THE_WORKER = Traits("containerless", needs_container=False, repeatable=True)

# The keys are kinds of request, and for `UseTool` the names of the built-in tools.
TRAITS: dict[type[Request] | str, Traits] = {
    "bash": Traits(),
    "python": Traits(),
    "service": Traits(),
    "write": Traits(needs_services=False),
    "edit": Traits(needs_services=False),
    "read": _ON_FILES,
    "glob": _ON_FILES,
    "grep": _ON_FILES,
    "think": _IN_THE_WORKER,
    "web_fetch": _IN_THE_WORKER,
    "web_search": _IN_THE_WORKER,
    # This row is for a user's tool, unless that is marked stateless or repeatable.
    protocol.UseTool: Traits(),
    protocol.Exec: Traits(),
    protocol.StartProcess: Traits(),
    protocol.ManageFiles: _ON_FILES,
    protocol.Check: Traits(),
    protocol.DescribeTools: Traits("stateless", repeatable=True),
    protocol.DescribeServer: _REPEATABLE,
    protocol.DescribeImage: _ON_FILES,
    protocol.Survey: _REPEATABLE,
    protocol.WriteFile: _ON_FILES,
    protocol.ReadFile: _ON_FILES,
    protocol.ReadTree: _ON_FILES,
    protocol.FillWorkspace: _ON_FILES,
    protocol.LayInput: _ON_FILES,
    protocol.SyncInput: _ON_FILES,
    protocol.PutFiles: _ON_FILES,
    protocol.RunSetupStep: Traits(needs_own_files=True),
    protocol.Warm: _ON_CHECKPOINTS,
    protocol.RefreshSetup: _ON_CHECKPOINTS,
    protocol.TakeSetup: _ON_CHECKPOINTS,
    protocol.Save: _ON_CHECKPOINTS,
    protocol.Rebase: _ON_CHECKPOINTS,
    protocol.Rewind: _ON_CHECKPOINTS,
    protocol.Park: _ON_CHECKPOINTS,
    protocol.FindImage: _IN_THE_WORKER,
    **dict.fromkeys(get_args(protocol.OnStore), _IN_THE_WORKER),
}


def traits_of(request: Request) -> Traits:
    """Return a request's lane, and whether it needs a container and may run again.

    That is its row of `TRAITS`, changed by what a user's tool or MCP server says of itself.
    """
    usual = TRAITS[type(request)]
    if isinstance(request, protocol.DescribeServer):
        return usual._replace(needs_container="argv" in request.server)
    if not isinstance(request, protocol.UseTool):
        return usual
    if not request.spec:
        action = request.input.get("action") if isinstance(request.input, dict) else None
        if request.name == "service" and action == "stop":
            return Traits(needs_services=False)
        return TRAITS[request.name]
    if request.spec.server:
        # A remote server needs no container, but its calls still keep their place in the line.
        return usual._replace(needs_container="argv" in request.spec.server)
    lane: Lane = "stateless" if request.spec.stateless else usual.lane
    return usual._replace(lane=lane, repeatable=request.spec.repeatable)
