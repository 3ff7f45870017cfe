"""Models written in PyTorch give PyTorch's numbers, from their state_dict as it is."""

import pytest

from haibal_gui.core.errors import DiagramError, EditError
from haibal_gui.fixes import quick_fixes
from haibal_gui.runtime.inference.runner import run_inference
from haibal_gui.serialization.arrays import write_arrays
from haibal_gui.weights.store import WeightStore
from tests.support import generated_scripts
from tests.support.diagrams import apply_test_edit, list_messages, make_input, make_node
from tests.support.weight_models import analyze_in_directory, build_node_chain, make_random_array

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.reference


def make_wrapper_params(type_name, **params):
    return {"layer": {"type": type_name, "params": params}}


def convolve_frames(net, x):
    """Apply the convolution to each frame, and flatten the result."""
    return net.conv(x.flatten(0, 1).permute(0, 3, 1, 2)).reshape(len(x), x.shape[1], -1)


CLIP = (3, 4, 5, 2)
CONV = ("conv", "TimeDistributed", make_wrapper_params("Conv2D", filters=3, kernel_size=2))
FLAT = ("flat", "TimeDistributed", make_wrapper_params("Flatten"))
UP = ("up", "Conv2DTranspose", {"filters": 2, "kernel_size": 2, "strides": 2})
EPSILON = {"epsilon": 1e-5}


def build_cnn_lstm():
    layers = [CONV, FLAT, ("drop", "Dropout", {"rate": 0.5}), ("rnn", "LSTM", {"units": 4})]
    modules = {"conv": nn.Conv2d(2, 3, 2), "rnn": nn.LSTM(36, 4, batch_first=True)}
    return (
        build_node_chain(CLIP, *layers),
        modules,
        lambda n, x: n.rnn(convolve_frames(n, x))[0][:, -1],
    )


def build_bidirectional_frames():
    layers = [
        CONV,
        ("flat", "Reshape", {"target_shape": [3, -1]}),
        ("norm", "LayerNormalization", EPSILON),
        ("bn", "BatchNormalization", EPSILON),
        ("rnn", "Bidirectional", make_wrapper_params("GRU", units=4, return_sequences=True)),
    ]
    modules = {
        "conv": nn.Conv2d(2, 3, 2),
        "norm": nn.LayerNorm(36),
        "bn": nn.BatchNorm1d(36),
        "rnn": nn.GRU(36, 4, batch_first=True, bidirectional=True),
    }
    return (
        build_node_chain(CLIP, *layers),
        modules,
        lambda n, x: n.rnn(n.bn(n.norm(convolve_frames(n, x)).mT).mT)[0],
    )


def build_per_frame_dense():
    layers = [
        CONV,
        FLAT,
        ("bn", "TimeDistributed", make_wrapper_params("BatchNormalization", **EPSILON)),
        ("fc", "TimeDistributed", make_wrapper_params("Dense", units=4)),
    ]
    modules = {"conv": nn.Conv2d(2, 3, 2), "bn": nn.BatchNorm1d(36), "fc": nn.Linear(36, 4)}
    return (
        build_node_chain(CLIP, *layers),
        modules,
        lambda n, x: n.fc(n.bn(convolve_frames(n, x).mT).mT),
    )


def build_pooled_frames():
    layers = [CONV, FLAT, ("mean", "GlobalAveragePooling1D", {}), ("fc", "Dense", {"units": 4})]
    modules = {"conv": nn.Conv2d(2, 3, 2), "fc": nn.Linear(36, 4)}
    return (
        build_node_chain(CLIP, *layers),
        modules,
        lambda n, x: n.fc(convolve_frames(n, x).mean(1)),
    )


def build_last_frame():
    layers = [CONV, FLAT, ("last", "Slice", {"index": ":, -1"}), ("fc", "Dense", {"units": 4})]
    modules = {"conv": nn.Conv2d(2, 3, 2), "fc": nn.Linear(36, 4)}
    return build_node_chain(CLIP, *layers), modules, lambda n, x: n.fc(convolve_frames(n, x)[:, -1])


def build_generator():
    layers = [
        ("fc", "Dense", {"units": 24}),
        ("bn", "BatchNormalization", EPSILON),
        ("relu", "ReLU", {}),
        ("image", "Reshape", {"target_shape": [2, 3, 4]}),
        ("bn2", "BatchNormalization", EPSILON),
        UP,
    ]
    modules = {
        "fc": nn.Linear(5, 24),
        "bn": nn.BatchNorm1d(24),
        "bn2": nn.BatchNorm2d(4),
        "up": nn.ConvTranspose2d(4, 2, 2, 2),
    }

    def forward(n, x):
        return n.up(n.bn2(n.bn(n.fc(x)).relu().view(-1, 4, 2, 3))).permute(0, 2, 3, 1)

    return build_node_chain((5,), *layers), modules, forward


def build_autoencoder():
    layers = [
        ("conv", "Conv2D", {"filters": 3, "kernel_size": 2}),
        ("flat", "Flatten", {}),
        ("fc", "Dense", {"units": 24}),
        ("image", "Reshape", {"target_shape": [2, 3, -1]}),
        UP,
    ]
    modules = {
        "conv": nn.Conv2d(2, 3, 2),
        "fc": nn.Linear(36, 24),
        "up": nn.ConvTranspose2d(4, 2, 2, 2),
    }

    def forward(n, x):
        code = n.fc(n.conv(x.permute(0, 3, 1, 2)).flatten(1))
        return n.up(code.view(-1, 4, 2, 3)).permute(0, 2, 3, 1)

    return build_node_chain(CLIP[1:], *layers), modules, forward


def build_channels_first_reshape():
    layers = [
        ("fc", "Dense", {"units": 24}),
        ("image", "Reshape", {"target_shape": [4, 2, 3]}),
        ("last", "Permute", {"dims": [2, 3, 1]}),
        UP,
    ]
    modules = {"fc": nn.Linear(5, 24), "up": nn.ConvTranspose2d(4, 2, 2, 2)}
    return (
        build_node_chain((5,), *layers),
        modules,
        lambda n, x: n.up(n.fc(x).view(-1, 4, 2, 3)).permute(0, 2, 3, 1),
    )


def build_vector_to_sequence():
    layers = [
        ("fc", "Dense", {"units": 12}),
        ("steps", "Reshape", {"target_shape": [4, 3]}),
        ("rnn", "GRU", {"units": 2}),
    ]
    modules = {"fc": nn.Linear(5, 12), "rnn": nn.GRU(3, 2, batch_first=True)}
    return (
        build_node_chain((5,), *layers),
        modules,
        lambda n, x: n.rnn(n.fc(x).view(-1, 4, 3))[0][:, -1],
    )


def build_image_without_convolution():
    layers = [("fc", "Dense", {"units": 48}), ("image", "Reshape", {"target_shape": [4, 4, 3]})]
    return (
        build_node_chain((5,), *layers),
        {"fc": nn.Linear(5, 48)},
        lambda n, x: n.fc(x).view(-1, 3, 4, 4).permute(0, 2, 3, 1),
    )


def build_temporal_convolution():
    layers = [CONV, FLAT, ("mix", "Conv1D", {"filters": 2, "kernel_size": 2})]
    modules = {"conv": nn.Conv2d(2, 3, 2), "mix": nn.Conv1d(36, 2, 2)}
    return build_node_chain(CLIP, *layers), modules, lambda n, x: n.mix(convolve_frames(n, x).mT).mT


def build_flat_group_norm():
    norm = ("norm", "GroupNormalization", {"groups": 3, **EPSILON})
    layers = [("flat", "Flatten", {}), norm, ("fc", "Dense", {"units": 2})]
    modules = {"norm": nn.GroupNorm(3, 24), "fc": nn.Linear(24, 2)}
    return (
        build_node_chain((2, 4, 3), *layers),
        modules,
        lambda n, x: n.fc(n.norm(x.permute(0, 3, 1, 2).flatten(1))),
    )


def build_default_leaky_relu():
    layers = [("fc", "Dense", {"units": 8}), ("leak", "LeakyReLU", {})]
    return (
        build_node_chain((5,), *layers),
        {"fc": nn.Linear(5, 8)},
        lambda n, x: nn.LeakyReLU()(n.fc(x)),
    )


def make_padded_pooling_case(type_name, module):
    pool = make_wrapper_params(type_name, pool_size=3, strides=2, padding="same")
    layers = [CONV, ("pool", "TimeDistributed", pool)]

    def forward(n, x):
        y = module(3, 2, 1)(n.conv(x.flatten(0, 1).permute(0, 3, 1, 2)))
        return y.permute(0, 2, 3, 1).unflatten(0, x.shape[:2])

    return lambda: (build_node_chain(CLIP, *layers), {"conv": nn.Conv2d(2, 3, 2)}, forward)


def make_stacked_rnn_case(width):
    layers = [(name, "GRU", {"units": 4, "return_sequences": True}) for name in ("one", "two")]
    modules = {"rnn": nn.GRU(width, 4, 2, batch_first=True)}
    return lambda: (build_node_chain((3, width), *layers), modules, lambda n, x: n.rnn(x)[0])


def port_model(build_case, directory):
    """Return the nodes, an input and PyTorch's output. Write the state dict to w.safetensors."""
    torch.manual_seed(0)
    nodes, modules, forward = build_case()
    net = nn.ModuleDict(modules).eval()
    for name, tensor in net.state_dict().items():
        if tensor.is_floating_point():
            tensor.uniform_(0.5 if name.endswith("_var") else -0.5, 0.7)
    write_arrays(directory / "w.safetensors", {k: v.numpy() for k, v in net.state_dict().items()})
    x = make_random_array(2, *nodes[0]["params"]["shape"][1:])
    with torch.no_grad():
        return nodes, x, forward(net, torch.from_numpy(x)).numpy()


def compute_outputs(analysis, x, checkpoint=None):
    return list(run_inference(analysis, {"x": x}, checkpoint=checkpoint).outputs.values())


def make_block(name, wire):
    params = {"layout": "pytorch", "file": "w.safetensors", "prefix": f"{name}."}
    return make_node(f"{name}_weights", "DefineWeights", wire, name=name, **params)


@pytest.mark.parametrize(
    "build_case",
    [
        *(
            build_cnn_lstm,
            build_bidirectional_frames,
            build_per_frame_dense,
            build_pooled_frames,
            build_last_frame,
        ),
        *(
            build_generator,
            build_autoencoder,
            build_channels_first_reshape,
            build_vector_to_sequence,
        ),
    ],
)
def test_run_and_generated_code_match_pytorch(build_case, tmp_path):
    nodes, x, expected = port_model(build_case, tmp_path)
    analysis, file = analyze_in_directory(tmp_path, *nodes), tmp_path / "w.safetensors"
    generated_scripts.assert_close(compute_outputs(analysis, x, file), [expected])
    assert all("are reordered" in note for note in WeightStore(analysis, file).collect_notes())
    model = generated_scripts.build_generated_model(analysis, "pytorch", tmp_path, file)
    generated_scripts.assert_close(generated_scripts.compute_outputs(model, [x]), [expected])
    write_arrays(tmp_path / "back.npz", {k: v.numpy() for k, v in model.state_dict().items()})
    generated_scripts.assert_close(compute_outputs(analysis, x, tmp_path / "back.npz"), [expected])


def test_unflattening_is_followed_through_subnets(tmp_path):
    (x_node, fc, bn, relu, image, bn2, up), x, expected = port_model(build_generator, tmp_path)
    subnets = {
        "Project": {"nodes": [x_node, fc, make_block("fc", "fc")]},
        "Shape": {"nodes": [make_input("fc", 24), bn, relu, image, make_block("bn", "bn")]},
        "Grow": {"nodes": [make_input("image", 2, 3, 4), bn2, up, make_block("bn2", "up")]},
    }
    subnets["Grow"]["nodes"].append(make_block("up", "up"))
    nodes = [
        make_node("a", "Project", {"x": "x"}),
        make_node("b", "Shape", {"fc": "a"}),
        make_node("c", "Grow", {"image": "b"}),
    ]
    analysis = analyze_in_directory(tmp_path, x_node, *nodes, subnets=subnets)
    assert [(problem.node, problem.severity) for problem in analysis.list_problems()] == [
        ("a", "note"),
        ("b", "note"),
    ]
    generated_scripts.assert_close(compute_outputs(analysis, x), [expected])
    model = generated_scripts.build_generated_model(analysis, "pytorch", tmp_path)
    generated_scripts.assert_close(generated_scripts.compute_outputs(model, [x]), [expected])


@pytest.mark.parametrize(
    ("build_case", "layers"),
    [
        (build_image_without_convolution, ["fc"]),
        (build_temporal_convolution, ["conv", "mix"]),
        (build_flat_group_norm, ["fc", "norm"]),
        (build_default_leaky_relu, ["fc"]),
        (make_padded_pooling_case("MaxPooling2D", nn.MaxPool2d), ["conv"]),
        (make_padded_pooling_case("AveragePooling2D", nn.AvgPool2d), ["conv"]),
    ],
)
def test_ambiguous_port_is_an_error_with_a_fix(build_case, layers, tmp_path):
    nodes, x, expected = port_model(build_case, tmp_path)
    plain = analyze_in_directory(tmp_path, *nodes)
    assert list_messages(plain) == []
    with pytest.raises(DiagramError, match="PyTorch"):
        WeightStore(plain, tmp_path / "w.safetensors")
    analysis = analyze_in_directory(tmp_path, *nodes, *[make_block(name, name) for name in layers])
    with pytest.raises(DiagramError, match="PyTorch"):
        run_inference(analysis, {"x": x})
    while errors := analysis.list_errors():
        quick_fix, _ = quick_fixes.find_verified_fixes(analysis, errors[0])
        apply_test_edit(analysis, quick_fixes.apply_quick_fix, analysis, errors[0].path, quick_fix)
    generated_scripts.assert_close(compute_outputs(analysis, x), [expected])


@pytest.mark.parametrize("width", [4, 5])
def test_two_blocks_do_not_both_read_the_first_layer_of_a_stack(width, tmp_path):
    nodes, x, expected = port_model(make_stacked_rnn_case(width), tmp_path)
    blocks = [make_block(name, "two") for name in ("one", "two")]
    for block_node in blocks:
        block_node["params"]["prefix"] = "rnn."
    analysis = analyze_in_directory(tmp_path, *nodes, *blocks)
    (problem,) = analysis.list_errors()
    assert problem.node == "two_weights" and "l1" in problem.message
    quick_fix = quick_fixes.find_verified_fixes(analysis, problem)[-1]
    apply_test_edit(analysis, quick_fixes.apply_quick_fix, analysis, problem.path, quick_fix)
    generated_scripts.assert_close(compute_outputs(analysis, x), [expected])


def test_channels_first_input_error_suggests_transpose():
    with pytest.raises(EditError, match=r"give array.transpose\(0, 2, 3, 1\)"):
        compute_outputs(
            analyze_in_directory(None, make_input("x", "H", 8, 3)), make_random_array(2, 3, 6, 8)
        )
