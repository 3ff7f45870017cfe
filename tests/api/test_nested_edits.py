import numpy as np
import pytest

import haibal_gui as hg


@pytest.fixture
def diagram():
    """x, a subnet of two Dense layers that repeats twice, and a head."""
    model = hg.Diagram()
    first = model.add("Dense", model.add("Input", name="x", shape=["batch", 4]), name="up", units=8)
    second = model.add("Dense", first, name="down", units=4)
    model.add("Dense", second, name="head", units=1)
    model.rename(model.create_subnet("Block", [first, second], params={"width": 8}), "block")
    model.set("block", repeat=2)
    return model


def count_block_parameters(width):
    return (4 * width + width) + (width * 4 + 4)


def test_a_subnet_parameter_sets_a_nested_layer(diagram):
    diagram.set("block/0/up", units="width")
    diagram.set("block", width=3)
    assert hg.resolve(diagram).parameters == 2 * count_block_parameters(3) + 5


def test_nodes_are_added_renamed_and_removed_by_path(diagram):
    activation = diagram.add("ReLU", "block/0/up")
    assert activation.startswith("block/0/") and activation.shape == ("batch", 8)
    diagram.connect(activation, ["block", 0, "down"])
    diagram.rename(activation, "gate")
    assert hg.resolve(diagram)["block/1/gate"].type == "ReLU"
    diagram.remove("block/1/gate", rejoin=True)
    shapes = hg.resolve(diagram)
    assert not shapes.errors() and shapes.parameters == 2 * count_block_parameters(8) + 5


def test_a_wire_cannot_cross_a_subnet_boundary(diagram):
    with pytest.raises(hg.EditError, match="x and block/0/down are not in the same graph"):
        diagram.connect("x", "block/0/down")


def test_an_unknown_nested_name_gets_a_suggestion(diagram):
    with pytest.raises(hg.EditError, match=r'"block/0/dwon"\. Did you mean "down"'):
        diagram.set("block/0/dwon", units=1)


def test_probed_is_keyed_by_the_requested_strings(diagram):
    inputs, probes = {"x": np.ones((1, 4))}, ["block/1/up", "block"]
    result = hg.run(diagram, inputs, probes=probes)
    assert {name: x.shape for name, x in result.probed.items()} == {
        "block/1/up": (1, 8),
        "block": (1, 4),
    }
    assert "block/1/up" in hg.compare(diagram, result.outputs, inputs, probes=probes).run.probed


def test_a_listed_fix_applies_once(diagram):
    diagram.add("Add", "block/0/up", "block/0/down")
    fix = diagram.list_fixes("block")[0]
    assert hg.resolve(diagram).errors()
    diagram.apply_fix(fix)
    assert not hg.resolve(diagram).errors()
    with pytest.raises(hg.EditError, match="no longer has"):
        diagram.apply_fix(fix)


@pytest.mark.parametrize(
    ("call", "expected_message"),
    [
        (lambda diagram: hg.load(5), "path must be a path, not 5"),
        (lambda diagram: hg.resolve(diagram, [1]), "sizes must be a dict"),
        (lambda diagram: hg.run(diagram, seed="1"), "seed must be an integer"),
        (lambda diagram: diagram.create_subnet("A", 3), "nodes must be a list of names"),
        (lambda diagram: diagram.apply_fix("first"), "fix must be a result of list_fixes"),
    ],
)
def test_a_wrong_type_names_the_argument(diagram, call, expected_message):
    with pytest.raises(hg.EditError, match=expected_message):
        call(diagram)
