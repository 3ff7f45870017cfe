"""Draw a band behind each stage of a large flat graph."""

from itertools import combinations
from typing import NamedTuple

import numpy as np
from PySide6.QtCore import QRectF, Qt
from PySide6.QtGui import QPainter

from haibal_gui.layout.node_text import format_short_shape
from haibal_gui.ui.canvas.surface import Surface
from haibal_gui.ui.documents.geometry_table import Box
from haibal_gui.ui.documents.scene import Scene

STAGE_MARGIN = 28
CAPTION_PIXELS = 44  # The screen space that captions need above the first band.


class StageCaption(NamedTuple):
    """A stage's title and output shape, with its band in device pixels."""

    title: str
    shape: str
    box: Box


def compute_stage_boxes(scene: Scene) -> list[Box]:
    """Return the bounding box of each stage, or none if the stages are not laid out apart."""
    boxes = [scene.compute_bounds(stage.node_names) or (0, 0, 0, 0) for stage in scene.stages]
    has_overlap = any(
        a[0] < b[2] and b[0] < a[2] and a[1] < b[3] and b[1] < a[3]
        for a, b in combinations(boxes, 2)
    )
    return [] if has_overlap else boxes


def draw_stage_bands(surface: Surface) -> list[StageCaption]:
    """Draw the bands, and return their captions."""
    scene, painter, captions = surface.scene, surface.painter, []
    painter.setRenderHint(QPainter.RenderHint.Antialiasing)
    painter.setPen(Qt.PenStyle.NoPen)
    painter.setBrush(surface.theme.stage)
    for stage, box in zip(scene.stages, compute_stage_boxes(scene), strict=False):
        corners = np.reshape(box, (2, 2)) + np.array([[-STAGE_MARGIN], [STAGE_MARGIN]])
        pixels = surface.to_pixels(corners)
        left, top, right, bottom = np.clip(pixels, -16, surface.device_size + 16).ravel().tolist()
        if left < right and top < bottom:
            painter.drawRoundedRect(QRectF(left, top, right - left, bottom - top), 6, 6)
            outputs = scene.graph_analysis.results[stage.output_name].outputs
            shape = format_short_shape(outputs[0]) if outputs else ""
            left, top, right, bottom = pixels.ravel().tolist()
            captions.append(StageCaption(stage.title, shape, (left, top, right, bottom)))
    return captions
