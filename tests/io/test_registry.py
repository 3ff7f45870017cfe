import subprocess
import sys
from pkgutil import resolve_name

import pytest
from click.testing import CliRunner

import haibal_gui as hg
from haibal_gui import cli
from haibal_gui.backends import exports
from haibal_gui.importers.builder import DiagramBuilder
from haibal_gui.io import diagram_files, registry
from haibal_gui.model.nodes import Wire


def test_every_function_reference_resolves():
    references = [entry.function for entry in (*registry.IMPORTERS, *registry.EXPORTERS)]
    references += [importer.detector for importer in registry.IMPORTERS]
    assert all(callable(resolve_name(reference)) for reference in references)


def test_exporter_names_and_selectors_are_unique():
    assert len({exporter.name for exporter in registry.EXPORTERS}) == len(registry.EXPORTERS)
    assert len({exporter.selector for exporter in registry.EXPORTERS}) == len(registry.EXPORTERS)


def test_export_help_lists_every_exporter():
    help_text = CliRunner().invoke(cli.commands, ["export", "--help"]).output
    assert all(exporter.selector in help_text for exporter in registry.EXPORTERS)


def test_cli_startup_imports_no_format_module():
    packages = ("serialization", "importers", "backends", "weights", "runtime")
    modules = {f"haibal_gui.{package}" for package in packages}
    code = f"import sys, haibal_gui.cli; sys.exit(bool({modules} & set(sys.modules)))"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_one_entry_adds_a_directory_importer(tmp_path, monkeypatch):
    def import_directory(source):
        builder = DiagramBuilder(source.path)
        builder.add_node(None, "x", "Input", {"shape": ["batch", 4]}, {})
        builder.add_node(None, "y", "Output", {}, {"input": (Wire("x"),)})
        return builder.build_diagram()

    monkeypatch.setattr(
        diagram_files, "is_directory", lambda source: source.is_directory, raising=False
    )
    monkeypatch.setattr(diagram_files, "import_directory", import_directory, raising=False)
    importer = registry.Importer(
        "model directory",
        (),
        "haibal_gui.io.diagram_files.is_directory",
        "haibal_gui.io.diagram_files.import_directory",
    )
    monkeypatch.setattr(registry, "IMPORTERS", (*registry.IMPORTERS, importer))
    assert list(hg.load(tmp_path).nodes) == ["x", "y"]
    (tmp_path / "unknown.bin").write_bytes(b"unknown")
    with pytest.raises(hg.FileError, match=r"a Keras model, .* or a model directory"):
        hg.load(tmp_path / "unknown.bin")


def test_one_entry_adds_an_exporter_and_validates_its_options(tmp_path, monkeypatch):
    monkeypatch.setattr(exports, "export_name", lambda request: [request.path.name], raising=False)
    exporter = registry.Exporter(
        "name", "Name", "", ".name.csv", "haibal_gui.backends.exports.export_name"
    )
    monkeypatch.setattr(registry, "EXPORTERS", (*registry.EXPORTERS, exporter))
    assert hg.export(hg.Diagram(), tmp_path / "a.name.csv") == ["a.name.csv"]
    with pytest.raises(hg.EditError, match="takes no layout"):
        hg.export(hg.Diagram(), tmp_path / "a.name.csv", layout="pytorch")
