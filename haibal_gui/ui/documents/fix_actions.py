"""The fix buttons of a problem, for the canvas and the Problems panel."""

from collections.abc import Callable
from functools import partial

from PySide6.QtWidgets import QWidget

from haibal_gui.analysis.diagram_analysis import Problem
from haibal_gui.ui.documents.controller import DocumentController

_MAX_FIX_COUNT = 4


def build_fix_actions(
    parent: QWidget, editor: DocumentController, problem: Problem
) -> list[tuple[str, Callable[[], None]]]:
    """Return a label and a callback for each fix of `problem`."""
    quick_fixes = editor.fix_verifier.request_fixes(editor.analysis, problem)[:_MAX_FIX_COUNT]
    fixes: list[tuple[str, Callable[[], None]]] = [
        (quick_fix.label, partial(editor.apply_quick_fix, problem, quick_fix))
        for quick_fix in quick_fixes
    ]
    if problem.diagnostic.file:
        locate = partial(editor.locate_file_requested.emit, parent, problem.diagnostic.file)
        fixes.append(("Locate…", locate))
    return fixes
