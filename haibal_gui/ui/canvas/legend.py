"""The legend of the metric that colours the canvas."""

from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QPainter, QPen

from haibal_gui.ui.canvas.metric_colours import LEVEL_COUNT, MetricColouring
from haibal_gui.ui.canvas.node_painting import get_node_colours
from haibal_gui.ui.canvas.text import draw_text, measure_text_width
from haibal_gui.ui.documents.scene import NODE_OK
from haibal_gui.ui.widgets.theme import Theme

LEGEND_HEIGHT = 36  # With its margin.
_SWATCH_WIDTH, _GAP, _MAX_TEXT_WIDTH = 10, 8, 170


def draw_legend(painter: QPainter, theme: Theme, colouring: MetricColouring, bottom: float) -> None:
    """Draw the title, then the scale between its least and greatest value, above `bottom`."""
    title = colouring.metric.title
    texts = title, colouring.minimum[1], colouring.maximum[1]
    widths = [min(measure_text_width(t, bold=t is title), _MAX_TEXT_WIDTH) for t in texts]
    box = QRectF(
        10.5, bottom - LEGEND_HEIGHT + 0.5, sum(widths) + LEVEL_COUNT * _SWATCH_WIDTH + 5 * _GAP, 26
    )
    painter.setPen(QPen(theme.outline, 1))
    painter.setBrush(theme.panel)
    painter.drawRoundedRect(box, 5, 5)
    painter.setPen(Qt.PenStyle.NoPen)
    x, y = box.left() + _GAP, box.center().y()
    for index, (text, width) in enumerate(zip(texts, widths, strict=True)):
        draw_text(painter, text, (x, x + width), y, theme.text, bold=not index)
        x = round(x + width + _GAP)
        if index == 1:
            for level in range(1, LEVEL_COUNT + 1):
                colour = get_node_colours(theme, "", NODE_OK, level)[0]
                painter.fillRect(QRectF(x, y - 6.5, _SWATCH_WIDTH, 12), colour)
                x += _SWATCH_WIDTH
            x += _GAP
