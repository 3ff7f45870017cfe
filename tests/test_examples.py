"""The examples in the gallery and the subnets in the palette."""

import json
from itertools import combinations

import pytest

from haibal_gui.core.resources import RESOURCES
from haibal_gui.editing.placement import get_node_box
from haibal_gui.fixes.quick_fixes import apply_quick_fix, find_verified_fixes
from haibal_gui.io import diagram_files
from haibal_gui.model.diagram import Transaction
from haibal_gui.serialization import diagram_json
from haibal_gui.weights.file_analysis import analyze_diagram

EXAMPLES = sorted((RESOURCES / "examples").glob("*.haibal.json"))
SUBNETS = sorted((RESOURCES / "subnets").glob("*.haibal.json"))


def get_stem(path):
    return path.name.removesuffix(".haibal.json")


def load_example(name):
    return analyze_diagram(
        diagram_files.read_diagram_file(RESOURCES / "examples" / f"{name}.haibal.json")
    )


@pytest.mark.parametrize(
    ("name", "parameters", "output"),
    [
        ("attention", 602, "[batch, Tq, 2]"),
        ("minilm", 22_565_376, "[batch, 384]"),
        ("gpt", 81_912_576, "[batch, T, 50257]"),
        ("vit", 86_567_656, "[batch, 1000]"),
        # PyTorch's count leaves out the moving mean and variance of 4,800 channels.
        ("resnet18", 11_689_512 + 2 * 4_800, "[batch, 1000]"),
        ("mnist", 320 + 18_496 + 16_010, "[batch, 10]"),
        ("forecaster", 256 * (7 + 64 + 1) + 256 * (64 + 64 + 1) + 65 * 7, "[batch, 24, 7]"),
    ],
)
def test_an_example_has_the_published_size(name, parameters, output):
    top = load_example(name).top
    (end,) = top.graph.find_by_type("Output")
    assert top.costs.get_total().parameters == parameters
    assert str(top.results[end.name].outputs[0]) == output


@pytest.mark.parametrize(
    "name", [get_stem(path) for path in EXAMPLES if get_stem(path) != "broken"]
)
def test_example_has_no_problem_except_a_length_note(name):
    limit = {"minilm": 512, "gpt": 1024}.get(name)
    notes = [("note", f"This works only when T is at most {limit}.")] if limit else []
    assert [(p.severity, p.message) for p in load_example(name).list_problems()] == notes


@pytest.mark.parametrize("path", EXAMPLES, ids=get_stem)
def test_example_has_a_description(path):
    about = diagram_files.read_diagram_file(path).metadata.extra
    assert about["title"]
    assert about["description"].endswith(".")


@pytest.mark.parametrize("path", EXAMPLES + SUBNETS, ids=get_stem)
def test_bundled_diagram_is_laid_out_and_round_trips(path):
    diagram = diagram_files.read_diagram_file(path)
    assert diagram_json.to_text(diagram) == path.read_text(encoding="utf-8")
    assert all(node.position for _, node in diagram.iter_all_nodes())
    top = analyze_diagram(diagram).top
    boxes = [get_node_box(top, node) for node in top.graph.nodes.values()]
    for a, b in combinations(boxes, 2):
        assert a[2] <= b[0] or b[2] <= a[0] or a[3] <= b[1] or b[3] <= a[1]


def test_one_quick_fix_resolves_each_error_of_the_broken_example():
    analysis = load_example("broken")
    assert [problem.node for problem in analysis.list_problems()] == [
        "reader",
        "detail",
        "residual",
    ]
    for _ in range(3):
        problem = analysis.list_errors()[0]
        quick_fix = find_verified_fixes(analysis, problem)[0]
        with Transaction(analysis.diagram) as transaction:
            apply_quick_fix(transaction, analysis, problem.path, quick_fix)
        analysis.refresh(transaction.build_edit("Fix"))
    assert analysis.list_problems() == []


SEQUENCE, IMAGE = ["batch", 16, 32], ["batch", "H", "W", 32]
ATTENTION, FEED_FORWARD = 4 * 33 * 32, 33 * 128 + 129 * 32


@pytest.mark.parametrize(
    ("name", "shape", "parameters"),
    [
        ("transformer_encoder", SEQUENCE, ATTENTION + FEED_FORWARD + 2 * 64),
        ("transformer_decoder", SEQUENCE, 2 * ATTENTION + FEED_FORWARD + 3 * 64),
        ("mlp", SEQUENCE, FEED_FORWARD),
        ("residual", IMAGE, 2 * (9 * 32 * 32 + 4 * 32)),
        ("inverted_bottleneck", IMAGE, 192 * (32 + 4 + 9 + 4 + 32) + 4 * 32),
        ("squeeze_excite", IMAGE, 33 * 8 + 9 * 32),
    ],
)
def test_a_subnet_repeats_six_times_with_its_defaults(name, shape, parameters):
    data = json.loads((RESOURCES / "subnets" / f"{name}.haibal.json").read_bytes())
    (instance,) = data["nodes"]
    inside = data["subnets"][instance["type"]]["nodes"]
    instance["inputs"] = {node["name"]: "x" for node in inside if node["type"] == "Input"}
    instance["params"] = {"repeat": 6}
    data["nodes"].append({"name": "x", "type": "Input", "params": {"shape": shape}})
    analysis = analyze_diagram(diagram_json.from_data(data, name))
    assert analysis.list_problems() == []
    assert analysis.top.results[name].outputs == analysis.top.results["x"].outputs
    assert analysis.top.costs.get_total().parameters == 6 * parameters
