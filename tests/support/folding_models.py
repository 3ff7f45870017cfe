"""Flat diagrams with repeated blocks, for the tests of folding."""

import random

import haibal_gui


def build_encoder(layer_count=4, *, has_mask_input=True):
    """Return a BERT-like encoder with default names, and the module path of each layer."""
    diagram, scopes = haibal_gui.Diagram(), {}

    def add_layer(scope, *arguments, **keywords):
        name = diagram.add(*arguments, **keywords)
        scopes[name] = scope
        return name

    ids = diagram.add("Input", name="ids", shape=["batch", 5], dtype="int32")
    types = diagram.add("Input", name="types", shape=["batch", 5], dtype="int32")
    if has_mask_input:
        mask = diagram.add("Input", name="mask", shape=["batch", 5, 5], dtype="bool")
    else:  # Computed once, in the scope of its first use.
        mask = diagram.add("Input", name="mask", shape=["batch", 25], dtype="bool")
        mask = add_layer("/encoder/layer.0/attention", "Reshape", mask, target_shape=[5, 5])
    words = add_layer("/embeddings/words", "Embedding", ids, input_dim=20, output_dim=8)
    types = add_layer("/embeddings/types", "Embedding", types, input_dim=20, output_dim=8)
    x = add_layer("/embeddings", "Add", words, types)
    x = add_layer("/embeddings/LayerNorm", "LayerNormalization", x)
    for index in range(layer_count):
        scope = f"/encoder/layer.{index}/attention"
        y = add_layer(scope, "MultiHeadAttention", x, num_heads=2, key_dim=4, attention_mask=mask)
        x = add_layer(scope, "LayerNormalization", add_layer(scope, "Add", x, y))
        scope = f"/encoder/layer.{index}/output"
        y = add_layer(scope, "Dense", x, units=16, activation="gelu")
        y = add_layer(scope, "Dense", y, units=8)
        x = add_layer(scope, "LayerNormalization", add_layer(scope, "Add", x, y))
    diagram.add("Output", x, name="hidden")
    return diagram, scopes


def add_residual_block(diagram, x, prefix, filters, *, strides=None, activation="relu"):
    """Add a block with Keras-style names, or default names if `prefix` is None."""

    def add_layer(role, *arguments, **keywords):
        return diagram.add(*arguments, name=prefix and f"{prefix}_{role}", **keywords)

    options = {"kernel_size": 3, "padding": "same"}
    y = add_layer("conv1", "Conv2D", x, filters=filters, strides=strides or 1, **options)
    y = add_layer("bn", "BatchNormalization", y)
    y = add_layer("conv2", "Conv2D", y, filters=2 * filters, activation=activation, **options)
    if strides:
        x = add_layer("shortcut", "Conv2D", x, filters=2 * filters, kernel_size=1, strides=strides)
    return add_layer("relu", "ReLU", add_layer("add", "Add", x, y))


def build_resnet(*, is_named=True, depths=(3, 4)):
    diagram = haibal_gui.Diagram()
    x = diagram.add("Input", name="image", shape=["batch", 8, 8, 3])
    for stage, depth in enumerate(depths, 1):
        for index in range(1, depth + 1):
            prefix = f"stage{stage}_block{index}" if is_named else None
            strides = min(stage, 2) if index == 1 else None
            x = add_residual_block(diagram, x, prefix, 4 * stage, strides=strides)
    x = diagram.add("GlobalAveragePooling2D", x, name="pool")
    diagram.add("Output", diagram.add("Dense", x, name="head", units=3), name="logits")
    return diagram


def build_random_model(seed):
    """Return copies of random blocks, with side inputs, taps, ties and Define Weights nodes."""
    rng, diagram = random.Random(seed), haibal_gui.Diagram()
    x, side = (diagram.add("Input", name=name, shape=["batch", 4]) for name in ("x", "side"))
    side = diagram.add("Dense", side, units=4) if rng.random() < 0.5 else side
    block_seeds, is_named = [rng.random() for _ in range(2)], rng.random() < 0.5
    dense_names, outputs = [], []
    for index in range(rng.randint(4, 9)):
        if index == 0 or rng.random() < 0.3:
            block_seed, width = rng.choice(block_seeds), rng.choice([4, 8])
            activation = rng.choice(["tanh", "relu"])
        block_rng, tensors = random.Random(block_seed), [x]
        for position in range(block_rng.randint(3, 6)):
            name = f"block{index}_step{position}" if is_named else None
            kind, other = block_rng.randrange(4), block_rng.choice([*tensors, side])
            if kind == 0:
                x = diagram.add(block_rng.choice(["Add", "Subtract"]), x, other, name=name)
            elif kind == 1:
                x = diagram.add("LayerNormalization", x, name=name)
            else:
                if kind == 2:
                    x = diagram.add("Dense", x, name=name and f"{name}up", units=width)
                x = diagram.add("Dense", x, name=name, units=4, activation=activation)
                dense_names += [x] * (kind == 3)
            tensors.append(x)
        if rng.random() < 0.15:
            outputs.append(rng.choice(tensors[1:]))
        if dense_names and rng.random() < 0.15:
            weights = {"bias": {"constant": index}}
            x = diagram.add("DefineWeights", x, weights=weights)
            diagram.set(x, name=dense_names.pop(rng.randrange(len(dense_names))))
    if len(dense_names) > 1 and rng.random() < 0.5:
        diagram.share(*rng.sample(dense_names, 2))
    if rng.random() < 0.7:
        for source in [*outputs, x]:
            diagram.add("Output", source)
    return diagram
