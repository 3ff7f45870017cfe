"""The file or directory that importers inspect, read once for all of them."""

import os
from functools import cached_property
from pathlib import Path
from typing import Any

from haibal_gui.serialization.arrays.signatures import is_safetensors
from haibal_gui.serialization.json_files import parse_json, read_bytes

_HEADER_BYTES = 4096
# Includes a comment and a Markdown fence, so that the JSON parser reports their position.
_JSON_FIRST_BYTES = (b"", b"{", b"[", b'"', b"/", b"`")
_JSON_PADDING = b"\0\t\n\r \xef\xbb\xbf\xfe\xff"  # Whitespace and byte-order marks.


class ImportSource:
    """A path to import, with its first bytes and, on demand, its parsed JSON."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.is_directory = os.path.isdir(path)  # noqa: PTH112 - it never raises.
        self.header = b"" if self.is_directory else read_bytes(path, _HEADER_BYTES)
        self.is_json = (
            not self.is_directory
            and self.header.lstrip(_JSON_PADDING)[:1] in _JSON_FIRST_BYTES
            and not is_safetensors(self.header)
        )

    @cached_property
    def json_data(self) -> Any:
        """The parsed content, or None unless `is_json`. Raises FileError for malformed JSON."""
        return parse_json(read_bytes(self.path), self.path) if self.is_json else None
