"""Folding preserves what a model computes, and finds its blocks by name and by structure."""

import numpy as np
import pytest

import haibal_gui
from haibal_gui.api.diagram import unwrap_diagram
from haibal_gui.editing.folding import fold_repeated_blocks
from haibal_gui.model.diagram import Transaction
from tests.support.folding_models import (
    add_residual_block,
    build_encoder,
    build_random_model,
    build_resnet,
)


def fold_and_compare(diagram, scope_paths=None):
    """Return the folded model, after checking that its outputs are those of `diagram`."""
    folded = haibal_gui.Diagram.copy_of(diagram)
    model = unwrap_diagram(folded)
    fold_repeated_blocks(Transaction(model), scope_paths)
    expected, actual = (haibal_gui.run(x, seed=1).outputs for x in (diagram, folded))
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, 1e-5, 1e-6)
    return model


def list_instances(model, graph_id=None):
    nodes = model.get_graph(graph_id).list_in_file_order()
    return [(n.name, n.type, n.params) for n in nodes if n.type in model.metadata.subnets]


def test_named_blocks_become_parameterized_repeats():
    model = fold_and_compare(build_resnet())
    assert list_instances(model) == [
        ("stage1_block1", "ProjectionBlock", {"filters": 4, "strides": 1}),
        ("stage1_block2_to_3", "ResidualBlock", {"filters": 4, "repeat": 2}),
        ("stage2_block1", "ProjectionBlock", {"filters": 8, "strides": 2}),
        ("stage2_block2_to_4", "ResidualBlock", {"filters": 8, "repeat": 3}),
    ]
    inner = model.get_graph("ResidualBlock").nodes
    assert list(inner) == ["input", "conv1", "bn", "conv2", "add", "relu", "output"]
    assert inner["conv2"].params["filters"] == "2 * filters"
    assert inner["input"].params == {"shape": ["batch", 8, 8, 8]}


def test_default_names_fold_by_structure():
    model = fold_and_compare(build_resnet(is_named=False))
    repeats = [(kind, params.get("repeat", 1)) for _, kind, params in list_instances(model)]
    projection = ("ProjectionBlock", 1)
    assert repeats == [projection, ("ResidualBlock", 2), projection, ("ResidualBlock", 3)]
    assert len(model.nodes) == 8


@pytest.mark.parametrize("layer_count", [2, 5])
@pytest.mark.parametrize("has_mask_input", [True, False])
@pytest.mark.parametrize("has_scopes", [True, False])
def test_encoder_folds_to_one_repeated_block(layer_count, has_mask_input, has_scopes):
    diagram, scopes = build_encoder(layer_count, has_mask_input=has_mask_input)
    model = fold_and_compare(diagram, scopes if has_scopes else None)
    *others, (name, kind, params) = list_instances(model)
    assert (kind, params) == ("TransformerBlock", {"repeat": layer_count})
    assert list(model.nodes[name].inputs) == ["input", "attention_mask"]
    assert name == ("encoder_layers" if has_scopes else "transformer_blocks")
    assert others == [("embeddings", "Embeddings", {})] * has_scopes


def test_blocks_inside_a_long_skip_connection_are_found():
    diagram = haibal_gui.Diagram()
    x = skip = diagram.add("Input", shape=["batch", 4, 4, 8])
    for _ in range(3):
        x = add_residual_block(diagram, x, None, 4)
    diagram.add("Add", skip, diagram.add("Conv2D", x, filters=8, kernel_size=1))
    assert [params for _, _, params in list_instances(fold_and_compare(diagram))] == [{"repeat": 3}]


def test_tapped_block_ends_its_chain():
    diagram = build_resnet(depths=(5,))
    diagram.add("Output", "stage1_block3_relu", name="features")
    names = [name for name, _, _ in list_instances(fold_and_compare(diagram))]
    assert names == ["stage1_block1", "stage1_block2_to_3", "stage1_block4_to_5"]


def test_many_distinct_blocks_are_grouped_into_stages():
    diagram = haibal_gui.Diagram()
    x = diagram.add("Input", shape=["batch", 4])
    for index in range(45):
        prefix = f"block{index // 15}{'abcdefghijklmno'[index % 15]}"
        x = diagram.add("Dense", x, name=f"{prefix}_dense", units=4)
        x = diagram.add("LayerNormalization", x, name=f"{prefix}_norm")
        x = diagram.add("Dropout", x, name=f"{prefix}_drop", rate=index / 100)
    model = fold_and_compare(diagram)
    assert [name for name, _, _ in list_instances(model)] == ["block0", "block1", "block2"]


def test_blocks_inside_a_parameterized_subnet_are_folded():
    diagram = haibal_gui.Diagram()
    diagram.set_variables(width=8)
    x, names = diagram.add("Input", shape=["batch", 8]), []
    for _ in range(9):
        names.append(diagram.add("Dense", x, units="width"))
        names.append(diagram.add("LayerNormalization", names[-1]))
        names.append(x := diagram.add("Add", x, names[-1]))
    x = diagram.create_subnet("Base", names)
    x = diagram.add("Base", diagram.add("Dense", x, units=6), width=6, repeat=2)
    model = fold_and_compare(diagram)
    assert [params for _, _, params in list_instances(model, "Base")] == [
        {"width": "width", "repeat": 9}
    ]


def test_ties_and_define_weights_follow_their_layers():
    diagram = build_resnet()
    index_node = diagram.add("DefineWeights", "head", index=9, weights={"bias": {"constant": 2}})
    tied = diagram.add(
        "Conv2D", "stage1_block3_relu", **diagram.nodes["stage1_block3_conv1"].params
    )
    diagram.share(tied, "stage1_block3_conv1")
    diagram.add("Output", tied)
    model = fold_and_compare(diagram)
    assert model.nodes[tied].shares == ("stage1_block2_to_3", 1, "conv1")
    assert model.nodes[index_node].params["name"] == ["stage1_block2_to_3", 0, "conv2"]


def test_owner_stays_outside_if_its_tied_layer_runs_first():
    diagram = build_resnet()
    diagram.share("stage2_block2_conv1", "stage2_block4_conv1")
    assert fold_and_compare(diagram).nodes["stage2_block2_conv1"].shares == ("stage2_block4_conv1",)


def test_interleaved_names_create_no_cycle():
    diagram = haibal_gui.Diagram()
    x = diagram.add("Input", shape=["batch", 4])
    for role in ("a", "b", "c"):
        for prefix in ("left1", "right1"):
            x = diagram.add("Dense", x, name=f"{prefix}_{role}", units=4)
    assert not fold_and_compare(diagram).get_graph().cyclic_nodes


def test_placeholders_that_differ_only_in_name_are_folded():
    diagram = haibal_gui.Diagram()
    x = diagram.add("Input", shape=["batch", 4])
    for index, gain in enumerate([1, 1, 1, 2]):
        config = {"name": f"custom_{index}", "gain": gain}
        y = diagram.add(
            "Placeholder", x, class_name="Custom", config=config, output_shapes=[["batch", 4]]
        )
        x = diagram.add("Add", x, diagram.add("ReLU", y))
    diagram.fold()
    assert [params for _, _, params in list_instances(unwrap_diagram(diagram))] == [{"repeat": 3}]


def test_model_without_repetition_is_unchanged():
    transaction = Transaction(unwrap_diagram(build_resnet(depths=(1,))))
    assert fold_repeated_blocks(transaction) == ([], [])
    assert transaction.build_edit("Fold")[1:] == ((), None)


def test_inverse_edit_restores_the_diagram():
    model = unwrap_diagram(build_resnet())
    nodes, metadata, transaction = dict(model.nodes), model.metadata, Transaction(model)
    fold_repeated_blocks(transaction)
    model.apply_edit(transaction.build_edit("Fold").build_inverse())
    assert (dict(model.nodes), model.metadata) == (nodes, metadata)


def test_random_models_keep_their_outputs():
    models = [fold_and_compare(build_random_model(seed)) for seed in range(60)]
    assert sum(bool(model.metadata.subnets) for model in models) > 45
