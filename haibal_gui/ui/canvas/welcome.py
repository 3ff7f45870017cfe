"""The welcome page of an empty canvas, with instructions and the examples."""

from collections.abc import Callable
from functools import partial

from PySide6.QtCore import Qt
from PySide6.QtGui import QKeySequence
from PySide6.QtWidgets import QGridLayout, QWidget

from haibal_gui.ui import library
from haibal_gui.ui.canvas.viewport import Viewport
from haibal_gui.ui.widgets.controls import create_button, create_column, create_label

_WIDTH = 520


class WelcomePage(QWidget):
    def __init__(self, canvas: Viewport, open_example: Callable[[str], None]) -> None:
        super().__init__(canvas)
        self.setObjectName("welcome")
        self._canvas = canvas
        open_keys = QKeySequence("Ctrl+O").toString(QKeySequence.SequenceFormat.NativeText)
        lines = (
            create_label("Start with an Input", "title"),
            create_label(
                "Drag it from the palette, or just type “input 28 28 1” and press Enter.\n"
                f"Or open a diagram, a PNG snippet or a Keras model ({open_keys}), "
                "or drop it here.",
                "muted",
                wrap=True,
            ),
            create_label("Examples", "heading"),
        )
        for line in lines:
            line.setAlignment(Qt.AlignmentFlag.AlignCenter)
        lines[2].setContentsMargins(0, 18, 0, 0)
        grid = QGridLayout()
        for index, name in enumerate(library.EXAMPLES):
            example = create_button(
                library.get_title(library.load_example(name)), partial(open_example, name)
            )
            example.setFocusPolicy(Qt.FocusPolicy.TabFocus)
            grid.addWidget(example, *divmod(index, 3))
        self.setLayout(create_column(*lines, grid, spacing=10))
        self.lower()
        for signal in (canvas.view_changed, canvas.editor.graph_reset, canvas.editor.graph_changed):
            signal.connect(self._update_position)

    def _update_position(self) -> None:
        canvas = self._canvas
        self.setVisible(
            not canvas.editor.graph_analysis.graph.nodes and not canvas.editor.document.subnet_path
        )
        if self.isVisibleTo(canvas):
            width = min(_WIDTH, canvas.width() - 24)
            height = self.heightForWidth(width)
            self.setGeometry(
                (canvas.width() - width) // 2, (canvas.height() - height) * 2 // 5, width, height
            )
