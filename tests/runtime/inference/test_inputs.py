import numpy as np
import pytest

from haibal_gui.backends.onnx.input_sizes import find_small_sizes
from haibal_gui.core.errors import EditError, FileError
from haibal_gui.runtime.inference.inputs import fit_image, read_input, read_inputs
from haibal_gui.runtime.inference.runner import run_inference
from tests.support.diagrams import analyze_nodes, make_input, make_node

TEXT_MODEL = analyze_nodes(
    make_input("ids", "T", dtype="int32"),
    make_input("extra", "T", 2),
    make_node("table", "Embedding", "ids", input_dim=5, output_dim=2),
    make_node("sum", "Add", ["table", "extra"]),
    make_node("place", "PositionEmbedding", "sum", max_length=3),
)
VALID_INPUTS = {"ids": [[1, 4]], "extra": np.zeros((1, 2, 2))}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"idz": [[1]]}, 'no Input "idz". Did you mean "ids"'),
        ({"ids": None}, 'no array for "ids"'),
        ({"ids": [1, 4]}, "has 1 axis. Add the batch axis"),
        ({"ids": np.zeros((1, 0))}, "is empty"),
        ({"ids": [["a", "b"]]}, "real numbers"),
        ({"ids": [[1], [2, 3]]}, "real numbers"),
        ({"extra": np.zeros((1, 2, 3))}, "axis 2 is 3, but it must be 2"),
        ({"ids": [[1, 2, 3]]}, 'axis 1 is 2, but axis 1 of "ids" makes T 3'),
        ({"ids": [[1, 1.5]]}, r"int32, which cannot hold the 1.5 at \[0, 1\]"),
        ({"ids": [[1, 2**40]]}, "cannot hold the 1099511627776"),
        ({"extra": np.full((1, 2, 2), 1e300)}, "float32, which cannot hold"),
        ({"extra": np.full((1, 2, 2), 2**24 + 1)}, "cannot hold the 16777217"),
        ({"ids": [[1, 5]]}, r"5 at \[0, 1\], but table takes integers from 0 to 4"),
        ({"ids": [[-1, 0]]}, "from 0 to 4"),
        ({"ids": [[1] * 4], "extra": np.zeros((1, 4, 2))}, "T = 4.* place: .*max_length is 3"),
    ],
)
def test_invalid_inputs_raise_one_line_error(change, message):
    inputs = {name: x for name, x in (VALID_INPUTS | change).items() if x is not None}
    with pytest.raises(EditError, match=message) as caught:
        run_inference(TEXT_MODEL, inputs)
    assert "\n" not in str(caught.value)


def test_random_ids_and_sizes_are_valid():
    result = run_inference(TEXT_MODEL, seed=3)
    assert result.sizes["T"] <= 3
    assert set(result.inputs["ids"].ravel()) <= {1, 2, 3, 4}


def test_random_sizes_satisfy_size_constraints():
    analysis = analyze_nodes(
        make_input("x", "H", "W", 1),
        make_node("pool", "MaxPooling2D", "x", pool_size=[5, 1]),
        make_node("up", "UpSampling2D", "pool", size=[5, 1]),
        make_node("joined", "Concatenate", ["x", "up"]),
        make_node("crop", "Cropping2D", "joined", cropping=[0, 300]),
    )
    sizes = run_inference(analysis, seed=0).sizes
    assert sizes["H"] % 5 == 0 and sizes["W"] == 601


def test_size_search_does_not_exceed_recursion_limit():
    sources = [make_input(f"x{n}", f"T{n}", 1) for n in range(1200)]
    crop = make_node("crop", "Cropping1D", "x700", cropping=[4, 6])
    sizes = find_small_sizes(analyze_nodes(*sources, crop))
    assert sizes == {"batch": 2} | {f"T{n}": 8 for n in range(1200)} | {"T700": 16}


def test_symbolic_size_is_solved_from_expression():
    analysis = analyze_nodes(make_input("x", "2 * T + 1"))
    assert run_inference(analysis, {"x": np.zeros((1, 7))}).sizes == {"batch": 1, "T": 3}
    with pytest.raises(EditError, match=r"must be 2 \* T \+ 1"):
        run_inference(analysis, {"x": np.zeros((1, 8))})


def test_unnamed_array_feeds_the_only_input(tmp_path):
    np.save(tmp_path / "one.npy", [[1, 2, 3]])
    np.savez(tmp_path / "unnamed.npz", [[1, 2, 3]])
    (tmp_path / "row.csv").write_text("1,2,3\n")
    analysis = analyze_nodes(make_input("x", 3))
    for path in tmp_path.iterdir():
        assert read_inputs(analysis, path)["x"].tolist() == [[1, 2, 3]]
    (tmp_path / "steps.csv").write_text("1,2\n3,4\n")
    assert read_input(TEXT_MODEL, "extra", tmp_path / "steps.csv").tolist() == [[[1, 2], [3, 4]]]


def test_unknown_input_key_is_rejected(tmp_path):
    np.savez(tmp_path / "in.npz", y=[[1]])
    with pytest.raises(FileError, match=r'in.npz: The diagram has no Input "y". It has x'):
        read_inputs(analyze_nodes(make_input("x", 1)), tmp_path / "in.npz")


RED_AND_BLUE = np.array([[[255, 0, 0, 255], [0, 0, 255, 255]]], np.uint8)


@pytest.mark.parametrize(
    ("sizes", "expected"),
    [
        (("H", "W", 3), [[[255, 0, 0], [0, 0, 255]]]),
        ((3, 1, 2), [[[255, 0]], [[0, 0]], [[0, 255]]]),
        ((1, 2, 1), [[[76], [29]]]),
        ((1, 2), [[76, 29]]),
    ],
)
def test_image_is_fitted_to_the_input(sizes, expected):
    array, notes = fit_image(analyze_nodes(make_input("x", *sizes)), "x", RED_AND_BLUE)
    assert (array.dtype, array.tolist()) == (np.float32, [expected])
    assert "0 to 255" in notes[-1]


@pytest.mark.parametrize(
    ("sizes", "message"), [((8, 8, 3), "2 × 1 pixels.* takes 8 × 8"), ((6,), "not an image")]
)
def test_image_that_does_not_fit_is_rejected(sizes, message):
    with pytest.raises(EditError, match=message):
        fit_image(analyze_nodes(make_input("x", *sizes)), "x", RED_AND_BLUE)
