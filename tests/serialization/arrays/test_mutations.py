"""A corrupted array file either matches its listed entries or raises a one-line FileError."""

import json
import random
import zipfile

import h5py
import numpy as np
import pytest

from haibal_gui.core.errors import FileError
from haibal_gui.serialization.arrays import open_arrays, parse_table, write_arrays, write_tables

ARRAYS = {"a": np.arange(12, dtype=np.float32).reshape(2, 2, 3), "b": np.ones(2, np.float16)}
DENSE = {"class_name": "Dense", "config": {"name": "d"}}
INNER = {"class_name": "Sequential", "config": {"name": "s", "layers": [DENSE]}}
CONFIG = json.dumps({"class_name": "Functional", "config": {"layers": [INNER]}})
MUTATION_COUNT = 150


@pytest.fixture(scope="module")
def sample_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("samples")
    np.save(directory / "a.npy", ARRAYS["a"])
    np.savez_compressed(directory / "compressed.npz", **ARRAYS)
    write_arrays(directory / "a.npz", ARRAYS)
    write_arrays(directory / "a.safetensors", ARRAYS)
    write_tables(directory, ARRAYS, ",")
    (directory / "index.json").write_text(json.dumps({"weight_map": {"a": "a.safetensors"}}))
    with h5py.File(directory / "a.weights.h5", "w") as file:
        file["layers/sequential/layers/dense/vars/0"] = ARRAYS["a"]
        file.create_group("vars")
    with h5py.File(directory / "legacy.h5", "w") as file:
        file["model_weights/s/d/kernel:0"] = ARRAYS["a"]
        file.attrs["model_config"] = CONFIG
        file["model_weights"].attrs["layer_names"] = ["s"]
        file["model_weights/s"].attrs["weight_names"] = ["d/kernel:0"]
    with zipfile.ZipFile(directory / "a.keras", "w") as archive:
        archive.writestr(zipfile.ZipInfo("config.json"), CONFIG)
        archive.writestr(
            zipfile.ZipInfo("model.weights.h5"), (directory / "a.weights.h5").read_bytes()
        )
    return directory


def mutate_bytes(content, rng):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        # Most of an HDF5 file is padding, where a change would test nothing.
        index = rng.choice([i for i, byte in enumerate(content) if byte] or [0])
        new = bytes([rng.choice([rng.randrange(256), rng.choice(b'019,;.\t\n"[]-e')])])
        end = rng.choice([index + 1] * 6 + [index, index + 5, len(content)])
        content[index:end] = new
    return bytes(content)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(
    "name",
    [
        *("a.npy", "a.npz", "compressed.npz", "a.safetensors", "index.json", "a.txt"),
        *("a.weights.h5", "legacy.h5", "a.keras"),
    ],
)
def test_corrupted_file_reads_or_raises_file_error(sample_directory, name):
    rng, error_count = random.Random(name), 0
    assert open_arrays(sample_directory / name).entries
    for number in range(MUTATION_COUNT):
        path = sample_directory / f"{number}-{name}"
        path.write_bytes(mutate_bytes((sample_directory / name).read_bytes(), rng))
        try:
            file = open_arrays(path)
            for key, entry in file.entries.items():
                array = file.read_array(key)
                assert (array.shape, array.dtype.name) == entry
        except FileError as error:
            error_count += 1
            assert str(sample_directory) in str(error) and len(str(error).splitlines()) == 1
    assert error_count


@pytest.mark.parametrize(
    "text", ["a,b\n1.5,2\n3,4", ",0,1\n0,5,6", "1,5\n2,5", "[0,0,0]\n1;2\n\n[1,0,0]\n3;4"]
)
def test_corrupted_table_text_parses_or_raises_file_error(text):
    """`parse_table` has no catch-all around it, as files have."""
    rng = random.Random(text)
    for _ in range(10 * MUTATION_COUNT):
        try:
            assert parse_table(mutate_bytes(text.encode(), rng).decode("latin-1"), (2,)).size
        except FileError as error:
            assert len(str(error).splitlines()) == 1
