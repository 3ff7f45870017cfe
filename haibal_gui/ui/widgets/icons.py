"""The toolbar's icons, from the Phosphor font that qtawesome ships.

Importing qtawesome would load all of its twelve fonts, for 25 MB and a tenth of a second.
"""

import json
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtGui import QFont, QFontDatabase, QIcon, QPainter, QPixmap

from haibal_gui.ui.widgets import theme

ICON_SIZE_PIXELS = 20


@cache
def _locate_icon_font() -> tuple[Path, dict[str, str]]:
    """Return the path of the font file, and the code point of each icon."""
    package = find_spec("qtawesome")
    assert package and package.origin
    fonts = Path(package.origin).with_name("fonts")
    codes = json.loads(next(fonts.glob("phosphor-charmap-*.json")).read_bytes())
    return next(fonts.glob("phosphor-*.ttf")), codes


def create_icon(name: str, pixel_ratio: float) -> QIcon:
    """Render the icon `name` in the current theme, for the device pixel ratio `pixel_ratio`."""
    file, code_points = _locate_icon_font()
    if not QFontDatabase.hasFamily("Phosphor"):
        QFontDatabase.addApplicationFont(str(file))
    font, result, colours = QFont("Phosphor"), QIcon(), theme.get_current_theme()
    font.setStyleStrategy(QFont.StyleStrategy.NoSubpixelAntialias)
    for pixel_size in {round(ICON_SIZE_PIXELS * pixel_ratio), 2 * ICON_SIZE_PIXELS}:
        font.setPixelSize(round(0.9 * pixel_size))
        for mode, colour in (
            (QIcon.Mode.Normal, colours.text),
            (QIcon.Mode.Disabled, colours.faint),
        ):
            pixmap = QPixmap(pixel_size, pixel_size)
            pixmap.fill(Qt.GlobalColor.transparent)
            with QPainter(pixmap) as painter:
                painter.setFont(font)
                painter.setPen(colour)
                glyph = chr(int(code_points[name], 16))
                painter.drawText(pixmap.rect(), Qt.AlignmentFlag.AlignCenter, glyph)
            result.addPixmap(pixmap, mode)
    return result
