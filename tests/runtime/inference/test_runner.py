"""Inference on whole diagrams, checked against hand arithmetic."""

import math

import numpy as np
import pytest

from haibal_gui.core.errors import CancelledError, DiagramError, EditError
from haibal_gui.runtime.inference import runner, session
from haibal_gui.runtime.inference.runner import Probe, run_inference
from tests.support.diagrams import analyze_nodes, make_input, make_node
from tests.support.onnx_harness import build_define_weights, run_exported_model


@pytest.fixture
def compute_output(tmp_path):
    """Return a function that computes the first output, and checks the exported model against
    it.
    """

    def compute(*nodes, header=None, **inputs):
        analysis = analyze_nodes(*nodes, **header or {})
        result = run_inference(analysis, inputs)
        run_output = next(iter(result.outputs.values()))
        export_output = run_exported_model(analysis, result.inputs, tmp_path / "model.onnx")[0]
        np.testing.assert_allclose(run_output, export_output, 1e-6)
        return run_output

    return compute


def build_identity_embedding(name, wired, **params):
    """Return an Embedding that maps each id to its own value."""
    table = make_node(name, "Embedding", wired, input_dim=5, output_dim=1, mask_zero=True, **params)
    return table, build_define_weights(name, embeddings=[[0], [1], [2], [3], [4]])


IDS = make_input("ids", "T", dtype="int32")


def test_strided_same_padding_is_asymmetric(compute_output):
    conv = make_node("conv", "Conv1D", "x", filters=1, kernel_size=3, strides=2, padding="same")
    ones = build_define_weights("conv", kernel=np.ones((3, 1, 1)))
    assert compute_output(
        make_input("x", "T", 1), conv, ones, x=[[[1], [2], [3], [4]]]
    ).tolist() == [[[6], [7]]]


def test_gru_gates_are_update_reset_candidate(compute_output):
    gru = make_node("gru", "GRU", "x", units=1), build_define_weights("gru", kernel=[[-1, 2, 1]])
    assert compute_output(make_input("x", 1, 1), *gru, x=[[[1]]]) == pytest.approx(0.5568, abs=1e-4)


def test_flatten_moves_leading_channels_last(compute_output):
    flat = make_node("flat", "Flatten", "x", data_format="channels_first")
    x = np.arange(4).reshape(1, 2, 1, 2)
    assert compute_output(make_input("x", 2, 1, 2), flat, x=x).tolist() == [[0, 2, 1, 3]]


def test_batch_normalization_binds_its_weights_by_name(compute_output):
    values = build_define_weights("norm", moving_variance=[4], beta=[1], gamma=[2], moving_mean=[3])
    norm = make_node("norm", "BatchNormalization", "x", epsilon=0)
    assert compute_output(make_input("x", 1), norm, values, x=[[5]]).tolist() == [[3]]


def test_softmax_along_two_axes(compute_output):
    softmax = make_node("soft", "Softmax", "x", axis=[1, 2])
    actual = compute_output(make_input("x", 2, 2), softmax, x=np.log([[[1, 2], [3, 4]]]))
    assert actual.ravel() == pytest.approx([0.1, 0.2, 0.3, 0.4])


@pytest.mark.parametrize(
    ("between", "mean"),
    [
        (make_node("step", "Dropout", "table", rate=0.5), 3),
        (make_node("step", "ClassToken", "table"), 2),  # The token is 0, and counts.
        (make_node("step", "Concatenate", ["table", "table"], axis=1), 3),
        (make_node("step", "TimeDistributed", "table", layer={"type": "ReLU"}), 3),
        (make_node("step", "Reshape", "table", target_shape=[-1, 1]), 1.5),  # The mask ends here.
    ],
    ids=lambda value: value["type"] if isinstance(value, dict) else "",
)
def test_mask_propagates_to_its_consumer(compute_output, between, mean):
    pool = make_node("pool", "GlobalAveragePooling1D", "step")
    assert (
        compute_output(
            IDS, *build_identity_embedding("table", "ids"), between, pool, ids=[[2, 0, 4, 0]]
        )
        == mean
    )


@pytest.mark.parametrize(("rule", "mean"), [("any", (3 + 4 + 1) / 3), ("all", 3)])
def test_merges_combine_masks(compute_output, rule, mean):
    actual = compute_output(
        IDS,
        make_input("more", "T", dtype="int32"),
        *build_identity_embedding("left", "ids"),
        *build_identity_embedding("right", "more"),
        make_node("sum", "Add", ["left", "right"], mask_merge=rule),
        make_node("pool", "GlobalAveragePooling1D", "sum"),
        ids=[[2, 4, 0, 0]],
        more=[[1, 0, 1, 0]],
    )
    assert actual == pytest.approx(mean)


@pytest.mark.parametrize(
    ("params", "sums"),
    [
        ({}, [12, 12, 17]),
        ({"zero_output_for_mask": True}, [12, 0, 17]),
        ({"go_backwards": True}, [15, 15, 17]),
        ({"use_mask": False}, [12, 13, 18]),
    ],
)
def test_masked_step_keeps_the_state(compute_output, params, sums):
    wires = {"input": "table", "initial_state": ["start"]}
    options = {"units": 1, "activation": "linear", "return_sequences": True}
    actual = compute_output(
        IDS,
        make_input("start", 1),
        *build_identity_embedding("table", "ids"),
        make_node("rnn", "SimpleRNN", wires, **options, **params),
        build_define_weights("rnn", kernel=[[1]], recurrent_kernel=[[1]], bias=[1]),
        ids=[[1, 0, 4]],
        start=[[10]],
    )
    assert actual.ravel().tolist() == sums


def test_scores_can_be_probed_where_they_are_not_returned():
    wires = {"query": "x", "value": "x"}
    attend = make_node(
        "attend", "MultiHeadAttention", wires, num_heads=2, key_dim=1, use_causal_mask=True
    )
    zero_queries = build_define_weights("attend", query_kernel=np.zeros((3, 2, 1)))
    probe = Probe("attend", "scores")
    result = run_inference(
        analyze_nodes(make_input("x", 3, 3), attend, zero_queries), probes=[probe], seed=0
    )
    uniform_scores = np.array([[1, 0, 0], [1 / 2, 1 / 2, 0], [1 / 3, 1 / 3, 1 / 3]])
    assert result.probed[probe] == pytest.approx(np.broadcast_to(uniform_scores, (2, 2, 3, 3)))


SCALE_AND_ADD = {
    "subnets": {
        "Block": {
            "params": {"factor": 2},
            "nodes": [
                make_input("state", 1),
                make_input("bonus", 1),
                make_node("scaled", "Rescaling", "state", scale="factor"),
                make_node("sum", "Add", ["scaled", "bonus"]),
            ],
        }
    }
}


def test_repeats_chain_and_can_be_probed_inside():
    blocks = make_node("blocks", "Block", {"state": "x", "bonus": "x"}, repeat=3, factor=10)
    probes = [Probe("blocks"), Probe(("blocks", 2, "scaled")), Probe("blocks/0/sum")]
    result = run_inference(
        analyze_nodes(make_input("x", 1), blocks, **SCALE_AND_ADD), {"x": [[1]]}, probes=probes
    )
    assert result.outputs["blocks"] == 1111
    assert list(result.probed) == probes[::-1]
    assert [array.item() for array in result.probed.values()] == [11, 1110, 1111]


def test_tied_head_uses_the_table_transposed(compute_output):
    head = make_node("head", "Dense", "table", shares="table", units=5, use_bias=False)
    assert compute_output(
        IDS, *build_identity_embedding("table", "ids"), head, ids=[[3]]
    ).tolist() == [[[0, 3, 6, 9, 12]]]


def test_outputs_follow_file_order_and_sinks_return_all_outputs():
    split = make_node("split", "Split", "x")
    marked = make_node("z", "Output", {"input": {"node": "split", "output": "part_1"}})
    result = run_inference(
        analyze_nodes(make_input("x", 2), split, marked, make_node("a", "Output", "x")),
        {"x": [[1, 2]]},
    )
    assert [(k, v.tolist()) for k, v in result.outputs.items()] == [("z", [[2]]), ("a", [[1, 2]])]
    ends = run_inference(analyze_nodes(make_input("x", 2), split), {"x": [[1, 2]]}).outputs
    assert list(ends) == ["split", "split.part_1"]


def test_narrow_dtypes_overflow_and_round(compute_output):
    double = make_node("double", "Arithmetic", {"input": "x", "other": "x"}, operation="add")
    actual = compute_output(make_input("x", 1, dtype="uint8"), double, x=[[200]])
    assert (actual.dtype, actual.item()) == (np.uint8, 144)
    assert (
        compute_output(make_input("x", 1), make_node("c", "Cast", "x", dtype="bfloat16"), x=[[257]])
        == 256
    )


def test_notes_report_random_inputs_and_weights():
    analysis = analyze_nodes(make_input("x", "T", 2), make_node("dense", "Dense", "x", units=3))
    first, again, other = (run_inference(analysis, seed=seed) for seed in (1, 1, 2))
    assert "seed 1 stand in for x, with T = 8 and batch = 2" in first.notes[0]
    assert "dense" in first.notes[1]
    assert np.array_equal(first.outputs["dense"], again.outputs["dense"])
    assert not np.array_equal(first.outputs["dense"], other.outputs["dense"])


def test_placeholder_is_named_if_an_output_needs_it():
    custom = make_node(
        "custom", "Placeholder", ["x"], class_name="Fancy", output_shapes=["batch", 2]
    )
    with pytest.raises(DiagramError, match="custom: This is a placeholder for Fancy"):
        run_inference(analyze_nodes(make_input("x", 2), custom), seed=0)
    assert run_inference(
        analyze_nodes(make_input("x", 2), custom, make_node("y", "Output", "x")), seed=0
    ).outputs


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (make_node("big", "Dense", "x", units=2**40), r"weights take 12,288.0 GiB.* at big"),
        (make_node("big", "RepeatVector", "x", n=2**40), r"big: \[2, 1099511627776, 2\] takes"),
        (make_node("open", "RepeatVector", "x", n="N"), "open: No input's shape gives N"),
        (make_node("wrong", "Dense", "x"), "wrong: units needs a value"),
    ],
)
def test_unrunnable_model_is_rejected(layer, message):
    with pytest.raises(DiagramError, match=message):
        run_inference(analyze_nodes(make_input("x", 2), layer), seed=0)


def test_failure_in_the_runtime_names_the_layer():
    shifted = make_node("shifted", "Arithmetic", "ids", operation="add", constant=3)
    with pytest.raises(DiagramError, match="table: It was asked for row 7, but the last is 4"):
        run_inference(
            analyze_nodes(IDS, shifted, *build_identity_embedding("table", "shifted")),
            {"ids": [[4]]},
        )


@pytest.mark.parametrize(
    ("probe", "message"), [(Probe("y"), 'no node "y"'), (Probe("x", "scores"), "It has output")]
)
def test_unknown_probe_is_rejected(probe, message):
    with pytest.raises(EditError, match=message):
        run_inference(analyze_nodes(make_input("x", 2)), probes=[probe], seed=0)


@pytest.mark.parametrize("stage", ["Reading", "Preparing", "Running"])
def test_run_can_be_cancelled(stage):
    def progress(fraction, description):
        assert math.isfinite(fraction) and 0 <= fraction <= 1
        if description.startswith(stage):
            raise CancelledError

    with pytest.raises(CancelledError):
        run_inference(
            analyze_nodes(make_input("x", 2), make_node("d", "Dense", "x", units=2)),
            seed=0,
            progress=progress,
        )


@pytest.mark.parametrize("length", [1, 2, 7])
def test_results_do_not_depend_on_stage_length(monkeypatch, length):
    monkeypatch.setattr(session, "OPERATORS_PER_STAGE", length)
    ones = {"kernel": {"constant": 1}, "recurrent_kernel": {"constant": 1}}
    analysis = analyze_nodes(
        make_input("x", "T", 1),
        make_node("mask", "Masking", "x"),
        make_node("sum", "SimpleRNN", "mask", units=1, activation="linear", return_sequences=True),
        make_node("define", "DefineWeights", "sum", name="sum", weights=ones),
        make_node("again", "SimpleRNN", "sum", shares="sum", units=1, activation="linear"),
        make_node("add", "Add", ["x", "again"]),
    )
    result = runner.run_inference(analysis, {"x": [[[1], [0], [2]]]}, probes=[runner.Probe("sum")])
    assert [array.ravel().tolist() for array in result.probed.values()] == [[1, 1, 3]]
    assert result.outputs["add"].ravel().tolist() == [1 + 4, 0 + 4, 2 + 4]
