"""Symbolic inference followed by substitution equals inference with numeric sizes."""

import random

import pytest

import haibal_gui
from haibal_gui.core.sizes.algebra import substitute_symbols
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.support.diagrams import analyze_nodes, make_diagram, make_input, make_node


def build_random_model(rng):
    """A chain of image layers with skip connections, which ends as a sequence."""
    nodes = [make_input("0", "H", "W", 2)]

    def add(type_name, inputs=None, **params):
        nodes.append(make_node(str(len(nodes)), type_name, inputs or nodes[-1]["name"], **params))

    def pair(least, most):
        return [rng.randint(least, most), rng.randint(least, most)]

    for _ in range(rng.randint(2, 6)):
        padding = rng.choice(["valid", "same"])
        window = {"filters": 2, "kernel_size": pair(1, 4), "padding": padding}
        previous = [nodes[-1]["name"], rng.choice(nodes)["name"]]
        type_name, inputs, params = rng.choice(
            [
                ("Conv2D", None, window | {"strides": pair(1, 3)}),
                ("Conv2D", None, window | {"dilation_rate": 2, "padding": 1}),
                ("Conv2DTranspose", None, window | {"strides": pair(1, 3)}),
                ("MaxPooling2D", None, {"pool_size": pair(1, 3), "padding": padding}),
                ("UpSampling2D", None, {"size": pair(1, 3)}),
                ("ZeroPadding2D", None, {"padding": pair(0, 2)}),
                ("Cropping2D", None, {"cropping": pair(0, 2)}),
                ("Permute", None, {"dims": [2, 1, 3]}),
                ("Slice", None, {"index": rng.choice([":, 1:-1, ::2", ":, :5, -3:", ":, ::-3"])}),
                ("Concatenate", previous, {"axis": rng.choice([1, 3])}),
                ("Twice", None, {"repeat": 2}),
            ]
        )
        add(type_name, inputs, **params)
    add("Conv2D", filters=4, kernel_size=1)
    add("Reshape", target_shape=[-1, rng.choice([2, 4, 8])])
    add("ClassToken")
    add("MultiHeadAttention", dict.fromkeys(["query", "value"], nodes[-1]["name"]), **HEADS)
    add("Flatten")
    inside = [make_input("input", 8, 8, 2), make_node("pool", "AveragePooling2D", "input", **POOL)]
    return make_diagram(*nodes, subnets={"Twice": {"nodes": inside}})


HEADS = {"num_heads": 2, "key_dim": 3, "return_attention_scores": True}
POOL = {"pool_size": 3, "strides": 2, "padding": "same"}


@pytest.mark.parametrize("seed", range(10))
def test_symbolic_inference_matches_numeric_after_substitution(seed):
    rng, compared = random.Random(seed), 0
    for _ in range(20):
        model = build_random_model(rng)
        symbolic = analyze_diagram(model)
        for _ in range(6):
            values = {"batch": 3, "H": rng.randint(1, 40), "W": rng.choice([2, 7, 12, 24])}
            numeric = analyze_diagram(model, values)
            for problem in numeric.list_errors():
                # A node that fails for some sizes has a diagnostic in the symbolic analysis.
                assert problem.node in {other.node for other in symbolic.list_problems()}, problem
            for name, result in numeric.top.results.items():
                if result.outputs:
                    general = symbolic.top.results[name].outputs
                    shapes = [
                        tuple(substitute_symbols(s, values) for s in t.shape) for t in general
                    ]
                    assert shapes == [tensor.shape for tensor in result.outputs]
                    cost = [
                        substitute_symbols(value, values)
                        for value in symbolic.top.costs.get_node_cost(name)
                    ]
                    assert cost == list(numeric.top.costs.get_node_cost(name))
                    compared += 1
    assert compared > 300


def test_upsampling_adds_no_size_constraint():
    down = make_node("down", "Conv2D", "x", filters=1, kernel_size=5, strides=2)
    up = make_node("up", "Conv2DTranspose", "down", filters=1, kernel_size=2, strides=2)
    assert {
        problem.node
        for problem in analyze_nodes(make_input("x", "H", "W", 1), down, up).list_problems()
    } == {"down"}


def test_skip_connection_selects_simpler_equal_size():
    diagram = haibal_gui.Diagram()
    image = diagram.add("Input", shape=["batch", "H", 3])
    restored = diagram.add("UpSampling1D", diagram.add("MaxPooling1D", image))
    joined, summed = (
        diagram.add(type_name, restored, image) for type_name in ("Concatenate", "Add")
    )
    shapes = haibal_gui.resolve(diagram)
    assert shapes[restored].outputs == [("batch", "2 * (H // 2)", 3)]
    assert shapes[joined].outputs == [("batch", "H", 6)]
    assert shapes[summed].outputs == [("batch", "H", 3)]
