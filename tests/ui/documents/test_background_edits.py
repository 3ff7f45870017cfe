"""Expensive edits run in the background without losing changes."""

import json
from threading import Event

import numpy as np
import pytest
from PySide6.QtCore import QPointF, QTimer
from PySide6.QtTest import QTest
from PySide6.QtWidgets import QApplication, QProgressDialog

from haibal_gui.editing import node_edits
from haibal_gui.io import diagram_files
from haibal_gui.ui.documents import background_edits
from haibal_gui.ui.tasks import task_runner
from haibal_gui.ui.widgets import dialogs
from tests.support.diagrams import make_input, make_node
from tests.support.ui_driver import Button, process_events
from tests.support.ui_monkey import Monkey, assert_views_consistent

LENGTH = 12


@pytest.fixture
def release_event(monkeypatch):
    """Lower the synchronous edit limit. Background edits block until the returned event is set."""
    opened, resolve = Event(), background_edits.build_view_models

    def wait_and_build(*arguments):
        opened.wait(60)
        return resolve(*arguments)

    monkeypatch.setattr(background_edits, "MAX_SYNC_NODE_COUNT", 4)
    monkeypatch.setattr(background_edits, "build_view_models", wait_and_build)
    yield opened
    opened.set()


@pytest.fixture
def chain_driver(driver, release_event):
    tail = [make_node(f"n{index}", "ReLU", f"n{index - 1}") for index in range(1, LENGTH)]
    driver.load_nodes(make_input("x", 3), make_node("n0", "Dense", "x", units=5), *tail)
    driver.controller.reveal_node(("n0",))
    return driver


def test_typing_during_background_analysis_is_one_undo_step(chain_driver, release_event):
    before = chain_driver.serialize_diagram()
    chain_driver.fill_field("units", "128")
    assert (chain_driver.find_field("units").text(), chain_driver.serialize_diagram()) == (
        "128",
        before,
    )
    assert (
        chain_driver.get_shape_text("n1")
        == chain_driver.get_shape_text(f"n{LENGTH - 1}")
        == "[batch, 5]"
    )
    release_event.set()
    chain_driver.wait_for_tasks()
    assert chain_driver.get_shape_text(f"n{LENGTH - 1}") == "[batch, 128]"
    assert chain_driver.find_field("units").hasFocus()
    chain_driver.press_keys("Ctrl+Z")
    chain_driver.wait_for_tasks()
    assert (
        chain_driver.serialize_diagram(),
        chain_driver.controller.document.history.undo_stack,
    ) == (before, [])


def test_local_edit_is_synchronous(chain_driver):
    with chain_driver.controller.record_edit("No bias", allow_background=True) as transaction:
        node_edits.set_params(transaction, "n0", {"use_bias": False})
    assert chain_driver.controller.analysis.top.costs.get_total().parameters == 3 * 5


def test_save_waits_for_pending_edit(chain_driver, release_event, tmp_path):
    chain_driver.controller.document.path = file = tmp_path / "chain.haibal.json"
    chain_driver.fill_field("units", "7")
    release_event.set()
    chain_driver.window.menus.actions["save"].trigger()
    chain_driver.wait_for_tasks()
    assert json.loads(file.read_text())["nodes"][1]["params"] == {"units": 7}
    assert not chain_driver.controller.document.history.is_modified


def test_edits_apply_in_submission_order(chain_driver, release_event):
    chain_driver.fill_field("units", "7")
    release_event.set()
    chain_driver.controller.rename_node("n0", "head")
    assert (
        chain_driver.get_shape_text("head"),
        len(chain_driver.controller.document.history.undo_stack),
    ) == (
        "[batch, 7]",
        2,
    )


def test_waiting_command_processes_events_and_defers_other_tasks(chain_driver, release_event):
    chain_driver.fill_field("units", "7")
    events = []
    chain_driver.window.task_runner.start_task(
        "", lambda _: "other job", events.append
    ).finished.wait(60)
    QTimer.singleShot(50, release_event.set)
    chain_driver.controller.rename_node("n0", "head")
    events.append(chain_driver.get_shape_text("head") * release_event.is_set())
    chain_driver.wait_for_tasks()
    assert events == ["[batch, 7]", "other job"]


def test_cancel_leaves_diagram_unchanged(chain_driver, release_event):
    before = chain_driver.serialize_diagram()
    chain_driver.canvas.setFocus()
    chain_driver.press_keys("Ctrl+A", "Del")
    chain_driver.window.task_runner.cancel_tasks()
    release_event.set()
    chain_driver.wait_for_tasks()
    assert (
        chain_driver.serialize_diagram(),
        chain_driver.controller.document.history.is_modified,
    ) == (before, False)


def test_large_paste_is_selected_and_is_one_step(chain_driver, release_event):
    release_event.set()
    chain_driver.canvas.setFocus()
    before = chain_driver.serialize_diagram()
    chain_driver.press_keys("Ctrl+A", "Ctrl+C", "Ctrl+V")
    chain_driver.wait_for_tasks()
    assert (len(chain_driver.nodes), len(chain_driver.selected_names)) == (
        2 * (LENGTH + 1),
        LENGTH + 1,
    )
    chain_driver.press_keys("Ctrl+Z")
    chain_driver.wait_for_tasks()
    assert chain_driver.serialize_diagram() == before


def test_large_align_and_undo_skip_analysis(chain_driver):
    before, analysis = chain_driver.serialize_diagram(), chain_driver.controller.analysis
    chain_driver.trigger_action("select_all")
    chain_driver.trigger_action("align_left")
    chain_driver.wait_for_tasks()
    assert len({chain_driver.canvas.scene.get_box(name)[0] for name in chain_driver.nodes}) == 1
    assert_views_consistent(chain_driver.window)
    chain_driver.trigger_action("undo")
    chain_driver.wait_for_tasks()
    assert (chain_driver.serialize_diagram(), chain_driver.controller.analysis) == (
        before,
        analysis,
    )
    assert_views_consistent(chain_driver.window)


def test_random_background_edits_are_undoable(driver, tmp_path, monkeypatch):
    monkeypatch.setattr(background_edits, "MAX_SYNC_NODE_COUNT", 1)
    monkeypatch.chdir(tmp_path)
    monkey = Monkey(driver, 2, tmp_path, skips_waiting=True)
    driver.window.files.open_example("mnist")
    monkey.run_steps(400)
    monkey.undo_everything()


def test_large_save_runs_in_background_and_is_not_cancellable(chain_driver, tmp_path, monkeypatch):
    disk, save = Event(), diagram_files.write_diagram_file
    monkeypatch.setattr(
        diagram_files, "write_diagram_file", lambda *arguments: disk.wait(60) and save(*arguments)
    )
    chain_driver.controller.document.path = file = tmp_path / "chain.haibal.json"
    chain_driver.controller.rename_node("n5", "renamed")
    chain_driver.press_keys("Ctrl+S")
    assert chain_driver.window.isWindowModified() and not file.exists()
    chain_driver.window.task_runner.cancel_tasks()
    disk.set()
    chain_driver.wait_for_tasks()
    assert (
        file.read_text() == chain_driver.serialize_diagram()
        and not chain_driver.window.isWindowModified()
    )


def test_edit_right_after_a_large_save_counts_as_unsaved(chain_driver, tmp_path):
    chain_driver.controller.document.path = file = tmp_path / "chain.haibal.json"
    chain_driver.window.files.save_document()
    chain_driver.controller.rename_node("n5", "renamed")
    chain_driver.wait_for_tasks()
    assert chain_driver.window.isWindowModified() and "renamed" not in file.read_text()


@pytest.mark.parametrize(("directory", "closes"), [(".", True), ("missing", False)])
def test_closing_waits_for_a_large_save_and_stays_if_it_fails(
    chain_driver, tmp_path, directory, closes
):
    document = chain_driver.controller.document
    document.path = tmp_path / directory / "chain.haibal.json"
    chain_driver.controller.rename_node("n5", "renamed")
    with chain_driver.answer_dialogs("Save", *["OK"] * (not closes)):
        chain_driver.press_keys("Ctrl+W")
    assert (document.path.exists(), document in chain_driver.controller.documents) == (
        closes,
        not closes,
    )


def test_large_cut_can_be_pasted_at_once(chain_driver, release_event):
    release_event.set()
    chain_driver.canvas.setFocus()
    names = list(chain_driver.nodes)
    chain_driver.press_keys("Ctrl+A", "Ctrl+X")
    chain_driver.window.menus.actions["paste"].trigger()
    chain_driver.wait_for_tasks()
    assert (list(chain_driver.nodes), len(chain_driver.controller.document.history.undo_stack)) == (
        names,
        2,
    )


def test_large_subnet_is_extracted_entered_and_inlined(chain_driver, release_event):
    release_event.set()
    chain_driver.canvas.setFocus()
    names = list(chain_driver.nodes)
    with chain_driver.answer_dialogs("Part"):
        chain_driver.press_keys("Ctrl+A", "Ctrl+G")
    assert (list(chain_driver.nodes), chain_driver.selected_names) == (["x", "part"], ["part"])
    chain_driver.controller.reveal_node(("part", "n3"))
    chain_driver.wait_for_tasks()
    assert (chain_driver.controller.graph_analysis.graph_id, chain_driver.selected_names) == (
        "Part",
        ["n3"],
    )
    assert_views_consistent(chain_driver.window)
    chain_driver.press_keys("Ctrl+Up", "Ctrl+Shift+G")
    chain_driver.wait_for_tasks()
    assert (sorted(chain_driver.nodes), chain_driver.selected_names) == (sorted(names), names[1:])
    assert len(chain_driver.controller.document.history.undo_stack) == 2


def test_view_commands_run_during_pending_edit(chain_driver):
    chain_driver.fill_field("units", "7")
    before = chain_driver.canvas.view
    chain_driver.drag(QPointF(300, 300), QPointF(340, 300), button=Button.MiddleButton)
    assert chain_driver.canvas.view.x == before.x - 40 / before.zoom
    chain_driver.press_keys("Ctrl+-")
    assert chain_driver.canvas.view.zoom == before.zoom * 0.8
    assert chain_driver.get_shape_text("n1") == "[batch, 5]"


def test_many_rows_of_the_shape_panel_are_copied_in_the_background(chain_driver):
    table = chain_driver.window.shape_panel.table
    chain_driver.controller.set_selection([])
    table.copy_rows(as_table=True)
    chain_driver.wait_for_tasks()
    lines = QApplication.clipboard().text().splitlines()
    assert (len(lines), lines[-1]) == (1 + 2 + 5 + 3 * (LENGTH - 1), "output\tinput\t[batch, 5]\t")


@pytest.mark.parametrize(("field", "before"), [("units", "5"), ("try_batch", "")])
def test_cancel_restores_field_text(chain_driver, release_event, field, before):
    chain_driver.fill_field(field, "128")
    chain_driver.window.task_runner.cancel_tasks()
    assert chain_driver.find_field(field).text() == before


def test_symbolic_size_has_no_spin_buttons_during_pending_edit(chain_driver):
    chain_driver.fill_field("units", "n")
    assert [arrow.isVisible() for arrow in chain_driver.find_field("units").actions()] == [
        False,
        False,
    ]


def test_quick_changes_to_two_parameters_of_a_wrapped_layer_are_both_kept(driver, release_event):
    wrapped = {"type": "Conv1D", "params": {"filters": 2, "kernel_size": 1}}
    tail = [make_node(f"n{index}", "ReLU", f"n{index - 1}") for index in range(1, LENGTH)]
    driver.load_nodes(
        make_input("x", 6, 9, 3), make_node("n0", "TimeDistributed", "x", layer=wrapped), *tail
    )
    driver.controller.reveal_node(("n0",))
    driver.fill_field("filters", "7")
    driver.fill_field("kernel_size", "4")
    release_event.set()
    driver.wait_for_tasks()
    assert driver.get_shape_text("n1") == "[batch, 6, 6, 7]"


def test_partial_name_is_discarded_when_selection_grows(chain_driver):
    chain_driver.fill_field("node_name", "hal")
    chain_driver.controller.set_selection(["n0", "n1"])
    assert chain_driver.selected_names == ["n0", "n1"] and "hal" not in chain_driver.nodes


def test_background_instance_inference_ignores_size_overrides(driver, release_event):
    release_event.set()
    driver.load_nodes(
        make_input("x", "T", "D"), *(make_input(f"n{index}", 3) for index in range(LENGTH))
    )
    driver.controller.set_size_overrides({"D": 16})
    driver.wait_for_tasks()
    driver.controller.set_selection(["x"])
    release_event.clear()
    driver.type_text("transformer enc name=enc\n")
    assert driver.window.task_runner.running_tasks
    release_event.set()
    driver.wait_for_tasks()
    assert (driver.selected_names, driver.nodes["enc"].params) == (["enc"], {"width": "D"})
    assert len(driver.controller.document.history.undo_stack) == 1


@pytest.fixture
def subnet_driver(chain_driver, release_event):
    """Open a subnet that has the parameter `size`, with nothing selected."""
    release_event.set()
    chain_driver.canvas.setFocus()
    with chain_driver.answer_dialogs("Part"):
        chain_driver.press_keys("Ctrl+A", "Ctrl+G")
    chain_driver.wait_for_tasks()
    chain_driver.controller.enter_subnet(("part",))
    chain_driver.wait_for_tasks()
    chain_driver.fill_field("new_variable", "size = 2\n")
    chain_driver.wait_for_tasks()
    release_event.clear()
    QTimer.singleShot(300, release_event.set)
    return chain_driver


def test_stale_subnet_form_does_not_edit_another_graph(subnet_driver):
    field = subnet_driver.find_field("variable_size")
    subnet_driver.controller.edit_queue.start_edit(
        subnet_driver.controller.document, id, lambda *_: subnet_driver.controller.leave_subnet()
    )
    field.textEdited.emit("3")
    subnet_driver.wait_for_tasks()
    header = subnet_driver.controller.diagram.metadata
    assert (header.variables, header.subnets["Part"].params) == ({}, {"size": 2})


def test_subnet_description_edit_preserves_pending_edit(subnet_driver):
    subnet_driver.fill_field("variable_size", "3")
    subnet_driver.fill_field("subnet_description", "A")
    subnet_driver.wait_for_tasks()
    subnet = subnet_driver.controller.diagram.metadata.subnets["Part"]
    assert (subnet.params, subnet.description) == ({"size": 3}, "A")


@pytest.mark.parametrize("weight", [None, "kernel"])
def test_weight_file_is_assigned_after_its_form_is_destroyed(
    chain_driver, tmp_path, monkeypatch, weight
):
    np.savez(file := tmp_path / "dense.npz", kernel=np.ones((3, 5)), bias=np.ones(5))
    chain_driver.load_nodes(
        make_input("x", 3),
        make_node("d", "Dense", "x", units=5),
        make_node("w", "DefineWeights", "d", name="d"),
    )
    chain_driver.controller.set_selection(["w"])

    def choose(*_):
        chain_driver.controller.set_selection([])
        process_events()
        return [file]

    monkeypatch.setattr(dialogs, "prompt_open_paths", choose)
    form = chain_driver.window.inspector.page.weights_form
    if weight:
        kinds = form.rows[weight].source_chooser
        kinds.activated.emit(kinds.findText("file and key"))
    else:
        form.choose_file(None)
    chain_driver.wait_for_tasks()
    params = chain_driver.nodes["w"].params
    assert (params["weights"][weight] if weight else params)["file"].endswith("dense.npz")


@pytest.mark.parametrize("answer", ["Cancel", None], ids=["button", "Escape"])
def test_cancel_during_wait_also_cancels_waiting_command(
    chain_driver, release_event, monkeypatch, answer
):
    monkeypatch.setattr(task_runner, "MODAL_WAIT_SECONDS", 0)
    before = chain_driver.serialize_diagram()
    chain_driver.fill_field("units", "7")
    chain_driver.canvas.setFocus()
    with chain_driver.answer_dialogs(answer, await_tasks=False):
        chain_driver.trigger_action("delete")
    assert not release_event.is_set() and chain_driver.serialize_diagram() == before
    release_event.set()
    chain_driver.wait_for_tasks()
    assert (chain_driver.serialize_diagram(), chain_driver.find_field("units").text()) == (
        before,
        "5",
    )


def test_command_runs_after_the_progress_dialog_closes(chain_driver, release_event, monkeypatch):
    monkeypatch.setattr(task_runner, "MODAL_WAIT_SECONDS", 0)
    chain_driver.fill_field("units", "7")
    modal_widgets = []
    QTimer.singleShot(
        50, lambda: (modal_widgets.append(QApplication.activeModalWidget()), release_event.set())
    )
    chain_driver.controller.rename_node("n0", "head")
    assert isinstance(modal_widgets[0], QProgressDialog) and not QApplication.activeModalWidget()
    assert chain_driver.get_shape_text("head") == "[batch, 7]"


def test_drag_whose_release_went_to_a_dialog_does_not_follow_the_pointer(chain_driver, tmp_path):
    chain_driver.controller.document.path = tmp_path / "missing" / "chain.haibal.json"
    port_geometry, far = (
        chain_driver.get_input_position("n1"),
        chain_driver.get_input_position("n1") + QPointF(0, 90),
    )
    chain_driver.window.files.save_document()
    QTest.mousePress(
        chain_driver.canvas, Button.LeftButton, pos=port_geometry.toPoint()
    )  # It waits for the save.
    chain_driver.send_mouse_event("Release", port_geometry)
    QApplication.activeModalWidget().reject()
    chain_driver.send_mouse_event("Move", far)
    assert_views_consistent(chain_driver.window)
