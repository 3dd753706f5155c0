"""The layout that docs/architecture.md describes, read from the import statements."""

import ast
from graphlib import TopologicalSorter
from importlib.util import resolve_name
from pathlib import Path

import pytest

import mermaid_sepda

ROOT = Path(mermaid_sepda.__file__).parent
CORE = ["errors", "parallel", "geometry", "noise", "dynamics", "solvers", "registration", "uncertainty", "estimation"]
CORE += ["analysis"]
LAYERS = [*CORE, "plugin", "report", "api", "cli", "__main__"]
FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
    if path.parent != ROOT or path.stem != "__init__"
}


def imports(module):
    """Every module that it names, within functions and for type checkers too."""
    package, found = ".".join(FILES[module].relative_to(ROOT.parent).parent.parts), set()
    for node in ast.walk(ast.parse(FILES[module].read_text())):
        if isinstance(node, ast.Import):
            found |= {alias.name for alias in node.names}
        elif isinstance(node, ast.ImportFrom):
            home = resolve_name("." * node.level + (node.module or ""), package)
            found |= {name if (name := f"{home}.{alias.name}") in FILES else home for alias in node.names}
    return found


GRAPH = {module: imports(module) for module in FILES}


def layer(module):
    return module.split(".")[1]


def test_each_folder_imports_only_those_before_it():
    edges = [(module, other) for module, others in GRAPH.items() for other in others & FILES.keys()]
    assert len(edges) > len(FILES)
    assert not [edge for edge in edges if LAYERS.index(layer(edge[0])) < LAYERS.index(layer(edge[1]))]


def test_there_is_no_import_circle():
    order = TopologicalSorter({module: others & FILES.keys() for module, others in GRAPH.items()}).static_order()
    assert set(order) == FILES.keys()


@pytest.mark.parametrize("library", ["mermaid", "itk"])
def test_only_the_plugin_imports(library):
    users = {module for module, others in GRAPH.items() if library in {other.split(".")[0] for other in others}}
    assert {layer(module) for module in users} == {"plugin"}


def test_the_solvers_know_nothing_of_images():
    used = set().union(*(others & FILES.keys() for module, others in GRAPH.items() if layer(module) == "solvers"))
    assert {layer(module) for module in used} == {"solvers"}
