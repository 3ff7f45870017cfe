"""Diagram builders and input helpers for the UI tests of weights."""

import json

from PySide6.QtCore import QMimeData, QPointF, Qt, QUrl
from PySide6.QtGui import QDropEvent

from haibal_gui.io import diagram_files
from haibal_gui.serialization import diagram_json
from haibal_gui.ui.documents.document import Document


def create_node_json(name, layer_type, source=None, **params):
    port = "model" if layer_type == "DefineWeights" else "input"
    return {
        "name": name,
        "type": layer_type,
        "params": params,
        "inputs": {port: source} if source else {},
    }


def open_nodes(window, directory, nodes):
    path = directory / "model.haibal.json"
    path.write_text(json.dumps({"format": diagram_json.FORMAT, "version": 1, "nodes": nodes}))
    window.editor.add_document(Document(diagram_files.read_diagram_file(path)))


def open_dense_model(window, directory, units=2, block=True):
    nodes = [
        create_node_json("x", "Input", shape=["batch", 3]),
        create_node_json("dense", "Dense", "x", units=units),
    ]
    define = create_node_json("define", "DefineWeights", "dense") | {"params": {"name": "dense"}}
    open_nodes(window, directory, nodes + [define] * block)


def select_option(qtbot, chooser, text):
    chooser.showPopup()
    view = chooser.view()
    assert chooser.findText(text) >= 0
    view.setCurrentIndex(chooser.model().index(chooser.findText(text), 0))
    qtbot.keyClick(view, Qt.Key.Key_Return)
    qtbot.waitUntil(lambda: not view.isVisible())


def drop_file(window, path, on=None):
    canvas, data = window.canvas, QMimeData()
    data.setUrls([QUrl.fromLocalFile(path)])
    position = (
        canvas.view.to_screen_rect(canvas.scene.get_box(on)).center() if on else QPointF(3, 3)
    )
    button, modifiers = Qt.MouseButton.LeftButton, Qt.KeyboardModifier.NoModifier
    canvas.dropEvent(QDropEvent(position, Qt.DropAction.CopyAction, data, button, modifiers))
