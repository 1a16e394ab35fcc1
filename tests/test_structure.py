import ast
import sys

import pytest

from tests.helpers import ROOT

SENT_TO_THE_SANDBOX = [
    *ROOT.glob("sandbox/guest/*.py"),
    *(ROOT / f"tools/{name}.py" for name in ("files", "custom", "typeschema")),
]


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, f"{path} has a relative import"
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


@pytest.mark.parametrize(
    ("folder", "forbidden"),
    [
        ("tools", ("fumehood.sandbox", "fumehood.orchestrator", "anthropic")),
        ("sandbox", ("fumehood.orchestrator", "anthropic")),
    ],
)
def test_imports_point_one_way(folder, forbidden):
    found = [(path.name, name) for path in (ROOT / folder).rglob("*.py") for name in imports(path)]
    assert len(found) > 50
    assert [pair for pair in found if pair[1].startswith(forbidden)] == []


def test_code_for_the_sandbox_needs_only_the_standard_library_of_python_3_9():
    sent = tuple(
        f"fumehood.{path.relative_to(ROOT).with_suffix('')}".replace("/", ".")
        for path in SENT_TO_THE_SANDBOX
    )
    for path in SENT_TO_THE_SANDBOX:
        ast.parse(path.read_text(), feature_version=(3, 9))
        assert [
            n
            for n in imports(path)
            if n.split(".")[0] not in sys.stdlib_module_names and not n.startswith(sent)
        ] == []
