"""Fields for the symbolic sizes and the seed of random inputs."""

from functools import partial

from PySide6.QtCore import QRegularExpression, Qt, Signal
from PySide6.QtGui import QRegularExpressionValidator
from PySide6.QtWidgets import QLineEdit, QScrollArea

from haibal_gui.core.sizes.algebra import list_symbols
from haibal_gui.core.sizes.parsing import collect_identifiers
from haibal_gui.core.sizes.traced import untrace_size
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.panels.run.run_result import RunResult, get_effective_settings
from haibal_gui.ui.panels.run.settings import get_run_options
from haibal_gui.ui.widgets.controls import clear_layout, create_container, create_label, create_row

_MAX_SYMBOL_FIELDS = 24


class RandomInputFields(QScrollArea):
    """A row with one field per free symbolic size, and one for the seed."""

    edited = Signal()
    return_pressed = Signal()

    def __init__(self, controller: DocumentController) -> None:
        super().__init__(widgetResizable=True)
        self._controller, self._row_layout = controller, create_row()
        self._row_layout.setContentsMargins(6, 0, 0, 0)
        self._fields: dict[str | None, QLineEdit] = {}  # The key None is the seed.
        self.setWidget(create_container(self._row_layout))
        self.setVerticalScrollBarPolicy(Qt.ScrollBarPolicy.ScrollBarAlwaysOff)
        self.setFocusPolicy(Qt.FocusPolicy.NoFocus)
        self.setFixedHeight(self.fontMetrics().height() + 22)

    def refresh(self, run_result: RunResult | None) -> None:
        """Show a field for each size that no input file determines."""
        top, settings = self._controller.analysis.top, get_effective_settings(self._controller)
        free_symbols: set[str] = set()
        bound_symbols: set[str] = set()
        inputs = top.graph.find_by_type("Input")
        provided_inputs = set(settings.input_files)
        if run_result and settings.expected_file:
            provided_inputs |= (
                run_result.run.inputs.keys()
                - run_result.random_inputs
                - run_result.request.settings.input_files.keys()
            )
        size_overrides = self._controller.analysis.size_overrides.keys()
        # Equal Inputs share a result.
        for result, is_provided in {
            (top.results[node.name], node.name in provided_inputs) for node in inputs
        }:
            sizes = (untrace_size(size) for tensor in result.outputs for size in tensor.shape)
            overridden_symbols = (
                collect_identifiers(result.config.raw_params) & size_overrides
                if size_overrides
                else ()
            )
            (bound_symbols if is_provided else free_symbols).update(
                list_symbols(sizes), overridden_symbols
            )
        names = sorted(free_symbols - bound_symbols, key=lambda name: (name != "batch", name))[
            :_MAX_SYMBOL_FIELDS
        ]
        field_names = (
            [*names, None] if any(node.name not in provided_inputs for node in inputs) else []
        )
        if field_names != list(self._fields):
            clear_layout(self._row_layout)
            self._fields = {name: self._add_field(name) for name in field_names}
            self._row_layout.addStretch()
        for name, field in self._fields.items():
            value = settings.seed if name is None else settings.sizes.get(name)
            if (field.text() or "0") != str(value or 0) or not field.hasFocus():
                field.setText("" if value is None else str(value))
            last_size = run_result.run.sizes.get(name or "") if run_result else None
            field.setPlaceholderText(str(last_size or "auto") if name else "0")

    def _add_field(self, name: str | None) -> QLineEdit:
        field, title = QLineEdit(), "Seed" if name is None else name[:16]
        field.setObjectName("run_seed" if name is None else f"run_size_{name}")
        field.setAccessibleName(title)
        field.setToolTip("The seed of random inputs" if name is None else "For random inputs")
        field.setFixedWidth(44)
        digits = QRegularExpression(r"0|[1-9][0-9]{0,8}" if name is None else r"[1-9][0-9]{0,8}|")
        field.setValidator(QRegularExpressionValidator(digits, field))
        field.textEdited.connect(partial(self._store_value, name))
        field.returnPressed.connect(self.return_pressed)
        self._row_layout.addWidget(create_label(title, "muted"))
        self._row_layout.addWidget(field)
        return field

    def _store_value(self, name: str | None, text: str) -> None:
        if text and not self._fields[name].hasAcceptableInput():
            return
        settings = get_run_options(self._controller.document)
        if name is None:
            settings.seed = int(text or 0)
        else:
            settings.sizes[name] = int(text) if text else None
        self.edited.emit()
