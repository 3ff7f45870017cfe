"""Transformer layers that Keras lacks. Each has the name and parameters of its node."""

import keras
import numpy as np
from keras import layers, ops

from shared_positions import compute_position_buckets, compute_rotary_frequencies


class ConfiguredLayer(layers.Layer):
    """A layer that keeps the arguments in `config` as attributes, and saves them."""

    def __init__(self, config, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True
        self.config_names = tuple(config)
        for name, value in config.items():
            is_serialized = isinstance(value, dict)
            load = keras.saving.deserialize_keras_object
            setattr(self, name, load(value) if is_serialized else value)

    def get_config(self):
        config = {name: getattr(self, name) for name in self.config_names}
        return super().get_config() | keras.saving.serialize_keras_object(config)


def rotate_heads(x, dim, interleaved, **options):
    """Rotate the first `dim` features of [batch, time, heads, features] by position."""
    frequencies, amplitude = compute_rotary_frequencies(dim, **options)
    positions = ops.arange(ops.shape(x)[1], dtype="float32")
    angles = positions[:, None, None] * ops.array(frequencies, "float32")
    cos = ops.cast(ops.cos(angles) * amplitude, x.dtype)
    sin = ops.cast(ops.sin(angles) * amplitude, x.dtype)
    if interleaved:
        a, b = x[..., 0:dim:2], x[..., 1:dim:2]
    else:
        a, b = x[..., : dim // 2], x[..., dim // 2 : dim]
    # Queries and keys get the same feature order, so their products do not depend on it.
    return ops.concatenate([a * cos - b * sin, b * cos + a * sin, x[..., dim:]], -1)


class ExtendedAttention(ConfiguredLayer):
    """Multi-head attention with rotary embeddings, head norms and a score bias."""

    def __init__(self, sizes, **kwargs):
        defaults = {
            **dict.fromkeys(["sliding_window", "score_scale", "qk_norm", "seed"]),
            **{
                f"use_{name}_bias": None for name in ("query", "key", "value", "output")
            },
            **dict.fromkeys(["kernel_regularizer", "kernel_constraint"]),
            **dict.fromkeys(["bias_regularizer", "bias_constraint"]),
            "kernel_initializer": "glorot_uniform",
            "bias_initializer": "zeros",
            "use_bias": True,
            "use_gate": False,
            "dropout": 0.0,
            "qk_norm_epsilon": 1e-6,
            "rotary": None,
            "rotary_dim": None,
        }
        config = {name: kwargs.pop(name, value) for name, value in defaults.items()}
        names = [name for name in kwargs if name.startswith("rotary_")]
        rotary = {name: kwargs.pop(name) for name in names}
        super().__init__(sizes | config | rotary, **kwargs)
        self.rotary_names = tuple(names)
        if self.dropout:
            self.seed_generator = keras.random.SeedGenerator(self.seed)

    def add_projection(self, name, input_shape, output_shape):
        use_bias = getattr(self, f"use_{name}_bias", None)
        shapes = {"kernel": (*input_shape, *output_shape)}
        if self.use_bias if use_bias is None else use_bias:
            shapes["bias"] = output_shape
        for kind, shape in shapes.items():
            weight = self.add_weight(
                shape=shape,
                initializer=getattr(self, f"{kind}_initializer"),
                regularizer=getattr(self, f"{kind}_regularizer"),
                constraint=getattr(self, f"{kind}_constraint"),
                name=f"{name}_{kind}",
            )
            setattr(self, weight.name, weight)

    def build(self, query_shape, value_shape, key_shape=None):
        heads, value_heads, key_dim, value_dim, features = self.get_sizes()
        self.features = tuple(features or query_shape[-1:])
        key_shape = key_shape or value_shape
        self.add_projection("query", query_shape[-1:], (heads, key_dim))
        self.add_projection("key", key_shape[-1:], (value_heads, key_dim))
        if self.use_gate:
            self.add_projection("gate", query_shape[-1:], (heads, value_dim))
        self.add_projection("value", value_shape[-1:], (value_heads, value_dim))
        self.add_projection("output", (heads, value_dim), self.features)
        for name in ("query", "key") if self.qk_norm else ():
            scale = self.add_weight((key_dim,), "ones", name=f"{name}_norm_scale")
            setattr(self, scale.name, scale)
            if self.qk_norm == "layer":
                offset = self.add_weight(
                    (key_dim,), "zeros", name=f"{name}_norm_offset"
                )
                setattr(self, offset.name, offset)

    def apply_projection(self, name, x, axis_count=1):
        y = ops.tensordot(x, getattr(self, f"{name}_kernel"), axis_count)
        return y + getattr(self, f"{name}_bias", 0)

    def encode_heads(self, name, x):
        x = self.apply_projection(name, x)
        if self.qk_norm == "layer":
            x = x - ops.mean(x, -1, keepdims=True)
        if self.qk_norm:
            variance = ops.mean(ops.square(ops.cast(x, "float32")), -1, keepdims=True)
            x = x * ops.cast(ops.rsqrt(variance + self.qk_norm_epsilon), x.dtype)
            x = x * getattr(self, f"{name}_norm_scale")
            x = x + getattr(self, f"{name}_norm_offset", 0)
        if not self.rotary:
            return x
        options = {
            n.removeprefix("rotary_"): getattr(self, n) for n in self.rotary_names
        }
        dim = self.rotary_dim or x.shape[-1]
        return rotate_heads(x, dim, self.rotary == "interleaved", **options)

    def call(
        self,
        query,
        value,
        key=None,
        attention_mask=None,
        attention_bias=None,
        use_causal_mask=False,
        return_attention_scores=False,
        training=False,
    ):
        heads, value_heads, key_dim, *_ = self.get_sizes()
        keys = self.encode_heads("key", value if key is None else key)
        values = self.apply_projection("value", value)
        keys, values = (ops.repeat(x, heads // value_heads, 2) for x in (keys, values))
        queries = ops.transpose(self.encode_heads("query", query), (0, 2, 1, 3))
        scores = ops.cast(queries @ ops.transpose(keys, (0, 2, 3, 1)), "float32")
        scores *= key_dim**-0.5 if self.score_scale is None else self.score_scale
        if attention_bias is not None:
            scores = scores + ops.cast(attention_bias, "float32")
        rows, columns = (ops.arange(ops.shape(x)[1]) for x in (query, value))
        distances = rows[:, None] - columns
        allowed = ops.logical_or(distances >= 0, not use_causal_mask)
        if self.sliding_window:
            allowed = allowed & (ops.abs(distances) < self.sliding_window)
        if attention_mask is not None:
            mask = ops.cast(attention_mask, "bool")
            allowed = allowed & (mask[:, None] if len(mask.shape) == 3 else mask)
        scores = ops.softmax(ops.where(allowed, scores, -1e30))
        # These options give a fully masked query zero scores.
        is_limited = use_causal_mask or self.sliding_window
        has_zeros = is_limited or self.dropout or return_attention_scores
        if has_zeros and self.zero_blind_queries:
            scores = ops.where(ops.any(allowed, -1, keepdims=True), scores, 0)
        scores = weights = ops.cast(scores, values.dtype)
        if training and self.dropout:
            weights = keras.random.dropout(
                scores, self.dropout, seed=self.seed_generator
            )
        y = ops.transpose(weights @ ops.transpose(values, (0, 2, 1, 3)), (0, 2, 1, 3))
        if self.use_gate:
            y = y * ops.sigmoid(self.apply_projection("gate", query))
        y = self.apply_projection("output", y, 2)
        return (y, scores) if return_attention_scores else y

    def compute_output_spec(self, query, value, key=None, **options):
        batch = value.shape[0] if query.shape[0] == 1 else query.shape[0]
        steps, dtype = query.shape[1], self.compute_dtype
        y = keras.KerasTensor((batch, steps, *self.features), dtype)
        scores = (batch, self.get_sizes()[0], steps, value.shape[1])
        has_scores = options.get("return_attention_scores")
        return (y, keras.KerasTensor(scores, dtype)) if has_scores else y


@keras.saving.register_keras_serializable("haibal")
class MultiHeadAttention(ExtendedAttention):
    def __init__(
        self,
        num_heads,
        key_dim,
        value_dim=None,
        output_shape=None,
        zero_blind_queries=True,
        **kwargs,
    ):
        sizes = {"num_heads": num_heads, "key_dim": key_dim, "value_dim": value_dim}
        super().__init__(sizes | {"zero_blind_queries": zero_blind_queries}, **kwargs)
        self.output_features = output_shape

    def get_sizes(self):
        heads, value_dim = self.num_heads, self.value_dim or self.key_dim
        return heads, heads, self.key_dim, value_dim, self.output_features

    def get_config(self):
        return super().get_config() | {"output_shape": self.output_features}


@keras.saving.register_keras_serializable("haibal")
class GroupQueryAttention(ExtendedAttention):
    def __init__(
        self,
        head_dim,
        num_query_heads,
        num_key_value_heads,
        zero_blind_queries=True,
        **kwargs,
    ):
        sizes = {
            "head_dim": head_dim,
            "num_query_heads": num_query_heads,
            "num_key_value_heads": num_key_value_heads,
        }
        super().__init__(sizes | {"zero_blind_queries": zero_blind_queries}, **kwargs)

    def get_sizes(self):
        heads = self.num_query_heads, self.num_key_value_heads
        return *heads, self.head_dim, self.head_dim, None


@keras.saving.register_keras_serializable("haibal")
class RelativePositionBias(ConfiguredLayer):
    """T5's score bias, as [1, heads, query time, key time]."""

    def __init__(
        self,
        num_heads,
        num_buckets=32,
        max_distance=128,
        bidirectional=True,
        embeddings_initializer="uniform",
        **kwargs,
    ):
        config = {
            "num_heads": num_heads,
            "num_buckets": num_buckets,
            "max_distance": max_distance,
            "bidirectional": bidirectional,
            "embeddings_initializer": embeddings_initializer,
        }
        super().__init__(config, **kwargs)
        self.buckets = np.array(
            compute_position_buckets(num_buckets, max_distance, bidirectional), "int32"
        )
        self.embeddings = self.add_weight(
            (num_buckets, num_heads), self.embeddings_initializer, name="embeddings"
        )

    def call(self, query, key=None):
        key = query if key is None else key
        rows, columns = (ops.arange(ops.shape(x)[1]) for x in (query, key))
        offsets = ops.clip(
            columns - rows[:, None], -self.max_distance, self.max_distance
        )
        buckets = ops.take(self.buckets, offsets + self.max_distance, axis=0)
        return ops.transpose(ops.take(self.embeddings, buckets, axis=0), (2, 0, 1))[
            None
        ]

    def compute_mask(self, query, mask):
        return None

    def compute_output_spec(self, query, key=None):
        steps = query.shape[1], (query if key is None else key).shape[1]
        return keras.KerasTensor((1, self.num_heads, *steps), self.compute_dtype)


@keras.saving.register_keras_serializable("haibal")
class GatedMLP(ConfiguredLayer):
    """down(activation(gate(x)) * up(x))."""

    def __init__(
        self,
        hidden_dim,
        activation="silu",
        units=None,
        use_bias=False,
        kernel_initializer="glorot_uniform",
        **kwargs,
    ):
        config = {
            "hidden_dim": hidden_dim,
            "activation": activation,
            "units": units,
            "use_bias": use_bias,
            "kernel_initializer": kernel_initializer,
        }
        super().__init__(config, **kwargs)

    def add_projection(self, name, *shape):
        kernel = self.add_weight(shape, self.kernel_initializer, name=f"{name}_kernel")
        if not self.use_bias:
            return kernel, 0
        return kernel, self.add_weight(shape[1:], "zeros", name=f"{name}_bias")

    def build(self, input_shape):
        width, hidden = input_shape[-1], self.hidden_dim
        self.gate_kernel, self.gate_bias = self.add_projection("gate", width, hidden)
        self.up_kernel, self.up_bias = self.add_projection("up", width, hidden)
        units = self.units or width
        self.down_kernel, self.down_bias = self.add_projection("down", hidden, units)

    def call(self, x):
        gate = ops.matmul(x, self.gate_kernel) + self.gate_bias
        up = ops.matmul(x, self.up_kernel) + self.up_bias
        hidden = keras.activations.get(self.activation)(gate) * up
        return ops.matmul(hidden, self.down_kernel) + self.down_bias

    def compute_output_shape(self, input_shape):
        return (*input_shape[:-1], self.units or input_shape[-1])


@keras.saving.register_keras_serializable("haibal")
class MixtureOfExperts(ConfiguredLayer):
    """Compute every gated MLP, and sum the outputs of each token's `top_k`."""

    def __init__(
        self,
        hidden_dim,
        num_experts,
        activation="silu",
        top_k=2,
        normalize_top_k=True,
        kernel_initializer="glorot_uniform",
        **kwargs,
    ):
        config = {
            "hidden_dim": hidden_dim,
            "num_experts": num_experts,
            "activation": activation,
            "top_k": top_k,
            "normalize_top_k": normalize_top_k,
            "kernel_initializer": kernel_initializer,
        }
        super().__init__(config, **kwargs)

    def add_kernel(self, name, *shape):
        return self.add_weight(shape, self.kernel_initializer, name=f"{name}_kernel")

    def build(self, input_shape):
        count, width, hidden = self.num_experts, input_shape[-1], self.hidden_dim
        self.router_kernel = self.add_kernel("router", width, count)
        self.gate_kernel = self.add_kernel("gate", count, width, hidden)
        self.up_kernel = self.add_kernel("up", count, width, hidden)
        self.down_kernel = self.add_kernel("down", count, hidden, width)

    def call(self, x):
        probabilities = ops.softmax(ops.matmul(x, self.router_kernel))
        weights, selected = ops.top_k(probabilities, self.top_k)
        if self.normalize_top_k:
            weights = weights / ops.sum(weights, -1, keepdims=True)
        is_selected = ops.one_hot(selected, self.num_experts, dtype=weights.dtype)
        weights = ops.sum(is_selected * weights[..., None], -2)
        gate = ops.tensordot(x, self.gate_kernel, [[-1], [1]])
        up = ops.tensordot(x, self.up_kernel, [[-1], [1]])
        hidden = keras.activations.get(self.activation)(gate) * up
        return ops.tensordot(hidden * weights[..., None], self.down_kernel, 2)

    def compute_output_shape(self, input_shape):
        return input_shape


@keras.saving.register_keras_serializable("haibal")
class LayerScale(ConfiguredLayer):
    """Multiply each channel by a learned scale."""

    def __init__(self, axis=-1, init_value=1e-5, **kwargs):
        super().__init__({"axis": axis, "init_value": init_value}, **kwargs)

    def build(self, input_shape):
        initializer = keras.initializers.Constant(self.init_value)
        self.scale = self.add_weight(
            (input_shape[self.axis],), initializer, name="scale"
        )

    def call(self, x):
        return ops.moveaxis(ops.moveaxis(x, self.axis, -1) * self.scale, -1, self.axis)

    def compute_output_shape(self, input_shape):
        return input_shape
