import itertools

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy

from haibal_gui.core.errors import CancelledError, FileError
from haibal_gui.serialization.arrays import open_arrays, write_arrays, write_tables

SAMPLE_ARRAY = np.arange(24, dtype=np.float32).reshape(2, 3, 4)
EDGE_CASE_ARRAYS = {
    "file": SAMPLE_ARRAY.T,
    "allow_pickle": SAMPLE_ARRAY[:, ::-1, ::2],
    "../a/b\\c": np.broadcast_to(np.float16(2), (2, 2)),
    "层.npy": np.array(7),
    "": np.zeros((0, 3), bool),
    "big-endian": SAMPLE_ARRAY.astype(">f4"),
}


@pytest.mark.parametrize(
    ("extension", "load"), [(".NPZ", np.load), (".safetensors", safetensors.numpy.load_file)]
)
def test_unusual_keys_and_strides_round_trip_through_reference_reader(tmp_path, extension, load):
    path = tmp_path / f"a{extension}"
    write_arrays(path, EDGE_CASE_ARRAYS)
    reference_arrays, array_file = dict(load(path)), open_arrays(path)
    assert reference_arrays.keys() == array_file.entries.keys() == EDGE_CASE_ARRAYS.keys()
    for key, array in EDGE_CASE_ARRAYS.items():
        for copy in (reference_arrays[key], array_file.read_array(key)):
            assert np.array_equal(copy, array) and copy.dtype.name == array.dtype.name


@pytest.mark.parametrize(
    ("extension", "dtype"), [(".npz", "float32"), (".safetensors", "bfloat16")]
)
def test_bfloat16_keeps_its_values(tmp_path, extension, dtype):
    write_arrays(tmp_path / f"a{extension}", {"w": np.array([1.5, -3], ml_dtypes.bfloat16)})
    array = open_arrays(tmp_path / f"a{extension}").read_array("w")
    assert (array.tolist(), array.dtype.name) == ([1.5, -3], dtype)


@pytest.mark.parametrize(
    ("name", "arrays", "message"),
    [
        ("a.pt", {"w": SAMPLE_ARRAY}, "unsupported extension"),
        ("a.safetensors", {"__metadata__": SAMPLE_ARRAY}, "Rename it"),
        ("a.safetensors", {"w": SAMPLE_ARRAY.astype(complex)}, "could not be written"),
        ("a.npz", {"w": np.array([None])}, "not numeric"),
        ("nowhere/a.safetensors", {"w": SAMPLE_ARRAY}, "Choose another path"),
    ],
)
def test_failed_write_leaves_no_files(tmp_path, name, arrays, message):
    with pytest.raises(FileError, match=message):
        write_arrays(tmp_path / name, arrays)
    assert not list(tmp_path.iterdir())


def test_labview_text(tmp_path):
    paths = write_tables(tmp_path, {"w": [[[1.5, np.nan]], [[-0.25, -np.inf]]]}, ",")
    assert paths["w"].read_bytes() == (
        b"[0,0,0]\r\n1,50000000E+00\tNaN\r\n\r\n[1,0,0]\r\n-2,50000000E-01\t-Inf\r\n"
    )


@pytest.mark.parametrize("mark", ".,")
def test_tables_read_back_bit_for_bit(tmp_path, mark):
    random = np.random.default_rng(0)
    arrays = {}
    for rank in range(6):
        for shape in itertools.product((1, 3), repeat=rank):
            bits = random.integers(0, 2**32, shape, np.uint32).view(np.float32)
            arrays[f"any{shape}"] = np.where(np.isnan(bits), np.float32(np.inf), bits)
            arrays[f"whole{shape}"] = np.arange(bits.size, dtype=np.float32).reshape(shape)
    write_tables(tmp_path, arrays, mark)
    array_file = open_arrays(tmp_path)
    for key, array in arrays.items():
        copy = array_file.read_array(key, array.shape)
        assert (copy.shape, copy.tobytes()) == (array.shape, array.tobytes())
        # Text does not distinguish a scalar, a vector and a single row or column.
        expected_shape = (array.size,) if array.ndim < 3 and array.shape != (3, 3) else array.shape
        assert array_file.read_array(key).shape == expected_shape


def test_table_names_are_safe_and_distinct(tmp_path):
    keys = ["a/b", "a.b", "A.B", "../../up", "C:\\x", "NUL", "con.1", "", "..", "é" * 300, "a\nb"]
    paths = write_tables(tmp_path / "out", {key: [i] for i, key in enumerate(keys)})
    assert [path.stem for path in paths.values()] == [
        *("a.b_3", "a.b", "A.B_2", "up", "C__x", "_NUL", "_con.1"),
        *("array", "array_2", "é" * 60, "a_b"),
    ]
    array_file = open_arrays(tmp_path / "out")
    assert [array_file.read_array(path.stem).item() for path in paths.values()] == list(
        range(len(keys))
    )


def test_table_is_not_written_through_a_symlink(tmp_path):
    (tmp_path / "out").mkdir()
    try:
        (tmp_path / "out/w.txt").symlink_to(tmp_path / "other")
    except OSError:
        pytest.skip("this account cannot make links")
    with pytest.raises(FileError, match="is a symbolic link"):
        write_tables(tmp_path / "out", {"w": [1]})
    assert not (tmp_path / "other").exists()


def test_cancelling_leaves_the_old_tables(tmp_path):
    def cancel(fraction, description):
        if fraction:
            raise CancelledError

    write_tables(tmp_path, {"a": [1]})
    with pytest.raises(CancelledError):
        write_tables(tmp_path, {"a": [2], "b": [3]}, progress=cancel)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["1.00000000E+00\n"]
