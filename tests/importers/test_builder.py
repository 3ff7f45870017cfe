import pytest

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.core import limits
from haibal_gui.core.errors import FileError
from haibal_gui.importers.builder import DiagramBuilder
from haibal_gui.model.nodes import Wire


@pytest.fixture
def builder():
    return DiagramBuilder("model.bin")


def test_generated_names_avoid_source_names_and_layer_types(builder):
    builder.reserve_node_names(None, ["x", "x_2"])
    assert [builder.generate_node_name(None, name) for name in "xyy"] == ["x_3", "y", "y_2"]
    subnet = builder.add_subnet("Dense")
    assert subnet == "Dense_2"
    assert builder.generate_node_name(subnet, "x") == "x"


def test_each_unknown_size_gets_its_own_symbol(builder):
    assert builder.symbolize_shape([None, None, None, 3]) == ["batch", "H", "W", 3]
    assert builder.symbolize_shape([1, 3, None, None]) == [1, 3, "H2", "W2"]


def test_node_limit_counts_all_graphs(builder, monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODE_COUNT", 1)
    builder.add_node(None, "x", "Input", {}, {})
    with pytest.raises(FileError, match=r"model\.bin has more than the limit of 1 nodes"):
        builder.add_node(builder.add_subnet("block"), "x", "Input", {}, {})


def test_placeholder_has_a_port_for_each_used_output(builder):
    params, ports = builder.define_placeholder("TopK", {}, {3: [None, 5], 1: None}, {"int64"})
    assert params == {"class_name": "TopK", "outputs": 2, "dtype": "int64", "config": {}}
    assert ports == {1: None, 3: "output_1"}


def test_layer_tied_across_graphs_is_counted_and_bound_once(builder):
    block = builder.add_subnet("block")
    builder.add_node(block, "x", "Input", {}, {})
    builder.add_node(block, "dense", "Dense", {"units": 3}, {"input": (Wire("x"),)})
    builder.add_node(block, "y", "Output", {}, {"input": (Wire("dense"),)})
    builder.add_node(None, "x", "Input", {"shape": ["batch", 3]}, {})
    builder.add_node(None, "inner", block, {}, {"x": (Wire("x"),)})
    builder.add_node(None, "outer", "Dense", {"units": 3}, {"input": (Wire("inner"),)})
    builder.analyze_graphs()
    builder.fill_subnet_input_shapes()
    builder.tie_weights(owner for owner in builder.iter_weight_owners() if owner.path != ("inner",))
    assert builder.nodes[block]["x"].params == {"shape": ["batch", 3]}
    assert Analysis(builder.build_diagram()).top.costs.get_total().parameters == 3 * 3 + 3

    builder.bind_weights(("inner", "dense"), "fc.", "pytorch")
    assert builder.build_diagram({"file": "model.bin"}).metadata.checkpoint["matching"] == [
        {"layer": ["inner", "dense"], "keys": "fc.", "layout": "pytorch"}
    ]
