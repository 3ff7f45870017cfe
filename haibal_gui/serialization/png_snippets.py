"""PNG snippets: an image of a diagram that embeds the diagram in a compressed text chunk."""

import struct
import zlib
from collections.abc import Iterator

from haibal_gui.core import limits
from haibal_gui.core.errors import FileError

SIGNATURE = b"\x89PNG\r\n\x1a\n"
# The image's first pixels. They distinguish a snippet with a stripped chunk from other images.
MARKER_PIXELS = ((59, 111, 214), (60, 109, 217), (57, 112, 213), (61, 110, 215))

# iTXt: the keyword, "compressed", and no language.
_TEXT_CHUNK_PREFIX = b"haibal-diagram\0\1\0\0\0"
_CHANNEL_COUNTS = {2: 3, 6: 4}  # By PNG colour type.


def embed_diagram(png: bytes, text: str) -> bytes:
    data = b"iTXt" + _TEXT_CHUNK_PREFIX + zlib.compress(text.encode())
    chunk = struct.pack(">I", len(data) - 4) + data + struct.pack(">I", zlib.crc32(data))
    after_header = len(SIGNATURE) + 25
    return png[:after_header] + chunk + png[after_header:]


def extract_diagram(png: bytes, source: object) -> bytes:
    """Return the diagram JSON embedded in `png`. `source` names the image in error messages."""
    try:
        chunks = list(_iter_chunks(png))
        for chunk_type, data in chunks:
            if chunk_type == b"iTXt" and data.startswith(_TEXT_CHUNK_PREFIX):
                return _decompress_text(data[len(_TEXT_CHUNK_PREFIX) :], source)
        first_chunks = dict(reversed(chunks))
        marked = b"IDAT" in first_chunks and _has_marker_pixels(
            first_chunks[b"IHDR"], first_chunks[b"IDAT"]
        )
    except (struct.error, zlib.error, ValueError, KeyError) as error:
        raise FileError(f"{source} is a damaged PNG. Get the original file again.") from error
    if b"niVI" in first_chunks:
        raise FileError(
            f"{source} is a LabVIEW snippet. It contains a binary VI that only LabVIEW can read: "
            "build the model here, or open it as a Keras file."
        )
    if marked:
        raise FileError(
            f"{source} shows a snippet, but the diagram inside it was stripped, as chat programs "
            "and image editors do. Ask for the original file, sent as an attachment."
        )
    raise FileError(
        f"{source} is a plain image with no embedded diagram. Use Create Snippet to make one."
    )


def _iter_chunks(png: bytes) -> Iterator[tuple[bytes, bytes]]:
    offset, chunk_type = len(SIGNATURE), b""
    while chunk_type != b"IEND":
        length, chunk_type = struct.unpack_from(">I4s", png, offset)
        data = png[offset + 8 : offset + 8 + length]
        if struct.unpack_from(">I", png, offset + 8 + length)[0] != zlib.crc32(chunk_type + data):
            raise ValueError(chunk_type)
        yield chunk_type, data
        offset += 12 + length


def _decompress_text(compressed: bytes, source: object) -> bytes:
    text = zlib.decompressobj().decompress(compressed, limits.MAX_SNIPPET_BYTES + 1)
    if len(text) > limits.MAX_SNIPPET_BYTES:
        raise FileError(
            f"{source} decompresses to more than {limits.MAX_SNIPPET_BYTES >> 20} MB, the limit."
        )
    return text


def _has_marker_pixels(header: bytes, pixels: bytes) -> bool:
    depth, colour_type = struct.unpack_from(">BB", header, 8)
    channel_count = _CHANNEL_COUNTS.get(colour_type, 0) if depth == 8 else 0
    scanline = zlib.decompressobj().decompress(pixels, 1 + channel_count * len(MARKER_PIXELS))
    if not channel_count or not scanline:
        return False
    filter_type, row = scanline[0], bytearray(scanline[1:])
    # In the first row, each of PNG's five filters adds none, half or all of the previous pixel.
    halves = {1: 2, 3: 1, 4: 2}.get(filter_type, 0)
    for index in range(channel_count, len(row)):
        row[index] = (row[index] + row[index - channel_count] * halves // 2) % 256
    return (
        tuple(tuple(row[index : index + 3]) for index in range(0, len(row), channel_count))
        == MARKER_PIXELS
    )
