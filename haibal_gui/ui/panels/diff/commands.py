"""The Compare With commands. The current diagram is always the new model."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from PySide6.QtWidgets import QInputDialog

from haibal_gui.core.errors import EditError
from haibal_gui.io import registry
from haibal_gui.io.importing import load_diagram
from haibal_gui.model.diagram import Diagram
from haibal_gui.ui.panels.window_context import WindowContext
from haibal_gui.ui.widgets import dialogs


def compare_with_file(window: WindowContext) -> None:
    patterns = " ".join(f"*{extension}" for extension in registry.list_import_extensions())
    directory = window.files.get_initial_directory()
    for path in dialogs.prompt_open_paths(
        window, "Compare With", directory, f"Models ({patterns})"
    ):
        _compare_with_path(window, path, path.name)


def compare_with_saved_version(window: WindowContext) -> None:
    document = window.editor.document
    if path := document.path or document.diagram.source:
        _compare_with_path(window, path, f"{document.name} (saved)")


def compare_with_tab(window: WindowContext) -> None:
    editor = window.editor
    documents = [document for document in editor.documents if document is not editor.document]
    index = _choose_index(window, "Tab", [document.name for document in documents])
    if index is not None:
        other = documents[index]
        _start_comparison(window, other.name, other.diagram.create_snapshot().create_snapshot)


def compare_with_run(window: WindowContext) -> None:
    from haibal_gui.runtime.training import runs

    directory = runs.get_runs_directory(window.editor.diagram)
    if not (training_runs := runs.list_runs(directory)[::-1]):
        raise EditError(f"{directory} has no training runs.")
    names = [run.directory.relative_to(directory).as_posix() for run in training_runs]
    labels = [f"{name} ({run.status})" for name, run in zip(names, training_runs, strict=True)]
    if (index := _choose_index(window, "Training run", labels)) is not None:
        _compare_with_path(window, training_runs[index].diagram_path, names[index])


def _choose_index(window: WindowContext, prompt: str, labels: list[str]) -> int | None:
    """Return the index of the chosen label, or None if cancelled. A single one needs no prompt."""
    if len(labels) == 1:
        return 0
    if len(set(labels)) < len(labels):
        labels = [f"{number}. {label}" for number, label in enumerate(labels, 1)]
    label, is_accepted = QInputDialog.getItem(window, "Compare With", prompt, labels, 0, False)
    return labels.index(label) if is_accepted else None


def _compare_with_path(window: WindowContext, path: Path, name: str) -> None:
    _start_comparison(window, name, partial(load_diagram, path))


def _start_comparison(window: WindowContext, name: str, load_old: Callable[[], Diagram]) -> None:
    from haibal_gui.ui.panels.diff.controller import ComparisonController

    ComparisonController(window, name, load_old).refresh_comparison()
