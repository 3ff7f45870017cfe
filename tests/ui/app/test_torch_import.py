"""File › Import PyTorch Model."""

import pytest

from haibal_gui.ui.commands.torch_import import TorchImportDialog

MODEL_SOURCE = "from torch import nn\n\ndef build():\n    return nn.Linear(4, 3)\n"


def fill_dialog(driver, directory, inputs):
    (directory / "tiny.py").write_text(MODEL_SOURCE)
    dialog = TorchImportDialog(driver.window)
    dialog.open()
    values = {"File": str(directory / "tiny.py"), "Function": "build", "Inputs": inputs}
    for label, text in values.items():
        dialog.fields[label].setText(text)
    return dialog


def test_malformed_input_keeps_the_dialog_open(driver, tmp_path):
    dialog = fill_dialog(driver, tmp_path, "x=4; y")
    driver.click_button("Run and Import", dialog)
    assert dialog.isVisible()
    assert "is not NAME=SHAPE" in dialog.error_label.text()
    dialog.reject()


@pytest.mark.reference
def test_import_opens_an_unsaved_document(driver, tmp_path, qtbot):
    pytest.importorskip("torch")
    driver.click_button("Run and Import", fill_dialog(driver, tmp_path, "x=batch,4"))
    qtbot.waitUntil(lambda: driver.controller.document.name == "tiny", timeout=100_000)
    assert driver.controller.document.path is None
    (dense,) = driver.controller.diagram.get_graph().find_by_type("Dense")
    assert dense.params == {"units": 3}
