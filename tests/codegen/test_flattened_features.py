"""A PyTorch subnet that flattens an image has no hard-coded sizes."""

import pytest

from tests.support.codegen_models import build_subnet, generate_random_array
from tests.support.diagrams import analyze_nodes, make_input, make_node
from tests.support.generated_scripts import assert_close, build_generated_model, compute_outputs


@pytest.mark.reference
@pytest.mark.parametrize("has_activation", [False, True])
@pytest.mark.parametrize(
    ("type_name", "params"), [("Flatten", {}), ("Reshape", {"target_shape": [-1]})]
)
def test_instances_with_different_sizes_share_a_class(type_name, params, has_activation, tmp_path):
    torch = pytest.importorskip("torch")
    head = build_subnet(
        make_input("x", "height", "width", "channels"),
        make_node("flat", type_name, "x", **params),
        *[make_node("relu", "ReLU", "flat")] * has_activation,
        make_node("dense", "Dense", "relu" if has_activation else "flat", units=2),
    )
    analysis = analyze_nodes(
        make_input("x", 4, 5, 3),
        make_node("first", "Conv2D", "x", filters=6, kernel_size=2),
        make_node("second", "Conv2D", "x", filters=7, kernel_size=3),
        make_node("first_head", "Head", {"x": "first"}),
        make_node("second_head", "Head", {"x": "second"}),
        make_node("total", "Add", ["first_head", "second_head"]),
        subnets={"Head": head},
    )
    model = build_generated_model(analysis, "pytorch", tmp_path)
    assert type(model.first_head) is type(model.second_head)
    assert "swap_features" not in (tmp_path / "pytorch_model.py").read_text()

    array = generate_random_array(2, 4, 5, 3)
    image = torch.from_numpy(array).permute(0, 3, 1, 2)
    activation = torch.relu if has_activation else torch.clone
    with torch.no_grad():
        expected = model.first_head.dense(activation(model.first(image).flatten(1)))
        expected += model.second_head.dense(activation(model.second(image).flatten(1)))
    assert_close(compute_outputs(model, [array]), [expected.numpy()])
