"""Rich output for notebooks, which needs no display."""

from html import escape

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.backends import report
from haibal_gui.core.errors import HaibalError

_MAX_IMAGE_NODE_COUNT = 1000
_MAX_ROW_COUNT = 500
_ALIGNMENTS = ("left", "left", "right", "right", "left")


def render_diagram(analysis: Analysis) -> bytes | None:
    """Return a PNG snippet, or None if the diagram is empty or too large, or Qt is missing."""
    if not 0 < len(analysis.diagram.nodes) <= _MAX_IMAGE_NODE_COUNT:
        return None
    from haibal_gui.ui.app.launch import get_application

    try:
        get_application(headless=True)
    except HaibalError:
        return None
    from haibal_gui.ui.canvas.image_export import render_snippet

    return render_snippet(analysis)


def format_shapes_html(analysis: Analysis) -> str:
    """Return the summary table, followed by the totals and the problems."""
    header, *rows = report.list_summary_rows(analysis)
    lines = [_format_row(header, "th"), *(_format_row(row, "td") for row in rows[:_MAX_ROW_COUNT])]
    footer = [f"{len(rows) - _MAX_ROW_COUNT:,} more rows"] * (len(rows) > _MAX_ROW_COUNT)
    footer += filter(None, report.list_footer_lines(analysis))
    return f"<table>{''.join(lines)}</table><p>{'<br>'.join(map(escape, footer))}</p>"


def _format_row(cells: tuple[str, ...], tag: str) -> str:
    formatted_cells = (
        f'<{tag} style="text-align: {alignment}; white-space: pre">{escape(cell)}</{tag}>'
        for cell, alignment in zip(cells, _ALIGNMENTS, strict=True)
    )
    return f"<tr>{''.join(formatted_cells)}</tr>"
