import json
import os
import zipfile

import h5py
import numpy as np
import pytest

from haibal_gui.core.errors import FileError
from haibal_gui.serialization.arrays import name_keras_weights, open_arrays


def read_values(file):
    return {key: file.read_array(key).tolist() for key in file.entries}


def write_groups(path, arrays):
    with h5py.File(path, "w") as file:
        file.update(arrays)
    return path


def build_layer_config(name, class_name, **config):
    return {"class_name": class_name, "config": {"name": name, **config}}


def write_legacy(path, groups, layers=None):
    """Each weight's value is its position in its group's list."""
    with h5py.File(path, "w") as file:
        root = file.create_group("model_weights") if layers else file
        if layers:
            file.attrs["model_config"] = json.dumps(build_layer_config("m", "Model", layers=layers))
            file["optimizer_weights/m"] = 9
        root.attrs["layer_names"] = np.array(list(groups), "S")
        for name, weights in groups.items():
            group = root.create_group(name)
            group.attrs["weight_names0"] = np.array(weights[:1], "S")
            group.attrs["weight_names1"] = np.array(weights[1:], "S")
            group.update({weight: i for i, weight in enumerate(weights)})
    return path


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_archive_counts_groups_by_class(tmp_path, compression):
    arrays = {f"layers/dense{f'_{n}' * bool(n)}/vars/0": n for n in range(12)}
    arrays |= {"optimizer/vars/0": 0, "layers/dropout/seed_generator/vars/0": 0}
    layers = [build_layer_config(f"dense_{11 - n}", "Dense") for n in range(12)] + [
        build_layer_config("d", "Dropout")
    ]
    layers.insert(0, build_layer_config("operation", "Dense") | {"module": "keras.src.ops.nn"})
    with zipfile.ZipFile(tmp_path / "m.keras", "w", compression) as archive:
        archive.writestr(
            "config.json", json.dumps(build_layer_config("m", "Functional", layers=layers))
        )
        archive.write(write_groups(tmp_path / "w.h5", arrays), "model.weights.h5")
    assert read_values(open_arrays(tmp_path / "m.keras")) == {
        f"dense_{11 - n}/0": n for n in range(12)
    }


def test_keras_2_13_on_windows(tmp_path):
    root = "_layer_checkpoint_dependencies\\"
    parts = ["query", "key", "value", "output"]
    arrays = {f"{root}multi_head_attention\\_{p}_dense/vars/0": i for i, p in enumerate(parts)}
    arrays |= {f"{root}dense/vars/0": 4, f"{root}dense_2/vars/0": 5}
    layers = [("a", "Dense"), ("m", "MultiHeadAttention"), ("b", "Dense")]
    file = name_keras_weights(write_groups(tmp_path / "w.h5", arrays), layers)
    assert read_values(file) == {"a/0": 4, "m/0": 0, "m/1": 1, "m/2": 2, "m/3": 3, "b/0": 5}


def test_unassigned_array_keeps_its_hdf5_path(tmp_path):
    arrays = {
        "layers/sequential/layers/dense/vars/0": 0,
        "layers/block/up/vars/0": 1,
        "layers/block/down/vars/0": 2,
        "layers/gru/cell/vars/0": 3,
    }
    path = write_groups(tmp_path / "w.weights.h5", arrays)
    assert read_values(open_arrays(path)) == arrays
    layers = [("s", "Sequential", [("d", "Dense")]), ("mine", "Block")]
    assert read_values(name_keras_weights(path, layers)) == {
        "s/d/0": 0,
        "mine/up/vars/0": 1,
        "mine/down/vars/0": 2,
        "layers/gru/cell/vars/0": 3,
    }


@pytest.mark.parametrize("with_config", [True, False])
def test_legacy_nested_model_lists_trainable_weights_first(tmp_path, with_config):
    groups = {"tower": ["bn/gamma:0", "d/kernel:0", "bn/moving_mean:0"], "top": ["z/k:0", "z/b:0"]}
    tower = build_layer_config(
        "tower",
        "Model",
        layers=[build_layer_config("bn", "BatchNormalization"), build_layer_config("d", "Dense")],
    )
    path = write_legacy(tmp_path / "m.h5", groups, [tower] if with_config else None)
    assert read_values(open_arrays(path)) == {
        "tower/bn/0": 0,
        "tower/bn/1": 2,
        "tower/d/0": 1,
        "top/0": 0,
        "top/1": 1,
    }


def test_legacy_scopes_with_numbers_added_or_slashes(tmp_path):
    groups = {"m": ["dense_1/kernel:0", "dense_1_1/kernel:0", "conv1/bn/gamma:0", "x/w:0"]}
    inner = [
        build_layer_config(name, "Dense") for name in ("dense", "dense_1", "conv1", "conv1/bn")
    ]
    path = write_legacy(tmp_path / "m.h5", groups, [build_layer_config("m", "Model", layers=inner)])
    assert read_values(open_arrays(path)) == {
        "m/dense/0": 0,
        "m/dense_1/0": 1,
        "m/conv1/bn/0": 2,
        "m/x/w:0": 3,
    }


def test_missing_legacy_weight_is_reported(tmp_path):
    path = write_legacy(tmp_path / "m.h5", {"d": ["d/kernel:0", "d/bias:0"]})
    with h5py.File(path, "a") as file:
        del file["d/d/kernel:0"]
    with pytest.raises(FileError, match="'d/kernel:0' of 'd' is missing"):
        open_arrays(path)


def test_unused_arrays_of_rare_dtypes_do_not_prevent_reading(tmp_path):
    arrays = {"kernel": np.ones(2), "opaque": np.zeros(2, "V2"), "record": np.zeros(2, "f4,i4")}
    np.savez(tmp_path / "w.npz", **arrays)
    with h5py.File(write_groups(tmp_path / "w.h5", arrays), "a") as file:
        int128 = h5py.h5t.STD_I64LE.copy()
        int128.set_size(16)
        h5py.h5d.create(file.id, b"int128", int128, h5py.h5s.create_simple((2,)))
    for name in ("w.h5", "w.npz"):
        assert open_arrays(tmp_path / name).read_array("kernel").tolist() == [1, 1]
    with pytest.raises(FileError, match="'opaque' has a structured dtype"):
        open_arrays(tmp_path / "w.npz").read_array("opaque")


@pytest.mark.parametrize(
    ("weight_map", "message"),
    [({"/vars": "../w.h5"}, "by a path"), ({"/vars": ["w.h5", "copy.h5"]}, "two shards contain")],
)
def test_invalid_shard_index_is_rejected(tmp_path, weight_map, message):
    for name in ("w.h5", "copy.h5"):
        write_groups(tmp_path / name, {"vars/0": 1})
    (tmp_path / "w.weights.json").write_text(json.dumps({"weight_map": weight_map}))
    with pytest.raises(FileError, match=message):
        open_arrays(tmp_path / "w.weights.json")


@pytest.fixture(scope="module")
def keras():
    os.environ.setdefault("KERAS_BACKEND", "numpy")
    return pytest.importorskip("keras")


def randomize_weights(model):
    random = np.random.default_rng(0)
    model.set_weights([random.normal(size=weight.shape) for weight in model.weights])
    return model


def iter_keras_weights(model, prefix=""):
    for inner in model.layers:
        if hasattr(wrapped := getattr(inner, "layer", inner), "layers"):
            yield from iter_keras_weights(wrapped, f"{prefix}{inner.name}/")
        else:
            for i, weight in enumerate(inner.get_weights()):
                yield f"{prefix}{inner.name}/{i}", weight.tolist()
            for cell in getattr(getattr(inner, "cell", None), "cells", ()):
                for i, weight in enumerate(cell.get_weights()):
                    yield f"{prefix}{inner.name}/{cell.name}/{i}", weight.tolist()


@pytest.fixture(scope="module")
def model(keras):
    kl = keras.layers
    start = keras.Input((4, 6))
    step = keras.Sequential([keras.Input((6,)), kl.BatchNormalization(), kl.Dense(6)])
    deep = keras.Sequential([keras.Input((4, 6)), kl.BatchNormalization(), kl.Dense(6)])
    stack = [
        deep,
        kl.BatchNormalization(),
        kl.Dense(6, trainable=False),
        kl.Dropout(0.1),
        kl.TimeDistributed(kl.Dense(6)),
        kl.MultiHeadAttention,
        kl.Bidirectional(kl.GRU(3, dropout=0.1, return_sequences=True)),
    ]
    x = start
    for inner in stack:
        x = inner(2, 3)(x, x) if isinstance(inner, type) else inner(x)
    tower = keras.Model(start, x)
    x = start = keras.Input((4, 6))
    x = kl.MultiHeadAttention(2, 3, use_gate=True, dropout=0.1)(x, x) + tower(x)
    x = kl.GroupQueryAttention(3, 4, 2, use_gate=True)(x, x)
    x = kl.PReLU()(kl.TimeDistributed(step)(x))
    x = kl.RNN([kl.LSTMCell(6), kl.GRUCell(6), kl.LSTMCell(6)], return_sequences=True)(x)
    x = kl.ConvLSTM1D(2, 1)(kl.Reshape((4, 3, 2))(x))
    return randomize_weights(keras.Model(start, kl.Dense(2)(kl.Dense(2)(x))))


@pytest.mark.reference
@pytest.mark.parametrize("name", ["m.keras", "m.h5"])
def test_keys_follow_keras(model, tmp_path, name):
    model.save(tmp_path / name)
    assert read_values(open_arrays(tmp_path / name)) == dict(iter_keras_weights(model))


@pytest.mark.reference
def test_weights_file_is_named_by_its_attributes(keras, tmp_path):
    inner = keras.Sequential([keras.layers.Dense(2, dtype="bfloat16")])
    model = randomize_weights(keras.Sequential([keras.Input((3, 2)), keras.layers.LSTM(2), inner]))
    model.save_weights(tmp_path / "m.weights.h5")
    assert read_values(open_arrays(tmp_path / "m.weights.h5")) == dict(iter_keras_weights(model))


@pytest.mark.reference
def test_layer_shared_between_models_has_both_keys(keras, tmp_path):
    shared = keras.layers.Dense(2)
    towers = [keras.Sequential([keras.Input((2,)), shared, keras.layers.Dense(2)]) for _ in "ab"]
    model = randomize_weights(keras.Sequential([keras.Input((2,)), *towers]))
    model.save(tmp_path / "m.keras")
    assert read_values(open_arrays(tmp_path / "m.keras")) == dict(iter_keras_weights(model))
