"""Time one node editor: `python -m tests.benchmarks.canvases EDITOR NODE_COUNT`."""

import sys

from PySide6.QtCore import QEvent, QObject
from PySide6.QtWidgets import QApplication

from tests.benchmarks import graphs, timing

WIDTH, HEIGHT = 1600, 1000


class FrameRenderer(QObject):
    """Applies a change, and waits for the repaint of `widget` that it causes."""

    def __init__(self, widget):
        super().__init__()
        self._is_painted = False
        widget.installEventFilter(self)

    def eventFilter(self, watched, event):
        self._is_painted |= event.type() == QEvent.Type.Paint
        return False

    def render_frame(self, change, is_busy=lambda: False):
        self._is_painted = False
        change()
        while is_busy():
            QApplication.processEvents()
            self._is_painted = self._is_painted and not is_busy()
        while not self._is_painted:
            QApplication.processEvents()
        QApplication.processEvents()


def show_window():
    """Return the editor's window, with its panels open and a canvas of WIDTH × HEIGHT."""
    from haibal_gui.ui.app.main_window import MainWindow

    window = MainWindow()
    window.showNormal()
    window.resize(WIDTH, HEIGHT)
    for _ in range(2):
        QApplication.processEvents()
        canvas = window.canvas
        window.resize(
            window.width() + WIDTH - canvas.width(), window.height() + HEIGHT - canvas.height()
        )
    QApplication.processEvents()
    return window


class HaibalEditor:
    spacing = graphs.GRID_SPACING

    def __init__(self, node_count):
        self.window = show_window()
        self.viewport = self.window.canvas
        self.path = graphs.write_diagram(node_count)

    def load_graph(self):
        self.window.files.open_file(self.path)

    def is_busy(self):
        return bool(self.window.task_runner.running_tasks)

    def set_view(self, x, y, zoom):
        self.viewport.centre_on(x, y, zoom)


class PeerEditor:
    """Builds the graph in the fastest way that the peer allows: no undo entries or cycle checks."""

    spacing = (260, 140)

    def __init__(self, node_count, view):
        self.node_count, self.view = node_count, view
        view.resize(WIDTH, HEIGHT)
        view.show()
        self.viewport = view.viewport()
        QApplication.processEvents()

    def load_graph(self):
        self.nodes = [
            self.add_node(index, graphs.get_position(index, self.node_count, self.spacing))
            for index in range(self.node_count)
        ]
        for index, target in enumerate(self.nodes):
            for port, source in enumerate(graphs.get_predecessors(index)):
                self.connect_nodes(self.nodes[source], target, port)
        self.viewport.update()

    def is_busy(self):
        return False


class NodeGraphQtEditor(PeerEditor):
    def __init__(self, node_count):
        from NodeGraphQt import BaseNode, NodeGraph

        self.graph = NodeGraph()
        self.node_class = type("Layer", (BaseNode,), {"__identifier__": "benchmark"})
        self.graph.register_node(self.node_class)
        self.graph.set_acyclic(False)
        super().__init__(node_count, self.graph.viewer())

    def add_node(self, index, position):
        node = self.node_class()
        node.NODE_NAME = f"layer_{index}"
        for port in range(1 if index % 4 else 2):
            node.add_input(f"input {port}")
        node.add_output("output")
        self.graph.add_node(node, pos=position, selected=False, push_undo=False)
        return node

    def connect_nodes(self, source, target, port):
        source.output(0).connect_to(target.input(port), push_undo=False)

    def set_view(self, x, y, zoom):
        width, height = WIDTH / zoom, HEIGHT / zoom
        self.view.set_scene_rect([x - width / 2, y - height / 2, width, height])
        self.viewport.update()


class QtPyNodeEditor(PeerEditor):
    def __init__(self, node_count):
        import qtpynodeeditor as peer

        registry, self.node_classes = peer.DataModelRegistry(), []
        for input_count in (2, 1):
            fields = {
                "name": f"Layer{input_count}",
                "data_type": peer.NodeDataType(id="tensor", name="tensor"),
                "num_ports": {peer.PortType.input: input_count, peer.PortType.output: 1},
            }
            self.node_classes.append(type(fields["name"], (peer.NodeDataModel,), fields))
            registry.register_model(self.node_classes[-1])
        self.scene = peer.FlowScene(registry=registry)
        super().__init__(node_count, peer.FlowView(self.scene))

    def add_node(self, index, position):
        node = self.scene.create_node(self.node_classes[index % 4 > 0])
        node.position = tuple(position)
        return node

    def connect_nodes(self, source, target, port):
        self.scene.create_connection(source["output"][0], target["input"][port], check_cycles=False)


EDITORS = {
    "haibal": HaibalEditor,
    "NodeGraphQt": NodeGraphQtEditor,
    "qtpynodeeditor": QtPyNodeEditor,
}


def time_navigation(editor, renderer, node_count):
    """Return the slower of a pan frame and a zoom frame, with all nodes in view."""
    column_count = graphs.get_column_count(node_count, editor.spacing)
    x, y = column_count * editor.spacing[0] / 2, node_count / column_count * editor.spacing[1] / 2
    zoom = 0.45 * min(WIDTH / x, HEIGHT / y)

    def render_view(*view):
        renderer.render_frame(lambda: editor.set_view(*view))

    render_view(x, y, zoom)
    return max(
        timing.time_median(lambda n: render_view(x + 8 * n / zoom, y + 4 * n / zoom, zoom)),
        timing.time_median(lambda n: render_view(x, y, zoom * (1 + n / 400))),
    )


def time_editor(editor_name, node_count):
    editor = EDITORS[editor_name](node_count)
    renderer = FrameRenderer(editor.viewport)
    result = {"open": timing.time_call(renderer.render_frame, editor.load_graph, editor.is_busy)}
    if hasattr(editor, "set_view"):
        result["navigate"] = time_navigation(editor, renderer, node_count)
    return result


if __name__ == "__main__":
    application = QApplication([])
    timing.exit_with_result(time_editor(sys.argv[1], int(sys.argv[2])))
