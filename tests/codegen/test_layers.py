"""Every layer's generated code computes what Keras does, or numpy where Keras has no such layer."""

import numpy as np
import pytest

from haibal_gui.codegen.scripts import generate_script
from haibal_gui.core.layer.base import Layer
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.layers.bases import ACTIVATIONS
from haibal_gui.layers.ops import elementwise
from haibal_gui.runtime.inference.runner import Probe, run_inference
from tests.backends.onnx.test_layers import OPTION_CASES, SCORES, SEQUENCES
from tests.support.diagrams import analyze_nodes, make_node
from tests.support.generated_scripts import (
    TARGETS,
    assert_close,
    assert_passes_ruff,
    build_generated_model,
    compute_outputs,
)
from tests.support.layer_cases import (
    CASES,
    CHANNELS_FIRST,
    CONV,
    CROSS_ATTENTION_INPUTS,
    HEADS,
    IMG,
    SELF_ATTENTION_INPUTS,
    SEQ,
    SINGLE_HEAD_INPUTS,
    VEC,
    VOL,
    create_layer_spec,
)
from tests.support.onnx_harness import LayerHarness, build_define_weights
from tests.support.transformer_cases import ATTENTION_OPTION_CASES

NO_CODE = ("Input", "Output", "DefineWeights", "Note", "Frame", "Placeholder", "OnnxOp")
NEED_FIXED_SIZES = ("ConvLSTM", "'mean': [")  # Keras export rejects symbolic sizes here.
SQUARE = {"num_heads": 2, "key_dim": 2}  # What nn.MultiheadAttention can hold.
ALL_MASKED = ("query", "value", "key")

# fmt: off
CODEGEN_CASES = [
    *[("Activation", {"activation": name}, SEQ, ()) for name in ACTIVATIONS],
    *[("Conv1D", {**CONV, "activation": name}, SEQ, ()) for name in ("softmax", "glu")],
    *[("Arithmetic", {"operation": name, "constant": constant, "constant_first": True}, SEQ, ())
      for name in (*elementwise.NUMERIC_OPERATIONS, *elementwise.COMPARISON_OPERATIONS,
          *elementwise.LOGICAL_OPERATIONS)
      for constant in (2, [3, 1, 2, 1.5])],
    *[("Math", {"function": name}, SEQ, ())
      for name in LAYER_REGISTRY["Math"].params["function"].choices],
    *[("Reduce", {"operation": name, "axis": [1, 2]}, SEQ, ())
      for name in LAYER_REGISTRY["Reduce"].params["operation"].choices],
    *[("MultiHeadAttention", {**SQUARE, **more}, ports, masked)
      for more in ({}, SCORES, {"use_causal_mask": True}, {"dropout": 0.1, "sliding_window": 2})
      for ports, masked in ((SELF_ATTENTION_INPUTS, ()), (CROSS_ATTENTION_INPUTS, ALL_MASKED))],
    ("MultiHeadAttention", SQUARE, {**SELF_ATTENTION_INPUTS, "attention_mask": [2, 2, 7, 7]},
        ("value",)),
    ("MultiHeadAttention", SQUARE, {"query": IMG, "value": IMG}, ()),
    ("MultiHeadAttention", SQUARE, {"query": [2, 4], "value": [2, 4]}, ()),
    ("MultiHeadAttention", {**HEADS, "value_dim": 5}, CROSS_ATTENTION_INPUTS, ()),
    ("Attention", {"use_causal_mask": True}, {**SINGLE_HEAD_INPUTS, "attention_mask": [2, 3, 7]},
        ("value",)),
    ("Attention", {"use_scale": True}, SELF_ATTENTION_INPUTS, ("query",)),
    *[(layer_type, SEQUENCES, {"input": SEQ, "initial_state": [[2, 3]]}, ())
      for layer_type in ("SimpleRNN", "GRU")],
    ("SimpleRNN", {"units": 3, "activation": "relu", "dropout": 0.2}, SEQ, ()),
    ("LSTM", {"units": 3, "recurrent_activation": "hard_sigmoid_keras2"}, SEQ, ()),
    ("Bidirectional", {"layer": create_layer_spec("GRU", **SEQUENCES), "merge_mode": "sum"}, SEQ,
        ()),
    ("Bidirectional", {"layer": create_layer_spec("GRU", units=3, reset_after=False)}, SEQ, ()),
    ("Bidirectional", {"layer": create_layer_spec("ConvLSTM1D", **CONV)}, IMG, ()),
    ("ConvLSTM1D", {**CONV, "padding": 2}, IMG, ()),
    *[("TimeDistributed", {"layer": inner}, IMG, masked) for inner, masked in (
        (create_layer_spec("Dense", units=3, activation="softmax"), ()),
        (create_layer_spec("GRU", units=3), ("input",)),
        (create_layer_spec("Flatten"), ()),
        (create_layer_spec("BatchNormalization"), ()),
        (create_layer_spec("MaxPooling1D", pool_size=3, strides=2, padding=1), ()),
        (create_layer_spec("Reduce", operation="sum", axis=1), ()),
    )],
    ("Conv2D", {**CONV, "padding": 1}, IMG, ()),
    ("Conv2D", {"filters": 3, "kernel_size": 4, "padding": "same", **CHANNELS_FIRST}, IMG, ()),
    ("Conv2DTranspose", {**CONV, "strides": 2, "padding": 1, "activation": "relu"}, IMG, ()),
    ("MaxPooling2D", {"pool_size": 3, "strides": 1, "padding": 1}, IMG, ()),
    ("AveragePooling2D", {"pool_size": 3, "strides": 1, "padding": "same"}, IMG, ()),
    ("AveragePooling3D", {"pool_size": 3, "strides": 1, "padding": 1}, VOL, ()),
    ("BatchNormalization", {"scale": False, "axis": 2}, IMG, ()),
    ("BatchNormalization", {}, SEQ, ("input",)),
    ("LayerNormalization", {"rms_scaling": True}, SEQ, ()),
    ("LayerNormalization", {"center": False}, VEC, ()),
    ("GroupNormalization", {"groups": 2, "scale": False}, SEQ, ()),
    ("PReLU", {}, IMG, ()),
    ("PReLU", {}, VEC, ()),
    ("Softmax", {"axis": [1, 2]}, SEQ, ()),
    *[("Softmax", {"axis": axis}, SEQ, ("input",)) for axis in (1, -1)],
    ("ReLU", {"max_value": 6}, SEQ, ()),
    ("Masking", {"mask_value": 1}, SEQ, ()),
    ("ClassToken", {}, SEQ, ("input",)),
    ("Dropout", {"rate": 0.5, "noise_shape": [None, 1, None]}, SEQ, ()),
    ("Slice", {"index": ":, 5:1:-2, -1"}, SEQ, ()),
    ("Reshape", {"target_shape": [4, 7]}, SEQ, ()),
]
# fmt: on
ALL_CASES = [
    *[
        (c.type, c.params, c.inputs, ())
        for c in CASES
        if not c.expected_error and c.type not in NO_CODE
    ],
    *OPTION_CASES,
    *CODEGEN_CASES,
    *ATTENTION_OPTION_CASES,
]


def create_harness(layer_type, params, inputs, masked):
    ports = (
        inputs
        if isinstance(inputs, dict)
        else {next(iter(LAYER_REGISTRY[layer_type].ports)): inputs}
    )
    return LayerHarness(layer_type, params, ports, masked)


def build_all_outputs_diagram(harness, symbolic=False, pooled=False):
    """Return the harness's diagram with an Output per layer output, and its input arrays."""
    base = (
        harness.build_symbolic_analysis() if symbolic else harness.build_analysis()
    ).diagram.nodes
    arrays = dict(harness.arrays) or {"unused": np.ones((2, 1), "float32")}
    nodes = [
        make_node(
            name,
            "Input",
            dtype=x.dtype.name,
            shape=base[name].params["shape"] if name in base else [2, 1],
        )
        for name, x in arrays.items()
    ]
    nodes += [make_node(f"masked_{name}", "Masking", name) for name in harness.masked]
    wires = {port: [wire.node for wire in wires] for port, wires in base["layer"].inputs.items()}
    for name, x in arrays.items() if pooled else ():
        # This changes no value, but leaves PyTorch code with the channels first.
        if 2 < x.ndim < 6 and x.dtype == "float32" and name not in harness.masked:
            nodes.append(make_node(f"pooled_{name}", f"MaxPooling{x.ndim - 2}D", name, pool_size=1))
            wires = {p: [f"pooled_{n}" if n == name else n for n in wires[p]] for p in wires}
    nodes.append({"name": "layer", "type": harness.kind, "params": harness.params, "inputs": wires})
    for name in harness.result.config.outputs:
        wire = {"node": "layer", "output": name}
        nodes.append({"name": f"the {name}", "type": "Output", "inputs": {"input": wire}})
    return analyze_nodes(
        *nodes, *[build_define_weights("layer", **harness.weights)] * bool(harness.weights)
    ), arrays


def test_every_layer_has_pytorch_code_and_a_case():
    computing = set(LAYER_REGISTRY) - set(NO_CODE)
    assert not [name for name in computing if LAYER_REGISTRY[name].to_torch is Layer.to_torch]
    assert computing == {layer_type for layer_type, *_ in ALL_CASES}


def test_every_layers_code_passes_ruff(tmp_path):
    for index, case in enumerate(ALL_CASES):
        analysis, _ = build_all_outputs_diagram(create_harness(*case))
        for target in TARGETS:
            text = generate_script(analysis, target).text
            (tmp_path / f"{case[0].lower()}_{index}_{target}.py").write_bytes(text.encode())
    assert_passes_ruff(tmp_path)


@pytest.mark.reference
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "case", ALL_CASES, ids=lambda case: "-".join([case[0], *case[1], *case[3]])
)
def test_keras_pytorch_and_onnx_runtime_agree(case, tmp_path):
    """Keras is the reference, with static and with symbolic sizes."""
    harness = create_harness(*case)
    fixed, arrays = build_all_outputs_diagram(harness)
    reference = build_generated_model(fixed, "keras", tmp_path)
    expected = compute_outputs(reference, arrays.values())
    # Later layers are built on the shapes that Keras infers.
    for inferred, array in zip(reference.outputs, expected, strict=True):
        assert all(a in (None, b) for a, b in zip(inferred.shape, array.shape, strict=True))
    probes = [Probe("layer", name) for name in harness.result.config.outputs]
    assert_close(run_inference(fixed, arrays, probes=probes).probed.values(), expected)
    symbolic, _ = build_all_outputs_diagram(harness, symbolic=True)
    pooled, _ = build_all_outputs_diagram(harness, pooled=True)
    for analysis, target in (
        *[(x, "pytorch") for x in (fixed, symbolic, pooled)],
        (symbolic, "keras"),
    ):
        if target == "keras" and any(word in str(case[:2]) for word in NEED_FIXED_SIZES):
            continue
        model = build_generated_model(analysis, target, tmp_path)
        assert_close(compute_outputs(model, arrays.values()), expected)
