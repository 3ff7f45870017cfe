"""The public comparison of two models."""

from os import PathLike
from pathlib import Path
from typing import Any

from haibal_gui.api.diagram import AnyDiagram, StrPath, unwrap_diagram
from haibal_gui.backends.report import escape_control_characters
from haibal_gui.core.errors import EditError
from haibal_gui.diffing import reports
from haibal_gui.diffing.model_diff import ModelDiff
from haibal_gui.io.importing import load_diagram
from haibal_gui.model import diagram as engine
from haibal_gui.weights.file_analysis import analyze_diagram


class Diff:
    """The changes between two models. It is true if there are any."""

    def __init__(self, model_diff: ModelDiff) -> None:
        self._diff = model_diff

    def report(self) -> dict[str, Any]:
        """Return the data that `haibal diff --json` prints."""
        return reports.serialize_diff(self._diff)

    def __bool__(self) -> bool:
        return not self._diff.is_equal

    def __repr__(self) -> str:
        return "\n".join(map(escape_control_characters, reports.format_lines(self._diff)))

    def _repr_html_(self) -> str:
        return reports.format_html(self._diff)


def diff(old: AnyDiagram | StrPath, new: AnyDiagram | StrPath, *, values: bool = True) -> Diff:
    """Compare two diagrams or files. With `values=False`, no weight values are compared."""
    analyses = analyze_diagram(_load_model(old, "old")), analyze_diagram(_load_model(new, "new"))
    return Diff(ModelDiff(*analyses, compare_values=values))


def _load_model(model: AnyDiagram | StrPath, argument_name: str) -> engine.Diagram:
    if isinstance(model, str | PathLike):
        return load_diagram(Path(model))
    if not isinstance(model, AnyDiagram):
        raise EditError(f"{argument_name} must be a diagram or a path, not {model!r:.60}.")
    return unwrap_diagram(model).create_snapshot()
