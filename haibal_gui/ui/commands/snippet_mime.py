"""MIME data and file names for PNG snippets."""

import re
from pathlib import Path

from PySide6.QtCore import QMimeData, QUrl
from PySide6.QtGui import QImage

PNG_MIME = "image/png"
# Clipboards re-encode image types, which strips the diagram, but not this custom type.
SNIPPET_MIME = "application/x-haibal-snippet"


def sanitize_file_stem(name: str) -> str:
    """Return `name` as a file stem that is valid on every operating system."""
    stem = re.sub(r"[^\w -]+", "_", name).strip()[:80] or "snippet"
    return f"{stem}_" if re.fullmatch(r"con|prn|aux|nul|(com|lpt)\d", stem, re.IGNORECASE) else stem


def build_snippet_mime_data(png: bytes, image: QImage, file: Path | None = None) -> QMimeData:
    data = QMimeData()
    data.setData(SNIPPET_MIME, png)
    data.setData(PNG_MIME, png)
    data.setImageData(image)
    if file:
        data.setUrls([QUrl.fromLocalFile(file)])
    return data
