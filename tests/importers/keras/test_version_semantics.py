"""Imported models compute what their own Keras did. Expected values are hand arithmetic."""

import numpy as np
import pytest

from haibal_gui.codegen.scripts import generate_script
from haibal_gui.core.errors import DiagramError
from haibal_gui.editing import node_edits, wiring
from haibal_gui.fixes import quick_fixes
from haibal_gui.importers.keras.importer import import_model
from haibal_gui.model.diagram import Transaction
from haibal_gui.model.nodes import Wire
from haibal_gui.runtime.inference.runner import run_inference
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.importers.keras.test_config_parser import (
    make_inbound_node,
    make_layer_json,
    make_model_json,
)
from tests.support import generated_scripts
from tests.support.diagrams import (
    analyze_nodes,
    apply_test_edit,
    get_output_shape,
    list_messages,
    make_input,
    make_node,
)

INT8 = "int8_from_float32"


def import_and_analyze(data, weights=None, **keras_info):
    diagram = import_model(data | keras_info, "m.json")
    with Transaction(diagram) as transaction:
        if weights:
            block = node_edits.add_node(
                transaction, "DefineWeights", {"name": "it", "weights": weights}
            )
            wiring.connect_to_node(transaction, Wire("it"), block)
    return analyze_diagram(diagram)


def compute_output(analysis, x):
    return next(iter(run_inference(analysis, {"x": np.array(x, "f4")}).outputs.values()))


@pytest.mark.parametrize("from_keras", [False, True])
def test_null_activation_is_linear(from_keras):
    params = {"units": 1, "activation": None, "recurrent_activation": None, "use_bias": False}
    weights = {"kernel": {"constant": 1}}
    if from_keras:
        analysis = import_and_analyze(
            make_model_json(
                make_layer_json("LSTM", "it", [make_inbound_node("x")], **params),
                shape=(None, 1, 1),
            ),
            weights,
        )
    else:
        block = make_node("define", "DefineWeights", "it", name="it", weights=weights)
        analysis = analyze_nodes(
            make_input("x", 1, 1), make_node("it", "LSTM", "x", **params), block
        )
    # Every gate is 2, so the memory is 2 * 2 and the output twice that.
    assert compute_output(analysis, [[[2]]]).tolist() == [[8]]


def import_averaging_attention(version):
    """Its scores are equal, so each output is the mean of the values that the query sees."""
    both = make_inbound_node("masking", value=["masking", 0, 0])
    data = make_model_json(
        make_layer_json("Masking", "masking", [make_inbound_node("x")], mask_value=0.0),
        make_layer_json("MultiHeadAttention", "it", [both], num_heads=1, key_dim=1, dropout=0.1),
        shape=(None, 3, 1),
    )
    weights = {f"{name}_kernel": {"constant": 1} for name in ("value", "output")}
    return import_and_analyze(
        data, weights | {"query_kernel": {"constant": 0}}, keras_version=version
    )


ATTENTION = pytest.mark.parametrize(
    ("version", "expected"), [("2.9.0", [2, 2, 2]), ("2.15.0", [3, 3, 2])]
)


@ATTENTION
def test_attention_masking_matches_keras_version(version, expected):
    actual = compute_output(import_averaging_attention(version), [[[2], [4], [0]]])
    np.testing.assert_allclose(actual.ravel(), expected, 1e-6)


@ATTENTION
@pytest.mark.reference
@pytest.mark.parametrize("target", generated_scripts.TARGETS)
def test_generated_attention_masking_matches_keras_version(version, expected, target, tmp_path):
    generated = generated_scripts.build_generated_model(
        import_averaging_attention(version), target, tmp_path
    )
    (actual,) = generated_scripts.compute_outputs(generated, [np.array([[[2], [4], [0]]], "f4")])
    np.testing.assert_allclose(actual.ravel(), expected, 1e-5)


def import_bilinear_upsampling(size=2, **keras_info):
    up = make_layer_json(
        "UpSampling2D", "up", [make_inbound_node("x")], size=[size, size], interpolation="bilinear"
    )
    return import_and_analyze(
        make_model_json(up, shape=(None, 1, 2, 1)), backend="tensorflow", **keras_info
    )


@pytest.mark.parametrize(
    ("version", "row"),
    [("2.2.4", [0, 2, 4, 4]), ("2.3.0-tf", [0, 1, 3, 4]), ("2.4.0", [0, 1, 3, 4])],
)
def test_bilinear_upsampling_matches_tensorflow_version(version, row):
    analysis = import_bilinear_upsampling(keras_version=version)
    assert list_messages(analysis) == []
    assert compute_output(analysis, [[[[0], [4]]]])[0, :, :, 0].tolist() == [row, row]


def test_unreproducible_result_is_an_error_until_ignored():
    options = {"filters": 1, "kernel_size": [3], "strides": [2], "padding": "same"}
    convolution = make_model_json(
        make_layer_json("Conv1D", "conv", [make_inbound_node("x")], **options)
    )
    for analysis, name, expected_text in [
        (import_bilinear_upsampling(3, keras_version="2.2.4"), "up", "half-pixel"),
        (import_bilinear_upsampling(keras_version="2.2.4-tf"), "up", "half-pixel"),
        (import_and_analyze(convolution, backend="theano"), "conv", "Theano aligns"),
    ]:
        (problem,) = analysis.list_problems()
        assert (problem.node, problem.severity) == (name, "error")
        with pytest.raises(DiagramError, match=expected_text):
            run_inference(analysis, seed=0)
        (ignore,) = quick_fixes.find_verified_fixes(analysis, problem)
        apply_test_edit(analysis, quick_fixes.apply_quick_fix, analysis, problem.path, ignore)
        assert list_messages(analysis) == []


def test_caution_parameter_is_a_warning_on_its_node_and_in_each_run():
    analysis = analyze_nodes(
        make_input("x", 2), make_node("relu", "ReLU", "x", caution="Check the slope.")
    )
    (problem,) = analysis.list_problems()
    assert (problem.node, problem.severity) == ("relu", "warning")
    assert any("Check the slope." in note for note in run_inference(analysis, seed=0).notes)
    assert "layers.ReLU(" in generate_script(analysis, "keras").text


@pytest.mark.parametrize(
    "first",
    [
        make_layer_json("Dropout", "a", [make_inbound_node("x", training=True)], rate=0.5),
        make_layer_json(
            "GRU", "a", [make_inbound_node("x", mask=["x", 0, 0])], units=6, return_sequences=True
        ),
        make_layer_json("Dense", "a", [make_inbound_node("x")], units=6, dtype=INT8),
        make_layer_json(
            "TimeDistributed",
            "a",
            [make_inbound_node("x")],
            layer=make_layer_json("Dense", "d", units=6, dtype=INT8),
        ),
        make_model_json(
            make_layer_json("Dense", "d", [make_inbound_node("x")], units=6),
            name="a",
            inbound=[make_inbound_node("x", training=True)],
        ),
    ],
)
def test_shape_neutral_unsupported_option_does_not_block_inference(first):
    analysis = import_and_analyze(
        make_model_json(first, make_layer_json("Dense", "last", [make_inbound_node("a")], units=2))
    )
    assert [problem.node for problem in analysis.list_errors()] == ["a"]
    assert get_output_shape(analysis, "last") == "[batch, 4, 2]"
