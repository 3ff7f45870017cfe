"""The painted bounds of a scene, including labels, messages and arrows."""

from collections.abc import Collection

import numpy as np

from haibal_gui.analysis.graph_analysis import GraphAnalysis
from haibal_gui.core.node_paths import NodePath
from haibal_gui.editing.placement import compute_bounding_box
from haibal_gui.ui.canvas.labels import MAX_MESSAGE_LENGTH
from haibal_gui.ui.canvas.render_data import get_display_data
from haibal_gui.ui.canvas.stage_painting import CAPTION_PIXELS, STAGE_MARGIN
from haibal_gui.ui.canvas.text import measure_text_width
from haibal_gui.ui.canvas.wire_painting import LINK_ARROW_HEIGHT
from haibal_gui.ui.documents.geometry_table import Box
from haibal_gui.ui.documents.scene import LINK, Scene

_MAX_OVERHANG = 176
_LABEL_HEIGHT = 24
_MAX_MEASURED_NODES = 200


def compute_painted_bounds(
    scene: Scene, root: GraphAnalysis, subnet_path: NodePath = (), names: Collection[str] = ()
) -> Box:
    """Return the painted bounding box of the nodes `names`, or of all nodes."""
    bounds = left, top, right, bottom = scene.compute_bounds(names) or (0, 0, 1, 1)
    data = scene.nodes.data
    rows = scene.get_node_rows(names) if names else np.flatnonzero(~np.isnan(data[:, 0]))
    boxes = [bounds]
    if scene.stages and not names:
        margin = STAGE_MARGIN
        boxes.append(
            (left - margin, top - margin - CAPTION_PIXELS, right + margin, bottom + margin)
        )
    # Only nodes near an edge can extend the bounds.
    rows = rows[(np.abs(data[rows, :4] - bounds) < _MAX_OVERHANG).any(axis=1)]
    if len(rows) > _MAX_MEASURED_NODES:
        boxes.append((left, top - LINK_ARROW_HEIGHT, right + _MAX_OVERHANG, bottom + _LABEL_HEIGHT))
        return compute_bounding_box(boxes)
    has_arrow = scene.build_row_mask(rows, data[data[:, LINK] >= 0, LINK]) | (data[rows, LINK] >= 0)
    for row, arrow in zip(rows.tolist(), (has_arrow * LINK_ARROW_HEIGHT).tolist(), strict=True):
        left, top, right, bottom = scene.get_box(scene.names[row])
        display_data = get_display_data(scene, scene.names[row], root, subnet_path)
        label_width = max([measure_text_width(t[:60]) + 12 for t in display_data.labels], default=0)
        message = display_data.message * (len(display_data.message) <= MAX_MESSAGE_LENGTH)
        message_width = measure_text_width(message) + 12 if message else 0
        if scene.is_vertical:
            middle = (left + right) / 2
            boxes.append((bounds[0] - arrow if arrow else left, top, right + message_width, bottom))
            bottom += _LABEL_HEIGHT * bool(label_width)
            boxes.append((middle - label_width, top, middle + label_width, bottom))
        else:
            boxes.append((left, top - arrow, right + label_width, bottom))
            boxes.append((left, top, left + message_width, bottom + _LABEL_HEIGHT * bool(message)))
    return compute_bounding_box(boxes)
