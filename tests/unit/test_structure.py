"""The layers, read from the source: who may import whom, and what must be documented."""

import ast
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

# Each layer may import itself and those before it. A folder's own files are `folder.*`.
SHARED = ["tools", "sandbox.guest.wire", "sandbox.*"]
WORKER = [*SHARED, "sandbox.guest", "sandbox.queue", "sandbox.container"]
WORKER += ["sandbox.checkpoints", "sandbox.egress", "sandbox.worker"]
CALLER = ["events", "local", "backend", "model", "project", "runs", "client", "batch"]
CALLER = [f"orchestrator.{name}" for name in (*CALLER, "integrations", "cli", "*")]
BELOW_THE_INTERFACE = ("orchestrator.local", "orchestrator.backend")
STARTS_A_WORKER = ("orchestrator.daemon", "orchestrator.cli.operate")
IN_THE_SANDBOX = [
    name
    for name in MODULES
    if re.match(r"sandbox\.(guest|filestream)|tools\.(in_sandbox|decorator|typeschema)", name)
    and name != "sandbox.guest.messages"
]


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
    parts = module.split(".")
    known = (module, ".".join(parts[:2]), parts[0], f"{parts[0]}.*")
    return next(layer for layer in known if layer in WORKER + CALLER)


def may_import(module, target):
    layer, wanted = layer_of(module), layer_of(target)
    if layer in WORKER:
        return wanted in WORKER[: WORKER.index(layer) + 1]
    if wanted == "sandbox.queue":
        return layer in BELOW_THE_INTERFACE
    if target == "sandbox.worker.process":
        return module in STARTS_A_WORKER
    return wanted in ("tools", "sandbox.*", *CALLER[: CALLER.index(layer) + 1])


def test_every_import_keeps_to_the_layers():
    ours = [(m, target) for m in MODULES for target in imported(m) if target in MODULES]
    assert len(ours) > 400
    assert [pair for pair in ours if not may_import(*pair)] == []
    assert not may_import("orchestrator.project.apply", "orchestrator.client.sandbox")
    assert not may_import("orchestrator.runs.loop", "sandbox.queue.ledger")


def test_there_is_no_import_cycle():
    graph = {module: set(imported(module)) & MODULES.keys() for module in MODULES}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) == len(MODULES)


@pytest.mark.parametrize(
    ("library", "users"),
    [
        ("redis", ("sandbox.queue.link", "sandbox.jobs")),
        ("hiredis", ("sandbox.queue.link",)),
        ("anthropic", ("orchestrator.model", "orchestrator.integrations")),
        ("docker", ("sandbox.container", "orchestrator.local.keeper")),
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
        assert foreign <= allowed, module


def test_every_library_that_is_imported_is_declared():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = {k: v for k, v in project["optional-dependencies"].items() if k != "dev"}
    requirements = [*project["dependencies"], *(r for extra in extras.values() for r in extra)]
    declared = {re.match(r"[\w-]+", requirement)[0] for requirement in requirements}
    tops = {name.split(".")[0] for module in MODULES for name in imported(module)}
    providers = importlib.metadata.packages_distributions()
    libraries = tops - sys.stdlib_module_names - {"fumehood", "orchestrator", "sandbox", "tools"}
    assert len(libraries) > 10
    assert [
        library
        for library in libraries
        if not declared & {name.lower().replace("_", "-") for name in providers[library]}
    ] == []


def test_every_public_method_of_a_contract_has_a_docstring():
    contracts = (
        *("orchestrator.client", "orchestrator.backend", "orchestrator.integrations.anthropic_sdk"),
        *("sandbox.queue", "sandbox.protocol", "sandbox.options", "sandbox.policy"),
        *("tools.result", "tools.spec", "tools.decorator"),
    )

    def public(node):
        for child in node.body:
            if not getattr(child, "name", "_").startswith("_"):
                yield child
                yield from public(child) if isinstance(child, ast.ClassDef) else ()

    found = [(m, node) for m in MODULES if m.startswith(contracts) for node in public(TREES[m])]
    assert len(found) > 150
    assert [(module, node.name) for module, node in found if not ast.get_docstring(node)] == []


def test_a_worker_checks_every_command_that_it_needs_from_redis():
    # The greeting is checked by being sent, and the check itself does without what it is refused.
    users = MODULES.keys() - {"sandbox.queue.link", "sandbox.queue.fitness"}
    sources = [MODULES[m].read_text() for m in users if ".queue" in m or ".backend" in m]
    scripts = [path.read_text() for path in ROOT.glob("[os]*/*/*.lua")]
    used = set(re.findall(r"""(?:call|db|\(|\[)\(['"]([A-Z]+)['" ]""", "".join(sources + scripts)))
    assert len(used) > 35
    assert used <= {command.split()[0] for command in fitness.COMMANDS.split(",")}
