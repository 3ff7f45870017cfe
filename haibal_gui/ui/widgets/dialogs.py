"""Message boxes, prompts and file dialogs."""

import traceback
from collections.abc import Sequence
from pathlib import Path

from PySide6.QtCore import Qt
from PySide6.QtWidgets import QFileDialog, QInputDialog, QMessageBox, QWidget

from haibal_gui import __version__
from haibal_gui.ui.widgets.controls import escape_mnemonics

_Role = QMessageBox.ButtonRole


def _create_message_box(parent: QWidget | None, text: str, icon: QMessageBox.Icon) -> QMessageBox:
    box = QMessageBox(parent)
    box.setWindowTitle("haibal-gui")
    box.setIcon(icon)
    box.setTextFormat(Qt.TextFormat.PlainText)
    box.setTextInteractionFlags(Qt.TextInteractionFlag.TextSelectableByMouse)
    box.setText(text[:3000])
    return box


def _open_message_box(box: QMessageBox) -> None:
    box.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
    box.open()


def show_message(parent: QWidget, text: str, is_warning: bool = True) -> None:
    """Show `text` in a message box without blocking."""
    _open_message_box(
        _create_message_box(
            parent, text, QMessageBox.Icon.Warning if is_warning else QMessageBox.Icon.Information
        )
    )


def show_unexpected_error(parent: QWidget, error: BaseException) -> None:
    text = (
        f"An unexpected error occurred ({type(error).__name__}). Your diagram is "
        "still open. If you report this, please copy the details."
    )
    box = _create_message_box(parent, text, QMessageBox.Icon.Critical)
    box.setObjectName("unexpected")
    box.setDetailedText(f"haibal-gui {__version__}\n" + "".join(traceback.format_exception(error)))
    _open_message_box(box)


def ask_question(
    parent: QWidget, text: str, answers: Sequence[str], cancel: str = "Cancel"
) -> str | None:
    """Return the chosen one of `answers`, or None if cancelled. The first is the default."""
    box = _create_message_box(parent, text, QMessageBox.Icon.Question)
    buttons = [
        box.addButton(escape_mnemonics(answer), _Role.ActionRole if index else _Role.AcceptRole)
        for index, answer in enumerate(answers)
    ]
    box.setEscapeButton(box.addButton(cancel, _Role.RejectRole))
    box.setDefaultButton(buttons[0])
    box.exec()
    chosen = (
        label
        for label, button in zip(answers, buttons, strict=True)
        if button is box.clickedButton()
    )
    answer = next(chosen, None)
    box.deleteLater()
    return answer


def prompt_text(parent: QWidget, title: str, prompt: str, text: str) -> str | None:
    answer, accepted = QInputDialog.getText(parent, title, prompt, text=text)
    return answer.strip() if accepted else None


def prompt_open_paths(parent: QWidget, title: str, directory: Path, name_filter: str) -> list[Path]:
    names, _ = QFileDialog.getOpenFileNames(
        parent, title, str(directory), f"{name_filter};;All files (*)"
    )
    return [Path(name) for name in names]


def prompt_directory(parent: QWidget, title: str, directory: Path) -> Path | None:
    name = QFileDialog.getExistingDirectory(parent, title, str(directory))
    return Path(name) if name else None


def prompt_save_path(
    parent: QWidget, title: str, suggested: Path, format_name: str, extension: str
) -> Path | None:
    """Prompt for an output path and ensure that it has `extension`.

    Overwriting is always confirmed.
    """
    name, _ = QFileDialog.getSaveFileName(
        parent, title, str(suggested), f"{format_name} (*{extension})"
    )
    if not name or name.lower().endswith(extension):
        return Path(name) if name else None
    path, final_suffix = Path(name), Path(f"x{extension}").suffix
    path = path.with_name(
        (path.stem if path.suffix.lower() == final_suffix else path.name) + extension
    )
    # The file dialog confirmed overwriting only for the name without the extension.
    is_declined = path.exists() and not ask_question(
        parent, f"{path.name} already exists.", ["Replace"]
    )
    return None if is_declined else path
