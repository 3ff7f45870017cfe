"""Draw a node below the detail zoom: in screen pixels, with the most important text that fits."""

import re
from functools import lru_cache
from typing import NamedTuple

from PySide6.QtCore import QPointF, QRectF
from PySide6.QtGui import QPainter

from haibal_gui.ui.canvas import node_painting
from haibal_gui.ui.canvas.render_data import NodeRenderData
from haibal_gui.ui.canvas.text import MIN_TEXT_PIXELS, draw_text, fit_terms, measure_text_width
from haibal_gui.ui.widgets.theme import Theme

_LINE_HEIGHT = 11
_MAX_ARROWHEADS = 8


class Card(NamedTuple):
    """A node's appearance in screen pixels. Equal cards share one cached pixmap."""

    size: tuple[int, int]
    category: str
    state: int
    metric_level: int | None
    lines: tuple[tuple[str, bool], ...]  # Each text, and whether it is bold.
    arrowheads: tuple[tuple[float, float], ...]
    direction: tuple[float, float]
    is_compact: bool
    is_instance: bool
    is_expanded: bool


@lru_cache(maxsize=2048)
def build_card(data: NodeRenderData, zoom: float) -> Card:
    geometry, counts = data.geometry, dict(data.wire_counts)
    width, height = round(geometry.width * zoom), round(geometry.height * zoom)
    tips = [
        geometry.get_port_offset(port.y, False)
        for port in geometry.inputs[:_MAX_ARROWHEADS]
        if port.slot < counts.get(port.port, 0)
    ]
    direction = node_painting.get_flow_direction(geometry)
    return Card(
        (width, height),
        data.category,
        data.state,
        data.metric_level,
        _select_lines(data, width - 2, 1 if data.is_expanded else (height + 2) // _LINE_HEIGHT),
        tuple((round(x * zoom), round(y * zoom)) for x, y in tips),
        (direction.x(), direction.y()),
        geometry.is_compact,
        data.is_instance,
        data.is_expanded,
    )


def _select_lines(data: NodeRenderData, width: int, count: int) -> tuple[tuple[str, bool], ...]:
    """Return up to `count` lines. A block keeps its name, and a layer its type and summary."""
    if not count:
        return ()
    text = data.text

    def select_text(*alternatives: str, bold: bool = False) -> tuple[str, bool]:
        fitting = (a for a in alternatives if measure_text_width(a, MIN_TEXT_PIXELS, bold) <= width)
        return next(fitting, ""), bold

    if data.geometry.is_compact:
        line = select_text(text.compact_line, text.title)
        return (line,) if line[0] else ()
    badges = " ".join(text.badges)
    summary = data.cost if data.metric_level else fit_terms(text.summary, width, MIN_TEXT_PIXELS)
    name = select_text(f"{data.name} {badges}".strip(), bold=True)
    title, summary_line = select_text(text.title), select_text(*_shorten_summary(summary))
    if data.is_instance or data.category == "Model":
        if not name[0] and (data.is_instance or not title[0]):
            name = f"{data.name} {badges}".strip(), count > 1
        ranked = [name, summary_line, title] if data.metric_level else [name, title, summary_line]
    else:
        title = title if name[0] else select_text(f"{text.title} {badges}".strip(), text.title)
        ranked = [summary_line, name, title]
    kept = [line for line in ranked if line[0]][:count]
    return tuple(line for line in dict.fromkeys((name, title, summary_line)) if line in kept)


def _shorten_summary(summary: str) -> list[str]:
    """Return `summary` and ever shorter forms: `3×3 → 64 relu`, `3×3 → 64`, `3×3→64`, `3×3`."""
    terms = re.findall(r"(?:\S+ )?→ \S+|\S+", summary)[:6]
    prefixes = [" ".join(terms[:count]) for count in range(len(terms), 0, -1)]
    forms = [form for prefix in prefixes for form in (prefix, prefix.replace(" → ", "→"))]
    return [summary, *forms, summary.partition(" → ")[0]]


def draw_card(painter: QPainter, theme: Theme, card: Card) -> None:
    (width, height), radius = card.size, 6 if card.is_compact else 3
    fill_colour, pen = node_painting.get_node_colours(
        theme, card.category, card.state, card.metric_level
    )
    box = QRectF(0.5, 0.5, width - 1, height - 1)
    painter.setPen(pen)
    painter.setBrush(theme.canvas if card.is_expanded else fill_colour)
    if card.is_instance and not card.is_expanded:
        painter.drawRoundedRect(box.translated(2, 2), radius, radius)
    painter.drawRoundedRect(box, radius, radius)
    direction = QPointF(*card.direction)
    centring = QPointF(abs(direction.y()), abs(direction.x())) / 2
    for tip in card.arrowheads:
        node_painting.draw_arrowhead(painter, theme.wire, QPointF(*tip) + centring, direction * 4.5)
    top = 10 if card.is_expanded else (height - (len(card.lines) - 1) * _LINE_HEIGHT) / 2
    for index, (line, bold) in enumerate(card.lines):
        y = top + index * _LINE_HEIGHT
        draw_text(
            painter,
            line,
            (1, width - 1),
            y,
            theme.text,
            pixels=MIN_TEXT_PIXELS,
            bold=bold,
            align=0.5,
        )
