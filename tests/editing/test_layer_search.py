"""Parsing of Quick Drop queries."""

import pytest

from haibal_gui.editing.layer_search import PaletteEntry, search_layers
from haibal_gui.layers import LAYER_REGISTRY

PALETTE_ENTRIES = [PaletteEntry(layer_class) for layer_class in LAYER_REGISTRY.values()]

EXPECTED_BY_QUERY = {
    "conv2d 64 3": ("Conv2D", {"filters": 64, "kernel_size": 3}),
    "conv 64 3, 5 same relu": (
        "Conv2D",
        {"filters": 64, "kernel_size": [3, 5], "padding": "same", "activation": "relu"},
    ),
    "conv 1d 8 3 strides=2": ("Conv1D", {"filters": 8, "kernel_size": 3, "strides": 2}),
    "dense 10 softmax": ("Dense", {"units": 10, "activation": "softmax"}),
    "Dense 4 * width bias=false": ("Dense", {"units": "4*width", "use_bias": False}),
    "dense 4 relu": ("Dense", {"units": 4, "activation": "relu"}),
    "dense n - 1": ("Dense", {"units": "n-1"}),
    "lstm 8 return_sequences": ("LSTM", {"units": 8, "return_sequences": True}),
    "mha 8 64": ("MultiHeadAttention", {"num_heads": 8, "key_dim": 64}),
    "dropout 0.1": ("Dropout", {"rate": 0.1}),
    "droput": ("Dropout", {}),
    "layer norm": ("LayerNormalization", {}),
    "maxpool 2": ("MaxPooling2D", {"pool_size": 2}),
    "input 28 28 1": ("Input", {"shape": ["batch", 28, 28, 1]}),
    "input 28, 28, 1": ("Input", {"shape": ["batch", 28, 28, 1]}),
    "input [batch, T, 4]": ("Input", {"shape": ["batch", "T", 4]}),
    "input batch_len 4": ("Input", {"shape": ["batch", "batch_len", 4]}),
    "input None 4": ("Input", {"shape": ["batch", None, 4]}),
    "input T (H+1)//2": ("Input", {"shape": ["batch", "T", "(H+1)//2"]}),
    "reshape 7 7 64": ("Reshape", {"target_shape": [7, 7, 64]}),
    "reshape 7 -1": ("Reshape", {"target_shape": [7, -1]}),
    "note a, b = c": ("Note", {"text": "a, b = c"}),
}


@pytest.mark.parametrize("line", EXPECTED_BY_QUERY)
def test_query_parses_to_layer_and_parameters(line):
    match = search_layers(line, PALETTE_ENTRIES)[0]
    assert (match.entry.layer_class.type_name, match.params, match.unparsed_words) == (
        *EXPECTED_BY_QUERY[line],
        (),
    )


def test_exact_layer_name_ranks_first():
    for entry in PALETTE_ENTRIES:
        for name in (entry.layer_class.title, entry.layer_class.type_name.lower()):
            assert search_layers(name, PALETTE_ENTRIES)[0][:2] == (entry, {})


def test_node_names_become_wires_and_unknown_arguments_stay_unparsed():
    match = search_layers(
        "mha 2 4 memory key=k name=cross zzz=1", PALETTE_ENTRIES, {"memory", "k"}
    )[0]
    assert (match.wires, match.name) == (((None, "memory"), ("key", "k")), "cross")
    assert match.unparsed_words == ("zzz=1",)


def test_empty_query_matches_all_layers_and_unknown_query_none():
    assert len(search_layers("", PALETTE_ENTRIES)) == len(PALETTE_ENTRIES)
    assert search_layers("qqqq", PALETTE_ENTRIES) == []


@pytest.mark.parametrize(
    ("line", "input_rank", "expected_type"),
    [
        ("conv 8 3", 3, "Conv1D"),
        ("conv", 4, "Conv2D"),
        ("conv", 5, "Conv3D"),
        ("conv", 2, "Conv2D"),
        ("pool", 3, "MaxPooling1D"),
        ("pool", 5, "MaxPooling3D"),
        ("global average", 3, "GlobalAveragePooling1D"),
        ("convlstm", 4, "ConvLSTM1D"),
        ("conv2d", 3, "Conv2D"),
        ("conv 2d", 3, "Conv2D"),
    ],
)
def test_variant_follows_the_input_rank_unless_it_is_typed(line, input_rank, expected_type):
    type_names = [
        match.entry.layer_class.type_name
        for match in search_layers(line, PALETTE_ENTRIES, (), input_rank)
    ]
    assert type_names[0] == expected_type
    assert len(type_names) == len(set(type_names))
    assert {
        match.entry.layer_class.type_name for match in search_layers(line, PALETTE_ENTRIES)
    } <= set(type_names)
