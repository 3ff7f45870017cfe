"""The text of generated scripts, and the files that an export writes. No framework is needed."""

import ast
import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from haibal_gui.backends.exports import ExportRequest
from haibal_gui.codegen.scripts import generate_script
from haibal_gui.core.errors import DiagramError, FileError
from haibal_gui.core.resources import RESOURCES
from haibal_gui.io import diagram_files
from haibal_gui.io.exporting import run_export
from haibal_gui.serialization.arrays import open_arrays, write_arrays
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.support.codegen_models import INJECTION_TEXT, MODEL_FACTORIES, build_subnet
from tests.support.diagrams import analyze_nodes, make_input, make_node
from tests.support.generated_scripts import TARGETS, assert_passes_ruff

each_target = pytest.mark.parametrize("target", TARGETS)
DENSE = make_input("x", 2), make_node("head", "Dense", "x", units=3)


def load_example(name):
    return analyze_diagram(
        diagram_files.read_diagram_file(RESOURCES / "examples" / f"{name}.haibal.json")
    )


def test_examples_and_edge_case_models_pass_ruff(tmp_path):
    names = [path.name.split(".")[0] for path in (RESOURCES / "examples").glob("*.haibal.json")]
    analyses = [load_example(name) for name in names if name != "broken"]
    for index, analysis in enumerate([*analyses, *[model()[0] for model in MODEL_FACTORIES]]):
        for target in TARGETS:
            run_export(ExportRequest(analysis, tmp_path / f"{target}_{index}.py", target))
    assert_passes_ruff(tmp_path)


@each_target
def test_variables_subnets_and_repeats_are_preserved(target):
    text = generate_script(load_example("minilm"), target).text
    assert "\nLAYERS = 6\n" in text
    assert "in range(LAYERS)" in text
    assert "hidden=4 * WIDTH" in text
    assert "  # [batch, 384]\n" in text
    assert text.count("eadAttention(") == 1


def test_convolutional_network_permutes_once_and_needs_no_helper():
    text = generate_script(load_example("resnet18"), "pytorch").text
    assert text.count("permute") == 1
    defined = [ast_node.name for ast_node in ast.parse(text).body if hasattr(ast_node, "name")]
    assert defined == ["BasicBlock", "DownsamplingBlock", "Model", "build_model"]


def test_keras_code_omits_default_arguments():
    he = {"class_name": "HeNormal", "config": {"seed": None, "dtype": "float32"}}
    options = {"strides": [1, 1], "use_bias": True, "padding": "same", "kernel_initializer": he}
    conv = make_node("c", "Conv2D", "x", filters=4, kernel_size=[3, 3], **options)
    text = " ".join(
        generate_script(analyze_nodes(make_input("x", 8, 8, 3), conv), "keras").text.split()
    )
    assert '4, 3, padding="same", kernel_initializer=initializers.HeNormal(), name="c"' in text


@each_target
def test_line_map_covers_nodes(target):
    script = generate_script(load_example("resnet18"), target)
    lines = script.text.split("\n")

    def get_node_text(graph_id, name):
        return "\n".join(lines[index - 1] for index in script.lines[graph_id, name])

    assert "CLASSES" in get_node_text(None, "fc")
    assert "image" in get_node_text(None, "image")
    assert "return" in get_node_text(None, "logits")
    assert "shortcut_bn" in get_node_text("Downsampling Block", "shortcut_bn")
    assert "conv" not in get_node_text("Basic Block", "bn1")


RESERVED_NAMES = (
    "x",
    "y",
    "self",
    "nn",
    "F",
    "layers",
    "name",
    "mask",
    "model",
    "range",
    "i",
    "class",
    "_",
)
NAMES = st.sampled_from([*RESERVED_NAMES, INJECTION_TEXT, "{name}", "a\rb", "ﬁ", "9"]) | st.text(
    min_size=1
).map("{}.".format)


@each_target
@settings(max_examples=60, derandomize=True, deadline=None)
@given(st.lists(NAMES, min_size=4, max_size=4, unique=True), st.sampled_from(RESERVED_NAMES[:-2]))
def test_node_names_do_not_change_code_structure(target, names, variable):
    def parse_structure(first, second, third, graph_id, width):
        definition = build_subnet(
            make_input("in", 4),
            make_node(second, "Dense", "in", units=width),
            description=f"A {third}",
        )
        analysis = analyze_nodes(
            make_input(first, 4),
            make_node(second, graph_id, {"in": first}, repeat=2),
            make_node(third, "Add", [first, second]),
            variables={width: 4},
            subnets={graph_id: definition},
            title=first,
        )
        tree = ast.parse(generate_script(analysis, target).text)
        bound = {
            n.id
            for n in ast.walk(tree)
            if isinstance(getattr(n, "ctx", 0), ast.Store) and isinstance(n, ast.Name)
        }
        bound |= {ast_node.arg for ast_node in ast.walk(tree) if isinstance(ast_node, ast.arg)}
        defined = {ast_node.name for ast_node in tree.body if hasattr(ast_node, "name")}
        assert not bound & {"layers" if target == "keras" else "nn", "range", *defined}
        return [
            type(ast_node)
            for ast_node in ast.walk(tree)
            if isinstance(ast_node, ast.Call | ast.Import)
        ]

    assert parse_structure(*names, variable) == parse_structure("a", "b", "c", "Block", "width")


@each_target
def test_placeholder_error_names_the_node(target):
    custom = make_node(
        "my layer", "Placeholder", ["x"], class_name="Odd", output_shapes=["batch", 2]
    )
    analysis = analyze_nodes(
        make_input("x", 2),
        make_node("block", "Block", {"x": "x"}),
        subnets={"Block": build_subnet(DENSE[0], custom)},
    )
    with pytest.raises(DiagramError, match="block/my layer: Odd is only a placeholder"):
        generate_script(analysis, target)


@each_target
def test_shared_layer_with_different_params_is_rejected(target):
    conv = {"filters": 2, "kernel_size": 1}
    shared_conv = make_node("b", "Conv1D", "a", shares="a", strides=2, **conv)
    with pytest.raises(DiagramError, match=r"b: It shares .* differ in strides"):
        generate_script(
            analyze_nodes(
                make_input("x", 4, 2), make_node("a", "Conv1D", "x", **conv), shared_conv
            ),
            target,
        )


@pytest.mark.parametrize(
    ("target", "file", "key", "expected"),
    [
        ("keras", "model.weights.npz", "head/0", [[1, 2, 3], [4, 5, 6]]),
        ("pytorch", "model.weights.safetensors", "head.weight", [[1, 4], [2, 5], [3, 6]]),
    ],
)
def test_only_defined_weights_are_written(target, file, key, expected, tmp_path):
    run_export(ExportRequest(analyze_nodes(*DENSE), tmp_path / "model.py", target))
    assert [path.name for path in tmp_path.iterdir()] == ["model.py"]
    kernel = {"kernel": {"values": [[1, 2, 3], [4, 5, 6]]}}
    block = make_node("define", "DefineWeights", "head", name="head", weights=kernel)
    notes = run_export(ExportRequest(analyze_nodes(*DENSE, block), tmp_path / "model.py", target))
    assert file in notes[0]
    arrays = open_arrays(tmp_path / file)
    assert list(arrays.entries) == [key]
    assert arrays.read_array(key).tolist() == expected


@pytest.mark.parametrize("named_in_diagram", [True, False])
def test_checkpoint_is_never_overwritten(named_in_diagram, tmp_path):
    file = tmp_path / "model.weights.safetensors"
    write_arrays(file, {"head.weight": np.ones((3, 2)), "head.bias": np.ones(3)})
    before = file.read_bytes()
    header = {"checkpoint": {"file": str(file)}} if named_in_diagram else {}
    weights = None if named_in_diagram else file
    with pytest.raises(FileError, match="Choose another name"):
        run_export(
            ExportRequest(
                analyze_nodes(*DENSE, **header), tmp_path / "model.py", "pytorch", weights=weights
            )
        )
    assert list(tmp_path.iterdir()) == [file]
    assert file.read_bytes() == before


def test_generating_loads_neither_numpy_nor_a_framework():
    program = """
import sys
from haibal_gui.core.resources import RESOURCES
from haibal_gui.codegen import scripts as code
from haibal_gui.io import diagram_files as files
from haibal_gui.weights.file_analysis import analyze_diagram
analysis = analyze_diagram(files.read_diagram_file(RESOURCES / "examples" / "mnist.haibal.json"))
assert all(code.generate_script(analysis, target).text for target in code.TARGETS)
assert not {"numpy", "keras", "torch"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True)
