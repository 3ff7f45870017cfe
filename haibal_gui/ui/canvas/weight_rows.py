"""Hit testing for the weight rows of a Define Weights node."""

from haibal_gui.layout.metrics import PORT_PITCH
from haibal_gui.layout.node_geometry import MAX_WEIGHT_ROWS
from haibal_gui.ui.documents.scene import Scene


def find_weight_at(scene: Scene, name: str, y: float) -> str | None:
    """Return the weight whose row on node `name` is at scene coordinate `y`, or None."""
    definition = scene.graph_analysis.definitions.by_node.get(name)
    weights = definition.validation.layout_weights[:MAX_WEIGHT_ROWS] if definition else ()
    first_row_y = scene.get_box(name)[1] + scene.geometries[name].summary_y + PORT_PITCH
    index = round((y - first_row_y) / PORT_PITCH)
    return weights[index].name if 0 <= index < len(weights) else None
