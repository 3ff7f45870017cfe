"""Serialization formats of older Keras versions, and unsupported options, in minimal JSON."""

import json

import pytest

from haibal_gui.core import limits
from haibal_gui.core.errors import FileError
from haibal_gui.importers.keras.importer import import_model
from haibal_gui.weights.file_analysis import analyze_diagram


def make_layer_json(class_name, name, inbound=(), **config):
    config = {"name": name, **config}
    return {"class_name": class_name, "name": name, "config": config, "inbound_nodes": [*inbound]}


def make_inbound_node(source, call=0, **kwargs):
    return [[source, call, 0, kwargs]]


def make_model_json(*layers, shape=(None, 4, 6), name="model", inbound=(), last_call=0):
    config = {
        "layers": [make_layer_json("InputLayer", "x", batch_input_shape=list(shape)), *layers],
        "input_layers": [["x", 0, 0]],
        "output_layers": [[layers[-1]["name"], last_call, 0]],
    }
    return make_layer_json("Model", name, inbound, **config) | {"keras_version": "2.2.4"}


def analyze_json(data):
    return analyze_diagram(import_model(json.loads(json.dumps(data)), "m.json"))


def get_output_shape(data):
    analysis = analyze_json(data)
    assert not analysis.list_errors()
    return str(analysis.top.results["output"].outputs[0])


def test_sequential_config_as_list_is_imported():
    layers = [
        make_layer_json("GRU", "gru", units=3, batch_input_shape=[None, None, 2], implementation=0),
        make_layer_json("Dense", "dense", units=1),
    ]
    analysis = analyze_json({"class_name": "Sequential", "config": layers})
    assert analysis.diagram.nodes["gru_input"].params == {"shape": ["batch", "T", 2]}
    # Without reset_after there is one bias, not two.
    assert analysis.top.results["gru"].parameters == 2 * 9 + 3 * 9 + 9


def test_unbuilt_sequential_requires_input_shape():
    data = {
        "class_name": "Sequential",
        "config": {"layers": [make_layer_json("Dense", "d", units=1)]},
    }
    assert [problem.path for problem in analyze_json(data).list_errors()] == [("d_input",)]


@pytest.mark.parametrize(("first_call", "shape"), [(0, None), (1, [None, 4, 6])])
def test_nested_sequential_counts_calls_from_one_if_it_has_an_input(first_call, shape):
    inside = [make_layer_json("Dense", "d", units=6, batch_input_shape=shape)]
    tower = make_layer_json(
        "Sequential",
        "tower",
        [make_inbound_node("x"), make_inbound_node("tower", first_call)],
        layers=inside,
    )
    analysis = analyze_json(make_model_json(tower, last_call=first_call + 1))
    assert not analysis.list_errors()
    assert analysis.diagram.nodes["output"].get_sources() == ["tower_call2"]
    assert analysis.diagram.get_graph("tower").nodes["d_input"].params == {"shape": ["batch", 4, 6]}


@pytest.mark.parametrize(
    ("shape", "expected_shape"),
    [
        ([None, None, None, 3], ["batch", "H", "W", 3]),
        ([8, 3, None, None], [8, 3, "H", "W"]),
        ([None, None], ["batch", "T"]),
    ],
)
def test_unknown_sizes_get_symbols_by_axis(shape, expected_shape):
    data = make_model_json(
        make_layer_json("Identity", "same", [make_inbound_node("x")]), shape=shape
    )
    assert analyze_json(data).diagram.nodes["x"].params["shape"] == expected_shape


def test_tensorflow_2_0_operation_constants_are_bound_by_position():
    def operation(name, op, source, constants, **attr):
        node_def = {"op": op, "attr": {"T": {"type": "DT_FLOAT"}, **attr}}
        return make_layer_json(
            "TensorFlowOpLayer",
            name,
            [make_inbound_node(source)],
            node_def=node_def,
            constants=constants,
        )

    data = make_model_json(
        operation("minus", "Sub", "x", {"0": 1.0}),
        operation("mean", "Mean", "minus", {"1": 1}, keep_dims={"b": True}),
    )
    assert get_output_shape(data) == "[batch, 1, 6]"
    params = analyze_json(data).diagram.nodes["minus"].params
    assert params == {"operation": "subtract", "constant": 1.0, "constant_first": True}


def make_tf_operation(function, **kwargs):
    return make_model_json(
        make_layer_json("TFOpLambda", "op", [["x", 0, 0, kwargs]], function=function)
    )


def test_slices_and_splits_of_tensorflow():
    key = [{"class_name": "__ellipsis__"}, {"start": 1, "stop": None, "step": 2}, None]
    spec = {"class_name": "__tuple__", "items": key}
    assert (
        get_output_shape(make_tf_operation("__operators__.getitem", slice_spec=spec))
        == "[batch, 4, 3, 1]"
    )
    assert (
        get_output_shape(make_tf_operation("split", num_or_size_splits=[1, 5], axis=2))
        == "[batch, 4, 1]"
    )


@pytest.mark.parametrize(
    "data",
    [
        make_tf_operation("math.cumsum", axis=1, reverse=True),
        make_tf_operation("math.cumprod", axis=1),
        make_tf_operation("math.reduce_sum", axis=["x", 0, 0]),
        make_tf_operation("nn.silu", beta=2.0),
        make_model_json(
            make_layer_json("Lambda", "op", [make_inbound_node("x")], function=["code", None, None])
        ),
        make_model_json(
            make_layer_json("PositionEmbedding", "op", [make_inbound_node("x")], max_length=4)
        ),
        make_model_json(
            make_layer_json("LayerNormalization", "op", [make_inbound_node("x")], epsilon=1e-6)
        ),
        make_model_json(
            make_layer_json(
                "MultiHeadAttention", "op", [make_inbound_node("x")], num_heads=2, embed_dim=6
            )
        ),
        make_model_json(
            make_layer_json("Dense", "op", [make_inbound_node("x")], units=2)
            | {"module": "keras_hub.layers"}
        ),
        make_model_json(
            make_layer_json(
                "TimeDistributed",
                "op",
                [make_inbound_node("x")],
                layer=make_layer_json("Lambda", "inner"),
            )
        ),
    ],
)
def test_unsupported_layer_becomes_placeholder_without_shapes(data):
    analysis = analyze_json(data)
    assert analysis.diagram.nodes["op"].type == "Placeholder"
    assert [problem.path for problem in analysis.list_errors()] == [("op",)]


@pytest.mark.parametrize(
    ("node", "expected_text"),
    [
        (
            make_layer_json("LSTM", "op", [make_inbound_node("x")], units=2, time_major=True),
            "time_major",
        ),
        (
            make_layer_json("LSTM", "op", [make_inbound_node("x", mask=["x", 0, 0])], units=2),
            "mask",
        ),
        (
            make_layer_json("Dropout", "op", [make_inbound_node("x", training=True)], rate=0.5),
            "training",
        ),
        (
            make_layer_json("Dense", "op", [make_inbound_node("x")], units=2, dtype_policy="half"),
            "dtype_policy",
        ),
        (
            make_layer_json(
                "Dense", "op", [make_inbound_node("x")], units=2, dtype="int8_from_float32"
            ),
            "dtype",
        ),
        (
            make_layer_json("Dense", "op", [make_inbound_node("x")], units=2, activation="my_own"),
            "my_own",
        ),
        (make_layer_json("Dense", "op", [make_inbound_node("gone")], units=2), "gone"),
    ],
)
def test_unsupported_option_is_reported_on_its_node(node, expected_text):
    (problem,) = analyze_json(make_model_json(node)).list_errors()
    assert problem.path == ("op",)
    assert expected_text in problem.diagnostic.message


def test_explicit_mask_without_implicit_mask_is_reported():
    data = make_model_json(
        make_layer_json(
            "Embedding",
            "words",
            [make_inbound_node("x")],
            input_dim=9,
            output_dim=2,
            mask_zero=True,
        ),
        make_layer_json("TFOpLambda", "real", [["x", 0, 0, {"y": 0}]], function="math.not_equal"),
        make_layer_json(
            "LSTM",
            "kept",
            [make_inbound_node("words", mask=["real", 0, 0])],
            units=2,
            return_sequences=True,
        ),
        make_layer_json("Conv1D", "conv", [make_inbound_node("kept")], filters=2, kernel_size=1),
        make_layer_json("LSTM", "lost", [make_inbound_node("conv", mask=["real", 0, 0])], units=2),
        shape=(None, 5),
    )
    assert [problem.path for problem in analyze_json(data).list_errors()] == [("lost",)]


def test_layer_shared_between_two_nested_models_is_a_problem():
    dense = make_layer_json("Dense", "d", [make_inbound_node("x")], units=6) | {
        "shared_object_id": 7
    }
    first, second = (
        make_model_json(dense, name="first", inbound=[make_inbound_node("x")]),
        make_model_json(dense, name="second", inbound=[make_inbound_node("first", 1)]),
    )
    (problem,) = analyze_json(make_model_json(first, second, last_call=1)).list_errors()
    assert problem.path == ("second", "d")
    assert "weights_shared_with" in problem.diagnostic.message


def test_too_many_calls_are_rejected(monkeypatch):
    monkeypatch.setattr(limits, "MAX_NODE_COUNT", 10)
    with pytest.raises(FileError, match="limit of 10"):
        analyze_json(
            make_model_json(make_layer_json("Dense", "d", [make_inbound_node("x")] * 10, units=1))
        )


@pytest.mark.parametrize(
    ("function", "arguments", "layer_type", "params"),
    [
        ("math.cumsum", {}, "CumSum", {"axis": 0}),
        ("transpose", {"perm": [1, 0, 2]}, "Transpose", {"axes": [1, 0, 2]}),
        ("math.argmax", {"axis": 1}, "ArgMax", {"axis": 1}),
        ("math.top_k", {"k": 2, "sorted": True}, "TopK", {"k": 2, "dtype": "int32"}),
        ("tile", {"multiples": [1, 2, 1]}, "Tile", {"repeats": [1, 2, 1]}),
        ("one_hot", {"depth": 5}, "OneHot", {"num_classes": 5}),
        ("compat.v1.gather", {"indices": [1, 0], "axis": 1}, "Gather", {"axis": 1}),
        (
            "compat.v1.pad",
            {"paddings": [[0, 0], [1, 1], [0, 0]], "mode": "REFLECT"},
            "Pad",
            {"padding": [[0, 0], [1, 1], [0, 0]], "mode": "reflect"},
        ),
    ],
)
def test_tensorflow_operation_becomes_an_operator(function, arguments, layer_type, params):
    analysis = analyze_json(make_tf_operation(function, **arguments))
    node = analysis.diagram.nodes["op"]
    assert (node.type, node.params) == (layer_type, params)
    assert not analysis.list_errors()
