"""Menu commands for training and freezing. The Train panel itself is imported on first use."""

from __future__ import annotations

from typing import TYPE_CHECKING, cast

from haibal_gui.editing.freezing import set_trainable
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.panels.window_context import WindowContext

if TYPE_CHECKING:
    from haibal_gui.ui.panels.training.panel import TrainPanel

DOCK_NAME = "train_dock"


def create_train_panel(window: WindowContext) -> TrainPanel:
    from haibal_gui.ui.panels.training.panel import TrainPanel

    return TrainPanel(window)


def show_train_panel(window: WindowContext) -> TrainPanel:
    return cast("TrainPanel", window.show_dock(DOCK_NAME))


def set_selection_trainable(
    controller: DocumentController, is_trainable: bool, *, upstream: bool = False
) -> None:
    """Freeze or unfreeze the selected nodes, and with `upstream` their ancestors."""
    names = list(controller.selection)

    def report_count() -> None:
        total = controller.analysis.top.costs.get_total()
        controller.status_message.emit(
            f"{total.trainable:,} of {total.parameters:,} parameters are trainable."
        )

    controller.run_bulk_edit(
        "Unfreeze" if is_trainable else "Freeze",
        lambda transaction: set_trainable(transaction, names, is_trainable, upstream=upstream),
        len(controller.graph_analysis.graph.nodes) if upstream else len(names),
        report_count,
    )
