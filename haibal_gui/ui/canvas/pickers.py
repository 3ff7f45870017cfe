"""Type-to-search popups: the base class and Quick Drop."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from PySide6.QtCore import QEvent, QModelIndex, QObject, QPersistentModelIndex, QPointF, QSize, Qt
from PySide6.QtGui import QFocusEvent, QKeyEvent, QMouseEvent, QPainter
from PySide6.QtWidgets import (
    QFrame,
    QLineEdit,
    QListWidget,
    QStyle,
    QStyledItemDelegate,
    QStyleOptionViewItem,
)

from haibal_gui.core.text_format import format_list, to_text
from haibal_gui.editing.layer_reference import get_layer_summary
from haibal_gui.editing.layer_search import (
    PaletteEntry,
    SearchMatch,
    get_positional_params,
    search_layers,
)
from haibal_gui.model.layer_classes import ANNOTATION_TYPES, REPEAT
from haibal_gui.ui import library
from haibal_gui.ui.canvas import insertion
from haibal_gui.ui.canvas.viewport import Viewport
from haibal_gui.ui.widgets import theme
from haibal_gui.ui.widgets.controls import create_column, create_label

_Key = Qt.Key
_WIDTH, _ROW_HEIGHT, _VISIBLE_ROW_COUNT, MAX_ROW_COUNT = 420, 26, 8, 200
_MAX_HEIGHT = _ROW_HEIGHT * _VISIBLE_ROW_COUNT + 72


class PickerRow(NamedTuple):
    """One row of a picker."""

    title: str
    detail: str
    category: str
    on_activated: Callable[[], object]


class _PickerDelegate(QStyledItemDelegate):
    def __init__(self, picker: "Picker") -> None:
        super().__init__(picker)
        self.choices: list[PickerRow] = []

    def sizeHint(
        self, option: QStyleOptionViewItem, index: QModelIndex | QPersistentModelIndex
    ) -> QSize:
        return QSize(100, _ROW_HEIGHT)

    def paint(
        self,
        painter: QPainter,
        option: QStyleOptionViewItem,
        index: QModelIndex | QPersistentModelIndex,
    ) -> None:
        choice, colours, box = self.choices[index.row()], theme.get_current_theme(), option.rect
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(Qt.PenStyle.NoPen)
        if option.state & QStyle.StateFlag.State_Selected:
            painter.setBrush(colours.chosen)
            painter.drawRoundedRect(box, 4, 4)
        painter.setBrush(colours.get_category_colour(choice.category))
        painter.drawEllipse(QPointF(box.left() + 12, box.center().y() + 1), 4, 4)
        box = box.adjusted(24, 0, -6, 0)
        for text, text_colour in ((choice.title, colours.text), (choice.detail, colours.muted)):
            shown = option.fontMetrics.elidedText(
                " ".join(text[:300].split()), Qt.TextElideMode.ElideRight, box.width()
            )
            painter.setPen(text_colour)
            painter.drawText(box, Qt.AlignmentFlag.AlignVCenter, shown)
            box = box.adjusted(option.fontMetrics.horizontalAdvance(shown) + 10, 0, 0, 0)


class Picker(QFrame):
    """A search field above a list of choices."""

    def __init__(self, canvas: Viewport, name: str) -> None:
        super().__init__(canvas)
        self.setObjectName(name)
        self.setProperty("role", "card")
        self.canvas, self.editor = canvas, canvas.editor
        self.field, self.list, self.hint = (
            QLineEdit(),
            QListWidget(),
            create_label(role="muted", wrap=True),
        )
        self._delegate = _PickerDelegate(self)
        self.list.setItemDelegate(self._delegate)
        self.list.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.list.setHorizontalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.list.setUniformItemSizes(True)
        self.list.clicked.connect(self._activate_current_row)
        self.field.textEdited.connect(self.update_rows)
        self.field.installEventFilter(self)
        self.setFocusProxy(self.field)  # Otherwise a click on the list focuses the canvas.
        self.setLayout(create_column(self.field, self.list, self.hint, margin=8))
        self.editor.about_to_change.connect(self.close_popup)
        self.hide()

    def find_choices(self, text: str) -> tuple[list[PickerRow], str]:
        """Return the rows that match `text`, and a hint."""
        raise NotImplementedError

    def load_remaining_rows(self) -> None:
        """Load all remaining rows, before a key selects one."""

    def open_popup(self, screen_point: QPointF, prompt: str, text: str = "") -> None:
        width = min(_WIDTH, self.canvas.width() - 16)
        self.setFixedWidth(width)
        x = min(max(screen_point.x(), 8), self.canvas.width() - width - 8)
        self.move(
            round(x), round(max(min(screen_point.y(), self.canvas.height() - _MAX_HEIGHT), 8))
        )
        self.field.setPlaceholderText(prompt)
        self.field.setText(text)
        self.update_rows()
        self.show()
        self.raise_()
        self.field.setFocus()

    def close_popup(self) -> None:
        if self.field.hasFocus():
            self.canvas.setFocus()
        self.hide()

    def update_rows(self) -> None:
        choices, hint = self.find_choices(self.field.text())
        self.list.clear()
        self._delegate.choices = choices[:MAX_ROW_COUNT]
        self.list.addItems([choice.title for choice in self._delegate.choices])
        self.list.setCurrentRow(0)
        self.list.setFixedHeight(_ROW_HEIGHT * min(len(choices), _VISIBLE_ROW_COUNT))
        self.list.setVisible(bool(choices))
        self.hint.setText(hint)
        if layout := self.layout():
            layout.activate()
            self.resize(self.width(), layout.totalHeightForWidth(self.width()))

    def _activate_current_row(self) -> None:
        if self._delegate.choices:
            choice = self._delegate.choices[max(self.list.currentRow(), 0)]
            self.close_popup()
            choice.on_activated()

    def mousePressEvent(self, event: QMouseEvent) -> None:
        event.accept()

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() == QEvent.Type.FocusOut and isinstance(event, QFocusEvent):
            if event.reason() != Qt.FocusReason.PopupFocusReason:
                self.hide()
        elif event.type() == QEvent.Type.KeyPress and isinstance(event, QKeyEvent):
            key = event.key()
            if key in (_Key.Key_Up, _Key.Key_Down):
                self.load_remaining_rows()
                row = self.list.currentRow() + (1 if key == _Key.Key_Down else -1)
                self.list.setCurrentRow(row % max(self.list.count(), 1))
            elif key in (_Key.Key_Return, _Key.Key_Enter, _Key.Key_Tab):
                self.load_remaining_rows()
                self._activate_current_row()
            elif key == _Key.Key_Escape:
                self.close_popup()
            else:
                return False
            return True
        return False


class QuickDrop(Picker):
    """The picker that adds a layer or replaces a layer's type."""

    def __init__(self, canvas: Viewport) -> None:
        super().__init__(canvas, "quick_drop")
        self._entries: list[PaletteEntry] = []
        self._input_rank: int | None = None
        self._apply_request: Callable[[SearchMatch], None] = lambda request: None

    def open_to_insert(self, insertion_point: insertion.InsertionPoint, text: str = "") -> None:
        self._entries = library.list_palette_entries(self.editor.diagram)
        self._apply_request = lambda request: insertion.insert_node(
            self.editor, self.canvas.scene, request, insertion_point
        )
        self._input_rank = insertion.find_input_rank(self.editor.graph_analysis, insertion_point)
        prompt = (
            f"Add after {insertion_point.source.node}" if insertion_point.source else "Add a layer"
        )
        screen_point = self.canvas.view.to_screen(*insertion_point.position)
        if insertion_point.source:
            # When clamped to the canvas, the popup must not cover the source node.
            node = self.canvas.view.to_screen_rect(
                self.canvas.scene.get_box(insertion_point.source.node)
            )
            fits_below = node.bottom() + 16 + _MAX_HEIGHT <= self.canvas.height()
            if not fits_below and node.center().y() > self.canvas.height() / 2:
                screen_point.setY(node.top() - 16 - _MAX_HEIGHT)
            else:
                screen_point.setY(max(screen_point.y(), node.bottom() + 16))
        self.open_popup(screen_point, f"{prompt}…", text)

    def open_to_replace(self, names: list[str]) -> None:
        self._entries = [
            o
            for o in library.list_palette_entries(self.editor.diagram)
            if o.layer_class.type_name not in ANNOTATION_TYPES
        ]
        self._apply_request = partial(insertion.change_type, self.editor, names)
        graph_analysis = self.editor.graph_analysis
        tensors = (
            graph_analysis.get_tensor(wire)
            for _, wire in graph_analysis.graph.nodes[names[0]].iter_wires()
        )
        self._input_rank = next((tensor.rank for tensor in tensors if tensor), None)
        left, _, _, bottom = self.canvas.scene.get_box(names[0])
        self.open_popup(
            self.canvas.view.to_screen(left, bottom + 8),
            f"Replace {format_list(names, maximum=2)} with…",
        )

    def find_choices(self, text: str) -> tuple[list[PickerRow], str]:
        requests = search_layers(
            text, self._entries, self.editor.graph_analysis.graph.nodes, self._input_rank
        )
        rows = [
            PickerRow(
                o.entry.layer_class.title,
                _format_detail(o),
                theme.get_colour_category(o.entry.layer_class),
                partial(self._apply_request, o),
            )
            for o in requests
        ]
        if not requests:
            return rows, "No layer matches this name."
        layer_class = requests[0].entry.layer_class
        main = [param.name for param in get_positional_params(layer_class)]
        if not text.strip() or not main:
            return rows, "Arguments can follow: conv2d 64 3 relu, or dense 10 softmax."
        repeats = ", x6 to repeat it" * (REPEAT in layer_class.params)
        return rows, f"Then {format_list(main, 'and', 4)}{repeats}, or any parameter=value."


def _format_detail(request: SearchMatch) -> str:
    if request.unparsed_words:
        return f"has no parameter for {format_list(request.unparsed_words)}"
    arguments = [f"{name}={to_text(raw, nested=True)}" for name, raw in request.params.items()]
    arguments += [f"{port or 'with'} {node}" for port, node in request.wires]
    return " · ".join(
        arguments + [f"named {request.name}"] * bool(request.name)
    ) or get_layer_summary(request.entry.layer_class)
