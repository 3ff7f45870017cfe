"""The diagram inside a PNG."""

import tracemalloc

import pytest

from haibal_gui.core import limits
from haibal_gui.core.errors import FileError
from haibal_gui.core.resources import RESOURCES
from haibal_gui.io import diagram_files
from haibal_gui.io.importing import load_diagram
from haibal_gui.serialization import diagram_json, png_snippets
from tests.support.png_files import GREY_PIXELS, build_png

EXAMPLES = sorted((RESOURCES / "examples").glob("*.haibal.json"))


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.name)
def test_snippet_round_trips_and_is_not_overwritten_by_save(example, tmp_path):
    text, path = example.read_text(encoding="utf-8"), tmp_path / "misnamed.json"
    path.write_bytes(png_snippets.embed_diagram(build_png(), text))
    opened = load_diagram(path)
    assert diagram_json.to_text(opened) == text
    with pytest.raises(FileError, match="came from"):
        diagram_files.write_diagram_file(opened, path)


INVALID_IMAGES = {
    "is a plain image": build_png(),
    "was stripped": build_png(png_snippets.MARKER_PIXELS),
    "is a LabVIEW snippet": build_png(GREY_PIXELS, (b"niVI", b"RSRC\r\n")),
    "is a damaged PNG": png_snippets.embed_diagram(build_png(), "{}")[:-20],
}


@pytest.mark.parametrize("reason", INVALID_IMAGES)
def test_image_without_diagram_raises_specific_error(reason):
    with pytest.raises(FileError, match=f"^shot.png .*{reason}"):
        diagram_files.read_snippet(INVALID_IMAGES[reason], "shot.png")


def test_decompression_bomb_is_rejected_in_bounded_memory(monkeypatch):
    monkeypatch.setattr(limits, "MAX_SNIPPET_BYTES", 2**20)
    bomb = png_snippets.embed_diagram(build_png(), " " * 2**25)
    tracemalloc.start()
    try:
        with pytest.raises(FileError, match="decompresses to more than 1 MB"):
            diagram_files.read_snippet(bomb, "shot.png")
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
