"""Layers and functions that Keras lacks. A generated script copies those that it uses."""

import keras
import numpy as np
from keras import layers, ops


@keras.saving.register_keras_serializable("haibal")
def gelu_tanh(x):
    return ops.gelu(x, approximate=True)


@keras.saving.register_keras_serializable("haibal")
def hard_sigmoid_keras2(x):
    return ops.clip(0.2 * x + 0.5, 0.0, 1.0)


@keras.saving.register_keras_serializable("haibal")
def leaky_relu_pytorch(x):
    return ops.leaky_relu(x, negative_slope=0.01)


@keras.saving.register_keras_serializable("haibal")
class PositionEmbedding(layers.Layer):
    """Add a learned vector for each position."""

    def __init__(
        self,
        max_length,
        embeddings_initializer="uniform",
        embeddings_regularizer=None,
        embeddings_constraint=None,
        **kwargs,
    ):
        super().__init__(**kwargs)
        self.supports_masking = True
        self.max_length = max_length
        self.initializer = embeddings_initializer
        self.regularizer = embeddings_regularizer
        self.constraint = embeddings_constraint

    def build(self, input_shape):
        self.embeddings = self.add_weight(
            shape=(self.max_length, input_shape[-1]),
            initializer=self.initializer,
            regularizer=self.regularizer,
            constraint=self.constraint,
            name="embeddings",
        )

    def call(self, x):
        return x + self.embeddings[: ops.shape(x)[1]]

    def compute_output_shape(self, input_shape):
        return input_shape


@keras.saving.register_keras_serializable("haibal")
class SinusoidEmbedding(layers.Layer):
    """Add sines of the position to even features, and cosines to odd ones."""

    def call(self, x):
        features = np.arange(x.shape[-1])
        rates = 10_000.0 ** -(features // 2 * 2 / x.shape[-1])
        steps = ops.arange(ops.shape(x)[1], dtype="float32")
        angles = steps[:, None] * ops.convert_to_tensor(rates, "float32")
        waves = ops.where(features % 2 == 0, ops.sin(angles), ops.cos(angles))
        return x + ops.cast(waves, x.dtype)

    def compute_output_shape(self, input_shape):
        return input_shape


@keras.saving.register_keras_serializable("haibal")
class ClassToken(layers.Layer):
    """Prepend a learned vector to a sequence."""

    def __init__(self, initializer="zeros", **kwargs):
        super().__init__(**kwargs)
        self.initializer = initializer

    def build(self, input_shape):
        self.token = self.add_weight(input_shape[-1:], self.initializer, name="token")

    def call(self, x):
        return ops.concatenate([ops.zeros_like(x[:, :1]) + self.token, x], axis=1)

    def compute_mask(self, x, mask):
        return None  # The model passes masks explicitly.

    def compute_output_shape(self, input_shape):
        batch, steps, width = input_shape
        return batch, steps and steps + 1, width


@keras.saving.register_keras_serializable("haibal")
class Constant(layers.Layer):
    """A weight as a tensor. Its input only connects it to the model."""

    def __init__(self, shape, initializer="zeros", **kwargs):
        super().__init__(**kwargs)
        self.value = self.add_weight(tuple(shape), initializer, name="value")

    def call(self, _):
        return ops.copy(self.value)

    def compute_output_shape(self, _):
        return self.value.shape


@keras.saving.register_keras_serializable("haibal")
class TiedDense(layers.Layer):
    """A Dense layer whose kernel is an Embedding's table, transposed."""

    def __init__(self, embedding, activation=None, use_bias=True, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True
        self.embedding = embedding
        self.activation = keras.activations.get(activation)
        shape = (embedding.input_dim,)
        self.bias = self.add_weight(shape, "zeros", name="bias") if use_bias else None

    def call(self, x):
        y = ops.matmul(x, ops.transpose(self.embedding.embeddings))
        return self.activation(y if self.bias is None else y + self.bias)

    def get_config(self):
        return super().get_config() | {
            "embedding": self.embedding,
            "activation": keras.activations.serialize(self.activation),
            "use_bias": self.bias is not None,
        }

    @classmethod
    def from_config(cls, config):
        embedding = keras.saving.deserialize_keras_object(config.pop("embedding"))
        return cls(embedding, **config)


@keras.saving.register_keras_serializable("haibal")
class Padding(layers.Layer):
    """Pad each axis after the batch at both ends. `lowest` pads with -inf."""

    def __init__(self, amounts, lowest=False, **kwargs):
        super().__init__(**kwargs)
        self.amounts = (0, *amounts)
        self.value = -np.inf if lowest else 0.0

    def call(self, x):
        return ops.pad(x, [(n, n) for n in self.amounts], constant_values=self.value)

    def compute_output_shape(self, input_shape):
        pairs = zip(input_shape, self.amounts, strict=True)
        return tuple(size and size + 2 * amount for size, amount in pairs)


@keras.saving.register_keras_serializable("haibal")
class Shaped(layers.Layer):
    """Override an output shape that Keras infers incorrectly."""

    def __init__(self, shape, **kwargs):
        super().__init__(**kwargs)
        self.shape = tuple(shape)

    def call(self, x):
        return ops.copy(x)

    def compute_mask(self, x, mask):
        return None  # The model passes masks explicitly.

    def compute_output_shape(self, _):
        return self.shape


@keras.saving.register_keras_serializable("haibal")
class UnevenAttention(layers.MultiHeadAttention):
    """Zero-pads keys and values to the same width, which JAX requires."""

    def _compute_attention(self, query, key, value, *args, **kwargs):
        width = max(key.shape[-1], value.shape[-1])
        padded = [
            ops.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, width - x.shape[-1])])
            for x in (query, key, value)
        ]
        output, scores = super()._compute_attention(*padded, *args, **kwargs)
        return output[..., : value.shape[-1]], scores


@keras.saving.register_keras_serializable("haibal")
class Keras2Attention(layers.MultiHeadAttention):
    """As in Keras 2, a fully masked query gets uniform scores."""

    def _masked_softmax(self, attention_scores, attention_mask=None):
        scores = super()._masked_softmax(attention_scores, attention_mask)
        axes = self._softmax.axis
        count = ops.sum(ops.ones_like(scores), axes, keepdims=True)
        return ops.where(ops.any(scores > 0, axes, keepdims=True), scores, 1 / count)


@keras.saving.register_keras_serializable("haibal")
class CrossGroupQueryAttention(layers.GroupQueryAttention):
    """Adds shape inference for a query and a value of different widths."""

    def compute_output_shape(self, query_shape, value_shape, key_shape=None):
        return query_shape


@keras.saving.register_keras_serializable("haibal")
class CausalMask(layers.Layer):
    """True where a query does not come before a value."""

    def call(self, query, value):
        return ops.tri(ops.shape(query)[1], ops.shape(value)[1], dtype="bool")[None]

    def compute_output_spec(self, query, value):
        return keras.KerasTensor((1, query.shape[1], value.shape[1]), "bool")


@keras.saving.register_keras_serializable("haibal")
class Ignore(layers.Layer):
    """Connects unused tensors, because Keras prunes layers that reach no output."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.supports_masking = True

    def call(self, x, unused):
        return x


def reuse(shared, layer):
    """Return the first layer that was created with the name of `layer`."""
    return shared.setdefault(layer.name, layer)


def load_weights(model, path):
    """Set the weights that the file has. The others keep their initial values."""
    by_name = {layer.name: layer for layer in model.layers}
    with np.load(path) as arrays:
        for key, values in arrays.items():
            name, index = key.split("/")
            by_name[name].weights[int(index)].assign(values)
    for layer in model.layers:
        inner = getattr(layer, "layer", layer)
        if isinstance(inner, layers.Normalization):
            inner.finalize_state()
