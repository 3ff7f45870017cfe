"""Reads image files as model inputs."""

from pathlib import Path

import numpy as np
from PySide6.QtGui import QImage, QImageReader

from haibal_gui.core.errors import FileError
from haibal_gui.serialization.arrays.array_file import Array

_Format = QImage.Format
_16_BIT_FORMATS = (_Format.Format_Grayscale16, _Format.Format_RGBX64, _Format.Format_RGBA64)


def is_image(path: Path) -> bool:
    return not QImageReader.imageFormat(str(path)).isEmpty()


def read_image(path: Path) -> tuple[Array, list[str]]:
    """Return uint8 pixels (height, width, channels), EXIF-rotated, and notes on precision loss."""
    reader = QImageReader(str(path))
    reader.setDecideFormatFromContent(True)
    reader.setAutoTransform(True)
    image = reader.read()
    if image.isNull():
        raise FileError(f"{path} could not be read: {reader.errorString()}. Choose another image.")
    notes = [f"{path.name} was reduced from 16 bits to 8."] * (image.format() in _16_BIT_FORMATS)
    channels = [0] if image.depth() <= 16 and image.allGray() else [0, 1, 2]
    channels += [3] * image.hasAlphaChannel()
    packed = image.convertToFormat(_Format.Format_RGBA8888)
    pixels = np.frombuffer(packed.constBits(), np.uint8).reshape(image.height(), image.width(), 4)
    return pixels[..., channels].copy(), notes
