"""Models that the installed Keras saves compute the same outputs here and in generated code."""

import json
import zipfile

import numpy as np
import pytest

import haibal_gui
from haibal_gui.codegen.scripts import generate_script
from haibal_gui.core.errors import DiagramError, FileError
from haibal_gui.io import diagram_files
from haibal_gui.io.importing import load_diagram
from haibal_gui.layers.augmentation import AUGMENTATION_ARGUMENTS
from haibal_gui.serialization.arrays import open_arrays
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.support import generated_scripts
from tests.support.diagrams import analyze_nodes, make_node
from tests.support.onnx_harness import run_exported_model

pytestmark = [pytest.mark.reference, pytest.mark.filterwarnings("ignore")]

RNG = np.random.default_rng(0)
SEQUENCE = RNG.normal(size=(2, 4, 6)).astype("float32")
PADDED_SEQUENCE = SEQUENCE * np.array([[0, 1, 0, 1], [1, 1, 1, 0]], "float32")[..., None]
IMAGE = RNG.integers(0, 256, (2, 9, 7, 3)).astype("uint8")
EXTENSIONS = pytest.mark.parametrize("extension", [".keras", ".h5"])


@pytest.fixture(scope="module")
def keras():
    return pytest.importorskip("keras")


def build_model(keras, apply_layers, array):
    x = keras.Input(array.shape[1:], dtype=array.dtype.name, name="x")
    model = keras.Model(x, apply_layers(x))
    rng = np.random.default_rng(1)
    for weight in model.weights:
        weight.assign(rng.normal(0, 0.4, weight.shape))
    return model


def import_model(model, model_path):
    model.save(model_path)
    return load_diagram(model_path)


def assert_matches_keras(keras, diagram, model, array, **options):
    expected = keras.tree.flatten(model(array, training=False))
    result = haibal_gui.run(diagram, {"x": array}, **options)
    generated_scripts.assert_close(result.outputs.values(), expected)
    return expected


def check_import(keras, apply_layers, array, model_path, targets=()):
    """Compare a run, and the code for `targets`, with Keras. Return the imported diagram."""
    model = build_model(keras, apply_layers, array)
    diagram = import_model(model, model_path)
    expected = assert_matches_keras(keras, diagram, model, array)
    for target in targets:
        generated = generated_scripts.build_generated_model(
            analyze_diagram(diagram), target, model_path.parent
        )
        generated_scripts.assert_close(
            generated_scripts.compute_outputs(generated, [array]), expected
        )
    return diagram


def get_errors(keras, apply_layers, array, directory):
    diagram = import_model(build_model(keras, apply_layers, array), directory / "model.keras")
    return {problem.node: problem.message for problem in analyze_diagram(diagram).list_errors()}


@pytest.mark.parametrize("structure", ["list", "dict"])
def test_dict_argument_of_nested_model_is_bound_by_key(keras, structure, tmp_path):
    def apply_layers(x):
        first, second = (keras.Input((4, 6), name=name) for name in ("z", "a"))
        output = keras.layers.Subtract()([first, second])
        if structure == "list":
            return keras.Model([first, second], output)({"z": x, "a": x * x})
        return keras.Model({"a": first, "z": second}, output)({"z": x, "a": x * x})

    check_import(keras, apply_layers, SEQUENCE, tmp_path / "model.keras")


def test_partly_frozen_layers_keep_their_weight_order_in_h5(keras, tmp_path):
    layers = keras.layers
    forward = layers.LSTM(3, return_sequences=True, trainable=False)
    backward = layers.LSTM(3, return_sequences=True, go_backwards=True)
    attention, normalization = layers.MultiHeadAttention(2, 3), layers.LayerNormalization()

    def apply_layers(x):
        x = normalization(layers.Bidirectional(forward, backward_layer=backward)(x))
        x = attention(x, x)
        attention.query_dense.trainable = normalization.gamma.trainable = False
        return x

    check_import(keras, apply_layers, SEQUENCE, tmp_path / "model.h5")


def test_dtype_of_operations_and_layers_is_applied(keras, tmp_path):
    def apply_layers(x):
        return [
            keras.ops.convert_to_tensor(x * 9, dtype="int32"),
            keras.ops.prod(x * 3, axis=1, dtype="int32"),
            keras.layers.Identity(dtype="int32")(x * 9),
            keras.layers.Flatten(dtype="int32")(x * 9),
            keras.layers.Identity(dtype="float16")(x * 999) - keras.ops.cast(x * 999, "float32"),
        ]

    check_import(keras, apply_layers, SEQUENCE, tmp_path / "model.keras")


@pytest.mark.parametrize("is_nested", [False, True])
def test_second_call_of_stateful_layer_is_an_error(keras, is_nested, tmp_path):
    x = keras.Input(batch_shape=(2, 4, 6))
    layer = keras.layers.GRU(6, stateful=True, return_sequences=True, name="gru")
    if is_nested:
        layer = keras.Sequential([keras.Input(batch_shape=(2, 4, 6)), layer], name="gru")
    diagram = import_model(keras.Model(x, layer(layer(x))), tmp_path / "model.keras")
    (problem,) = analyze_diagram(diagram).list_errors()
    assert problem.node == "gru_call2" and "stateful=true" in problem.message


def test_keras_code_for_shared_stateful_layer_is_rejected():
    params = {"units": 6, "stateful": True, "return_sequences": True}
    analysis = analyze_nodes(
        make_node("x", "Input", shape=[2, 4, 6]),
        make_node("first", "GRU", "x", **params),
        make_node("second", "GRU", "first", **params) | {"shares": "first"},
    )
    with pytest.raises(DiagramError, match="second: It has stateful=true"):
        generate_script(analysis, "keras")


def test_dtype_policies_survive_import_save_and_export(keras, tmp_path):
    layers, mixed = keras.layers, {"dtype": "mixed_float16"}

    def apply_layers(x):
        x = layers.TimeDistributed(layers.Dense(3, **mixed), name="steps", **mixed)(x)
        x = layers.Bidirectional(layers.GRU(2, **mixed), name="both", **mixed)(x)
        x = layers.Dense(3, name="hidden", dtype="mixed_bfloat16")(x)
        return layers.Softmax(name="probabilities")(x)

    def get_policies(model):
        return [
            [inner.dtype_policy.name for inner in layer._flatten_layers()] for layer in model.layers
        ]

    model = build_model(keras, apply_layers, SEQUENCE)
    diagram_files.write_diagram_file(
        import_model(model, tmp_path / "model.keras"), tmp_path / "model.haibal.json"
    )
    analysis = analyze_diagram(load_diagram(tmp_path / "model.haibal.json"))
    assert not analysis.list_problems()
    generated = generated_scripts.build_generated_model(analysis, "keras", tmp_path)
    assert get_policies(generated) == get_policies(model)
    np.testing.assert_array_equal(generated(SEQUENCE), model(SEQUENCE))


def test_flags_stored_as_integers_are_booleans(keras, tmp_path):
    layer = keras.layers.GRU(3, use_bias=0, return_sequences=1, name="gru")
    diagram = check_import(keras, layer, SEQUENCE, tmp_path / "model.keras")
    assert diagram.nodes["gru"].params["return_sequences"] is True


def test_augmentation_is_identity_and_stays_in_keras_code(keras, tmp_path):
    required = {"RandomPosterization": [4], "RandomTranslation": [0.1, 0.2], "RandomFlip": []}
    layer_classes = [getattr(keras.layers, name, None) for name in AUGMENTATION_ARGUMENTS]
    augmentations = [
        cls(
            *required.get(
                cls.__name__, [0.1] * (cls.__init__.__code__.co_varnames[1] != "value_range")
            )
        )
        for cls in filter(None, layer_classes)
    ]
    image = IMAGE.astype("float32")
    model = keras.Sequential([keras.Input(image.shape[1:], name="x"), *augmentations])
    diagram = import_model(model, tmp_path / "model.keras")
    np.testing.assert_array_equal(assert_matches_keras(keras, diagram, model, image)[0], image)
    generated = generated_scripts.build_generated_model(analyze_diagram(diagram), "keras", tmp_path)
    for actual, expected in zip(generated.layers[1:], augmentations, strict=True):
        assert json.dumps(actual.get_config()) == json.dumps(expected.get_config())


@EXTENSIONS
def test_augmentation_in_functional_model(keras, extension, tmp_path):
    def apply_layers(x):
        return keras.layers.Dense(2)(keras.layers.RandomFlip()(x))

    check_import(
        keras, apply_layers, IMAGE, tmp_path / f"model{extension}", generated_scripts.TARGETS
    )


def test_random_crop_of_keras_3_is_an_error(keras, tmp_path):
    errors = get_errors(keras, keras.layers.RandomCrop(4, 4, name="crop"), IMAGE, tmp_path)
    assert list(errors) == ["crop"] and "RandomCrop" in errors["crop"]


def test_integer_images_are_resized_and_cropped(keras, tmp_path):
    def apply_layers(x):
        resized = keras.layers.Resizing(13, 5)(x)
        return [resized, keras.layers.CenterCrop(4, 4)(x)]

    check_import(keras, apply_layers, IMAGE, tmp_path / "model.keras", generated_scripts.TARGETS)


def create_cells(keras):
    layers = keras.layers
    return [layers.LSTMCell(3), layers.GRUCell(2, use_bias=False), layers.SimpleRNNCell(3)]


@EXTENSIONS
@pytest.mark.parametrize("options", [{"go_backwards": True}, {"return_state": True}])
def test_stacked_cells_become_one_node_each(keras, extension, options, tmp_path):
    stack = keras.layers.RNN(create_cells(keras), return_sequences=True, name="stack", **options)
    diagram = check_import(
        keras, stack, SEQUENCE, tmp_path / f"model{extension}", generated_scripts.TARGETS
    )
    types = [node.type for node in diagram.get_graph("stack").list_in_file_order()]
    assert types[:4] == ["Input", "LSTM", "GRU", "SimpleRNN"]


def test_stacked_cells_use_masks_states_and_weights_files(keras, tmp_path):
    def apply_layers(x):
        stack = keras.layers.RNN(create_cells(keras), return_state=True)
        _, *states = stack(keras.layers.Masking()(x))
        return keras.layers.RNN(create_cells(keras))(x, initial_state=states)

    model = build_model(keras, apply_layers, PADDED_SEQUENCE)
    diagram = import_model(model, tmp_path / "model.keras")
    assert_matches_keras(keras, diagram, model, PADDED_SEQUENCE)
    weights_path = tmp_path / "model.weights.h5"
    model.save_weights(weights_path)
    assert_matches_keras(keras, diagram, model, PADDED_SEQUENCE, weights=weights_path)


def test_masked_backward_stack_is_an_error(keras, tmp_path):
    stack = keras.layers.RNN(create_cells(keras), go_backwards=True, name="stack")
    errors = get_errors(keras, lambda x: stack(keras.layers.Masking()(x)), SEQUENCE, tmp_path)
    assert list(errors) == ["stack"] and "go_backwards=true" in errors["stack"]


@EXTENSIONS
def test_lora_update_is_merged(keras, extension, tmp_path):
    layers = keras.layers

    def apply_layers(x):
        x = layers.Embedding(5, 4, lora_rank=2)(x)
        x = layers.Conv1D(3, 2, lora_rank=2, lora_alpha=6)(x)
        x = layers.EinsumDense("abc,cde->abde", (None, 2, 3), lora_rank=2)(x)
        return layers.TimeDistributed(layers.Dense(3, lora_rank=2, lora_alpha=1))(x)

    check_import(keras, apply_layers, np.array([[1, 4, 0]], "int32"), tmp_path / f"m{extension}")


@pytest.fixture
def sharded_model(keras, tmp_path):
    inner = keras.Sequential([keras.Input((4, 6)), *[keras.layers.Dense(6) for _ in range(2)]])
    model = build_model(keras, lambda x: keras.layers.GRU(2)(inner(x)), SEQUENCE)
    model.save_weights(tmp_path / "model.weights.json", max_shard_size=150 / 2**30)
    return model


def test_sharded_weights_replace_the_checkpoint(keras, sharded_model, tmp_path):
    trained_weights = sharded_model.get_weights()
    sharded_model.set_weights(list(map(np.zeros_like, trained_weights)))
    diagram = import_model(sharded_model, tmp_path / "model.keras")
    sharded_model.set_weights(trained_weights)
    index_path = tmp_path / "model.weights.json"
    assert len(open_arrays(index_path).sources) > 3
    assert_matches_keras(keras, diagram, sharded_model, SEQUENCE, weights=index_path)


def test_archive_with_sharded_weights(keras, sharded_model, tmp_path):
    with zipfile.ZipFile(tmp_path / "model.keras", "w") as archive:
        archive.writestr("config.json", sharded_model.to_json())
        for path in tmp_path.glob("*.weights.*"):
            archive.write(path, path.name)
    assert_matches_keras(keras, load_diagram(tmp_path / "model.keras"), sharded_model, SEQUENCE)


def test_error_names_missing_shard(sharded_model, tmp_path):
    (tmp_path / "model_00001.weights.h5").unlink()
    with pytest.raises(FileError, match="needs the shard 'model_00001"):
        open_arrays(tmp_path / "model.weights.json")


def test_reshape_can_merge_and_split_the_batch_axis(keras, tmp_path):
    def apply_layers(x):
        rows = keras.layers.Dense(3)(keras.ops.reshape(x, (-1, 6)))
        return keras.ops.reshape(keras.ops.reshape(rows, (-1, 4, 3)), (-1, 12))

    diagram = check_import(
        keras, apply_layers, SEQUENCE, tmp_path / "model.keras", generated_scripts.TARGETS
    )
    results = analyze_diagram(diagram).top.results
    reshapes = [node for node in diagram.get_graph().list_in_file_order() if "Reshape" in node.type]
    assert [(node.type, str(results[node.name].outputs[0])) for node in reshapes] == [
        ("ReshapeTensor", "[4 * batch, 6]"),
        ("ReshapeTensor", "[batch, 4, 3]"),
        ("Reshape", "[batch, 12]"),
    ]


@pytest.mark.parametrize("target", generated_scripts.TARGETS)
def test_reshape_tensor_takes_size_expressions(target, tmp_path):
    analysis = analyze_nodes(
        make_node("x", "Input", shape=["batch", "T", 6]),
        make_node("reshape", "ReshapeTensor", "x", shape=["2 * batch", "T", 3]),
    )
    expected = [SEQUENCE.reshape(4, 4, 3)]
    generated_scripts.assert_close(
        run_exported_model(analysis, {"x": SEQUENCE}, tmp_path / "model.onnx"), expected
    )
    generated = generated_scripts.build_generated_model(analysis, target, tmp_path)
    generated_scripts.assert_close(
        generated_scripts.compute_outputs(generated, [SEQUENCE]), expected
    )


def test_preprocessing_inside_time_distributed(keras, tmp_path):
    def apply_layers(x):
        x = keras.layers.TimeDistributed(keras.layers.RandomFlip())(x)
        return keras.layers.TimeDistributed(keras.layers.Resizing(4, 5, "bicubic"))(x)

    video = IMAGE[None].astype("float32") / 255
    check_import(keras, apply_layers, video, tmp_path / "model.keras", generated_scripts.TARGETS)
