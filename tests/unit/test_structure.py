"""The layers, read from the source: who may import whom, and what must be documented."""

import ast
import collections
import graphlib
import importlib.metadata
import re
import sys
import tomllib

import pytest

from fumehood.sandbox.queue import fitness
from tests.support.helpers import ROOT

MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for top in ("orchestrator", "sandbox", "tools")
    for path in (ROOT / top).rglob("*.py")
}
TREES = {name: ast.parse(path.read_text()) for name, path in MODULES.items()}

# Each layer may import itself and those before it.
SHARED = ["tools", "sandbox.config", "sandbox.telemetry", "sandbox.guest.wire", "sandbox.contract"]
WORKER = [
    *SHARED,
    *("sandbox.guest", "sandbox.queue", "sandbox.container", "sandbox.checkpoints"),
    *("sandbox.egress", "sandbox.jobs", "sandbox.worker", "sandbox"),
]
CALLER = [
    f"orchestrator.{name}"
    for name in (
        *("agents", "api", "local", "model", "project", "drawing"),
        *("service.backend", "service.file_service"),
        *("runs", "service", "server", "daemon", "client", "evals", "integrations", "cli"),
    )
] + ["orchestrator"]
BELOW_THE_API = (
    "orchestrator.service",
    "orchestrator.server",
    "orchestrator.runs",
    "sandbox.queue",
)
ABOVE_THE_CLIENT = ("orchestrator.cli.", "orchestrator.evals", "orchestrator.integrations")
# These are the only imports from the caller's side into the worker's, other than the shared layers.
CROSSINGS = {
    "orchestrator.local": ("sandbox.queue",),
    "orchestrator.local.redis_server": ("sandbox.container",),
    "orchestrator.service.backend": ("sandbox.queue",),
    "orchestrator.server.webhooks": ("sandbox.egress",),
    "orchestrator.daemon": ("sandbox.worker.worker_process",),
}
IN_THE_SANDBOX = [
    name
    for name in MODULES
    if name.startswith(("sandbox.guest", "sandbox.contract.filestream", "tools.in_sandbox"))
    or name in ("tools.decorator", "tools.typeschema")
    if name != "sandbox.guest.messages"
]
# The `python` tool runs in the image's own Python, which has these if it has ipykernel.
OF_THE_KERNEL = {"jupyter_client.session", "zmq"}


def imported(module):
    """Also within functions and for type checking. Ours lose their prefix."""
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{module} has a relative import"
            for alias in node.names:
                full = f"{node.module}.{alias.name}".removeprefix("fumehood.")
                yield full if full in MODULES else node.module.removeprefix("fumehood.")


def layer_of(module):
    layers = [layer for layer in WORKER + CALLER if f"{module}.".startswith(f"{layer}.")]
    return max(layers, key=len)


def may_import(module, target):
    layer, wanted = layer_of(module), layer_of(target)
    if layer in WORKER:
        return wanted in WORKER[: WORKER.index(layer) + 1]
    if wanted in WORKER and wanted not in SHARED:
        return any(module.startswith(m) and target.startswith(t) for m, t in CROSSINGS.items())
    return wanted in (*SHARED, *CALLER[: CALLER.index(layer) + 1])


OUR_IMPORTS = [
    (module, target) for module in MODULES for target in imported(module) if target in MODULES
]


def test_every_import_keeps_to_the_layers():
    assert len(OUR_IMPORTS) > 400
    assert [pair for pair in OUR_IMPORTS if not may_import(*pair)] == []
    assert not may_import("orchestrator.project.writer", "orchestrator.client.sandbox")
    assert not may_import("orchestrator.runs.loop", "sandbox.queue.ledger")


def test_the_command_line_and_the_integrations_use_only_the_client():
    above = [pair for pair in OUR_IMPORTS if pair[0].startswith(ABOVE_THE_CLIENT)]
    assert len(above) > 100
    forbidden = (*BELOW_THE_API, "orchestrator.project", "orchestrator.api.interface")
    assert [pair for pair in above if pair[1].startswith(forbidden)] == []
    reaching_in = [
        (module, ast.unparse(node))
        for module in MODULES
        if module.startswith(ABOVE_THE_CLIENT)
        for node in ast.walk(TREES[module])
        if isinstance(node, ast.Attribute) and node.attr in ("_api", "backend")
    ]
    assert reaching_in == []


def test_the_client_knows_the_service_only_as_an_api():
    callers = ("orchestrator.client", "orchestrator.project", "orchestrator.api")
    below = {
        pair
        for pair in OUR_IMPORTS
        if pair[0].startswith(callers) and pair[1].startswith(BELOW_THE_API)
    }
    assert below == {("orchestrator.client.client", "orchestrator.service.service")}


def test_the_service_loads_no_file_that_a_request_names():
    loaders = ("orchestrator.agents.agent_files", "orchestrator.project.copy_in")
    below = [pair for pair in OUR_IMPORTS if pair[0].startswith(BELOW_THE_API)]
    assert [pair for pair in below if pair[1].startswith(loaders)] == []


def test_no_two_public_classes_or_files_share_a_name():
    classes = [
        node.name for tree in TREES.values() for node in tree.body if isinstance(node, ast.ClassDef)
    ]
    files = [path.name for path in MODULES.values()]
    counts = collections.Counter(name for name in classes + files if not name.startswith("_"))
    assert [name for name, count in counts.items() if count > 1] == []


def test_there_is_no_import_cycle():
    graph = {module: set(imported(module)) & MODULES.keys() for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize(
    ("library", "users"),
    [
        ("redis", ("sandbox.queue", "sandbox.jobs", "sandbox.worker", "orchestrator.local")),
        ("anthropic", ("orchestrator.model", "orchestrator.integrations")),
        ("docker", ("sandbox.container", "orchestrator.local.redis_server")),
    ],
)
def test_a_service_is_reached_from_its_own_layer(library, users):
    found = [m for m in MODULES if any(name.split(".")[0] == library for name in imported(m))]
    assert found
    assert [module for module in found if not module.startswith(users)] == []


def test_code_for_the_sandbox_needs_only_the_standard_library_of_python_3_9():
    allowed = {*IN_THE_SANDBOX, "sandbox.guest.messages"}  # the last is only for type checking
    for module in IN_THE_SANDBOX:
        ast.parse(MODULES[module].read_text(), feature_version=(3, 9))
        foreign = {n for n in imported(module) if n.split(".")[0] not in sys.stdlib_module_names}
        assert foreign <= allowed | (OF_THE_KERNEL if "kernel" in module else set()), module


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = {k: v for k, v in project["optional-dependencies"].items() if k != "dev"}
    requirements = [*project["dependencies"], *(r for extra in extras.values() for r in extra)]
    declared = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
    names = {name for module in MODULES for name in imported(module)} - OF_THE_KERNEL
    tops = {name.split(".")[0] for name in names}
    providers = importlib.metadata.packages_distributions()
    # These are installed only in .dev/harnesses.
    providers = {"harbor": ["harbor"], "deepagents": ["deepagents"], **providers}
    providers |= {"pydantic_ai": ["pydantic-ai-slim"]}
    libraries = tops - sys.stdlib_module_names - {"fumehood", "orchestrator", "sandbox", "tools"}
    assert len(libraries) > 10
    assert [
        library
        for library in libraries
        if not declared & {name.lower().replace("_", "-") for name in providers[library]}
    ] == []


def test_every_class_and_function_opens_with_a_sentence():
    definitions = [
        (module, node)
        for module, tree in TREES.items()
        for node in ast.walk(tree)
        if isinstance(node, ast.ClassDef | ast.FunctionDef | ast.AsyncFunctionDef)
        if not node.name.startswith("__")
        and "overload" not in map(ast.unparse, node.decorator_list)
    ]
    assert len(definitions) > 1500
    lacking = [
        (module, node.name)
        for module, node in definitions
        if not (ast.get_docstring(node) or "").partition("\n\n")[0].rstrip('"').endswith(".")
    ]
    assert lacking == []


def test_a_worker_checks_every_command_that_it_needs_from_redis():
    # The check itself does without what it is refused.
    users = MODULES.keys() - {"sandbox.queue.fitness"}
    sources = [MODULES[m].read_text() for m in users if ".queue" in m or ".backend" in m]
    scripts = [path.read_text() for path in ROOT.glob("[os]*/**/*.lua")]
    used = set(re.findall(r"""(?:call|db|\(|\[)\(['"]([A-Z]+)['" ]""", "".join(sources + scripts)))
    assert len(used) > 35
    only_for_servers = {"PSUBSCRIBE", "XREVRANGE"}
    assert used - only_for_servers <= {
        command.split()[0] for command in fitness.COMMANDS.split(",")
    }
