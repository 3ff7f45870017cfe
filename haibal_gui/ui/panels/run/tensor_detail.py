"""The detail view of the tensor that is selected in the Run panel."""

from collections.abc import Callable, Mapping

import numpy as np
from PySide6.QtCore import Qt
from PySide6.QtWidgets import QStackedWidget, QWidget

from haibal_gui.core.sizes.traced import format_shape
from haibal_gui.core.tensors import AxisPartition
from haibal_gui.ui.panels.arrays.array_view import ArrayView
from haibal_gui.ui.panels.arrays.downsampling import Array
from haibal_gui.ui.panels.run.run_result import RunResult
from haibal_gui.ui.panels.run.settings import SCORES_OUTPUT, format_probe_ref
from haibal_gui.ui.panels.run.tensor_list import INPUTS, TensorRow
from haibal_gui.ui.widgets.controls import (
    MARGIN_PIXELS,
    create_button,
    create_column,
    create_label,
    create_row,
    escape_tooltip,
    set_style_property,
)

_MAX_TITLE_LENGTH = 24
_MAX_SIGNAL_CHANNEL_COUNT, _MIN_SIGNAL_LENGTH = 8, 24
_RUN_HINT = (
    "Press Run to compute the outputs.\nRight-click any wire and choose Probe to see its tensor."
)
_INPUT_HINT = "Run on random values, or on a file: an array, a table or an image."


class TensorDetail(QWidget):
    """Shows one tensor's values, comparison message and action buttons."""

    def __init__(self, commands: Mapping[str, Callable[[], object]]) -> None:
        super().__init__()
        self.buttons = {text: create_button(text, run, "fix") for text, run in commands.items()}
        self.title, self.message = create_label(role="heading"), create_label(wrap=True)
        self.title.setMinimumWidth(1)
        self.view, self._hint_label = ArrayView(), create_label(role="muted", wrap=True)
        self._hint_label.setAlignment(Qt.AlignmentFlag.AlignCenter)
        self._pages = QStackedWidget()
        self._pages.addWidget(self._hint_label)
        self._pages.addWidget(self.view)
        self._shown_array: object = None
        self._shown_shape: tuple[int, ...] | None = None
        header = create_row(
            self.title, self.view.detach_readout_label(), *self.buttons.values(), spacing=8
        )
        header.setStretch(1, 1)
        header.insertStretch(1)
        layout = create_column(header, self.message, self._pages, spacing=2)
        layout.setContentsMargins(MARGIN_PIXELS, 6, MARGIN_PIXELS, 4)
        layout.setStretch(2, 1)
        self.setLayout(layout)

    def show_row(
        self, line: TensorRow | None, run_result: RunResult | None, visible_buttons: list[str]
    ) -> None:
        for text, action_button in self.buttons.items():
            action_button.setVisible(text in visible_buttons)
        probe_ref, array = (line.probe_ref, line.array) if line else (None, None)
        title = format_probe_ref(probe_ref) if probe_ref else ""
        self.title.setText(
            title if len(title) <= _MAX_TITLE_LENGTH else f"…{title[-_MAX_TITLE_LENGTH:]}"
        )
        self.message.setText(line.message if line else "")
        self.message.setVisible(bool(self.message.text()))
        set_style_property(self.message, "role", line and line.colour)
        self._pages.setCurrentWidget(self._hint_label if array is None else self.view)
        self.view.readout_label.setVisible(array is not None)
        self._hint_label.setText(_INPUT_HINT if line and line.group == INPUTS else _RUN_HINT)
        if probe_ref is None or array is None or run_result is None:
            return
        names = run_result.get_axis_names(probe_ref, array.ndim)
        order, parts = _arrange_axes(names, probe_ref[1] == SCORES_OUTPUT)
        self.title.setToolTip(
            escape_tooltip(f"{format_probe_ref(probe_ref)}  {format_shape(array.shape)}")
        )
        if array is not self._shown_array:
            self._shown_array, self.view.is_transposed = array, order != sorted(order)
            self.view.show_array(np.transpose(array, order), [names[axis] for axis in order], parts)
            if array.shape != self._shown_shape:
                self._shown_shape = array.shape
                self.view.prefer_lines(_is_signal(array))


def _is_signal(array: Array) -> bool:
    """Return whether `array` is [batch, steps, channels], with many steps and few channels."""
    if array.ndim != 3 or array.dtype.kind != "f":
        return False
    return bool(
        array.shape[2] <= _MAX_SIGNAL_CHANNEL_COUNT and array.shape[1] >= _MIN_SIGNAL_LENGTH
    )


def _arrange_axes(
    names: list[str], is_attention_scores: bool
) -> tuple[list[int], AxisPartition | None]:
    """Return the axis order and parts that give one heat map per head or per channel."""
    order = list(range(len(names)))
    if is_attention_scores and len(names) == 4:
        return [0, 2, 1, 3], AxisPartition(2, "head")
    if names[-3:-1] == ["height", "width"]:
        order.insert(1, order.pop())
    return order, None
