"""A model that is saved from generated Keras code reopens, and computes what Keras does."""

import re

import numpy as np
import pytest

from haibal_gui.core.resources import RESOURCES
from haibal_gui.importers.keras.containers import open_archive
from haibal_gui.runtime.inference.runner import run_inference
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.codegen.test_layers import (
    ALL_CASES,
    NEED_FIXED_SIZES,
    build_all_outputs_diagram,
    create_harness,
)
from tests.support.codegen_models import (
    build_decoder_model,
    build_language_model,
    build_masked_subnet_model,
    build_size_model,
    generate_random_array,
)
from tests.support.generated_scripts import assert_close, build_generated_model, compute_outputs
from tests.support.layer_cases import IMG, create_layer_spec


def assert_reopens(analysis, arrays, directory):
    assert_saved_model_matches(
        build_generated_model(analysis, "keras", directory), arrays, directory
    )


def assert_saved_model_matches(model, arrays, directory):
    model.save(directory / "model.keras")
    diagram = open_archive(directory / "model.keras")
    assert not [node.params for _, node in diagram.iter_all_nodes() if node.type == "Placeholder"]
    reopened = analyze_diagram(diagram)
    assert not [str(problem) for problem in reopened.list_errors()]
    feeds = {tensor.name: array for tensor, array in zip(model.inputs, arrays, strict=True)}
    assert_close(
        run_inference(reopened, feeds, checkpoint=directory / "model.keras").outputs.values(),
        compute_outputs(model, arrays),
    )


def test_every_helper_is_registered_in_our_package():
    for path in (RESOURCES / "code").glob("keras_*.py"):
        assert set(re.findall(r"register_keras_serializable\((.*)\)", path.read_text("utf-8"))) <= {
            '"haibal"'
        }


# One case for each set of parameter names is enough, except where a value selects a helper.
_HELPER_VALUES = re.compile(
    r"_pytorch|_keras2|gelu_tanh|glu|edge|wrap|logical|'type': '(?:Reduce|MaxPooling1D)'"
)
REOPENED_CASES = list(
    {(c[0], *c[1], *c[3], *_HELPER_VALUES.findall(str(c[1]))): c for c in ALL_CASES}.values()
)


@pytest.mark.reference
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "case", REOPENED_CASES, ids=lambda case: "-".join([case[0], *case[1], *case[3]])
)
def test_layer_case_reopens(case, tmp_path):
    harness = create_harness(*case)
    # Keras saves no names for unknown sizes, so unknown first sizes all reopen as batch.
    has_one_batch_size = len({len(array) for array in harness.arrays.values()}) < 2
    needs_fixed_sizes = any(word in str(case[:2]) for word in NEED_FIXED_SIZES)
    analysis, arrays = build_all_outputs_diagram(
        harness, symbolic=has_one_batch_size and not needs_fixed_sizes
    )
    assert_reopens(analysis, list(arrays.values()), tmp_path)


@pytest.mark.reference
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "build_model",
    [build_decoder_model, build_language_model, build_masked_subnet_model, build_size_model],
)
def test_model_reopens(build_model, tmp_path):
    assert_reopens(*build_model(), tmp_path)


STEP_LAYERS = [
    create_layer_spec("Math", function="abs"),
    create_layer_spec("Slice", index=":, 1:"),
    create_layer_spec("ExpandDims", axis=1),
    create_layer_spec("Cast", dtype="int32"),
    create_layer_spec("Arithmetic", operation="add", constant=2),
    create_layer_spec("AdaptiveAveragePooling1D", output_size=2),
    create_layer_spec("MaxPooling1D", pool_size=3, strides=2, padding=1, ceil_mode=True),
    create_layer_spec("AveragePooling1D", pool_size=3, strides=2, padding=1),
    create_layer_spec("TimeDistributed", layer=create_layer_spec("Math", function="abs")),
]


@pytest.mark.reference
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("layer", STEP_LAYERS, ids=lambda layer: layer["type"])
def test_time_distributed_layer_reopens(layer, tmp_path):
    harness = create_harness("TimeDistributed", {"layer": layer}, IMG, ())
    analysis, arrays = build_all_outputs_diagram(harness, symbolic=False)
    assert_reopens(analysis, list(arrays.values()), tmp_path)


@pytest.mark.reference
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("axis", [1, -2])
def test_split_on_an_unknown_axis_reopens(axis, tmp_path):
    keras = pytest.importorskip("keras")
    x = keras.Input((None, 4), name="x")
    model = keras.Model(x, keras.ops.split(x, [1, 3], axis))
    assert_saved_model_matches(model, [generate_random_array(2, 7, 4)], tmp_path)


@pytest.mark.reference
@pytest.mark.filterwarnings("ignore")
def test_time_distributed_operation_along_the_batch_axis_is_a_placeholder(tmp_path):
    keras = pytest.importorskip("keras")
    step, x = keras.Input((4,)), keras.Input((3, 4))
    wrapper = keras.layers.TimeDistributed(keras.Model(step, keras.ops.cumsum(step, 0)))
    keras.Model(x, wrapper(x)).save(tmp_path / "model.keras")
    diagram = open_archive(tmp_path / "model.keras")
    assert "Placeholder" in [node.type for _, node in diagram.iter_all_nodes()]


KERAS_EXPRESSIONS = [
    "ops.transpose(x, (1, 0, 2))",
    "ops.swapaxes(x, 0, -1) + ops.transpose(x)",
    "ops.moveaxis(x, 0, -1)",
    "ops.take(x, np.array([[2, 0]]), axis=1)",
    "ops.take_along_axis(x, ops.argmax(x, 1, keepdims=True), 1)",
    "ops.where(x > 0, x, -np.inf)",
    "ops.where(x > 0, np.arange(4.0), np.ones((3, 1)))",
    "ops.top_k(x, 2)[1]",
    "ops.one_hot(ops.argmin(x, -1), 5)",
    "ops.broadcast_to(x, (5, 2, 3, 4))",
    "ops.tile(x, [2])",
    "ops.stack([x, -x])",
    "ops.pad(x, [(0, 0), (1, 2), (0, 1)], 'reflect')",
    "ops.pad(x, [(1, 0), (1, 2), (0, 1)], constant_values=3)",
    "ops.flip(ops.roll(x, (1, -1), (1, 2)), 0)",
    "ops.cumsum(x, 1)",
    "ops.einsum('bid,bjd->ij', x, x)",
    "ops.triu(ops.clip(x, -1, 0.5), 1)",
    "x // 0.5 + x % 0.5",
]


@pytest.mark.reference
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("expression", KERAS_EXPRESSIONS)
def test_keras_operation_imports_as_an_operator(expression, tmp_path):
    keras = pytest.importorskip("keras")
    x = keras.Input(batch_shape=(2, 3, 4), name="x")
    model = keras.Model(x, eval(expression, {"x": x, "ops": keras.ops, "np": np}))
    assert_saved_model_matches(model, [generate_random_array(2, 3, 4)], tmp_path)
