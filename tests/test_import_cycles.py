"""No modules import each other in a cycle, including type-only and function-level imports."""

import ast
from pathlib import Path

import networkx as nx

import haibal_gui

PACKAGE_DIRECTORY = Path(haibal_gui.__file__).parent


def get_module_name(path):
    parts = path.relative_to(PACKAGE_DIRECTORY.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


def test_module_graph_is_acyclic():
    paths = {get_module_name(path): path for path in PACKAGE_DIRECTORY.rglob("*.py")}
    del paths["haibal_gui"]  # It has the version, and loads the API on first use.
    graph = nx.DiGraph()
    for name, path in paths.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            for alias in node.names if isinstance(node, ast.ImportFrom) else ():
                submodule = f"{node.module}.{alias.name}"
                graph.add_edge(name, submodule if submodule in paths else node.module)
    assert graph.has_edge("haibal_gui.model.diagram", "haibal_gui.model.graph")
    assert next(nx.simple_cycles(graph), None) is None
