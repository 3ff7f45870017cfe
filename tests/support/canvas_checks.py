"""Geometric checks of a scene, and a large model to draw."""

import numpy as np

from haibal_gui.ui.documents.scene import FRAME, SHAPE
from tests.support.diagrams import make_input, make_node
from tests.support.layout_graphs import compute_intersections


def assert_no_overlaps(scene):
    """Assert that no node overlaps another, and that no wire passes under a node."""
    names = [name for name, row in scene.rows.items() if scene.nodes.data[row, SHAPE] != FRAME]
    boxes = scene.nodes.data[scene.get_node_rows(names), :4]
    interiors = boxes[:, :2] + 1, boxes[:, 2:] - 1
    overlaps = np.argwhere(np.triu(compute_intersections(interiors, interiors), 1))
    assert not [(names[first], names[second]) for first, second in overlaps]
    for row, target in scene.wire_targets.items():
        corners = scene.get_wire_corners([row])[0]
        segments = np.minimum(corners[:-1], corners[1:]), np.maximum(corners[:-1], corners[1:])
        crossed = np.flatnonzero(compute_intersections(segments, interiors).any(axis=0))
        assert not [(target, names[index]) for index in crossed]


def build_residual_nodes():
    """Return a flat residual network with four stages, named as in Keras's ResNet50."""
    nodes = [make_input("image", 112, 112, 3)]

    def add_node(name, type_name, sources=None, **params):
        nodes.append(make_node(name, type_name, sources or nodes[-1]["name"], **params))
        return name

    for stage, filters in enumerate((64, 128, 256, 512), 2):
        options = {"filters": filters, "kernel_size": 3, "padding": "same"}
        shortcut = add_node(f"conv{stage}_down", "Conv2D", strides=2, **options)
        for prefix in (f"conv{stage}_block{block}" for block in range(6)):
            add_node(f"{prefix}_conv", "Conv2D", **options)
            branch = add_node(f"{prefix}_bn", "BatchNormalization")
            add_node(f"{prefix}_add", "Add", [shortcut, branch])
            shortcut = add_node(f"{prefix}_out", "ReLU")
    return nodes
