"""Damaged and incomplete ONNX files get one clear line, and are never overwritten."""

import random

import numpy as np
import onnx
import pytest

import haibal_gui
from haibal_gui import FileError, HaibalError
from haibal_gui.io.importing import load_diagram
from haibal_gui.serialization import diagram_json
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.support.onnx_models import build_model, save_model

DENSE = "g (float[N, 64] x) => (float[N, 80] y) { y = MatMul(x, w) }"
MIXED = """g (float[N, 2, H, 6] x, bool flag) => (float[] y) {
    c = Conv<pads=[1,1,1,1], strides=[1,2]>(x, kernel)  p = MaxPool<kernel_shape=[1,1]>(c)
    s = Shape(p)  n = Slice(s, zero, one)  target = Concat<axis=0>(n, rest)  r = Reshape(p, target)
    t = Transpose<perm=[0,2,1]>(r)  a, b = Split<axis=2>(t)  m = Mul(a, b)  e = Softmax<axis=1>(m)
    h = Hardmax(e)  y = If(flag) <then_branch = u () => (float[] v) { v = Relu(h) },
                                  else_branch = d () => (float[] w) { w = Neg(h) }> }"""


def save_with_external_data(directory, location="weights.bin"):
    directory.mkdir(exist_ok=True)
    model, path = build_model(DENSE, w=(64, 80)), directory / "model.onnx"
    onnx.save(model, path, save_as_external_data=True, location="weights.bin")
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    path.write_bytes(model.SerializeToString())
    return path


def assert_rejected(path, expected_text):
    with pytest.raises(FileError, match=expected_text) as error_info:
        haibal_gui.load(path)
    assert "\n" not in str(error_info.value)


@pytest.mark.parametrize("length", [3, 50, 9000, -8, -1])
def test_truncated_file(tmp_path, length):
    path = save_model(tmp_path, DENSE, w=(64, 80))
    path.write_bytes(path.read_bytes()[:length])
    assert_rejected(path, "is damaged: it is truncated")


def test_git_lfs_pointer(tmp_path):
    path = tmp_path / "model.onnx"
    path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 90\n")
    assert_rejected(path, "git lfs pull")


def test_missing_and_truncated_external_data(tmp_path):
    path = save_with_external_data(tmp_path)
    (tmp_path / "weights.bin").write_bytes(bytes(100))
    assert_rejected(path, "weights.bin is damaged: it is truncated at 'w'")
    (tmp_path / "weights.bin").unlink()
    assert_rejected(path, "needs the external data file 'weights.bin'")


@pytest.mark.parametrize("location", ["../a/weights.bin", "..\\a\\weights.bin", "{}/a/weights.bin"])
def test_external_data_outside_the_directory(tmp_path, location):
    save_with_external_data(tmp_path / "a")
    path = save_with_external_data(tmp_path / "b", location.format(tmp_path))
    assert_rejected(path, "outside the model's directory")


def test_opset_before_7(tmp_path):
    path = save_model(tmp_path, "g (float[2] x) => (float[2] y) { y = Add(x, x) }", 6)
    assert_rejected(path, "opset 6")


def test_cycle(tmp_path):
    text = "g (float[2] x) => (float[2] y) { a = Add(x, y)  y = Relu(a) }"
    assert_rejected(save_model(tmp_path, text), "nothing computes the value")


def test_source_files_are_not_overwritten(tmp_path):
    path = save_with_external_data(tmp_path, "weights.npz")
    data_path = (tmp_path / "weights.bin").rename(tmp_path / "weights.npz")
    diagram, contents = haibal_gui.load(path), (path.read_bytes(), data_path.read_bytes())
    for write, target in (
        (haibal_gui.export, path),
        (haibal_gui.export, data_path),
    ):
        with pytest.raises(FileError, match="Choose another name"):
            write(diagram, target)
    assert (path.read_bytes(), data_path.read_bytes()) == contents


@pytest.mark.parametrize("seed", range(4))
def test_mutated_file_opens_or_is_rejected(tmp_path, seed):
    integers = {"zero": [0], "one": [1], "rest": [2, -1]}
    model = build_model(MIXED, 11, kernel=np.ones((2, 2, 3, 3), np.float32), **integers)
    content, generator = model.SerializeToString(), random.Random(seed)
    opened_count = 0
    for index in range(150):
        mutated = bytearray(content)
        for _ in range(generator.randint(1, 2)):
            position = generator.randrange(len(mutated))
            flipped = mutated[position] ^ 1 << generator.randrange(8)
            mutated[position] = generator.choice([flipped, flipped, 0, generator.randrange(256)])
        (path := tmp_path / f"{index}.onnx").write_bytes(mutated)
        try:
            diagram = load_diagram(path)
            analyze_diagram(diagram).list_problems()
            diagram_json.to_text(diagram)
            opened_count += 1
            haibal_gui.export(haibal_gui.load(path), tmp_path / "exported.onnx")
        except HaibalError as error:
            assert str(error)
    assert opened_count > 10
