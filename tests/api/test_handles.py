import json
import pickle

import numpy as np
import pytest

import haibal_gui as hg


@pytest.fixture
def diagram():
    return hg.Diagram()


@pytest.fixture
def x(diagram):
    return diagram.add("Input", name="x", shape=["batch", 2])


def test_a_handle_works_as_a_name(diagram, x):
    assert x == "x" and diagram.nodes[x].type == "Input"
    assert json.dumps({x: x}) == '{"x": "x"}'
    assert pickle.loads(pickle.dumps(x)) == "x"
    assert (x + ".state", "block/" + x) == ("x.state", "block/x")
    assert list(diagram.nodes) == ["x"]


def test_the_shape_follows_edits(diagram, x):
    hidden = diagram.add("Dense", x, units=3)
    assert hidden.shape == ("batch", 3)
    diagram.set(hidden, units=5)
    assert hidden.shape == ("batch", 5)
    diagram.disconnect(x, hidden)
    with pytest.raises(hg.DiagramError, match="dense has no shape"):
        _ = hidden.shape


def test_the_sum_of_two_handles_is_an_add_layer(diagram, x):
    assert diagram.nodes[x + x].type == "Add"


@pytest.mark.parametrize(
    "expression",
    [
        lambda x: x + x,
        lambda x: x * x - x,
        lambda x: 1 - x / 2,
        lambda x: 3 / x + 0.5,
        lambda x: np.float32(2) * -(x**2),
        lambda x: x / (x + 1),
    ],
)
def test_arithmetic_equals_numpy(diagram, x, expression):
    array = np.array([[1.0, 4.0]], "float32")
    output = expression(x)
    assert hg.run(diagram, {x: array}).outputs[output] == pytest.approx(expression(array))


def test_operands_from_different_diagrams_are_rejected(diagram, x):
    other = hg.Diagram().add("Input", name="x", shape=["batch", 2])
    with pytest.raises(hg.EditError, match="different diagrams"):
        x + other


@pytest.mark.parametrize(
    ("alias", "keywords", "expected_type", "expected_params"),
    [
        ("Linear", {"units": 3}, "Dense", {"units": 3}),
        ("GELU", {}, "Activation", {"activation": "gelu"}),
        ("ReLU6", {}, "ReLU", {"max_value": 6}),
    ],
)
def test_aliases_set_their_parameters(diagram, x, alias, keywords, expected_type, expected_params):
    node = diagram.nodes[diagram.add(alias, x, **keywords)]
    assert (node.type, node.params) == (expected_type, expected_params)
