"""The benchmark graph: convolution, normalization, activation and a residual sum, repeated."""

import json
import math
import tempfile
from pathlib import Path

GRID_SPACING = (352, 144)
_LAYERS = (
    ("Add", {}),
    ("Conv2D", {"filters": 64, "kernel_size": 3, "padding": "same"}),
    ("BatchNormalization", {}),
    ("ReLU", {}),
)


def get_column_count(node_count, spacing):
    """Return the number of nodes per row that gives the grid the aspect ratio of a window."""
    return math.ceil(math.sqrt(node_count * 1.6 * spacing[1] / spacing[0]))


def get_position(index, node_count, spacing):
    row, column = divmod(index, get_column_count(node_count, spacing))
    return [column * spacing[0], row * spacing[1]]


def get_predecessors(index):
    return [index - 1] if index % 4 else [index - 1, index - 4] if index else []


def get_middle_convolution(node_count):
    return f"n{node_count // 8 * 4 + 1}"


def create_diagram_data(node_count):
    nodes = []
    for index in range(node_count):
        layer_type, params = _LAYERS[index % 4]
        sources = [f"n{source}" for source in get_predecessors(index)]
        if not sources:
            layer_type, params, inputs = "Input", {"shape": ["batch", 56, 56, 64]}, {}
        else:
            inputs = {"inputs": sources} if len(sources) > 1 else {"input": sources[0]}
        node = {"name": f"n{index}", "type": layer_type, "params": params, "inputs": inputs}
        nodes.append(node | {"position": get_position(index, node_count, GRID_SPACING)})
    return {"format": "haibal-diagram", "version": 1, "nodes": nodes}


def write_diagram(node_count):
    path = Path(tempfile.mkdtemp()) / "residual.haibal.json"
    path.write_text(json.dumps(create_diagram_data(node_count)), encoding="utf-8")
    return path
