"""Dimensions that layout and painting share, in pixels at 100% zoom.

Layout and routing use flow coordinates, in which x follows the data and y runs across it. They
are the scene's coordinates in a left-to-right graph, and transposed in a top-to-bottom one.
"""

from functools import lru_cache

GRID = 16
MAX_NODE_WIDTH = 192
COLUMN_PITCH = 352  # A distance that clears any node and its shape label.

HEADER_HEIGHT = 32
PORT_PITCH = GRID
PADDING = 10

FONT_SIZE = 12  # Of all text but node names, which are one pixel larger.
LINE_HEIGHT = 15

_CHARACTER_WIDTHS = {
    **dict.fromkeys(" ,.:;'·ijlI|/", 0.32),
    **dict.fromkeys("[]()-frt", 0.4),
    **dict.fromkeys("cszkvxy_", 0.56),
    **dict.fromkeys("ABCDGHNOQRUVX", 0.73),
    **dict.fromkeys("=×→↑+w", 0.84),
    **dict.fromkeys("mMW…", 0.98),
}


@lru_cache(maxsize=4096)
def estimate_text_width(text: str, pixels: int = FONT_SIZE, bold: bool = False) -> float:
    """Return the width of `text` in a wide sans-serif font.

    Node sizes use this estimate, so that saved positions do not depend on the installed fonts.
    """
    width = sum([_CHARACTER_WIDTHS.get(c, 0.635 if c < "\u2e80" else 1) for c in text[:100]])
    return width * pixels * (1.14 if bold else 1)
