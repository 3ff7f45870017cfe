"""Global diagnostics are updated after edits."""

import random

import pytest

from haibal_gui.core.errors import EditError
from haibal_gui.editing import node_edits, wiring
from haibal_gui.model import naming
from haibal_gui.model.diagram import Transaction
from haibal_gui.model.history import UndoHistory
from haibal_gui.model.nodes import InputRef, Wire, replace
from tests.analysis.shapes.test_incremental import check_incremental_update, snapshot_results
from tests.support.diagrams import analyze_nodes, apply_test_edit, make_input, make_node

TORCH = {"layout": "pytorch", "weights": {"bias": {"values": [1] * 32}}}
CONVOLUTION = {"filters": 2, "kernel_size": 1}
LAYERS = [
    *[(type_name, {}) for type_name in ("ReLU", "LeakyReLU", "Flatten", "LayerNormalization")],
    ("Dense", {"units": 32}),
    ("GroupNormalization", {"groups": 2}),
    ("Reshape", {"target_shape": [4, 4, 2]}),
    ("Reshape", {"target_shape": [2, 2, 8]}),
    ("Conv2D", CONVOLUTION),
    ("Conv1D", CONVOLUTION),
    ("Permute", {"dims": [3, 1, 2]}),
    ("TimeDistributed", {"layer": {"type": "Flatten"}}),
    ("Block", {}),
]
SETTINGS = {
    "LeakyReLU": [{"negative_slope": 0.01}, {"negative_slope": None}],
    "Dense": [{"activation": "glu", "units": 64}, {"activation": None, "units": 32}],
    "Conv2D": [{"data_format": "channels_first"}, {"data_format": None}],
    "Flatten": [{"data_format": "channels_first"}, {"data_format": None}],
    "DefineWeights": [{"layout": "pytorch"}, {"layout": None}],
    "Block": [{"repeat": 1}, {"repeat": 2}],
}


def build_checkpoint(*layers):
    rules = [{"layer": name, "keys": f"{name}.", "layout": "pytorch"} for name in layers]
    return {"file": "gone.pt", "matching": rules}


def build_model(prefix=""):
    """Return a model that has each type of porting diagnostic."""
    return [
        make_input(f"image{prefix}", 4, 4, 2),
        make_node(f"flat{prefix}", "Flatten", f"image{prefix}"),
        make_node(f"relu{prefix}", "ReLU", f"flat{prefix}"),
        make_node(f"norm{prefix}", "GroupNormalization", f"relu{prefix}", groups=2),
        make_node(f"dense{prefix}", "Dense", f"norm{prefix}", units=32),
        make_node(f"leaky{prefix}", "LeakyReLU", f"dense{prefix}"),
        make_node(f"grid{prefix}", "Reshape", f"leaky{prefix}", target_shape=[4, 4, 2]),
        make_node(f"act{prefix}", "ReLU", f"grid{prefix}"),
        make_node(f"after{prefix}", "GroupNormalization", f"leaky{prefix}", groups=2),
    ]


def build_initial_analysis(ported):
    block = [make_input("input", 32), make_node("inner", "Dense", "input", units=32)]
    block += [make_node("slope", "LeakyReLU", "inner")]
    block += [make_node("set", "DefineWeights", "slope", name="inner", **TORCH)] * ported
    return analyze_nodes(
        *build_model(),
        make_node("first", "Block", "dense"),
        make_node("second", "Block", "first", shares="first"),
        make_input("clip", 3, 4, 4, 2),
        make_node("frames", "TimeDistributed", "clip", layer={"type": "Flatten"}),
        make_node("along", "Conv1D", "frames", **CONVOLUTION),
        make_input("unnamed", 16, 2),
        make_node("rows", "Flatten", "unnamed"),
        make_node("grouped", "GroupNormalization", "rows", groups=2),
        subnets={"Block": {"nodes": block}},
        checkpoint=build_checkpoint("norm", "dense", "after", "along")
        if ported
        else {"file": "gone.pt"},
    )


def apply_random_edit(rng, transaction):
    """Apply a random edit. Most keep shapes valid, since only inferred layers have diagnostics."""
    name, other = rng.choice(sorted(transaction.nodes)), rng.choice(sorted(transaction.nodes))
    selected, (type_name, params) = transaction.get_node(name), rng.choice(LAYERS)
    into = InputRef(name, "input")
    alike = [each.name for each in transaction.graph.find_by_type(selected.type)]

    def define():
        layer = rng.choice([selected, *transaction.graph.iter_ancestors(name)][:3])
        path = [layer.name, *["inner"] * (layer.type == "Block")]
        given = TORCH | {"name": path, "layout": rng.choice(["pytorch", "pytorch", "keras"])}
        wiring.connect_to_node(
            transaction, Wire(name), node_edits.add_node(transaction, "DefineWeights", given)
        )

    edits = {
        define: 3,
        lambda: wiring.connect_to_node(
            transaction, Wire(name), node_edits.add_node(transaction, type_name, params)
        ): 5,
        lambda: wiring.splice_node(
            transaction, node_edits.add_node(transaction, type_name, params), [into]
        ): 2,
        lambda: wiring.connect_wire(transaction, Wire(other), into): 1,
        lambda: wiring.delete_nodes(transaction, {name}, rejoin=True): 2,
        lambda: naming.rename_node(transaction, name, f"n{rng.randint(0, 20)}"): 2,
        lambda: node_edits.set_params(
            transaction, name, rng.choice(SETTINGS.get(selected.type, [{}]))
        ): 6,
        lambda: node_edits.tie_weights(
            transaction, name, rng.choice([None, (rng.choice(alike),)])
        ): 1,
        lambda: node_edits.reorder_port(transaction, name, rng.choice([-1, 1])): 1,
        lambda: transaction.set_metadata(
            replace(transaction.diagram.metadata, checkpoint=None)
        ): 0.1,
    }
    rng.choices(list(edits), list(edits.values()))[0]()


@pytest.mark.parametrize("seed", range(40))
def test_incremental_global_diagnostics_match_full_analysis(seed):
    rng, analysis, history = (
        random.Random(seed),
        build_initial_analysis(ported=seed % 3 > 0),
        UndoHistory(),
    )
    state = snapshot_results(analysis)
    for _ in range(25):
        if history.undo_stack and rng.random() < 0.25:
            analysis.diagram.apply_edit(edit := history.undo())
        else:
            try:
                with Transaction(
                    analysis.diagram, rng.choice([None] * 9 + ["Block"])
                ) as transaction:
                    apply_random_edit(rng, transaction)
            except EditError:
                continue
            history.record_edit(edit := transaction.build_edit(""), None)
        state = check_incremental_update(analysis, edit, state)


def get_error_nodes(analysis):
    return [problem.node for problem in analysis.list_errors()]


def test_two_image_shapes_from_one_layer_conflict_while_they_differ():
    analysis = analyze_nodes(
        make_input("x", 3),
        make_node("dense", "Dense", "x", units=32),
        make_node("one", "Reshape", "dense", target_shape=[4, 4, 2]),
        make_node("other", "Reshape", "dense", target_shape=[4, 4, 2]),
        make_node("a", "Conv2D", "one", **CONVOLUTION),
        make_node("b", "Conv2D", "other", **CONVOLUTION),
        checkpoint=build_checkpoint("dense"),
    )
    assert get_error_nodes(analysis) == []
    apply_test_edit(analysis, node_edits.set_params, "one", {"target_shape": [2, 2, 8]})
    assert get_error_nodes(analysis) == ["other"]
    apply_test_edit(analysis, wiring.delete_nodes, {"a", "one"})
    assert get_error_nodes(analysis) == []


@pytest.mark.parametrize(
    ("type_name", "wired", "params"),
    [("Reshape", "clip", {"target_shape": [3, 32]}), ("RepeatVector", "flat", {"n": 3})],
)
def test_convolution_over_flattened_images_has_order_conflict(type_name, wired, params):
    order = {"pytorch_order": "channels_first"}
    analysis = analyze_nodes(
        make_input("image", 4, 4, 2),
        make_node("flat", "Flatten", "image", **order),
        make_input("clip", 3, 4, 4, 2),
        make_input("plain", 3, 32),
        make_node("relu", "ReLU", "plain"),
        make_node("along", "Conv1D", "relu", **CONVOLUTION),
        checkpoint=build_checkpoint("along"),
    )
    assert get_error_nodes(analysis) == []

    def put_before(transaction):
        all_params = params | (order if type_name == "Reshape" else {})
        wiring.connect_to_node(
            transaction,
            Wire(wired),
            node_edits.add_node(transaction, type_name, all_params, name="steps"),
        )
        wiring.connect_to_node(transaction, Wire("steps"), "relu")

    apply_test_edit(analysis, put_before)
    assert get_error_nodes(analysis) == ["along"]
