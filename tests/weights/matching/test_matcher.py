import json

import numpy as np
import pytest

from haibal_gui.analysis.porting.feature_orders import FeatureOrders
from haibal_gui.core.errors import DiagramError, EditError
from haibal_gui.model import naming
from haibal_gui.serialization import diagram_json
from haibal_gui.weights.matching.matcher import match_checkpoint
from haibal_gui.weights.store import WeightStore
from tests.support.diagrams import apply_test_edit, make_input, make_node
from tests.support.weight_models import (
    analyze_in_directory,
    analyze_layer_with_block,
    build_node_chain,
    read_weight,
    save_arrays,
)


def make_linear_shapes(*prefixes, units=4, inputs=4):
    shapes = {"weight": (units, inputs), "bias": (units,)}
    return {f"{prefix}.{name}": shape for prefix in prefixes for name, shape in shapes.items()}


def build_dense_chain(*names):
    return build_node_chain((4,), *[(name, "Dense", {"units": 4}) for name in names])


def analyze_stack(directory, repeat=3, **metadata):
    nodes = [make_input("x", 4), make_node("encoder", "Block", {"x": "x"}, repeat=repeat)]
    return analyze_in_directory(
        directory, *nodes, subnets={"Block": {"nodes": build_dense_chain("up", "down")}}, **metadata
    )


def make_block_shapes(*inner, count=3, root="h"):
    return make_linear_shapes(*[f"{root}.{i}.{name}" for i in range(count) for name in inner])


def list_matched_prefixes(matching):
    return [
        m.binding.prefix if m.state == "matched" else m.state for m in matching.matches.values()
    ]


@pytest.fixture
def file(tmp_path):
    return tmp_path / "w.safetensors"


@pytest.mark.parametrize(
    ("layer_names", "module_names", "expected"),
    [
        (["a", "b"], ["b", "a"], ["a.", "b."]),
        (["conv1/bn", "class"], ["class_", "conv1_bn"], ["conv1_bn.", "class_."]),
        (["left", "right"], ["net.right_fc", "net.left_fc"], ["net.left_fc.", "net.right_fc."]),
        (["left", "other"], ["net.left", "net.b"], ["net.left.", "net.b."]),
        (["only"], ["fc"], ["fc."]),
        (["a", "b"], ["c", "d"], ["ambiguous"] * 2),
        (["a", "b"], ["c"], ["ambiguous"] * 2),
        (["a"], ["c", "d"], ["ambiguous"]),
        (["a", "b"], ["a"], ["a.", "missing"]),
        (["fc", "fc_1"], ["fc1", "fc2"], ["ambiguous"] * 2),
        (["dense", "dense_1"], ["dense_1", "dense_2"], ["ambiguous", "dense_1."]),
    ],
)
def test_layers_match_only_by_unambiguous_names(file, layer_names, module_names, expected):
    save_arrays(file, make_linear_shapes(*module_names))
    assert (
        list_matched_prefixes(
            match_checkpoint(analyze_in_directory(None, *build_dense_chain(*layer_names)), file)
        )
        == expected
    )


@pytest.mark.parametrize(
    ("layer_names", "module_names"),
    [
        (["attention_norm", "ffn_norm"], ["input_layernorm", "post_attention_layernorm"]),
        (["attention_norm"], ["input_layernorm", "post_attention_layernorm"]),
        (["pre_norm", "post_attention_norm"], ["attention_norm", "ffn_norm"]),
        (["pre_norm", "post_attention_norm"], ["attention_norm", "norm"]),
        (["hidden", "output"], ["input_fc", "hidden_fc"]),
        (["dense", "head"], ["stem", "classifier.dense"]),
    ],
)
@pytest.mark.parametrize("repeat_count", [1, 3])
def test_shared_word_does_not_swap_layers_of_one_shape(
    file, layer_names, module_names, repeat_count
):
    save_arrays(file, make_block_shapes(*module_names, count=repeat_count))
    nodes = [make_input("x", 4), make_node("stack", "Block", {"x": "x"}, repeat=repeat_count)]
    analysis = analyze_in_directory(
        None, *nodes, subnets={"Block": {"nodes": build_dense_chain(*layer_names)}}
    )
    assert set(list_matched_prefixes(match_checkpoint(analysis, file))) == {"ambiguous"}


def test_error_lists_ambiguous_and_missing_layers(file):
    save_arrays(file, make_linear_shapes("c", "d"))
    analysis = analyze_in_directory(
        None, *build_dense_chain("a"), make_node("head", "Dense", "a", units=2)
    )
    with pytest.raises(DiagramError, match=r"a is ambiguous.* c\. .* d\. .*head is missing"):
        WeightStore(analysis, file)


def test_same_name_shape_mismatch_is_reported_without_fallback(file):
    save_arrays(file, make_linear_shapes("head", units=7) | make_linear_shapes("other"))
    with pytest.raises(DiagramError, match=r"head does not fit.*imply units 7"):
        WeightStore(analyze_in_directory(None, *build_dense_chain("head")), file)


def test_module_with_bias_does_not_match_layer_without_bias(file):
    save_arrays(file, make_linear_shapes("fc"))
    analysis = analyze_layer_with_block(None, (4,), "Dense", {"units": 4, "use_bias": False})
    assert list_matched_prefixes(match_checkpoint(analysis, file)) == ["missing"]


def test_blocks_override_checkpoint_and_unused_arrays_are_noted(file):
    arrays = save_arrays(
        file, make_linear_shapes("a") | {"spare": (2,), "bn.num_batches_tracked": ()}
    )
    ones = {"constant": 1}
    analysis = analyze_in_directory(
        None,
        *build_dense_chain("a", "b"),
        make_node("d", "DefineWeights", "b", name="a", weights={"bias": ones}),
        make_node("e", "DefineWeights", "d", name="b", weights={"bias": ones, "kernel": ones}),
    )
    store = WeightStore(analysis, file)
    np.testing.assert_equal(store.read_weight(("a",), "kernel"), arrays["a.weight"].T)
    assert store.read_weight(("a",), "bias").tolist() == [1] * 4
    assert store.collect_notes() == ["w.safetensors has 1 unused array: spare."]
    rows = [
        (r.state, r.key, r.conversion)
        for r in store.matching.iter_rows(FeatureOrders(analysis.top))
    ]
    assert rows[:2] == [("matched", "a.weight", "transposed"), ("defined", "a.bias", "")]
    assert rows[-1] == ("unused", "spare", "")


def test_one_assignment_resolves_all_repeats_and_saves_patterns(file):
    arrays = save_arrays(file, make_block_shapes("p", "q"))
    analysis = analyze_stack(None)
    first = match_checkpoint(analysis, file)
    assert set(list_matched_prefixes(first)) == {"ambiguous"}
    rules = match_checkpoint(
        analysis, file, first.reassign_layer(("encoder", 1, "up"), "h.1.q.")
    ).build_rules()
    assert rules == [
        {"layer": ["encoder", "{i}", "up"], "keys": "h.{i}.q.", "layout": "pytorch"},
        {"layer": ["encoder", "{i}", "down"], "keys": "h.{i}.p.", "layout": "pytorch"},
    ]
    analysis = analyze_stack(file.parent, checkpoint={"file": file.name, "matching": rules})
    apply_test_edit(analysis, naming.rename_node, "encoder", "body")
    apply_test_edit(analysis, naming.rename_node, "down", "last", graph_id="Block")
    np.testing.assert_equal(
        read_weight(analysis, "bias", ("body", 2, "last")), arrays["h.2.p.bias"]
    )
    text = diagram_json.to_text(analysis.diagram)
    assert [json.loads(line.rstrip(",")) for line in text.splitlines()[1:3]] == [
        rules[0] | {"layer": ["body", "{i}", "up"]},
        rules[1] | {"layer": ["body", "{i}", "last"]},
    ]


RULES = [
    {"layer": ["encoder", "{i}", "up"], "keys": "h.{i}.q.", "layout": "pytorch"},
    {"layer": ["encoder", "{i}", "down"], "keys": "h.{i}.p.", "layout": "pytorch"},
]


@pytest.mark.parametrize(
    ("arrays", "repeat", "expected"),
    [
        (make_block_shapes("p", "q"), 1, ["h.0.q.", "h.0.p."]),
        (make_block_shapes("p", "q", root="bert.h"), 3, ["bert.h.2.q.", "bert.h.2.p."]),
        (make_block_shapes("up", "down", root="net"), 3, ["net.2.up.", "net.2.down."]),
    ],
)
def test_saved_rules_apply_to_another_file_only_if_they_fit(file, arrays, repeat, expected):
    save_arrays(file, arrays)
    assert (
        list_matched_prefixes(
            match_checkpoint(analyze_stack(None, repeat, checkpoint={"matching": RULES}), file)
        )[-2:]
        == expected
    )


def test_layer_can_be_skipped(file):
    save_arrays(file, make_linear_shapes("a"))
    analysis = analyze_in_directory(file.parent, *build_dense_chain("a", "new"))
    with pytest.raises(EditError, match="Nothing under"):
        match_checkpoint(analysis, file).reassign_layer(("new",), "typo.")
    apply_test_edit(
        analysis,
        match_checkpoint(
            analysis, file, match_checkpoint(analysis, file).reassign_layer(("new",), None)
        ).save_checkpoint,
    )
    save_arrays(other := file.with_name("other.npz"), make_linear_shapes("a", "spare"))
    for store in (WeightStore(analysis), WeightStore(analysis, other)):
        assert "The weights of new are randomly" in store.collect_notes()[0]


@pytest.mark.parametrize(
    "rules", [3, [3], [{"layer": "a"}], [{"layer": "a", "keys": "", "layout": []}]]
)
def test_malformed_rules_are_rejected(file, rules):
    save_arrays(file, make_linear_shapes("a"))
    with pytest.raises(DiagramError, match="matching"):
        WeightStore(
            analyze_in_directory(None, *build_dense_chain("a"), checkpoint={"matching": rules}),
            file,
        )


def test_square_matrix_orientation_follows_other_matrices(file):
    analysis = analyze_in_directory(
        None, *build_dense_chain("square"), make_node("wide", "Dense", "square", units=6)
    )
    arrays = save_arrays(
        file, make_linear_shapes("square") | {"wide.weight": (4, 6), "wide.bias": (6,)}
    )
    np.testing.assert_equal(
        read_weight(analysis, "kernel", ("square",), file), arrays["square.weight"]
    )
    save_arrays(file, arrays | make_linear_shapes("other", units=2))
    assert list_matched_prefixes(match_checkpoint(analysis, file)) == ["ambiguous", "wide."]


@pytest.mark.parametrize(
    ("arrays", "key"),
    [
        (
            make_linear_shapes("a.self.query", "a.self.key", "a.self.value", "a.output.dense"),
            "a.self.key.weight",
        ),
        (make_linear_shapes("a.q_lin", "a.k_lin", "a.v_lin", "a.out_lin"), "a.k_lin.weight"),
        (make_linear_shapes("a.qkv", units=12) | make_linear_shapes("a.proj"), "a.qkv.weight"),
        (
            {"a.c_attn.weight": (4, 12), "a.c_attn.bias": (12,)} | make_linear_shapes("a.c_proj"),
            "a.c_attn.weight",
        ),
    ],
)
def test_attention_matches_library_key_conventions(file, arrays, key):
    stored = save_arrays(file, arrays)[key]
    matrix = stored if "c_attn" in key else stored.T
    expected = (matrix[:, 4:8] if matrix.size > 16 else matrix).reshape(4, 2, 2)
    layer = (file.parent, (5, 4), "MultiHeadAttention", {"num_heads": 2, "key_dim": 2})
    np.testing.assert_equal(
        read_weight(analyze_layer_with_block(*layer), "key_kernel", checkpoint=file), expected
    )
    block = {"file": file.name, "prefix": "a.", "layout": "pytorch"}
    np.testing.assert_equal(
        read_weight(analyze_layer_with_block(*layer, **block), "key_kernel"), expected
    )


def test_tables_may_have_leading_axes_of_one(file):
    arrays = save_arrays(file, {"cls_token": (1, 1, 4), "pos_embed": (1, 6, 4)})
    layers = [("first", "ClassToken", {}), ("it", "PositionEmbedding", {"max_length": 6})]
    analysis = analyze_in_directory(None, *build_node_chain((5, 4), *layers))
    np.testing.assert_equal(
        read_weight(analysis, "embeddings", checkpoint=file), arrays["pos_embed"][0]
    )


def test_surplus_positional_array_is_rejected(file):
    save_arrays(file, {f"it/{i}": (3,) for i in range(4)})
    nodes = build_node_chain((3,), ("it", "BatchNormalization", {"scale": False}))
    rules = [{"layer": "it", "keys": "it/", "layout": "keras"}]
    with pytest.raises(DiagramError, match="does not fit"):
        WeightStore(
            analyze_in_directory(
                file.parent, *nodes, checkpoint={"file": file.name, "matching": rules}
            )
        )


def test_missing_checkpoint_is_a_warning(tmp_path):
    (problem,) = analyze_in_directory(
        tmp_path, *build_dense_chain("a"), checkpoint="gone.npz"
    ).list_problems()
    assert (problem.severity, problem.diagnostic.file) == ("warning", "gone.npz")


def test_matching_reads_no_array(file, monkeypatch):
    save_arrays(file, make_block_shapes("up", "down", count=500))
    monkeypatch.delattr("haibal_gui.serialization.arrays.array_file.ArrayFile.read_array")
    assert [
        rule["keys"] for rule in match_checkpoint(analyze_stack(None, 500), file).build_rules()
    ] == [
        "h.{i}.up.",
        "h.{i}.down.",
    ]
