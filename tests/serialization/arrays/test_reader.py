import json
import pickle
import subprocess
import sys
import tracemalloc
import zipfile
from concurrent.futures import ThreadPoolExecutor

import h5py
import numpy as np
import pytest
from safetensors.numpy import save_file

from haibal_gui.core import limits
from haibal_gui.core.errors import FileError
from haibal_gui.serialization.arrays import open_arrays

WEIGHTS = np.arange(6, dtype=np.float16).reshape(2, 3)


def save_hdf5(arrays, stream):
    with h5py.File(stream, "w") as file:
        file.update(arrays)


SAVERS = {
    "npy": lambda stream: np.save(stream, np.asfortranarray(WEIGHTS)),
    "npy2": lambda stream: np.lib.format.write_array(stream, WEIGHTS, (2, 0)),
    "npz": lambda stream: np.savez_compressed(stream, w=WEIGHTS, note="text"),
    "safetensors": lambda stream: save_file({"w": WEIGHTS}, stream.name, {"format": "pt"}),
    "h5": lambda stream: save_hdf5({"w": WEIGHTS, "note": "text"}, stream),
}


@pytest.fixture(params=SAVERS)
def saved_path(request, tmp_path):
    """A file of each binary format, with an extension that does not identify it."""
    with (tmp_path / "w.bin").open("wb+") as stream:
        SAVERS[request.param](stream)
    return tmp_path / "w.bin"


def test_format_is_detected_by_content_and_reads_are_thread_safe(saved_path):
    file = open_arrays(saved_path)
    assert file.entries == {"w": ((2, 3), "float16")}
    with ThreadPoolExecutor(4) as pool:
        for array in pool.map(file.read_array, ["w"] * 20):
            assert (
                np.array_equal(array, WEIGHTS)
                and array.dtype == WEIGHTS.dtype
                and array.flags.writeable
            )


def test_truncation_is_detected_on_open(saved_path):
    saved_path.write_bytes(saved_path.read_bytes()[:-3])
    with pytest.raises(FileError, match=r"w\.bin is damaged.*again\.$"):
        open_arrays(saved_path)


def test_size_limit_is_checked_on_open(saved_path, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ARRAY_BYTES", 11)
    with pytest.raises(FileError, match=r"shape \[2, 3\] is over the limit"):
        open_arrays(saved_path)


def test_listing_reads_no_values(tmp_path):
    np.lib.format.open_memmap(tmp_path / "a.npy", "w+", np.float32, (2**24,))
    tracemalloc.start()
    entries = open_arrays(tmp_path / "a.npy").entries
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert entries["a"].shape == (2**24,) and peak < 2**22


def test_array_file_is_cached_until_the_file_changes(tmp_path):
    path = tmp_path / "a.npz"
    np.savez(path, z=WEIGHTS, a=WEIGHTS)
    old = open_arrays(path)
    assert open_arrays(str(path)) is old and list(old.entries) == ["z", "a"]
    np.savez(path, z=WEIGHTS + 1)
    assert np.array_equal(open_arrays(path).read_array("z"), WEIGHTS + 1)
    with pytest.raises(FileError, match="has changed"):
        old.read_array("z")
    with pytest.raises(FileError, match=r"no array 'a'.*'z'"):
        open_arrays(path).read_array("a")
    path.unlink()
    with pytest.raises(FileError, match="does not exist"):
        open_arrays(path)


def write_index(directory, weight_map):
    path = directory / "model.safetensors.index.json"
    path.write_text(json.dumps({"weight_map": weight_map}), encoding="utf-16")
    return path


def test_sharded_safetensors_tracks_changed_and_missing_shards(tmp_path):
    save_file({"a": WEIGHTS}, tmp_path / "1.safetensors")
    save_file({"b": WEIGHTS + 1}, tmp_path / "2.safetensors")
    index = write_index(tmp_path, {"a": "1.safetensors", "b": "2.safetensors"})
    assert np.array_equal(open_arrays(index).read_array("b"), WEIGHTS + 1)
    save_file({"b": WEIGHTS[0]}, tmp_path / "2.safetensors")
    assert open_arrays(index).entries["b"].shape == (3,)
    (tmp_path / "2.safetensors").unlink()
    with pytest.raises(FileError, match=r"needs the shard '2\.safetensors'"):
        open_arrays(index)


@pytest.mark.parametrize("name", ["../1.safetensors", "..\\1.safetensors", "C:1", "sub/1"])
def test_shard_name_with_a_path_is_rejected(tmp_path, name):
    with pytest.raises(FileError, match="by a path"):
        open_arrays(write_index(tmp_path, {"a": name}))


@pytest.mark.parametrize("way", ["link", "virtual", "storage"])
def test_hdf5_external_data_is_rejected(tmp_path, way):
    other = str(tmp_path / "other.h5")
    save_hdf5({"w": WEIGHTS}, other)
    with h5py.File(tmp_path / "a.h5", "w") as file:
        if way == "link":
            file["w"] = h5py.ExternalLink(other, "w")
        elif way == "virtual":
            layout = h5py.VirtualLayout(WEIGHTS.shape, WEIGHTS.dtype)
            layout[:] = h5py.VirtualSource(other, "w", WEIGHTS.shape)
            file.create_virtual_dataset("w", layout)
        else:
            file.create_dataset("w", (4,), "u1", external=[(other, 0, 4)])
    with pytest.raises(FileError, match="another file"):
        open_arrays(tmp_path / "a.h5")


def test_hdf5_traversal_terminates_on_link_cycles(tmp_path):
    with h5py.File(tmp_path / "a.h5", "w") as file:
        file["g/w"] = WEIGHTS
        file["g/loop"] = file["g"]
        file["soft"] = h5py.SoftLink("/soft")
    assert list(open_arrays(tmp_path / "a.h5").entries) == ["g/w"]


def test_attribute_with_corrupt_string_type_is_skipped(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file.attrs["name"], file["w"] = "text", WEIGHTS
    variable_length_text, content = b"\x19\x01\x01\x00", path.read_bytes()
    assert content.count(variable_length_text) == 1
    path.write_bytes(content.replace(variable_length_text, b"\x19\x07\x01\x00"))
    assert list(open_arrays(path).entries) == ["w"]


def test_damaged_heap_of_strings_does_not_hang(tmp_path):
    path = tmp_path / "a.h5"
    with h5py.File(path, "w") as file:
        file.attrs["name"] = "text"
    content = bytearray(path.read_bytes())
    first_record = content.index(b"GCOL") + 16
    content[first_record : first_record + 16] = bytes(16)
    path.write_bytes(content)
    with pytest.raises(FileError, match="is damaged"):
        open_arrays(path)


def run_suggested_conversion(path):
    with pytest.raises(FileError, match="contains a pickle") as error_info:
        open_arrays(path)
    exec(str(error_info.value).partition("in Python: ")[2], {})


@pytest.mark.filterwarnings("ignore::ResourceWarning")
@pytest.mark.parametrize("protocol", [0, 2, 5])
def test_suggested_code_converts_a_pickle(tmp_path, protocol):
    (tmp_path / "it's.pkl").write_bytes(pickle.dumps({"w": WEIGHTS}, protocol))
    run_suggested_conversion(tmp_path / "it's.pkl")
    assert np.array_equal(open_arrays(tmp_path / "it's.npz").read_array("w"), WEIGHTS)


def test_suggested_code_converts_an_object_array(tmp_path):
    np.save(tmp_path / "a.npy", {"w": WEIGHTS})
    run_suggested_conversion(tmp_path / "a.npy")
    assert np.array_equal(open_arrays(tmp_path / "a.plain.npz").read_array("w"), WEIGHTS)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.npz", b"", "is empty"),
        ("a.h5", b"<html>Not found</html>", "does not begin as a .h5 file"),
        ("a.png", b"\x89PNG\r\n\x1a\n\0\0\0\r", "not in a supported array format"),
        ("a.json", b'{"layers": []}', "not a shard index"),
        ("a.safetensors", b"version https://git-lfs.github.com/spec/v1", "git lfs pull"),
    ],
)
def test_unsupported_files_are_rejected(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(FileError, match=message):
        open_arrays(tmp_path / name)


def test_workbook_and_directory_without_tables_are_rejected(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.xlsx", "w") as archive:
        archive.writestr("xl/workbook.xml", "")
    for path in (tmp_path / "a.xlsx", tmp_path):
        with pytest.raises(FileError, match="contains no"):
            open_arrays(path)


def test_importing_the_package_loads_no_numpy():
    code = "import sys, haibal_gui.serialization.arrays; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0
