"""Tiny PNG files, made without Qt."""

import struct
import zlib

from haibal_gui.serialization.png_snippets import SIGNATURE

GREY_PIXELS = [(128, 128, 128)] * 4


def build_png(pixels=GREY_PIXELS, *chunks):
    """Return a PNG with one row of `pixels`, preceded by `chunks`."""
    header = struct.pack(">IIBBBBB", len(pixels), 1, 8, 2, 0, 0, 0)
    row = zlib.compress(b"\0" + bytes(value for pixel in pixels for value in pixel))
    return SIGNATURE + b"".join(
        struct.pack(">I", len(data))
        + chunk_type
        + data
        + struct.pack(">I", zlib.crc32(chunk_type + data))
        for chunk_type, data in [(b"IHDR", header), *chunks, (b"IDAT", row), (b"IEND", b"")]
    )
