"""A dialog for choosing among ambiguous candidates."""

from collections.abc import Callable, Sequence

from PySide6.QtCore import QSortFilterProxyModel, QStringListModel, Qt
from PySide6.QtWidgets import QDialog, QListView, QWidget

from haibal_gui.ui.widgets.controls import (
    MARGIN_PIXELS,
    create_button,
    create_column,
    create_label,
    create_row,
    create_search_field,
)

_FILTER_MIN_OPTIONS = 9


class CandidateDialog(QDialog):
    """Lists `option_list` with none preselected, and passes the selected index to `on_selected`."""

    def __init__(
        self,
        parent: QWidget,
        question: str,
        option_list: Sequence[str],
        on_selected: Callable[[int], object],
    ) -> None:
        super().__init__(parent.window())
        self.setWindowTitle("haibal-gui")
        self.setAttribute(Qt.WidgetAttribute.WA_DeleteOnClose)
        self._on_selected, self.option_list = on_selected, QListView()
        self._proxy_model = proxy_model = QSortFilterProxyModel(self)
        proxy_model.setSourceModel(QStringListModel(list(option_list), self))
        proxy_model.setFilterCaseSensitivity(Qt.CaseSensitivity.CaseInsensitive)
        self.option_list.setModel(proxy_model)
        self.option_list.setAccessibleName("Candidates")
        self.option_list.setUniformItemSizes(True)
        self.option_list.setStyleSheet("QListView::item { padding: 4px }")
        self.option_list.setEditTriggers(QListView.EditTrigger.NoEditTriggers)
        self.option_list.doubleClicked.connect(self._accept_selection)
        search = create_search_field("Filter")
        search.textChanged.connect(proxy_model.setFilterFixedString)
        self.ok_button = create_button("Select", self._accept_selection)
        self.ok_button.setDefault(True)
        self.ok_button.setEnabled(False)
        selection = self.option_list.selectionModel()
        selection.selectionChanged.connect(
            lambda: self.ok_button.setEnabled(selection.hasSelection())
        )
        buttons = create_row(None, create_button("Cancel", self.reject), self.ok_button)
        question_label = create_label(question, wrap=True)
        self.setLayout(
            create_column(
                question_label, search, self.option_list, buttons, margin=MARGIN_PIXELS, spacing=8
            )
        )
        search.setVisible(len(option_list) >= _FILTER_MIN_OPTIONS)
        self.resize(540, 240 if len(option_list) < _FILTER_MIN_OPTIONS else 400)

    def _accept_selection(self) -> None:
        for index in self.option_list.selectionModel().selectedIndexes():
            option_index = self._proxy_model.mapToSource(index).row()
            self.accept()
            self._on_selected(option_index)
