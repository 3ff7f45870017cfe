import os
import subprocess
import sys

import haibal_gui as hg

SCRIPT = """
import sys, pathlib, haibal_gui as hg
diagram = hg.Diagram()
diagram.add("Dense", diagram.add("Input", shape=["batch", 4]), units=3)
pathlib.Path(sys.argv[1]).write_bytes(diagram._repr_png_())
"""


def test_a_diagram_renders_as_a_snippet_without_a_display(tmp_path):
    path = tmp_path / "diagram.png"
    display_variables = ("DISPLAY", "WAYLAND_DISPLAY", "QT_QPA_PLATFORM")
    environment = {key: x for key, x in os.environ.items() if key not in display_variables}
    subprocess.run([sys.executable, "-c", SCRIPT, path], env=environment, check=True)
    assert hg.resolve(hg.load(path)).parameters == 4 * 3 + 3


def test_shapes_render_as_a_table_with_escaped_names():
    diagram = hg.Diagram()
    diagram.add("Dense", diagram.add("Input", shape=["batch", 400]), name="<b>", units=3)
    html = hg.resolve(diagram)._repr_html_()
    assert "&lt;b&gt;" in html and "<b>" not in html
    assert html.count("<tr>") == 3 and "1,203" in html
