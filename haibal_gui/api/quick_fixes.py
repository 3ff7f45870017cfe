"""Quick fixes, as the public API lists and applies them."""

from haibal_gui.analysis.diagram_analysis import Analysis, Problem
from haibal_gui.core.diagnostics import QuickFix
from haibal_gui.core.errors import EditError
from haibal_gui.core.node_paths import NodePath
from haibal_gui.model.diagram import Transaction


class QuickFixView:
    """One verified fix. `problem` is the line that describes what it corrects."""

    def __init__(self, problem: Problem, quick_fix: QuickFix) -> None:
        self.label, self.problem = quick_fix.label, str(problem)
        self._path, self._quick_fix = problem.path, quick_fix

    def __repr__(self) -> str:
        return f"<Fix: {self.label}>"

    def _apply(self, transaction: Transaction, analysis: Analysis) -> None:
        from haibal_gui.fixes.quick_fixes import apply_quick_fix

        if not any(str(problem) == self.problem for problem in analysis.list_problems()):
            raise EditError(f'"{self.label}" is for a problem that the diagram no longer has.')
        apply_quick_fix(transaction, analysis, self._path, self._quick_fix)


def list_quick_fixes(analysis: Analysis, path: NodePath) -> list[QuickFixView]:
    """Return the fixes for the problems at or inside `path`, those of errors first."""
    from haibal_gui.fixes.quick_fixes import find_verified_fixes

    problems = [x for x in analysis.list_problems() if x.path[: len(path)] == path]
    return [QuickFixView(x, fix) for x in problems for fix in find_verified_fixes(analysis, x)]
