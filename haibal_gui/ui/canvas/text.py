"""Fonts, and the measuring, wrapping and drawing of text on the canvas."""

import re
from functools import cache, lru_cache

from PySide6.QtCore import QPointF, Qt
from PySide6.QtGui import QColor, QFont, QFontMetricsF, QGuiApplication, QPainter

from haibal_gui.backends.report import escape_control_characters
from haibal_gui.layout.metrics import FONT_SIZE

MIN_TEXT_PIXELS = 9  # No text is drawn smaller on the screen.
MIN_DETAIL_ZOOM = MIN_TEXT_PIXELS / FONT_SIZE  # Below it, text keeps a fixed size on the screen.


@cache
def get_font(pixels: int, bold: bool = False) -> QFont:
    result = QFont(QGuiApplication.font())
    result.setPixelSize(pixels)
    result.setWeight(QFont.Weight.DemiBold if bold else QFont.Weight.Normal)
    # Hinted widths would not scale with the zoom, and text would outgrow its node.
    result.setHintingPreference(QFont.HintingPreference.PreferNoHinting)
    return result


@cache
def _get_font_metrics(pixels: int, bold: bool = False) -> QFontMetricsF:
    return QFontMetricsF(get_font(pixels, bold))


@lru_cache(maxsize=4096)
def measure_text_width(text: str, pixels: int = FONT_SIZE, bold: bool = False) -> float:
    return _get_font_metrics(pixels, bold).horizontalAdvance(text)


def draw_text(
    painter: QPainter,
    text: str,
    span: tuple[float, float],
    y: float,
    colour: QColor,
    *,
    pixels: int = FONT_SIZE,
    bold: bool = False,
    align: float = 0,
) -> float:
    """Draw `text` centred on `y`, elided to fit `span`, and return its width."""
    max_width, text = span[1] - span[0], escape_control_characters(" ".join(text[:300].split()))
    if measure_text_width(text, pixels, bold) > max_width + 1:
        # Names tend to differ at their end, and sentences at their start.
        mode = Qt.TextElideMode.ElideMiddle if bold else Qt.TextElideMode.ElideRight
        text = _get_font_metrics(pixels, bold).elidedText(text, mode, max_width)
    width = measure_text_width(text, pixels, bold)
    painter.setFont(get_font(pixels, bold))
    painter.setPen(colour)
    painter.drawText(QPointF(span[0] + align * (max_width - width), y + 0.36 * pixels), text)
    return width


@lru_cache(maxsize=4096)
def wrap_text(
    text: str, max_width: float, pixels: int, max_lines: int, breaks: str = r"(?<= )"
) -> tuple[str, ...]:
    """Wrap `text` to `max_width` at the regex `breaks`, splitting words only if necessary."""
    lines: list[str] = []
    for paragraph in text[: 400 * max_lines].split("\n"):
        lines.append("")
        for word in re.split(breaks, paragraph):
            pieces = (
                [word]
                if measure_text_width(word.rstrip(), pixels) <= max_width
                else re.findall(r"\S{1,8}\s*", word)
            )
            for piece in pieces:
                if (
                    lines[-1]
                    and measure_text_width((lines[-1] + piece).rstrip(), pixels) > max_width
                ):
                    lines.append("")
                lines[-1] += piece
    if len(lines) > max_lines:
        lines[max_lines - 1 :] = [lines[max_lines - 1].rstrip()[:-1] + "…"]
    return tuple(line.rstrip() for line in lines)


def truncate_text(text: str, max_length: int) -> str:
    """Return `text`, or its start and an ellipsis if it exceeds `max_length` characters."""
    return text if len(text) <= max_length else text[: max_length - 1] + "…"


def fit_terms(summary: str, max_width: float, pixels: int = FONT_SIZE) -> str:
    """Return the leading terms of `summary` that fit `max_width`, and at least one."""
    terms = summary.split(" · ")
    while len(terms) > 1 and measure_text_width(" · ".join(terms), pixels) > max_width:
        terms.pop()
    return " · ".join(terms)
