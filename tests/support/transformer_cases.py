"""Cases for the attention options and the transformer layers that Keras lacks."""

import numpy as np

SEQUENCE = [2, 7, 4]
SELF_INPUTS = {"query": SEQUENCE, "value": SEQUENCE}
CROSS_INPUTS = {"query": [2, 3, 4], "value": [2, 7, 6], "key": [2, 7, 5]}
HEADS = {"num_heads": 2, "key_dim": 6}
SQUARE_HEADS = {"num_heads": 2, "key_dim": 2}  # What nn.MultiheadAttention can hold.
GROUPS = {"head_dim": 8, "num_query_heads": 4, "num_key_value_heads": 2}
ROTARY = {"rotary": "half_split"}
LONG_CONTEXT = {"rotary_factor": 4, "rotary_original_length": 64, "rotary_base": 100}

# fmt: off
# (type, input shapes, output shape, weight shapes, parameters)
VALID_CASES = [
    ("GatedMLP", SEQUENCE, SEQUENCE, [[4, 5], [4, 5], [5, 4]], {"hidden_dim": 5}),
    ("GatedMLP", [2, 4], [2, 3], [[4, 5], [5], [4, 5], [5], [5, 3], [3]],
        {"hidden_dim": 5, "units": 3, "use_bias": True, "activation": "relu"}),
    ("MixtureOfExperts", SEQUENCE, SEQUENCE, [[4, 3], [3, 4, 5], [3, 4, 5], [3, 5, 4]],
        {"hidden_dim": 5, "num_experts": 3}),
    ("MixtureOfExperts", [2, 4], [2, 4], [[4, 3], [3, 4, 5], [3, 4, 5], [3, 5, 4]],
        {"hidden_dim": 5, "num_experts": 3, "top_k": 1, "normalize_top_k": False,
         "activation": "relu"}),
    ("LayerScale", [2, 8, 7, 4], [2, 8, 7, 4], [[4]], {}),
    ("LayerScale", SEQUENCE, SEQUENCE, [[7]], {"axis": 1, "init_value": 0.1}),
    ("RelativePositionBias", {"query": [2, 3, 4], "key": SEQUENCE}, [1, 5, 3, 7], [[32, 5]],
        {"num_heads": 5}),
    ("RelativePositionBias", [2, 7], [1, 5, 7, 7], [[16, 5]],
        {"num_heads": 5, "num_buckets": 16, "bidirectional": False}),
]
# (type, input shapes, a substring of the error, parameters)
ERROR_CASES = [
    ("MultiHeadAttention", SELF_INPUTS, "even number", {"num_heads": 2, "key_dim": 3, **ROTARY}),
    ("MultiHeadAttention", SELF_INPUTS, "at most the head", {**HEADS, **ROTARY, "rotary_dim": 8}),
    ("MultiHeadAttention", SELF_INPUTS, "must exceed",
        {**HEADS, **ROTARY, "rotary_scaling": "llama3", "rotary_high_freq_factor": 1}),
    ("MultiHeadAttention", {"query": [2, 3, 7, 4], "value": [2, 3, 7, 4]}, "qk_norm needs",
        {**HEADS, "qk_norm": "rms"}),
    ("MultiHeadAttention", {**SELF_INPUTS, "attention_bias": [3, 7, 7]}, "not broadcast", HEADS),
    ("GroupQueryAttention", {**SELF_INPUTS, "padding_mask": [2, 6]}, "6 against 7", GROUPS),
    ("MixtureOfExperts", SEQUENCE, "top_k is 2", {"hidden_dim": 5, "num_experts": 1}),
    ("RelativePositionBias", SEQUENCE, "max_distance is 8", {"num_heads": 2, "max_distance": 8}),
    ("LayerScale", SEQUENCE, "batch axis", {"axis": 0}),
]
# (type, parameters, input shapes, ports with an implicit padding mask)
ATTENTION_OPTION_CASES = [
    ("MultiHeadAttention", SQUARE_HEADS, {**SELF_INPUTS, "attention_bias": [2, 7, 7]}, ()),
    ("MultiHeadAttention", SQUARE_HEADS, {**SELF_INPUTS, "padding_mask": [2, 7]}, ()),
    ("MultiHeadAttention",
        {**HEADS, "rotary": "interleaved", "rotary_dim": 4, "rotary_scaling": "yarn",
         **LONG_CONTEXT, "qk_norm": "layer", "use_key_bias": False, "value_dim": 5,
         "output_shape": [3, 2], "use_gate": True, "return_attention_scores": True},
        {**CROSS_INPUTS, "attention_bias": [3, 7]}, ("query", "value")),
    ("GroupQueryAttention",
        {**GROUPS, **ROTARY, "rotary_scaling": "llama3", **LONG_CONTEXT, "qk_norm": "rms",
         "use_bias": False, "use_query_bias": True, "score_scale": 0.5, "use_causal_mask": True,
         "sliding_window": 3},
        {**SELF_INPUTS, "attention_bias": [1, 4, 7, 7], "padding_mask": [2, 7],
         "attention_mask": [2, 7, 7]}, ()),
    ("GroupQueryAttention", {**GROUPS, "rotary_base": 100, "use_key_bias": True}, SELF_INPUTS, ()),
]
# fmt: on


def _compute_gated_mlp(input, activation="silu", **weights):
    def project(name, x):
        return x @ weights[f"{name}_kernel"] + weights.get(f"{name}_bias", 0)

    gate = project("gate", input)
    gate = gate / (1 + np.exp(-gate)) if activation == "silu" else np.maximum(gate, 0)
    return project("down", gate * project("up", input))


def _compute_mixture(input, top_k=2, normalize_top_k=True, activation="silu", **weights):
    output = np.zeros_like(input)
    for token in np.ndindex(input.shape[:-1]):
        scores = np.exp(input[token] @ weights["router_kernel"])
        selected = np.argsort(-scores)[:top_k]
        total = scores[selected].sum() if normalize_top_k else scores.sum()
        for expert in selected:
            kernels = {name: x[expert] for name, x in weights.items() if np.ndim(x) == 3}
            y = _compute_gated_mlp(input[token], activation, **kernels)
            output[token] += y * scores[expert] / total
    return output


def _compute_short_range_bias(query, embeddings, key=None, bidirectional=True, **_):
    """Return T5's bias for distances that are short enough to have a bucket each."""
    offsets = np.arange((query if key is None else key).shape[1]) - np.c_[: query.shape[1]]
    later_buckets = offsets + len(embeddings) // 2 if bidirectional else 0
    return embeddings[np.where(offsets > 0, later_buckets, -offsets)].transpose(2, 0, 1)[None]


TRANSFORMER_REFERENCES = {
    "GatedMLP": _compute_gated_mlp,
    "MixtureOfExperts": _compute_mixture,
    "RelativePositionBias": _compute_short_range_bias,
    "LayerScale": lambda input, scale, axis=-1, **_: (input.swapaxes(axis, -1) * scale).swapaxes(
        axis, -1
    ),
}
