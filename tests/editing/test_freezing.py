"""Freeze and Unfreeze, checked by counting the trainable parameters by hand."""

import haibal_gui as hg
from haibal_gui.api.diagram import unwrap_diagram
from haibal_gui.weights.file_analysis import analyze_diagram

DENSE_PARAMETERS = 2 * 2 + 2


def count_trainable_layers(diagram):
    analysis = analyze_diagram(unwrap_diagram(diagram))
    assert analysis.list_errors() == []
    return analysis.top.costs.get_total().trainable / DENSE_PARAMETERS


def build_chain(*names):
    diagram = hg.Diagram()
    x = diagram.add("Input", shape=["batch", 2])
    for name in names:
        x = diagram.add("Dense", x, units=2, name=name)
    return diagram


def test_upstream_nodes_and_shared_weights_freeze_together():
    diagram = build_chain("a", "b", "c", "d")
    diagram.freeze("b", upstream=True)
    assert count_trainable_layers(diagram) == 2
    diagram.unfreeze("a", "b")
    assert diagram.nodes["a"].params == {"units": 2}
    diagram.share("d", "c")
    diagram.freeze("d")
    assert count_trainable_layers(diagram) == 2


def test_other_instances_of_a_nested_subnet_are_unaffected():
    diagram = build_chain("a", "b", "c")
    diagram.freeze("a")
    inner = diagram.create_subnet("Inner", ["a", "b"])
    first = diagram.create_subnet("Outer", [inner, "c"])
    second = diagram.add("Outer", first, repeat=2)
    assert count_trainable_layers(diagram) == 2 + 4
    diagram.freeze(second)
    assert count_trainable_layers(diagram) == 2
    diagram.unfreeze(first)
    assert count_trainable_layers(diagram) == 3
    diagram.unfreeze(second)
    assert count_trainable_layers(diagram) == 3 + 6
