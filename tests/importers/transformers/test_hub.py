"""`hf://owner/name` downloads the config, and the weights only when their values are needed."""

import numpy as np
import pytest
from click.testing import CliRunner

import haibal_gui
from haibal_gui.cli import commands
from haibal_gui.core.errors import CancelledError
from haibal_gui.importers.transformers import hub
from tests.support.hub_server import EXPECTED_OUTPUT, INPUTS, REPOSITORY, serve_repository


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    with serve_repository(monkeypatch, tmp_path / "cache") as server:
        yield server


def assert_expected_output(diagram, **options):
    (actual,) = haibal_gui.run(diagram, INPUTS, **options).outputs.values()
    np.testing.assert_allclose(actual.ravel(), EXPECTED_OUTPUT, rtol=1e-5)


def test_shapes_and_saving_download_only_the_config(server, tmp_path):
    assert "Parameters: 8 " in CliRunner().invoke(commands, ["shapes", REPOSITORY]).output
    haibal_gui.export(haibal_gui.load(REPOSITORY), tmp_path / "model.haibal.json")
    assert server.downloaded_names == ["config.json"]


def test_running_downloads_every_shard(server):
    assert_expected_output(haibal_gui.load(REPOSITORY))
    assert sorted(server.downloaded_names) == sorted(server.files)


def test_saved_diagram_downloads_only_when_asked(server, tmp_path):
    haibal_gui.save(haibal_gui.load(REPOSITORY), tmp_path / "model.haibal.json")
    diagram = haibal_gui.load(tmp_path / "model.haibal.json")
    assert "randomly initialized" in haibal_gui.run(diagram, INPUTS).notes[0]
    assert server.downloaded_names == ["config.json"]
    assert_expected_output(diagram, weights=REPOSITORY)
    diagram.use_checkpoint(REPOSITORY)
    assert_expected_output(diagram)


def test_downloaded_weights_are_saved_as_the_checkpoint(tmp_path):
    diagram = haibal_gui.load(REPOSITORY, download_weights=True)
    haibal_gui.save(diagram, tmp_path / "model.haibal.json")
    assert_expected_output(haibal_gui.load(tmp_path / "model.haibal.json"))


def test_progress_increases_and_cancels(server):
    repository, fractions = hub.Repository("owner/tiny-1.5"), []

    def cancel_in_first_shard(fraction, description):
        if "a.safetensors" in server.downloaded_names:
            raise CancelledError("Cancelled.")

    with pytest.raises(CancelledError):
        hub.download_weights(repository, cancel_in_first_shard)
    assert "b.safetensors" not in server.downloaded_names
    hub.download_weights(repository, lambda fraction, _: fractions.append(fraction))
    assert fractions == sorted(fractions)
    assert {0, 0.5, 1} <= set(fractions)


@pytest.mark.parametrize(
    ("address", "removed_name", "message"),
    [
        ("hf://owner/other", None, "hf://owner/other was not found"),
        ("hf://owner/name/file", None, "is not a model name"),
        (REPOSITORY, "config.json", "has no config.json"),
        (REPOSITORY, "model.safetensors.index.json", "has no weights"),
        (REPOSITORY, "b.safetensors", "lacks the shard 'b.safetensors'"),
    ],
)
def test_failure_names_its_cause(server, address, removed_name, message):
    server.files.pop(removed_name, None)
    with pytest.raises(haibal_gui.FileError, match=message):
        haibal_gui.load(address, download_weights=True)
