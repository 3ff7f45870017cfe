"""PNG snippets with embedded diagrams."""

import json
import os
import subprocess
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from PySide6.QtCore import QMimeData, QPointF
from PySide6.QtGui import QImage, QPainter
from PySide6.QtSvg import QSvgRenderer
from PySide6.QtWidgets import QApplication

from haibal_gui.core.resources import RESOURCES
from haibal_gui.io.importing import load_diagram
from haibal_gui.serialization import png_snippets
from haibal_gui.ui import library
from haibal_gui.ui.canvas import image_export
from haibal_gui.ui.commands.snippet_mime import build_snippet_mime_data
from haibal_gui.ui.widgets import theme
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.support.diagrams import analyze_nodes, make_document, make_input, make_node
from tests.support.png_files import GREY_PIXELS, build_png
from tests.support.ui_diagrams import count_parameters, load_chain, place_in_row
from tests.support.ui_driver import build_file_mime_data, find_button

POINT = QPointF(200, 640)


def create_snippet(driver):
    driver.press_keys("Ctrl+Shift+C")
    driver.wait_for_tasks()
    return driver.find_field("snippet")


def build_snippet_data(*nodes, **header):
    png = image_export.render_snippet(analyze_nodes(*nodes, **header))
    return build_snippet_mime_data(png, QImage.fromData(png))


def summarize_model(analysis):
    nodes = [(s, n.name, n.type, n.params, n.inputs) for s, n in analysis.diagram.iter_all_nodes()]
    shapes = {name: list(map(str, result.outputs)) for name, result in analysis.top.results.items()}
    return sorted(nodes, key=repr), shapes, list(map(str, analysis.list_problems()))


@pytest.mark.parametrize("name", library.EXAMPLES)
def test_example_round_trips_through_snippet(driver, name, tmp_path):
    driver.window.files.open_example(name)
    before, count = summarize_model(driver.controller.analysis), count_parameters(driver)
    with driver.answer_dialogs(tmp_path / "trip"):
        driver.trigger_action("export_png")
    driver.press_keys("Ctrl+N")
    with driver.assert_one_undo_step():
        driver.drop_data(build_file_mime_data(tmp_path / "trip.png"), POINT)
    assert (summarize_model(driver.controller.analysis), count_parameters(driver)) == (
        before,
        count,
    )


def test_selection_is_copied_as_image_and_pasted_at_pointer(driver):
    load_chain(driver)
    driver.select_nodes("a", "b")
    driver.click_button("Copy", create_snippet(driver))
    assert not QApplication.clipboard().image().isNull()
    driver.send_mouse_event("Move", POINT)
    with driver.assert_one_undo_step():
        driver.press_keys("Ctrl+V")
    assert (driver.selected_names, driver.nodes["b_1"].get_sources()) == (["a_1", "b_1"], ["a_1"])
    assert driver.nodes["a_1"].position == pytest.approx(driver.canvas.view.to_scene(POINT), abs=9)


def test_paste_resolves_name_variable_and_subnet_conflicts(driver):
    def model(size, type_name):
        inside = [make_input("input", 4), make_node("inner", type_name, "input", units="n")]
        block = {"name": "d", "type": "DefineWeights", "inputs": {"model": "a"}}
        nodes = (
            make_input("x", 3, 4),
            make_node("a", "Part", "x"),
            block | {"params": {"name": ["a", "inner"]}},
        )
        return nodes, {"variables": {"n": size}, "subnets": {"Part": {"nodes": inside}}}

    nodes, header = model(2, "Dense")
    driver.load_nodes(*nodes, **header)
    nodes, header = model(5, "LSTM")
    with driver.assert_one_undo_step():
        driver.drop_data(build_snippet_data(*nodes, **header), POINT)
    assert (driver.get_shape_text("a"), driver.get_shape_text("a_1")) == (
        "[batch, 3, 2]",
        "[batch, 5]",
    )
    assert driver.nodes["d_1"].params["name"] == ["a_1", "inner"]
    assert not driver.controller.get_problems()


def test_saved_snippet_appears_in_palette_for_any_name(driver):
    load_chain(driver)
    keep = find_button(create_snippet(driver), "Keep in My Snippets…")
    keep.window().hide()
    with driver.answer_dialogs("../a/b"):
        keep.click()
    (kept,) = library.list_saved_snippets()
    assert driver.find_palette_item(kept.stem).parent().text(0) == "My snippets"
    driver.press_keys("Ctrl+N")
    with driver.assert_one_undo_step():
        driver.drop_from_palette(kept.stem, POINT)
    assert list(driver.nodes) == ["x", "a", "b"]


def test_snippet_is_saved_to_chosen_path(driver, tmp_path):
    load_chain(driver)
    save = find_button(create_snippet(driver), "Save…")
    save.window().hide()
    with driver.answer_dialogs(tmp_path / "part"):
        save.click()
    assert list(load_diagram(tmp_path / "part.png").nodes) == ["x", "a", "b"]
    assert driver.toasts == ["Wrote part.png."]


def test_snippet_drag_provides_file_and_image(driver):
    load_chain(driver)
    dialog = create_snippet(driver)
    data = dialog.preview.build_drag_data()
    driver.click_button("Close", dialog)
    assert data.hasImage()
    driver.press_keys("Ctrl+N")
    driver.drop_data(build_file_mime_data(data.urls()[0].toLocalFile()), POINT)
    assert driver.get_shape_text("b") == "[batch, 8]"


def test_invalid_images_have_distinct_errors(driver, tmp_path):
    image = QImage.fromData(image_export.render_snippet(analyze_nodes(make_input("x", 4))))
    pixels_only = QImage(image.constBits(), image.width(), image.height(), image.format())
    stripped = image_export.encode_png(pixels_only)
    wrong = {
        "plain image": build_png(),
        "stripped": stripped,
        "LabVIEW": build_png(GREY_PIXELS, (b"niVI", b"RSRC")),
    }
    for expected_text, content in wrong.items():
        (path := tmp_path / "wrong.png").write_bytes(content)
        pasted = QMimeData()
        pasted.setData("image/png", content)
        for data in (build_file_mime_data(path), pasted):
            with driver.answer_dialogs("OK") as messages:
                driver.drop_data(data, POINT)
            assert expected_text in messages[0] and not driver.nodes


def test_snippet_references_weight_files_by_name_only(driver, tmp_path):
    np.save(bias := tmp_path / "bias.npy", np.zeros(2, "float32"))
    block = make_node("d", "DefineWeights", "a", name="a", weights={"bias": {"file": str(bias)}})
    nodes = place_in_row(make_input("x", 4), make_node("a", "Dense", "x", units=2), block)
    (path := tmp_path / "m.haibal.json").write_text(json.dumps(make_document(*nodes)))
    driver.open_file(path)
    driver.click_button("Copy", create_snippet(driver))
    assert "The snippet refers to bias.npy, which it does not contain." in driver.toasts
    carried = png_snippets.extract_diagram(
        bytes(QApplication.clipboard().mimeData().data("image/png")), ""
    )
    assert b'"file": "bias.npy"' in carried and tmp_path.name.encode() not in carried
    driver.press_keys("Ctrl+N", "Ctrl+V")
    assert driver.toasts[-1] == "These nodes refer to bias.npy, which is not included."


def is_clear_at_the_edges(image, inset, top):
    image = image.convertToFormat(QImage.Format.Format_RGB32)
    pixels = np.frombuffer(image.constBits(), np.uint32).reshape(image.height(), -1)
    drawn = pixels[top:-inset, inset:-inset] != theme.load_theme("light").canvas.rgb()
    return drawn.any() and not any(edge.any() for edge in (*drawn[[0, -1]], *drawn.T[[0, -1]]))


@pytest.mark.parametrize("name", [*library.EXAMPLES, "long words"])
def test_exported_images_are_not_clipped(qapp, name):
    long = make_input("x", *["a_long_name_of_a_size"] * 4), make_node("c", "LSTM", "x", units=2)
    analysis = (
        analyze_diagram(library.load_example(name))
        if name in library.EXAMPLES
        else analyze_nodes(*long)
    )
    assert is_clear_at_the_edges(QImage.fromData(image_export.render_snippet(analysis)), 8, 34)
    svg = QSvgRenderer(b"".join(image_export.render_svg(analysis)))
    image = QImage(svg.defaultSize(), QImage.Format.Format_RGB32)
    with QPainter(image) as painter:
        svg.render(painter)
    assert is_clear_at_the_edges(image, 2, 2)


def test_images_are_exported_without_display(tmp_path):
    bare = {k: v for k, v in os.environ.items() if "DISPLAY" not in k and k != "QT_QPA_PLATFORM"}
    read = RESOURCES / "examples" / "attention.haibal.json"
    for written in (tmp_path / "a.png", tmp_path / "a.svg"):
        command = [sys.executable, "-m", "haibal_gui", "export", read, written]
        subprocess.run(command, env=bare, check=True)
        read = written
    assert "query_kernel" in ElementTree.parse(read).getroot().itertext()


def test_pasted_snippet_finds_weight_files_beside_the_diagram(driver, tmp_path):
    np.save(tmp_path / "bias.npy", np.zeros(2, "float32"))
    block = make_node("d", "DefineWeights", "a", name="a", weights={"bias": {"file": "bias.npy"}})
    nodes = place_in_row(make_input("x", 4), make_node("a", "Dense", "x", units=2), block)
    (path := tmp_path / "m.haibal.json").write_text(json.dumps(make_document(*nodes)))
    driver.open_file(path)
    driver.click_button("Copy", create_snippet(driver))
    driver.press_keys("Ctrl+V", "Ctrl+C", "Ctrl+V")
    for name in ("d_1", "d_2"):
        assert driver.nodes[name].params["weights"] == {"bias": {"file": "bias.npy"}}
