"""Hugging Face models in the window: the Hub commands, the gallery and the KV cache."""

from pathlib import Path

import numpy as np

import haibal_gui
from haibal_gui.ui import preferences
from haibal_gui.ui.commands.hub import HubDialog
from haibal_gui.ui.panels.gallery import GalleryDialog
from tests.support.hub_server import EXPECTED_OUTPUT, INPUTS, REPOSITORY, serve_repository


def test_open_from_hub_and_download_weights_later(driver, monkeypatch, tmp_path):
    with serve_repository(monkeypatch, tmp_path) as server:
        driver.trigger_action("open_hub")
        dialog = driver.window.findChild(HubDialog)
        dialog.name_edit.setText("https://huggingface.co/owner/tiny-1.5")
        driver.click_button("Open", dialog)
        driver.wait_for_tasks()
        assert driver.controller.document.name == "tiny-1.5"
        assert server.downloaded_names == ["config.json"]
        assert preferences.get_recent_files() == [Path(REPOSITORY)]
        assert driver.window.files.get_initial_directory() == Path.cwd()
        driver.trigger_action("download_weights")
        driver.wait_for_tasks()
    (actual,) = haibal_gui.run(driver.controller.diagram, INPUTS).outputs.values()
    np.testing.assert_allclose(actual.ravel(), EXPECTED_OUTPUT, rtol=1e-5)


def test_gallery_family_shows_its_kv_cache(driver):
    bar = driver.window.shape_panel.kv_cache_bar
    assert bar.isHidden()
    driver.trigger_action("examples")
    driver.wait_for_tasks()
    driver.window.findChild(GalleryDialog).tabs.setCurrentIndex(1)
    driver.click(driver.find_field("families/llama"))
    # Llama 3 8B caches 128 KiB for each token in bfloat16.
    assert (bar.isHidden(), bar.bytes_label.text()) == (False, "512 MiB")
    bar.batch_box.setValue(3)
    bar.dtype_box.setCurrentText("float32")
    assert bar.bytes_label.text() == "3 GiB"
