"""Write keras<major>.zip: small models from the installed Keras, with reference results.

Run it once with Keras 3, and once with TensorFlow 2.15 for Keras 2.
"""

import json
import tempfile
import zipfile
from pathlib import Path

import keras
import numpy as np
from keras import layers as kl

MAJOR = int(keras.__version__[0])
if MAJOR == 2:
    import tensorflow as tf

    mean, concat, reshape, transpose = tf.reduce_mean, tf.concat, tf.reshape, tf.transpose
    ops, nn, clip = tf, tf.nn, tf.clip_by_value
else:
    ops = nn = keras.ops
    mean, concat, reshape, transpose = ops.mean, ops.concatenate, ops.reshape, ops.transpose
    clip = ops.clip


def chain():
    return keras.Sequential(
        [
            kl.Conv2D(2, 3, input_shape=(6, 6, 1), activation="hard_sigmoid"),
            kl.BatchNormalization(),
            kl.LeakyReLU(0.1),
            kl.DepthwiseConv2D(2, activation=kl.ReLU(0.5)),
            kl.Reshape((3, 6)),
            kl.RNN(kl.GRUCell(2, reset_after=False, recurrent_activation="hard_sigmoid")),
        ]
    )


def operations():
    x = keras.Input((4, 6), name="x")
    y = clip(1 - x[:, ::-1, 1:-1] / 3, 0.8, 1.1)
    y = concat([y, nn.gelu(x), ops.sqrt(ops.abs(x)) ** 3], axis=-1)
    left, right = ops.split(y, 2, axis=2)
    y = nn.softmax(ops.matmul(left, transpose(right, [0, 2, 1])), axis=1)
    y = reshape(y - mean(y, axis=2, keepdims=True), [-1, 2, 8])
    y = ops.squeeze(ops.expand_dims(-y, 1), 1)[:, :, 0, None] + ops.cast(y > 0, "float32")
    return keras.Model(x, kl.Dense(2)(nn.leaky_relu(y)))


def nested():
    a, b = keras.Input((3,), name="a"), keras.Input((3,), name="b")
    dense = kl.Dense(3, name="twice")
    inner = keras.Sequential([kl.BatchNormalization(), kl.Dense(3)], name="Dense")
    pair = keras.Model([a, b], [inner(dense(dense(a))), kl.Subtract()([b, a])], name="pair")
    x, y = keras.Input((3,), name="x"), keras.Input((3,), name="y")
    drop = kl.Dropout(0.5, name="drop")
    first, second = pair([drop(x), drop(y)])
    third, fourth = pair([second, first])
    return keras.Model([y, x], [fourth, third, first])


def frames():
    frame = keras.Input((4, 4, 1))
    x = kl.BatchNormalization()(kl.Conv2D(2, 2)(frame))
    x = kl.Concatenate(axis=3)([x, kl.Add()([x, kl.Conv2D(2, 1)(x)])])
    eye = keras.Model(frame, kl.Flatten()(x), name="eye")
    head = keras.Sequential([kl.Dense(3), kl.BatchNormalization(), kl.Dense(2)], name="head")
    clip = keras.Input((None, 4, 4, 1), name="clip")
    x = kl.TimeDistributed(head, name="heads")(kl.TimeDistributed(eye, name="eyes")(clip))
    return keras.Model(clip, kl.SimpleRNN(2)(x))


def sequences():
    source, target = keras.Input((None, 2), name="source"), keras.Input((None, 2), name="target")
    memory, *states = kl.Bidirectional(kl.LSTM(2, return_sequences=True, return_state=True))(source)
    x = kl.LSTM(2, return_sequences=True)(target, initial_state=states[2:])
    x, scores = kl.MultiHeadAttention(2, 2)(x, value=memory, return_attention_scores=True)
    x = kl.Attention()([x, x], use_causal_mask=True)
    return keras.Model([source, target], [x, kl.GlobalAveragePooling2D()(scores)])


def masks():
    words, tags = (keras.Input((5,), dtype="int32", name=name) for name in ("words", "tags"))
    a, b = (kl.Embedding(3, 2, mask_zero=True)(tokens) for tokens in (words, tags))
    plain = kl.Embedding(3, 2)(tags)
    merged = [
        kl.Add(name="both")([a, b]),
        kl.Add(name="one")([a, plain]),
        kl.Concatenate(name="joined")([a, b]),
        kl.Concatenate(name="half_joined")([a, plain]),
        nn.relu(a),
        kl.Masking()(plain * ops.cast(ops.expand_dims(tags, -1), "float32")),
    ]
    return keras.Model([words, tags], [kl.GRU(2)(x) for x in merged])


def tied():
    dense = kl.Dense(3, name="tied")
    inside = keras.Input((3,))
    block = keras.Model(inside, dense(inside), name="block")
    x = keras.Input((3,), name="x")
    return keras.Model(x, block(dense(x)))


class Attention(kl.Layer):
    """A custom layer with two outputs and the name of a built-in layer."""

    def call(self, x):
        return [x[:, 0], x[:, :, 0]]


def custom():
    x = keras.Input((4, 6), name="x")
    y = kl.Lambda(lambda t: t[:, :2], output_shape=(2, 6), name="cut")(x)
    first, second = Attention(name="own")(y)
    return keras.Model(x, kl.Dense(2, name="last")(kl.Concatenate()([first, second])))


def facts(model):
    random = np.random.default_rng(0)
    model.set_weights([random.uniform(0.1, 0.9, w.shape) for w in model.get_weights()])
    inputs = {}
    for tensor in model.inputs:
        shape = [size or 2 + axis for axis, size in enumerate(tensor.shape)]
        is_integer = "int" in str(tensor.dtype)
        values = random.integers(0, 3, shape) if is_integer else random.normal(size=shape).round(2)
        inputs[tensor._keras_history[0].name] = values.astype("int32" if is_integer else "float32")
    arrays = list(inputs.values())
    outputs = model(arrays if len(arrays) > 1 else arrays[0])
    outputs = outputs if isinstance(outputs, list) else [outputs]
    return {
        "parameters": model.count_params(),
        "shapes": [list(tensor.shape) for tensor in model.outputs],
        "inputs": {name: values.tolist() for name, values in inputs.items()},
        "outputs": [np.asarray(output).tolist() for output in outputs],
    }


def main():
    target = Path(__file__).with_name(f"keras{MAJOR}.zip")
    with (
        tempfile.TemporaryDirectory() as directory,
        zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive,
    ):
        for build in (chain, operations, nested, frames, sequences, masks, tied, custom):
            model, name = build(), build.__name__
            archive.writestr(f"{name}.facts", json.dumps(facts(model)))
            archive.writestr(f"{name}.json", model.to_json())
            for file in (f"{name}.h5", f"{name}.keras"):
                model.save(Path(directory, file))
                archive.writestr(file, Path(directory, file).read_bytes())


if __name__ == "__main__":
    main()
