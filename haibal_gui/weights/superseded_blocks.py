"""The Define Weights nodes that a trained checkpoint started from, and therefore replaces."""

from contextlib import suppress
from pathlib import Path

import msgspec

from haibal_gui.serialization.arrays.writer import read_metadata

SUPERSEDED_KEY = "haibal_superseded_blocks"  # In the file's metadata: node names, as JSON.


def read_superseded_blocks(checkpoint: Path) -> list[str]:
    with suppress(msgspec.DecodeError):
        text = read_metadata(checkpoint).get(SUPERSEDED_KEY, "[]")
        return msgspec.json.decode(text, type=list[str])
    return []
