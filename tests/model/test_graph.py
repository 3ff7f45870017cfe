import random

import networkx as nx
import pytest

from tests.support.diagrams import make_diagram, make_node

NAMES = [f"n{index}" for index in range(25)]


def build_random_graph(rng, has_cycles):
    def choose_sources(index):
        earlier = ["missing", *NAMES[max(index - 6, 0) : index]]
        options = NAMES if has_cycles and index % 8 == 0 else earlier
        return rng.choices(options, k=rng.choice([0, 1, 1, 1, 2]))

    nodes = [make_node(name, "Add", choose_sources(index)) for index, name in enumerate(NAMES)]
    return make_diagram(*rng.sample(nodes, len(nodes))).get_graph()


def collect_edges(graph):
    return {
        (wire.node, each.name) for each in graph.nodes.values() for _, wire in each.iter_wires()
    }


@pytest.mark.parametrize("seed", range(40))
def test_reachability_equals_the_transitive_closure(seed):
    rng = random.Random(seed)
    graph = build_random_graph(rng, has_cycles=seed % 4 == 0)
    closure = nx.transitive_closure(nx.DiGraph(collect_edges(graph)))
    expected = {(a, b) for a, b in closure.edges if a != "missing"}
    assert {(a, b) for a in NAMES for b in NAMES if graph.has_path(a, b)} == expected
    others = set(rng.sample(NAMES, 3))
    target = max(others, key=graph.topological_index.get)
    sources = {a for a in NAMES if graph.has_path(a, target, others)}
    assert sources == {a for a, b in expected if b in others}


@pytest.mark.parametrize("seed", range(20))
def test_edits_update_the_digraph_and_the_topological_index_in_place(seed):
    rng = random.Random(seed)
    graph, replacements = (build_random_graph(rng, has_cycles=seed % 2) for _ in range(2))
    digraph = graph.digraph
    for name in rng.choices(NAMES, k=60):
        graph.put_node(name, rng.choice([None, replacements.nodes[name]]))
        edges = collect_edges(graph)
        assert graph.digraph is digraph and set(digraph.edges) == edges
        assert set(digraph) == {*graph.nodes, *(source for source, _ in edges)}
        assert graph.cyclic_nodes == {n for cycle in nx.simple_cycles(digraph) for n in cycle}
        if not graph.cyclic_nodes:
            assert all(
                graph.topological_index[a] < graph.topological_index[b]
                for a, b in edges
                if a in graph.nodes
            )


def test_ancestors_are_in_port_order_after_any_edit_history():
    graph = make_diagram(
        make_node("a", "Input"), make_node("b", "Input"), make_node("sum", "Add", ["a", "b"])
    ).get_graph()
    assert [each.name for each in graph.iter_ancestors("sum")] == ["a", "b"]
    graph.put_node("sum", make_diagram(make_node("sum", "Add", ["b", "a"])).nodes["sum"])
    assert [each.name for each in graph.iter_ancestors("sum")] == ["b", "a"]
