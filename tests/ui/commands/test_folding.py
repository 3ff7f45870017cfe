"""Fold Repeated Blocks in the window."""

import json

import pytest

import haibal_gui
from haibal_gui.api.diagram import unwrap_diagram
from haibal_gui.editing.placement import contains_box
from haibal_gui.ui.commands.folding import FoldOfferBar
from haibal_gui.ui.documents import background_edits
from tests.support.folding_models import build_resnet


def open_diagram(driver, diagram, directory):
    haibal_gui.save(diagram, directory / "model.haibal.json")
    driver.open_file(directory / "model.haibal.json")


@pytest.mark.parametrize("is_large", [False, True])
def test_fold_is_one_undo_step_with_a_layout(driver, tmp_path, monkeypatch, is_large):
    open_diagram(driver, build_resnet(), tmp_path)
    if is_large:
        monkeypatch.setattr(background_edits, "MAX_SYNC_NODE_COUNT", 10)
    states = [driver.serialize_diagram()]
    for action in ("fold", "undo", "redo"):
        driver.trigger_action(action)
        driver.wait_for_tasks()  # Undo and Redo of a large edit also run in the background.
        states.append(driver.serialize_diagram())
    assert states[2:] == states[:2]
    diagram = driver.controller.diagram
    assert len(diagram.nodes) == 8
    assert all(node.position for _, node in diagram.iter_all_nodes())
    assert len({node.position for node in diagram.nodes.values()}) == 8


def test_frame_keeps_enclosing_its_blocks(driver, tmp_path):
    open_diagram(driver, build_resnet(), tmp_path)
    driver.controller.set_selection(name for name in driver.nodes if name.startswith("stage2"))
    driver.trigger_action("frame")
    driver.press_keys("Escape")
    driver.trigger_action("fold")
    boxes = driver.controller.document.scene.get_boxes(driver.nodes)
    assert contains_box(boxes["frame"], boxes["stage2_block2_to_4"])


def test_fold_without_repeated_blocks_changes_nothing(driver, tmp_path):
    diagram = build_resnet(depths=(1,))
    open_diagram(driver, diagram, tmp_path)
    driver.trigger_action("fold")
    assert not driver.controller.document.history.undo_stack
    assert len(driver.nodes) == unwrap_diagram(diagram).node_count
    assert "There are no repeated blocks to fold." in driver.toasts


def open_keras_model(driver, path, block_count):
    layers = [{"class_name": "InputLayer", "config": {"name": "x", "batch_shape": [None, 4]}}]
    for index in range(block_count):
        layers += [
            {"class_name": "Dense", "config": {"name": f"block{index}_dense", "units": 4}},
            {"class_name": "LayerNormalization", "config": {"name": f"block{index}_norm"}},
            {"class_name": "ReLU", "config": {"name": f"block{index}_relu"}},
        ]
    layers = [layer | {"module": "keras.layers"} for layer in layers]
    path.write_text(json.dumps({"class_name": "Sequential", "config": {"layers": layers}}))
    driver.open_file(path)
    driver.wait_for_tasks()
    return driver.window.findChild(FoldOfferBar)


def test_flat_keras_model_folds_in_one_click(driver, tmp_path):
    bar = open_keras_model(driver, tmp_path / "model.json", 8)
    assert bar.isVisible()
    with driver.assert_one_undo_step():
        driver.click_button("Fold Repeated Blocks", bar)
    assert driver.nodes["blocks"].params == {"repeat": 8}
    assert not bar.isVisible()


def test_offer_is_dismissed_for_one_document(driver, tmp_path):
    bar = open_keras_model(driver, tmp_path / "first.json", 8)
    first = driver.controller.document
    driver.click_button("✕", bar)
    assert not bar.isVisible()
    assert open_keras_model(driver, tmp_path / "second.json", 8).isVisible()
    driver.controller.activate_document(first)
    assert not bar.isVisible()
    assert not open_keras_model(driver, tmp_path / "small.json", 2).isVisible()
