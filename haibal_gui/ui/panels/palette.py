"""The palette: layers and subnets by category, and the user's saved snippets."""

from collections.abc import Sequence
from pathlib import Path

from PySide6.QtCore import (
    QEvent,
    QFile,
    QMimeData,
    QObject,
    QPoint,
    QRectF,
    QSize,
    Qt,
    QUrl,
    Signal,
)
from PySide6.QtGui import QColor, QIcon, QKeyEvent, QPainter, QPixmap
from PySide6.QtWidgets import QAbstractItemView, QMenu, QTreeWidget, QTreeWidgetItem, QWidget

from haibal_gui.core.layer.base import Layer
from haibal_gui.editing import subnets
from haibal_gui.editing.layer_reference import get_layer_summary
from haibal_gui.editing.layer_search import score_match
from haibal_gui.ui import library
from haibal_gui.ui.canvas.canvas import LAYER_MIME
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.widgets import theme
from haibal_gui.ui.widgets.controls import create_column, create_search_field, escape_tooltip

SNIPPETS = "My snippets"

_ID_ROLE = Qt.ItemDataRole.UserRole  # A layer type name, or a file path under SNIPPETS.
_INITIALLY_EXPANDED = ("Model", "Core", "Attention", SNIPPETS)
_SUBSTRING_SCORE = 4


def _create_swatch(colour: QColor) -> QIcon:
    pixmap = QPixmap(32, 32)
    pixmap.fill(Qt.GlobalColor.transparent)
    with QPainter(pixmap) as painter:
        painter.setRenderHint(QPainter.RenderHint.Antialiasing)
        painter.setPen(Qt.PenStyle.NoPen)
        painter.setBrush(colour)
        painter.drawRoundedRect(QRectF(4, 4, 24, 24), 7, 7)
    return QIcon(pixmap)


def _get_snippet_path(item: QTreeWidgetItem) -> Path | None:
    parent = item.parent()
    return Path(item.data(0, _ID_ROLE)) if parent and parent.text(0) == SNIPPETS else None


class _PaletteTree(QTreeWidget):
    """A tree whose items are dragged as a layer type name or a snippet file URL."""

    def mimeData(self, items: Sequence[QTreeWidgetItem]) -> QMimeData:
        data = QMimeData()
        if file := _get_snippet_path(items[0]):
            data.setUrls([QUrl.fromLocalFile(file)])
        else:
            data.setData(LAYER_MIME, items[0].data(0, _ID_ROLE).encode())
        return data

    def supportedDropActions(self) -> Qt.DropAction:
        return Qt.DropAction.CopyAction


class Palette(QWidget):
    """A searchable tree of everything that can be added to the diagram."""

    layer_activated = Signal(str)  # The type name to add.
    snippet_activated = Signal(Path)
    current_changed = Signal()  # The current entry changed.

    def __init__(self, controller: DocumentController) -> None:
        super().__init__()
        self._controller = controller
        self._layer_classes: dict[str, type[Layer]] = {}
        self._subnets: object = None
        self._expanded_groups = set(_INITIALLY_EXPANDED)
        self.search, self.tree = create_search_field("Search layers"), _PaletteTree()
        tree = self.tree
        tree.setObjectName("palette")
        tree.setAccessibleName("Layers")
        tree.setHeaderHidden(True)
        tree.setIndentation(12)
        tree.setIconSize(QSize(13, 13))
        tree.setUniformRowHeights(True)
        tree.setExpandsOnDoubleClick(False)
        tree.setDragDropMode(QAbstractItemView.DragDropMode.DragOnly)
        tree.setContextMenuPolicy(Qt.ContextMenuPolicy.CustomContextMenu)
        tree.customContextMenuRequested.connect(self._show_context_menu)
        tree.itemActivated.connect(self._activate_item)
        tree.itemClicked.connect(self._toggle_group)
        tree.currentItemChanged.connect(lambda: self.current_changed.emit())
        self.search.textChanged.connect(self._apply_filter)
        self.search.installEventFilter(self)
        self.setLayout(create_column(create_column(self.search, margin=8), tree, spacing=0))
        self.setMinimumWidth(180)
        controller.graph_reset.connect(self._sync_subnets)
        self._sync_subnets()

    def sizeHint(self) -> QSize:
        return QSize(196, 400)

    def get_current_layer_class(self) -> type[Layer] | None:
        item = self.tree.currentItem()
        return self._layer_classes.get(item.data(0, _ID_ROLE)) if item else None

    def _sync_subnets(self) -> None:
        if (subnets := self._controller.diagram.metadata.subnets) != self._subnets:
            self._subnets = subnets
            self.populate_tree()

    def populate_tree(self) -> None:
        self.tree.clear()
        self._layer_classes = {
            o.layer_class.type_name: o.layer_class
            for o in library.list_palette_entries(self._controller.diagram)
        }
        entries = [
            (
                layer_class.category,
                layer_class.title,
                name,
                theme.get_colour_category(layer_class),
                get_layer_summary(layer_class),
            )
            for name, layer_class in self._layer_classes.items()
        ]
        entries += [
            (
                SNIPPETS,
                file.stem,
                str(file),
                "Subnets",
                "Drag it to the canvas, or to another program.",
            )
            for file in library.list_saved_snippets()
        ]
        groups: dict[str, QTreeWidgetItem] = {}
        swatches = {
            colour: _create_swatch(theme.get_current_theme().get_category_colour(colour))
            for colour in {e[3] for e in entries}
        }
        bold = self.font()
        bold.setWeight(bold.Weight.DemiBold)
        for category, title, entry_id, colour, description in entries:
            if category not in groups:
                groups[category] = group = QTreeWidgetItem(self.tree, [category])
                group.setFlags(Qt.ItemFlag.ItemIsEnabled)
                group.setFont(0, bold)
                group.setSizeHint(0, QSize(0, self.fontMetrics().height() + 6))
            item = QTreeWidgetItem(groups[category], [title])
            item.setData(0, _ID_ROLE, entry_id)
            item.setIcon(0, swatches[colour])
            item.setToolTip(0, escape_tooltip(f"{title}\n{description}"))
        self._apply_filter()

    def _apply_filter(self) -> None:
        """Hide the entries that do not match the search text, and select the best match."""
        text = self.search.text().strip()
        best: tuple[float, QTreeWidgetItem | None] = (_SUBSTRING_SCORE + 3, None)
        for group in filter(
            None, map(self.tree.topLevelItem, range(self.tree.topLevelItemCount()))
        ):
            visible_count = 0
            for item in filter(None, map(group.child, range(group.childCount()))):
                layer_class = self._layer_classes.get(item.data(0, _ID_ROLE))
                match_score = (
                    None if text.lower() not in item.text(0).lower() else float(_SUBSTRING_SCORE)
                )
                match_score = (
                    score_match(text, layer_class) if layer_class and text else match_score
                )
                item.setHidden(match_score is None)
                visible_count += match_score is not None
                best = (
                    (match_score, item)
                    if match_score is not None and match_score < best[0]
                    else best
                )
            group.setHidden(not visible_count)
            group.setExpanded(bool(text) or group.text(0) in self._expanded_groups)
        if text and best[1]:
            self.tree.setCurrentItem(best[1])

    def _toggle_group(self, item: QTreeWidgetItem) -> None:
        if item.childCount():
            item.setExpanded(not item.isExpanded())
            (self._expanded_groups.add if item.isExpanded() else self._expanded_groups.discard)(
                item.text(0)
            )

    def _activate_item(self, item: QTreeWidgetItem) -> None:
        if file := _get_snippet_path(item):
            self.snippet_activated.emit(file)
        elif item.parent():
            self.layer_activated.emit(item.data(0, _ID_ROLE))

    def eventFilter(self, watched: QObject, event: QEvent) -> bool:
        if event.type() != QEvent.Type.KeyPress or not isinstance(event, QKeyEvent):
            return False
        item = self.tree.currentItem()
        if event.key() in (Qt.Key.Key_Return, Qt.Key.Key_Enter) and item and not item.isHidden():
            self._activate_item(item)
        elif event.key() == Qt.Key.Key_Down:
            self.tree.setFocus()
        else:
            return False
        return True

    def _show_context_menu(self, point: QPoint) -> None:
        item = self.tree.itemAt(point)
        if item is None or not item.parent():
            return
        menu, entry_id, file = QMenu(self), item.data(0, _ID_ROLE), _get_snippet_path(item)
        menu.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        menu.addAction("Add to Diagram", lambda: self._activate_item(item))
        if file:
            menu.addAction("Move to Trash", lambda: self._trash_snippet(file))
        elif entry_id in self._controller.diagram.metadata.subnets:
            menu.addAction("Remove from Diagram", lambda: self._remove_subnet(entry_id))
        menu.popup(self.tree.viewport().mapToGlobal(point))

    def _trash_snippet(self, file: Path) -> None:
        if not QFile(str(file)).moveToTrash():
            self._controller.status_message.emit(f"{file} could not be moved to the trash.")
        self.populate_tree()

    def _remove_subnet(self, name: str) -> None:
        node_count = self._controller.diagram.node_count
        self._controller.run_bulk_edit(
            f"Remove {name}", lambda d: subnets.remove_subnet(d, name), node_count
        )
