"""The Examples dialog, with a thumbnail of each bundled diagram and model family."""

from collections.abc import Callable
from typing import NamedTuple

from PySide6.QtCore import QSize, Qt
from PySide6.QtGui import QIcon, QImage, QPixmap
from PySide6.QtWidgets import QDialog, QGridLayout, QLayout, QTabWidget, QToolButton, QWidget

from haibal_gui.core.progress import ProgressCallback
from haibal_gui.ui import library
from haibal_gui.ui.canvas.image_export import render_thumbnail
from haibal_gui.ui.widgets.controls import create_column, create_container, create_label
from haibal_gui.ui.widgets.theme import Theme
from haibal_gui.weights.file_analysis import analyze_diagram


class GallerySection(NamedTuple):
    title: str
    column_count: int
    thumbnail_size: QSize


_EXAMPLES = GallerySection("Examples", 3, QSize(340, 112))
_FAMILIES = GallerySection("Model Families", 5, QSize(194, 96))


class GalleryEntry(NamedTuple):
    section: GallerySection
    name: str
    title: str
    description: str
    thumbnail: QImage


def render_examples(
    colours: Theme, pixel_ratio: float, progress: ProgressCallback
) -> list[GalleryEntry]:
    """Load every bundled example and model family, and render its thumbnail."""
    names = [(_EXAMPLES, name) for name in library.EXAMPLES]
    names += [(_FAMILIES, name) for name in library.list_family_examples()]
    examples = []
    for index, (section, name) in enumerate(names):
        progress(index / len(names), "")
        diagram = library.load_example(name)
        analysis = analyze_diagram(diagram)
        image = render_thumbnail(analysis, section.thumbnail_size, colours, pixel_ratio)
        description = str(diagram.metadata.extra.get("description", ""))
        examples.append(GalleryEntry(section, name, library.get_title(diagram), description, image))
    return examples


class GalleryDialog(QDialog):
    """A grid of examples for each section. Clicking one passes its name to `open_example`."""

    def __init__(
        self, parent: QWidget, open_example: Callable[[str], None], examples: list[GalleryEntry]
    ) -> None:
        super().__init__(parent)
        self.setObjectName("gallery")
        self.setWindowTitle("Examples")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self._open_example = open_example
        self.tabs = QTabWidget(documentMode=True)
        for section in (_EXAMPLES, _FAMILIES):
            grid = QGridLayout()
            grid.setSpacing(10)
            grid.setContentsMargins(0, 10, 0, 0)
            for index, entry in enumerate(x for x in examples if x.section is section):
                grid.addLayout(self._create_card(entry), *divmod(index, section.column_count))
            self.tabs.addTab(create_container(grid), section.title)
        layout = create_column(self.tabs, margin=10)
        layout.setSizeConstraint(QLayout.SizeConstraint.SetFixedSize)
        self.setLayout(layout)

    def _create_card(self, entry: GalleryEntry) -> QLayout:
        size, card = entry.section.thumbnail_size, QToolButton()
        card.setObjectName(entry.name)
        card.setToolButtonStyle(Qt.ToolButtonStyle.ToolButtonTextUnderIcon)
        card.setIcon(QIcon(QPixmap.fromImage(entry.thumbnail)))
        card.setIconSize(size)
        card.setText(entry.title)
        card.setStyleSheet("font-weight: 600")
        card.setMinimumHeight(size.height() + 2 * self.fontMetrics().height())
        card.clicked.connect(lambda: self._select_example(entry.name))
        description_label = create_label(entry.description, "muted", wrap=True)
        description_label.setAlignment(Qt.AlignmentFlag.AlignHCenter | Qt.AlignmentFlag.AlignTop)
        description_label.setFixedWidth(size.width() + 8)
        return create_column(card, description_label, None, spacing=2)

    def _select_example(self, name: str) -> None:
        self.accept()
        self._open_example(name)
