"""Dock sizes that follow the window's size and the panels' content."""

from PySide6.QtCore import QObject, QPoint, Qt, QTimer
from PySide6.QtWidgets import QDockWidget, QScrollArea

from haibal_gui.ui.panels.window_context import WindowContext

_PALETTE_WIDTH_PX = 180
_MIN_CANVAS_WIDTH_PX = 830
_RIGHT_WIDTH_RANGE_PX = (350, 480)
# Fractions of the height of the dock area.
_DEFAULT_INSPECTOR_FRACTION, _MAX_INSPECTOR_FRACTION = 0.42, 0.75
_MAX_PROBLEMS_FRACTION, _MAX_BOTTOM_FRACTION = 0.3, 0.47


class DockSizer(QObject):
    """Resizes the docks of `window` so that the canvas keeps most of it."""

    def __init__(self, window: WindowContext) -> None:
        super().__init__(window)
        self._window = window

    def apply_default_sizes(self) -> None:
        window, (minimum, maximum) = self._window, _RIGHT_WIDTH_RANGE_PX
        palette, inspector, shapes = (
            window.docks[name] for name in ("palette_dock", "inspector_dock", "shapes_dock")
        )
        available_width = window.width() - _PALETTE_WIDTH_PX - _MIN_CANVAS_WIDTH_PX
        widths = [_PALETTE_WIDTH_PX, min(max(available_width, minimum), maximum)]
        window.resizeDocks([palette, inspector], widths, Qt.Orientation.Horizontal)
        inspector_height = int(window.height() * _DEFAULT_INSPECTOR_FRACTION)
        heights = [inspector_height, window.height() - inspector_height]
        window.resizeDocks([inspector, shapes], heights, Qt.Orientation.Vertical)

    def fit_opened_dock(self, name: str) -> None:
        """Fit the bottom area to its open panels, if dock `name` is in it."""
        docks = self._list_open_bottom_docks()
        if len(docks) == 1 and name == "problems_dock":
            self.fit_problems_dock()
        elif self._window.docks[name] in docks:
            height = max(dock.widget().sizeHint().height() for dock in docks if dock.widget())
            self._set_height(self._window.docks[name], height, _MAX_BOTTOM_FRACTION)

    def fit_problems_dock(self) -> None:
        """Fit the Problems dock to its rows, unless it shares the bottom area."""
        dock = self._window.docks["problems_dock"]
        if self._list_open_bottom_docks() == [dock]:
            self._set_height(dock, dock.widget().sizeHint().height(), _MAX_PROBLEMS_FRACTION)

    def fit_inspector_dock(self) -> None:
        """Enlarge the inspector to its page, once that page has been laid out."""
        QTimer.singleShot(0, self, self._enlarge_inspector)

    def _enlarge_inspector(self) -> None:
        window = self._window
        dock = window.docks["inspector_dock"]
        area, focus_widget = dock.widget(), window.focusWidget()
        # Rows of the shape panel must not move while the user selects them.
        if focus_widget and window.shape_panel.isAncestorOf(focus_widget):
            return
        if isinstance(area, QScrollArea) and (page := area.widget()):
            height = min(page.sizeHint().height(), self._scale_height(_MAX_INSPECTOR_FRACTION))
            shapes = window.docks["shapes_dock"]
            if (increase := height - dock.height()) > 0 and shapes.isVisible():
                heights = [height, shapes.height() - increase]
                window.resizeDocks([dock, shapes], heights, Qt.Orientation.Vertical)

    def _list_open_bottom_docks(self) -> list[QDockWidget]:
        return [
            dock
            for dock in self._window.docks.values()
            if not dock.isHidden()
            and self._window.dockWidgetArea(dock) == Qt.DockWidgetArea.BottomDockWidgetArea
        ]

    def _scale_height(self, fraction: float) -> int:
        window = self._window
        top = window.canvas.mapTo(window, QPoint()).y()
        return int((window.statusBar().y() - top) * fraction)

    def _set_height(self, dock: QDockWidget, height: int, max_fraction: float) -> None:
        height = min(height, self._scale_height(max_fraction))
        self._window.resizeDocks([dock], [height], Qt.Orientation.Vertical)
