"""No module imports itself through others, even inside a function or only for its types.

`lint-imports` keeps the packages in layers. This covers the modules within each.
"""

import ast
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

import pytest

import preheat


def import_graph(package):
    """For each module in the folder `package`, the modules there that it imports."""
    paths = {}
    for path in package.rglob("*.py"):
        parts = path.relative_to(package.parent).with_suffix("").parts
        paths[".".join(parts).removesuffix(".__init__")] = path
    graph = {module: set() for module in paths}
    for module, path in paths.items():
        for node in ast.walk(ast.parse(path.read_bytes())):
            if isinstance(node, ast.Import):
                graph[module] |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                names = (f"{node.module}.{alias.name}" for alias in node.names)
                graph[module] |= {name if name in paths else node.module for name in names}
    return {module: imported & paths.keys() - {module} for module, imported in graph.items()}


def find_cycle(graph):
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        return error.args[1][::-1]
    return []


def test_preheat_has_no_import_cycle():
    graph = import_graph(Path(preheat.__file__).parent)
    assert not (cycle := find_cycle(graph)), " imports ".join(cycle)


@pytest.mark.parametrize(
    "closing", ["import p.a", "def f():\n from p import a", "if TYPE_CHECKING:\n from p.a import A"]
)
def test_a_cycle_is_found_however_it_is_written(tmp_path, closing):
    (package := tmp_path / "p").mkdir()
    for name, text in {"__init__": "", "a": "from p.b import B", "b": closing}.items():
        (package / f"{name}.py").write_text(text)
    assert set(find_cycle(import_graph(package))) == {"p.a", "p.b"}
