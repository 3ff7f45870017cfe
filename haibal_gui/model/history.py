"""Undo and redo."""

from collections.abc import Hashable

from haibal_gui.model.diagram import Edit


class UndoHistory:
    """The undo and redo stacks, and the position at which the document was saved."""

    def __init__(self) -> None:
        self.undo_stack: list[Edit] = []
        self.redo_stack: list[Edit] = []
        self._saved: Edit | None = None
        self._never_saved = False
        self._gesture: Hashable = None

    @property
    def is_modified(self) -> bool:
        return (
            self._never_saved
            or (self.undo_stack[-1] if self.undo_stack else None) is not self._saved
        )

    def mark_saved(self) -> None:
        self._saved = self.undo_stack[-1] if self.undo_stack else None
        self._never_saved = False
        self.end_gesture()

    def mark_unsaved(self) -> None:
        """Mark the document as modified without an edit, as after crash recovery."""
        self._never_saved = True

    def record_edit(self, edit: Edit, gesture: Hashable = None) -> None:
        """Add a step. Successive edits with one `gesture`, such as keystrokes, become one step."""
        if gesture is not None and gesture == self._gesture:
            edit = self.undo_stack.pop().merge_with(edit)
        self.undo_stack.append(edit)
        self.redo_stack.clear()
        self._gesture = gesture

    def end_gesture(self) -> None:
        self._gesture = None

    def undo(self) -> Edit:
        """Move the last edit to the redo stack, and return its inverse to apply."""
        self.end_gesture()
        self.redo_stack.append(self.undo_stack.pop())
        return self.redo_stack[-1].build_inverse()

    def redo(self) -> Edit:
        self.end_gesture()
        self.undo_stack.append(self.redo_stack.pop())
        return self.undo_stack[-1]
