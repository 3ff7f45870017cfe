"""Load the two sides of a diff, which git may pass as temporary copies."""

import os
from collections.abc import Sequence
from pathlib import Path

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.core.errors import DiagramError, EditError, FileError, HaibalError
from haibal_gui.diffing.model_diff import ModelDiff
from haibal_gui.diffing.reports import format_lines
from haibal_gui.importers.import_source import ImportSource
from haibal_gui.io.importing import load_diagram, select_importer
from haibal_gui.model.diagram import Diagram
from haibal_gui.weights.file_analysis import analyze_diagram

# git passes "/dev/null" for the missing side of an added or deleted file, on Windows too.
_NULL_PATHS = (Path("/dev/null"), Path(os.devnull))


def run_git_driver(arguments: Sequence[Path], compare_values: bool) -> list[str]:
    """Return the report for the arguments that git passes to a diff driver.

    An unusable file is part of the report, because a failing driver ends the whole `git diff`.
    """
    if len(arguments) == 1:
        return [f"* Unmerged path {arguments[0].as_posix()}"]
    if len(arguments) not in (7, 9):
        raise EditError(f"--git takes the 7 or 9 arguments of a diff driver, not {len(arguments)}.")
    old_name, old_file, _, _, new_file, _, _, *rename_arguments = arguments
    new_name = rename_arguments[0] if rename_arguments else old_name
    header = f"diff --haibal a/{old_name.as_posix()} b/{new_name.as_posix()}"
    try:
        old, new = analyze_diff_input(old_file, old_name), analyze_diff_input(new_file, new_name)
    except HaibalError as error:
        return [header, f"The models cannot be compared. {error}"]
    return [header, *format_lines(ModelDiff(old, new, compare_values=compare_values))]


def analyze_diff_input(path: Path, original_path: Path | None = None) -> Analysis:
    """Analyze the model in `path`. If that is a copy, its references start at `original_path`."""
    if path in _NULL_PATHS:
        return analyze_diagram(Diagram())
    try:
        diagram = load_diagram(path)
    except DiagramError as error:  # Its exit status would mean that the models differ.
        raise FileError(str(error)) from error
    if (
        original_path
        and path.is_file()
        and select_importer(ImportSource(path)).has_saved_references
    ):
        diagram.directory = original_path.absolute().parent
    return analyze_diagram(diagram)
