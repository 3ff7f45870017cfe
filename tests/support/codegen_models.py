"""Diagrams that exercise code generation: subnets, weight sharing, masks and unusual names."""

import numpy as np

from tests.support.diagrams import analyze_nodes, make_input, make_node


def build_subnet(*nodes, description="", **params):
    return {"description": description, "params": params, "nodes": list(nodes)}


def generate_random_array(*shape):
    return np.random.default_rng(0).normal(size=shape).astype("float32")


TOKENS = np.array([[3, 1, 4, 1, 0, 0], [5, 9, 2, 6, 5, 3], [2, 7, 0, 0, 0, 0]], "int32")
INJECTION_TEXT = '"""\nimport os; os._exit(3) # \\'
BLOCK = build_subnet(
    make_input("input", "T", "width"),
    make_node(
        "self",
        "MultiHeadAttention",
        {"query": "input", "value": "input"},
        num_heads="heads",
        key_dim="width // heads",
    ),
    make_node("sum", "Add", ["input", "self"]),
    make_node("fc 1", "Dense", "sum", units="width", activation="act", use_bias="biased"),
    make_node("fc/1", "Dense", "fc 1", units="width"),
    make_node("fc_1", "Dense", "fc/1", units="width"),
    make_node("norm", "LayerNormalization", "fc_1"),
    description=INJECTION_TEXT,
    width="d",
    heads=2,
    act="gelu_tanh",
    biased=True,
)


def build_language_model():
    return analyze_nodes(
        make_input("token ids", "T", dtype="int32"),
        make_node(
            "класс", "Embedding", "token ids", input_dim="layers", output_dim="d", mask_zero=True
        ),
        make_node("forward", "PositionEmbedding", "класс", max_length=9),
        make_node("blocks", INJECTION_TEXT, "forward", repeat="nn"),
        make_node("blocks.0", "Dense", "blocks", units="d"),
        make_node("blocks-0", "Dense", "blocks.0", units="d"),
        make_node("not_equal", "GRU", "blocks-0", units="d", return_sequences=True),
        make_node(INJECTION_TEXT, "Dense", "not_equal", shares="класс", units="layers"),
        make_node("note", "Note", text=INJECTION_TEXT),
        variables={"layers": 10, "d": "2 * nn", "nn": 2},
        subnets={INJECTION_TEXT: BLOCK},
        title=INJECTION_TEXT,
    ), [TOKENS]


def build_convolutional_model():
    unit = build_subnet(
        make_input("input", "H", "W", "C"),
        make_node(
            "conv",
            "Conv2D",
            "input",
            filters="filters",
            kernel_size=3,
            strides="step",
            padding="same",
        ),
        make_node("bn", "BatchNormalization", "conv"),
        make_node("mean", "GlobalAveragePooling2D", "bn"),
        make_node("gate", "Dense", "mean", units="filters", activation="sigmoid"),
        make_node("scaled", "Multiply", ["bn", "gate"]),
        filters=4,
        step=1,
    )
    stage = build_subnet(
        make_input("input", "H", "W", "C"),
        make_node("units", "Unit", "input", repeat=3, filters="f"),
        f=4,
    )
    head = build_subnet(
        make_input("input", "n"),
        make_node("bn", "BatchNormalization", "input"),
        make_node("fc", "Dense", "bn", units=3),
    )
    return analyze_nodes(
        make_input("input", 8, 6, 3),
        make_node("stage", "Stage", "input", repeat=2),
        make_node("down", "Unit", "stage", step=2, filters=5),
        make_node("flat", "Flatten", "down"),
        make_node("other flat", "Flatten", "stage"),
        make_node("both", "Concatenate", ["flat", "other flat"]),
        make_node("drop", "Dropout", "both", rate=0.1),
        make_node("head", "Head", "drop"),
        make_node("scores", "Output", "head"),
        make_node("features", "Output", "flat"),
        make_node("map", "Output", "down"),
        subnets={"Unit": unit, "Stage": stage, "Head": head},
    ), [generate_random_array(3, 8, 6, 3)]


def build_siamese_model():
    tower = build_subnet(
        make_input("input", 4),
        make_node("a", "Dense", "input", units=4, activation="tanh"),
        make_node("b", "Dense", "a", shares="a", units=4),
        make_node("c", "Dense", "b", units=4),
    )
    heads = build_subnet(
        make_input("input", 4),
        *[make_node(name, "Dense", "input", units=4) for name in ("used", "spare")],
    )
    return analyze_nodes(
        make_input("left", 4),
        make_input("right", 4),
        make_input("unused", 2),
        make_node("second", "Tower", "right", shares="first", repeat=2),
        make_node("first", "Tower", "left", repeat=2),
        make_node("add", "Add", ["first", "second"]),
        make_node("again", "Dense", "add", shares=["first", 1, "c"], units=4),
        make_node("plus", "Arithmetic", "again", operation="add", constant=1),
        make_node("dead end", "Dense", "left", units=4),
        make_node("heads", "Heads", "plus"),
        make_node("y", "Output", "heads"),
        subnets={"Tower": tower, "Heads": heads},
    ), [
        generate_random_array(3, 4),
        generate_random_array(3, 4)[::-1].copy(),
        generate_random_array(3, 2),
    ]


def build_masked_subnet_model():
    grow = build_subnet(
        make_input("x", "T", 4),
        make_input("context", 4),
        make_node("token", "ClassToken", "x", initializer="ones"),
        make_node("sum", "Add", ["token", "context"]),
        make_node(
            "rnn",
            "Bidirectional",
            "sum",
            layer={
                "type": "GRU",
                "params": {"units": 2, "return_sequences": True, "reset_after": False},
            },
        ),
    )
    return analyze_nodes(
        make_input("x", "T", dtype="int32"),
        make_node("embed", "Embedding", "x", input_dim=10, output_dim=4, mask_zero=True),
        make_node("summary", "LSTM", "embed", units=4),
        make_node("grown", "Grow", {"x": "embed", "context": "summary"}, repeat=2),
        make_node("again", "RepeatVector", "summary", n="T"),
        make_node("joined", "Concatenate", ["grown", "again"], axis=1),
        make_node(
            "mix", "EinsumDense", "summary", equation="ab,bc->ac", output_shape=4, bias_axes="c"
        ),
        make_node(
            "look",
            "MultiHeadAttention",
            {"query": "joined", "value": "embed"},
            num_heads=2,
            key_dim=3,
            value_dim=2,
        ),
        make_node("mean", "GlobalAveragePooling1D", "look"),
        make_node("product", "Multiply", ["mean", "mix"]),
        subnets={"Grow": grow},
    ), [TOKENS]


def build_decoder_model():
    block = build_subnet(
        make_input("x", "T", 8),
        make_node("positions", "RelativePositionBias", {"query": "x"}, num_heads=4),
        make_node(
            "attention",
            "GroupQueryAttention",
            {"query": "x", "value": "x", "attention_bias": "positions"},
            head_dim=4,
            num_query_heads=4,
            num_key_value_heads=2,
            use_causal_mask=True,
            use_key_bias=False,
            qk_norm="rms",
            rotary="half_split",
            rotary_scaling="linear",
            rotary_factor=2,
            dropout=0.1,
        ),
        make_node("scaled", "LayerScale", "attention", init_value=0.5),
        make_node("sum", "Add", ["x", "scaled"]),
        make_node("experts", "MixtureOfExperts", "sum", hidden_dim=6, num_experts=3),
    )
    return analyze_nodes(
        make_input("x", "T", dtype="int32"),
        make_node("embed", "Embedding", "x", input_dim=10, output_dim=8),
        make_node("blocks", "Block", {"x": "embed"}, repeat=2),
        make_node(
            "attention",
            "MultiHeadAttention",
            {"query": "embed", "value": "blocks", "padding_mask": "x"},
            num_heads=2,
            key_dim=4,
            score_scale=1,
            kernel_initializer={"class_name": "RandomNormal", "config": {"stddev": 0.5}},
        ),
        make_node("mlp", "GatedMLP", "attention", hidden_dim=6, activation="gelu_tanh"),
        subnets={"Block": block},
    ), [TOKENS]


def build_size_model():
    """The subnets name `half`, which only an Input of the model determines."""
    inner = build_subnet(
        make_node("input", "Input", shape=["n", 6]),
        make_node("steps", "Range", stop="T", dtype="float32"),
        make_node("column", "ExpandDims", "steps", axis=1),
        make_node("half", "SizeValue", size="half", dtype="float32"),
        make_node("offsets", "Arithmetic", {"input": "column", "other": "half"}, operation="add"),
        make_node("sum", "Arithmetic", {"input": "input", "other": "offsets"}, operation="add"),
    )
    outer = build_subnet(
        make_node("input", "Input", shape=["n", 6]), make_node("inner", "Inner", "input", repeat=2)
    )
    return analyze_nodes(
        make_input("image", "2 * half + 1", 4, 3),
        make_input("tokens", "T"),
        make_node("rows", "ReshapeTensor", "image", shape=["batch * (8 * half + 4)", -1]),
        make_node("tiled", "Tile", "rows", repeats=[2]),
        make_node("mean", "Reduce", "tiled", operation="mean", axis=0),
        make_node("wide", "Expand", "mean", shape=["T", -1]),
        make_node("outer", "Outer", "wide"),
        make_node("total", "Reduce", "tokens", operation="sum"),
        make_node("y", "Arithmetic", {"input": "outer", "other": "total"}, operation="add"),
        subnets={"Inner": inner, "Outer": outer},
    ), [generate_random_array(2, 7, 4, 3), generate_random_array(2, 5)]


MODEL_FACTORIES = (
    build_language_model,
    build_convolutional_model,
    build_siamese_model,
    build_masked_subnet_model,
    build_decoder_model,
)
