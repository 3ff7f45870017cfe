"""`torch.save` files are read without PyTorch, and nothing in them is imported or called."""

import argparse
import json
import random
import sys
from zipfile import ZipFile

import numpy as np
import pytest

from haibal_gui.core.errors import FileError
from haibal_gui.serialization.arrays import open_arrays

STORAGE = np.arange(6, dtype="<f4")
# In pickle protocol 0: the view [[1, 3], [2, 4]] of STORAGE, at offset 1 with strides (1, 2).
TENSOR_PICKLE = (
    b"ctorch._utils\n_rebuild_tensor_v2\n("
    b"(Vstorage\nctorch\nFloatStorage\nV0\nVcpu\nI6\ntQ"
    b"I1\n(I2\nI2\nt(I1\nI2\ntI00\nccollections\nOrderedDict\n)RtR"
)
both_formats = pytest.mark.parametrize("is_zipped", [True, False])


def write_archive(path, pickle_content):
    with ZipFile(path, "w") as archive:
        archive.writestr("model/data.pkl", pickle_content)
        archive.writestr("model/data/0", STORAGE.tobytes())
    return path


def read_all(path):
    file = open_arrays(path)
    return {key: file.read_array(key) for key in file.entries}


def test_foreign_globals_are_neither_imported_nor_called(tmp_path):
    marker_path = tmp_path / "marker"
    content = b"(dVw\n%ssVa\ncos\nmkdir\n(V%s\ntRsVb\ncthis\ns\ns." % (
        TENSOR_PICKLE,
        marker_path.as_posix().encode(),
    )
    arrays = read_all(write_archive(tmp_path / "model.ckpt", content))
    assert {key: array.tolist() for key, array in arrays.items()} == {"w": [[1, 3], [2, 4]]}
    assert not marker_path.exists()
    assert "this" not in sys.modules


def test_view_past_its_storage_is_refused(tmp_path):
    content = b"(dVw\n%ss." % TENSOR_PICKLE.replace(b"I1\n(I2", b"I3\n(I2")
    with pytest.raises(FileError, match="'w' extends past the end of its storage"):
        open_arrays(write_archive(tmp_path / "model.pt", content))


def assert_mutations_load_or_raise(content, write_file, directory):
    rng, error_count = random.Random(0), 0
    for index in range(300):
        mutated = bytearray(content[: rng.randrange(len(content))] if index % 5 == 0 else content)
        for _ in range(rng.randint(1, 3) * bool(mutated)):
            mutated[rng.randrange(len(mutated))] = rng.randrange(256)
        write_file(path := directory / f"{index}.pt", bytes(mutated))
        try:
            read_all(path)
        except FileError as error:
            assert "\n" not in str(error)
            error_count += 1
    assert error_count > 0


def test_mutated_pickle_loads_or_raises_file_error(tmp_path):
    assert_mutations_load_or_raise(b"(dVw\n%ss." % TENSOR_PICKLE, write_archive, tmp_path)


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.reference
@both_formats
def test_views_and_dtypes_match_pytorch(torch, is_zipped, tmp_path):
    base = torch.randn(4, 6, generator=torch.Generator().manual_seed(0))
    state = {
        "parameter": torch.nn.Parameter(base),
        "transposed": base.T,
        "strided": base[1:, 1::2],
        "expanded": base[0].expand(3, 6),
        "scalar": base[2, 3],
        "empty": torch.zeros(0, 3),
        **{str(x): (base * 9).to(x) for x in (torch.bfloat16, torch.half, torch.int64, torch.bool)},
    }
    state |= {"float8": base.to(torch.float8_e4m3fn)} if is_zipped else {}
    torch.save(state, tmp_path / "state.pt", _use_new_zipfile_serialization=is_zipped)
    arrays = read_all(tmp_path / "state.pt")
    assert list(arrays) == list(state)
    for key, tensor in state.items():
        assert f"torch.{arrays[key].dtype.name}" == str(tensor.dtype)
        np.testing.assert_array_equal(
            arrays[key].astype("f4"), tensor.detach().float(), strict=True
        )


@pytest.mark.reference
@pytest.mark.parametrize("key", ["state_dict", "model", "model_state_dict"])
def test_nested_state_dict_is_found_among_other_objects(torch, key, tmp_path):
    module = torch.nn.Linear(2, 3)
    optimizer = torch.optim.Adam(module.parameters())
    module(torch.ones(2)).sum().backward()
    optimizer.step()
    extras = {"optimizer": optimizer.state_dict(), "loss": torch.ones(1), "best": np.float64(1)}
    extras |= {"args": argparse.Namespace(rate=1), "classes": {"a"}, "counts": np.ones(3)}
    torch.save({key: module.state_dict(), **extras}, tmp_path / "last.ckpt")
    arrays = read_all(tmp_path / "last.ckpt")
    assert list(arrays) == ["weight", "bias"]
    np.testing.assert_array_equal(arrays["weight"], module.weight.detach())


@pytest.mark.reference
@both_formats
def test_whole_module_is_refused_with_the_remedy(torch, is_zipped, tmp_path):
    torch.save(torch.nn.Linear(2, 3), tmp_path / "m.pth", _use_new_zipfile_serialization=is_zipped)
    with pytest.raises(FileError, match=r"torch.nn.modules.linear.Linear.*state_dict\(\)"):
        open_arrays(tmp_path / "m.pth")


@pytest.mark.reference
def test_shards_are_read_through_their_index(torch, tmp_path):
    for index, key in enumerate("ab"):
        torch.save({key: torch.full([2], index)}, tmp_path / f"{key}.bin")
    index_path = tmp_path / "pytorch_model.bin.index.json"
    index_path.write_text(json.dumps({"weight_map": {"a": "a.bin", "b": "b.bin"}}))
    assert {k: x.tolist() for k, x in read_all(index_path).items()} == {"a": [0, 0], "b": [1, 1]}


@pytest.mark.reference
@both_formats
def test_mutated_file_loads_or_raises_file_error(torch, is_zipped, tmp_path):
    state = torch.nn.BatchNorm1d(2).state_dict()
    torch.save(state, path := tmp_path / "state.pt", _use_new_zipfile_serialization=is_zipped)
    assert_mutations_load_or_raise(path.read_bytes(), type(path).write_bytes, tmp_path)
