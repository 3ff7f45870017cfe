"""Every code block of the manual runs, and the generated files are up to date."""

import json
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple
from zipfile import ZipFile

import jsonschema
import numpy as np
import pytest
from click.testing import CliRunner

import haibal_gui as hg
from haibal_gui import cli
from haibal_gui.core.resources import RESOURCES
from haibal_gui.editing.layer_reference import format_layer_help
from haibal_gui.io import diagram_files
from haibal_gui.layers import LAYER_REGISTRY
from tests.conftest import QT_MISSING
from tests.write_generated import GENERATED, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
BUNDLED_DIAGRAMS = sorted(RESOURCES.glob("*/*.haibal.json"))
FENCE = re.compile(r"^( *)```(.*)\n((?:.*\n)*?)\1```$", re.MULTILINE)
NOT_CODE = ("text", "mermaid")
# Installing and testing are what CI itself does.
CI_COMMAND_PATTERN = re.compile(
    r"(\S*/)?(python3? -m )?(pipx?|uvx?|venv|git|cd|source|\.|sudo|xvfb-run|pytest|ruff|mypy"
    r"|lint-imports|build|tests[./]\S+)( |$)|python3? tests/|\.ci/"
)
MODULE_PATTERNS = {
    "keras": r"(import|from) keras",
    "torch": r"(import|from) torch|haibal train|hg\.train",
    "huggingface_hub": r"huggingface_hub|hf download",
    "PySide6.QtWidgets": r"PySide6|\.edit\(",
}


class CodeBlock(NamedTuple):
    location: str
    language: str
    text: str

    @property
    def required_modules(self):
        return frozenset(
            name for name, sign in MODULE_PATTERNS.items() if re.search(sign, self.text)
        )


def iter_code_blocks(page):
    text = page.read_text("utf-8")
    for match in FENCE.finditer(text):
        if match[2] not in NOT_CODE:
            line = text.count("\n", 0, match.start()) + 1
            yield CodeBlock(
                f"{page.name}:{line}", match[2], re.sub(f"(?m)^{match[1]}", "", match[3])
            )


def iter_page_cases():
    """Yield one case for each page and set of required modules, with the blocks that it covers."""
    for page in PAGES:
        blocks = list(iter_code_blocks(page))
        for needs in sorted({block.required_modules for block in blocks}, key=sorted):
            marks = [pytest.mark.reference] * bool(needs & {"keras", "torch"})
            marks += [pytest.mark.download] * ("huggingface_hub" in needs)
            covered_blocks = [block for block in blocks if block.required_modules <= needs]
            yield pytest.param(
                covered_blocks, needs, id="+".join([page.name, *sorted(needs)]), marks=marks
            )


@pytest.fixture(scope="module")
def manual_files(tmp_path_factory):
    """A directory with the examples, and small versions of the files that the manual uses."""
    directory = tmp_path_factory.mktemp("manual")
    for subdirectory in (".", "examples", "resources/examples"):
        shutil.copytree(RESOURCES / "examples", directory / subdirectory, dirs_exist_ok=True)
    model = hg.Diagram()
    ids = model.add("Input", name="ids", shape=["batch", "T"], dtype="int32")
    embedded = model.add("Embedding", ids, input_dim=8000, output_dim=4)
    model.add("MultiHeadAttention", embedded, name="attention", num_heads=2, key_dim=2)
    model.add("Dense", "attention", name="head", units=3)
    model.set(model.create_subnet("Encoder", ["attention"]), repeat=2)
    hg.save(model, directory / "model.haibal.json")
    for name in ("model", "checkpoint"):
        hg.export(model, directory / f"{name}.safetensors", layout="pytorch")
    hg.export(model, directory / "model.onnx")
    result = hg.run(model, seed=0)
    np.savez(directory / "in.npz", **result.inputs)
    np.savez(directory / "layers.npz", **result.outputs)
    with ZipFile(ROOT / "tests/importers/keras/keras3.zip") as saved:
        for name in saved.namelist():
            if Path(name).name in ("chain.keras", "chain.h5", "chain.json"):
                (directory / f"model{Path(name).suffix}").write_bytes(saved.read(name))
    return directory


@pytest.fixture
def working_directory(manual_files, tmp_path, monkeypatch, request):
    shutil.copytree(manual_files, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setenv("KERAS_BACKEND", "jax")
    app = None if QT_MISSING else request.getfixturevalue("qapp")  # So that the editor returns.
    before = set(app.topLevelWidgets() if app else ())
    yield tmp_path
    for window in set(app.topLevelWidgets() if app else ()) - before:
        window.close()
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(tmp_path)):
            del sys.modules[name]


def run_python(block, namespace):
    exec(compile(block.text, block.location, "exec"), namespace)


def run_shell(block, namespace):
    for line in block.text.replace("\\\n", " ").splitlines():
        for command in line.split("&&"):
            words = shlex.split(re.split(r" [|>] ", command)[0], comments=True)
            while words and re.match(r"[A-Z_]+=", words[0]):
                del words[0]
            if words and not CI_COMMAND_PATTERN.match(" ".join(words)):
                run_command(words, block.location)


def run_command(words, location):
    match [Path(words[0]).name, *words[1:]]:
        case ["haibal", *arguments] | ["python", "-m", "haibal_gui", *arguments]:
            writes_image = any(word.endswith((".png", ".svg")) for word in arguments)
            if QT_MISSING and (
                writes_image or arguments[:1] not in (["shapes"], ["run"], ["export"])
            ):
                return
            result = CliRunner().invoke(cli.commands, arguments, catch_exceptions=False)
            status = 1 if arguments[:1] == ["shapes"] and "broken" in arguments[1] else 0
            assert result.exit_code == status, f"{location}: {shlex.join(words)}\n{result.output}"
        case ["python", script]:
            runpy.run_path(script, run_name="__main__")
        case ["hf", "download", *_]:
            subprocess.run([Path(sys.executable).with_name("hf"), *words[1:]], check=True)
        case _:
            pytest.fail(f"{location}: nothing tests `{shlex.join(words)}`.")


def check_json(block, namespace):
    is_member = block.text.lstrip().startswith('"')
    data = json.loads(f"{{{block.text}}}" if is_member else block.text)
    if isinstance(data, dict) and "format" in data:
        jsonschema.validate(data, load_schema())
        assert hg.resolve(diagram_files.parse_diagram(block.text, block.location)).errors() == []


RUNNERS = {"python": run_python, "sh": run_shell, "json": check_json}


@pytest.mark.parametrize(("blocks", "needs"), list(iter_page_cases()))
def test_the_code_in_the_manual_works(blocks, needs, working_directory):
    for module in needs:
        pytest.importorskip(module, exc_type=ImportError)
    namespace = {"__name__": "__main__"}
    for block in blocks:
        assert block.language in RUNNERS, f"{block.location}: label it {[*RUNNERS, *NOT_CODE]}."
        RUNNERS[block.language](block, namespace)


@pytest.mark.parametrize("name", GENERATED)
def test_generated_files_are_up_to_date(name):
    if QT_MISSING and "shortcuts" in name:
        pytest.skip(QT_MISSING)
    is_current = (ROOT / name).read_text("utf-8") == GENERATED[name]()
    assert is_current, f"{name} is stale. Run `python -m tests.write_generated`."


def test_every_computing_layer_has_a_reference_example():
    computing = {
        name: layer_class
        for name, layer_class in LAYER_REGISTRY.items()
        if layer_class.is_computational
    }
    without_example = [
        name
        for name, layer_class in computing.items()
        if "```text" not in format_layer_help(layer_class)
    ]
    assert without_example == ["Placeholder"]


def load_schema():
    return json.loads((RESOURCES / "diagram.schema.json").read_bytes())


@pytest.mark.parametrize("file", BUNDLED_DIAGRAMS, ids=lambda file: file.name)
def test_bundled_diagrams_match_the_schema(file):
    jsonschema.validate(json.loads(file.read_bytes()), load_schema())


@pytest.mark.parametrize(
    "node",
    [
        {"name": "a"},
        {"name": "", "type": "Dense"},
        {"name": "a", "type": "Dense", "position": [1]},
        {"name": "a", "type": "Dense", "inputs": {"input": 3}},
    ],
)
def test_schema_and_loader_reject_the_same_nodes(node):
    data = {"format": "haibal-diagram", "version": 1, "nodes": [node]}
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(data, load_schema())
    with pytest.raises(hg.FileError):
        diagram_files.parse_diagram(json.dumps(data), "text")


@pytest.mark.parametrize("picture", sorted(ROOT.glob("docs/pictures/*")), ids=lambda p: p.name)
def test_documentation_images_are_snippets(picture):
    assert bool(hg.resolve(hg.load(picture)).errors()) == ("error" in picture.name)


def test_documentation_links_resolve():
    for page in PAGES:
        for target in re.findall(r"\]\(([^)#:]+)[)#]", page.read_text("utf-8")):
            assert (page.parent / target).exists(), f"{page.name}: {target}"
