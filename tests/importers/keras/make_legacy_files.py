"""Write keras2_layers.zip: models that only Keras 2 can save, with its inputs and outputs.

Run `python make_legacy_files.py` in an environment that has tf_keras.
"""

import os
import tempfile
import zipfile
from pathlib import Path

import numpy as np

os.environ["TF_USE_LEGACY_KERAS"] = "1"

import tensorflow as tf
import tf_keras as keras
from tf_keras import layers

RNG = np.random.default_rng(0)
SEQUENCE = RNG.normal(size=(2, 5, 4)).astype("float32")
IMAGE = RNG.integers(0, 256, (2, 9, 7, 3)).astype("uint8")
V1_LAYERS = tf.compat.v1.keras.layers
SEQUENCES = {"return_sequences": True}


def apply_cudnn_layers(x, lstm=V1_LAYERS.CuDNNLSTM, gru=V1_LAYERS.CuDNNGRU):
    x = layers.Bidirectional(gru(3, **SEQUENCES))(lstm(2, **SEQUENCES)(x))
    inner = keras.Sequential([keras.Input((5, 6)), layers.Bidirectional(lstm(2, **SEQUENCES))])
    return gru(3, go_backwards=True)(inner(x))


def apply_stacked_cells(x):
    def create_stack():
        cells = [layers.GRUCell(3, trainable=False), layers.LSTMCell(2), layers.SimpleRNNCell(3)]
        return layers.RNN(cells, return_state=True)

    return create_stack()(x * 2, initial_state=create_stack()(x)[1:])


def apply_half_frozen_bidirectional(x):
    layer = layers.Bidirectional(layers.LSTM(3))
    layer.forward_layer.trainable = False
    return layer(x)


def apply_nested_model_to_dict(x):
    inputs = [keras.Input((5, 4), name=name) for name in ("z", "a")]
    return keras.Model(inputs, layers.Subtract()(inputs))({"z": x, "a": x * x})


def apply_preprocessing(x):
    augmentation = [
        layers.RandomFlip("horizontal"),
        layers.RandomRotation(0.1),
        layers.RandomZoom(0.1),
        layers.RandomTranslation(0.1, 0.1),
        layers.RandomContrast(0.1),
        layers.RandomBrightness(0.1),
        layers.RandomHeight(0.1),
    ]
    resized = layers.Resizing(6, 11)(x)
    return [
        keras.Sequential(augmentation)(resized),
        layers.RandomCrop(4, 5)(x),
        layers.CenterCrop(4, 4)(x),
        layers.CenterCrop(12, 4)(x),
        layers.Resizing(4, 9, "nearest", crop_to_aspect_ratio=True)(x),
    ]


MODELS = {
    "cudnn": (apply_cudnn_layers, SEQUENCE),
    "stacked_cells": (apply_stacked_cells, SEQUENCE),
    "half_frozen": (apply_half_frozen_bidirectional, SEQUENCE),
    "dict_argument": (apply_nested_model_to_dict, SEQUENCE),
    "go_backwards": (layers.Bidirectional(layers.GRU(3, go_backwards=True, **SEQUENCES)), SEQUENCE),
    "integer_flags": (layers.LSTM(3, use_bias=0, return_sequences=1, time_major=0), SEQUENCE),
    "merged_batch": (lambda x: layers.Dense(2)(tf.reshape(x, (-1, 4))), SEQUENCE),
    "preprocessing": (apply_preprocessing, IMAGE),
}


def build_model(apply_layers, array):
    x = keras.Input(array.shape[1:], dtype=array.dtype.name, name="x")
    return keras.Model(x, apply_layers(x))


def apply_cpu_layers(x):
    return apply_cudnn_layers(x, layers.LSTM, layers.GRU)


def write_archive(archive, directory):
    for name, (apply_layers, array) in MODELS.items():
        model = build_model(apply_layers, array)
        model.set_weights([RNG.normal(0, 0.5, weight.shape) for weight in model.weights])
        model.save(directory / f"{name}.h5")
        if name == "cudnn":
            # These layers need a GPU. Keras converts their weights when loading them into others.
            model.save_weights(directory / "cudnn_weights.h5")
            model.save(directory / "cudnn.keras")
            model = build_model(apply_cpu_layers, array)
            model.load_weights(directory / "cudnn.h5")
        outputs = tf.nest.flatten(model(array, training=False))
        np.savez(directory / f"{name}.npz", *outputs, x=array)
    for path in sorted(directory.iterdir()):
        archive.write(path, path.name)


if __name__ == "__main__":
    archive_path = Path(__file__).with_name("keras2_layers.zip")
    with (
        tempfile.TemporaryDirectory() as temporary_directory,
        zipfile.ZipFile(archive_path, "w", zipfile.ZIP_DEFLATED) as output_archive,
    ):
        write_archive(output_archive, Path(temporary_directory))
