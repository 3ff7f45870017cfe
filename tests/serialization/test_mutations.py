"""Randomly corrupted diagrams either load or raise a HaibalError."""

import json
import random
import zlib
from pathlib import Path

import pytest

from haibal_gui.analysis.explanations import explain_node
from haibal_gui.backends import report
from haibal_gui.core.errors import HaibalError
from haibal_gui.core.resources import RESOURCES
from haibal_gui.core.text_format import from_text
from haibal_gui.editing.placement import place_unpositioned_nodes
from haibal_gui.fixes.quick_fixes import find_verified_fixes
from haibal_gui.io import diagram_files
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.serialization import diagram_json, png_snippets
from haibal_gui.serialization.referenced_files import rebase_references
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.support.diagrams import make_diagram, make_input, make_node
from tests.support.png_files import build_png

FILES = [Path(__file__).parent / "saved" / "version_1.haibal.json"] * 3 + [
    RESOURCES / "examples" / f"{name}.haibal.json"
    for name in ("attention", "broken", "forecaster", "minilm", "mnist")
]
EDGE_CASE_VALUES = [
    None,
    True,
    0,
    -1,
    1,
    2,
    3,
    0.5,
    2**62,
    10**400,
    1e308,
    float("nan"),
    "",
    " ",
    "\0",
    "T",
]
EDGE_CASE_VALUES += [
    "T - 9",
    "1 // 0",
    "x",
    "same",
    [],
    [[]],
    [None],
    [0],
    [-1, 2],
    ["x", 5],
    {},
    {"a": {}},
]


def exercise_diagram(opened):
    """Run the analyses, reports and serialization that the commands and the window use."""
    analysis = analyze_diagram(opened)
    for write in (report.to_json_text, report.to_csv, report.to_table):
        write(analysis)
    for problem in analysis.list_problems()[:2]:
        explain_node(analysis, problem.path)
        find_verified_fixes(analysis, problem)
    for name, result in list(analysis.top.results.items())[-3:]:
        result.config.layer_class.format_summary(opened.nodes[name].params)
        explain_node(analysis, name)
    place_unpositioned_nodes(analysis)
    text = diagram_json.to_text(rebase_references(opened, Path("elsewhere")))
    assert diagram_json.to_text(diagram_files.parse_diagram(text.encode(), "saved")) == text


def try_load(read, content):
    try:
        opened = read(content, "damaged")
    except HaibalError as error:
        assert str(error).startswith("damaged")
        return False
    exercise_diagram(opened)
    return True


def iter_json_members(container):
    for key in list(container) if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list):
            yield from iter_json_members(container[key])


def corrupt_bytes(rng, content):
    content = bytearray(content)
    for _ in range(rng.randint(1, 3)):
        index, other = rng.randrange(len(content)), rng.randrange(len(content))
        pieces = [b"", rng.randbytes(1), content[other : other + 1], content[other : other + 9]]
        content[index : index + rng.randint(0, 1)] = rng.choice(pieces)
    return bytes(content)


@pytest.mark.parametrize("seed", range(5))
def test_changed_values_in_a_diagram(seed):
    rng, opened = random.Random(seed), 0
    for _ in range(60):
        data = json.loads(rng.choice(FILES).read_bytes())
        for _ in range(rng.randint(1, 3)):
            (container, key), (other, other_key) = rng.sample(list(iter_json_members(data)), 2)
            value = rng.choice(
                [
                    rng.choice(EDGE_CASE_VALUES),
                    rng.choice(EDGE_CASE_VALUES),
                    other[other_key],
                    other_key,
                ]
            )
            if rng.random() < 0.15:
                del container[key]
            elif key == "type" and rng.random() < 0.8:
                container[key] = rng.choice(sorted(LAYER_REGISTRY))
            else:
                key = str(other_key) if isinstance(container, dict) and rng.random() < 0.2 else key
                container[key] = json.loads(json.dumps(value))
        opened += try_load(diagram_files.parse_diagram, json.dumps(data))
    assert 0 < opened < 60


@pytest.mark.parametrize("seed", range(3))
def test_edge_case_parameters_and_inputs_on_every_layer(seed):
    rng = random.Random(seed)
    for name, layer_class in LAYER_REGISTRY.items():
        params = layer_class.get_initial_params()
        if layer_class.params:
            params[rng.choice(sorted(layer_class.params))] = rng.choice(EDGE_CASE_VALUES)
        wires = {
            port: ["x", "y"] if declared.is_list else rng.choice("xxy")
            for port, declared in layer_class.ports.items()
            if declared.minimum or rng.random() < 0.3
        }
        sizes = [rng.choices([1, 4, 6, "T", 2**40], k=rng.randint(0, 4)) for _ in "xy"]
        layer = make_node("layer", name, wires) | {"params": params}
        exercise_diagram(
            make_diagram(make_input("x", *sizes[0]), make_input("y", *sizes[1]), layer)
        )


@pytest.mark.parametrize("seed", range(3))
def test_changed_bytes_in_a_diagram(seed):
    rng = random.Random(seed)
    results = {
        try_load(diagram_files.parse_diagram, corrupt_bytes(rng, rng.choice(FILES).read_bytes()))
        for _ in range(60)
    }
    assert results == {True, False}


@pytest.mark.parametrize("seed", range(3))
def test_changed_bytes_in_an_expression(seed):
    rng = random.Random(seed)
    for _ in range(100):
        text = rng.choice([b"max(H - 1, 2) // 2 * W % 7", b"[3, (1, -2.5), 'a']", b"..., 1:-1:2"])
        text = corrupt_bytes(rng, text).decode("latin-1")
        layers = (
            make_input("x", text, 4),
            make_node("cut", "Slice", "x", index=text),
            make_input("y", "v"),
        )
        exercise_diagram(make_diagram(*layers, variables={"v": from_text(text)}))


@pytest.mark.parametrize("seed", range(3))
def test_changed_bytes_in_a_snippet(seed):
    rng, text = random.Random(seed), FILES[0].read_bytes()
    chunk = b"haibal-diagram\0\1\0\0\0" + zlib.compress(text)
    assert try_load(
        diagram_files.read_snippet, build_png(png_snippets.MARKER_PIXELS, (b"iTXt", chunk))
    )
    for _ in range(100):
        try_load(
            diagram_files.read_snippet,
            corrupt_bytes(rng, build_png(png_snippets.MARKER_PIXELS, (b"iTXt", chunk))),
        )
        # With a valid checksum, the corruption reaches the chunk parser.
        for chunk_type, data in [(b"iTXt", chunk), (b"IDAT", zlib.compress(bytes(13)))]:
            try_load(
                diagram_files.read_snippet,
                build_png(png_snippets.MARKER_PIXELS, (chunk_type, corrupt_bytes(rng, data))),
            )
