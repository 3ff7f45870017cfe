"""A corrupted Keras file opens with diagnostics on its nodes, or raises a one-line error."""

import json
import random
from pathlib import Path

import pytest

from haibal_gui.core.errors import FileError
from haibal_gui.importers.keras.config_parser import is_model
from haibal_gui.importers.keras.importer import import_model
from haibal_gui.io import diagram_files
from haibal_gui.io.importing import load_diagram
from haibal_gui.serialization import diagram_json
from haibal_gui.weights.file_analysis import analyze_diagram

MODELS = ("chain", "operations", "nested", "frames", "sequences", "masks", "custom")
REPLACEMENT_VALUES = (
    None,
    True,
    -1,
    0,
    2,
    1.5,
    1e300,
    10**30,
    "",
    "x",
    "Input",
    "Sequential",
    [],
    [[]],
    [None],
)
REPLACEMENT_VALUES += (
    {},
    {"class_name": "Dense", "config": {}},
    {"class_name": "__ellipsis__"},
    ["x", 0, 0],
)
ROUND_COUNT = 60


def iter_json_locations(container):
    for key in list(container) if isinstance(container, dict) else range(len(container)):
        yield container, key
        if isinstance(container[key], dict | list) and not str(key).endswith("_initializer"):
            yield from iter_json_locations(container[key])


def check_round_trip(diagram):
    analyze_diagram(diagram).list_problems()
    text = diagram_json.to_text(diagram)
    assert diagram_json.to_text(diagram_files.parse_diagram(text, "saved")) == text


@pytest.mark.parametrize("name", [f"{major}/{name}.json" for major in "23" for name in MODELS])
def test_mutated_json_imports_or_raises_file_error(keras_directory, name):
    text, rng, opened_count = (keras_directory / name).read_text(), random.Random(name), 0
    for _ in range(ROUND_COUNT):
        data = json.loads(text)
        locations = list(iter_json_locations(data))
        for container, key in rng.sample(locations, 3):
            if isinstance(container, dict) and rng.random() < 0.2:
                del container[key]
                continue
            other, other_key = rng.choice(list(iter_json_locations(json.loads(text))))
            container[key] = (
                other[other_key] if rng.random() < 0.3 else rng.choice(REPLACEMENT_VALUES)
            )
        try:
            diagram = is_model(data) and import_model(
                json.loads(json.dumps(data)), "m", weights_file=Path("m.h5")
            )
        except FileError as error:
            assert "\n" not in str(error)
        else:
            if diagram:
                check_round_trip(diagram)
                opened_count += 1
    assert opened_count > ROUND_COUNT // 4


@pytest.mark.parametrize("name", ["2/chain.h5", "3/chain.keras"])
def test_corrupted_bytes_import_or_raise_file_error(keras_directory, tmp_path, name):
    original, rng, rejected_count = (keras_directory / name).read_bytes(), random.Random(name), 0
    for _ in range(ROUND_COUNT):
        content = bytearray(original[: rng.choice([None, rng.randrange(len(original))])])
        for _ in range(5):
            content[rng.randrange(min(len(content), 9000))] = rng.randrange(256)
        (tmp_path / "m").write_bytes(content)
        try:
            diagram = load_diagram(tmp_path / "m")
        except FileError as error:
            assert "\n" not in str(error)
            rejected_count += 1
        else:
            check_round_trip(diagram)
    assert rejected_count
