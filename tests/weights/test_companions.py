"""Arrays that belong to a layer and are not read are refused by name."""

import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from haibal_gui.core.errors import DiagramError, FileError
from haibal_gui.serialization.arrays import open_arrays
from haibal_gui.weights.store import WeightStore
from tests.support.diagrams import make_input, make_node
from tests.support.weight_models import (
    analyze_in_directory,
    analyze_layer_with_block,
    build_node_chain,
    read_weight,
    save_arrays,
)

DENSE = ((3,), "Dense", {"units": 2})
EMBEDDING = ((3,), "Embedding", {"input_dim": 5, "output_dim": 2})
LINEAR = {"weight": (2, 3), "bias": (2,)}
ROUTES = ["name", "shape", "rule", "block", "top level"]


def add_prefix(prefix, arrays):
    return {prefix + key: array for key, array in arrays.items()}


def load_weight(file, layer, arrays, route):
    """Save `arrays` as one PyTorch module, and read the layer's first weight through `route`."""
    prefix = {"name": "it.", "top level": ""}.get(route, "net.fc.")
    save_arrays(file, add_prefix(prefix, arrays))
    shape, layer_type, params = layer
    nodes = build_node_chain(shape, ("it", layer_type, params))
    if layer is EMBEDDING:
        nodes[0]["params"]["dtype"] = "int32"
    checkpoint = {"file": file.name}
    if route == "rule":
        checkpoint["matching"] = [{"layer": "it", "keys": prefix, "layout": "pytorch"}]
    if route in ("block", "top level"):
        block = {"file": file.name, "prefix": prefix, "layout": "pytorch"}
        nodes.append(make_node("define", "DefineWeights", "it", name="it", **block))
        checkpoint = None
    analysis = analyze_in_directory(file.parent, *nodes, checkpoint=checkpoint)
    return read_weight(analysis, "kernel" if layer is DENSE else "embeddings")


@pytest.fixture
def file(tmp_path):
    return tmp_path / "w.safetensors"


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("layer", "arrays", "expected_key"),
    [
        (DENSE, LINEAR | {"weight_scale": (1,)}, "weight_scale"),
        (DENSE, LINEAR | {"scale": (2,), "zero_point": (2,)}, "zero_point"),
        (DENSE, LINEAR | {"lora_A": (1, 3), "lora_B": (2, 1)}, "lora_A"),
        (DENSE, LINEAR | {"lora_A.default.weight": (1, 3)}, "lora_A.default.weight"),
        (DENSE, {"bias": (2,), "weight_g": (2, 1), "weight_v": (2, 3)}, "weight_v"),
        (DENSE, {"bias": (2,), "weight_orig": (2, 3), "weight_mask": (2, 3)}, "weight_orig"),
        (DENSE, {"parametrizations.weight.original": (2, 3)}, "weight.original"),
        (EMBEDDING, {"weight_orig": (5, 2), "weight_u": (5,), "weight_v": (2,)}, "weight_orig"),
        (EMBEDDING, {"weight_g": (5, 1), "weight_v": (5, 2)}, "weight_v"),
        (EMBEDDING, {"parametrizations.weight.original": (5, 2)}, "weight.original"),
        (EMBEDDING, {"weight": (5, 2), "weight_scale": (5,)}, "weight_scale"),
        (DENSE, LINEAR | {"weight": np.ones((2, 3), "int8")}, "weight has .* int8"),
        (DENSE, LINEAR | {"weight": np.ones((2, 3), "uint8")}, "weight has .* uint8"),
    ],
)
def test_known_companions_are_rejected_by_name(file, route, layer, arrays, expected_key):
    with pytest.raises(DiagramError, match=expected_key):
        load_weight(file, layer, arrays, route)


@pytest.mark.parametrize("route", ROUTES[:4])
@pytest.mark.parametrize("key", ["gain", "adapter.down.weight"])
def test_unknown_array_under_the_prefix_is_rejected(file, route, key):
    with pytest.raises(DiagramError, match=key):
        load_weight(file, DENSE, LINEAR | {key: (7,)}, route)


@pytest.mark.parametrize("route", ["name", "shape"])
def test_peft_adapter_beside_the_base_layer_is_rejected(file, route):
    arrays = add_prefix("base_layer.", LINEAR) | {"lora_A.default.weight": (1, 3)}
    with pytest.raises(DiagramError, match=r"lora_A\.default"):
        load_weight(file, DENSE, arrays, route)


@pytest.mark.parametrize("route", ROUTES)
def test_harmless_buffers_are_ignored(file, route):
    buffers = {"num_batches_tracked": (), "position_ids": (1, 4), "rotary.inv_freq": (2,)}
    buffers |= {"attn.bias": (1, 1, 4, 4), "masked_bias": ()}
    matrix = np.arange(6, dtype="float32").reshape(2, 3)
    actual = load_weight(file, DENSE, LINEAR | buffers | {"weight": matrix}, route)
    np.testing.assert_equal(actual, matrix.T)


def test_rule_does_not_drop_a_bias(file):
    with pytest.raises(DiagramError, match=r"net\.fc\.bias.*use_bias"):
        load_weight(file, ((3,), "Dense", {"units": 2, "use_bias": False}), LINEAR, "rule")


def test_reparametrized_layer_is_not_replaced_by_another_of_its_shape(file):
    save_arrays(file, {"it.weight_orig": (2, 3), "it.weight_mask": (2, 3), "other.weight": (2, 3)})
    analysis = analyze_in_directory(
        None, *build_node_chain((3,), ("it", "Dense", {"units": 2, "use_bias": False}))
    )
    with pytest.raises(DiagramError, match=r"it\.weight_orig"):
        WeightStore(analysis, file)


def test_single_source_with_a_scale_is_rejected(file):
    save_arrays(file, {"w": (3, 2), "w_scale": (1,), "v": (3, 2), "v_2": (1,)})
    analyses = [
        analyze_layer_with_block(
            file.parent, *DENSE, weights={"kernel": {"file": file.name, "key": key}}
        )
        for key in "wv"
    ]
    with pytest.raises(DiagramError, match="w_scale"):
        read_weight(analyses[0], "kernel")
    assert read_weight(analyses[1], "kernel").shape == (3, 2)


@pytest.mark.parametrize("outer_route", ["block", "checkpoint"])
@pytest.mark.parametrize("inner_route", ["block", "checkpoint"])
def test_arrays_of_a_nested_layer_do_not_block(file, outer_route, inner_route):
    arrays = save_arrays(file, add_prefix("fc.", LINEAR | {"norm.weight": (2,), "norm.bias": (2,)}))
    nodes = build_node_chain(
        (3,), ("fc", "Dense", {"units": 2}), ("norm", "LayerNormalization", {"epsilon": 1e-5})
    )
    for name, prefix, route in (("fc", "fc.", outer_route), ("norm", "fc.norm.", inner_route)):
        if route == "block":
            block = {"name": name, "file": file.name, "prefix": prefix, "layout": "pytorch"}
            nodes.append(make_node(f"{name}_weights", "DefineWeights", "norm", **block))
    checkpoint = file if "checkpoint" in (outer_route, inner_route) else None
    store = WeightStore(analyze_in_directory(file.parent, *nodes), checkpoint)
    np.testing.assert_equal(store.read_weight(("fc",), "kernel"), arrays["fc.weight"].T)
    np.testing.assert_equal(store.read_weight(("norm",), "gamma"), arrays["fc.norm.weight"])


def test_constant_may_be_stored_as_uint8(file):
    save_arrays(file, {"mask": np.array([0, 255], "uint8")})
    nodes = [make_input("x", 2), make_node("it", "Constant", shape=[2])]
    assert read_weight(analyze_in_directory(None, *nodes), "value", checkpoint=file).tolist() == [
        0,
        255,
    ]


def test_float8_weight_without_a_scale_is_rejected(file):
    save_file({"it.weight": np.ones((2, 3), ml_dtypes.float8_e4m3fn)}, file)
    analysis = analyze_in_directory(
        None, *build_node_chain((3,), ("it", "Dense", {"units": 2, "use_bias": False}))
    )
    with pytest.raises(DiagramError, match=r"it\.weight has the quantized dtype float8_e4m3fn"):
        WeightStore(analysis, file)


def test_array_of_a_rare_dtype_does_not_stop_the_file_from_loading(file):
    header = {
        "fnuz": {"dtype": "F8_E4M3FNUZ", "shape": [1], "data_offsets": [0, 1]},
        "packed": {"dtype": "F4", "shape": [2], "data_offsets": [1, 2]},
        "plain": {"dtype": "F32", "shape": [1], "data_offsets": [2, 6]},
    }
    text = json.dumps(header).encode()
    file.write_bytes(len(text).to_bytes(8, "little") + text + b"\x40\0" + np.float32(3).tobytes())
    arrays = open_arrays(file)
    assert [arrays.read_array(key).tolist() for key in ("fnuz", "plain")] == [[1], [3]]
    with pytest.raises(FileError, match="'packed' has the unknown dtype 'F4'"):
        arrays.read_array("packed")
