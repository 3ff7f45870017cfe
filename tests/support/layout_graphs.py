"""Graphs for layout tests, and geometric checks of the results."""

import random

import numpy as np

from haibal_gui.layout.auto_layout import LayoutNode, Link, compute_layout
from haibal_gui.layout.wire_routing import WireEnds, get_output_lanes, route_wires

NODE_WIDTH = 192


def lay_out(heights, links, aspect=1.6):
    """Return the positions and lanes of nodes with the given `heights`, in columns 352 apart."""
    nodes = [LayoutNode(NODE_WIDTH, height, 152) for height in heights]
    return compute_layout(nodes, links, (900 * aspect, 900))[:2]


def create_links(*sources):
    """Return links from each node's list of sources, which fill its ports from the top."""
    return [
        Link(source, target, 48, 48 + 16 * port)
        for target, nodes in enumerate(sources)
        for port, source in enumerate(nodes)
    ]


def create_chain(count, skip=0):
    """Return a chain in which every `skip`th node also takes the one `skip` before it."""
    sources = [[n - 1] + [n - skip] * (skip > 0 and n % skip == 0) for n in range(1, count)]
    return create_links([], *sources)


def create_random_graph(seed, reach=12, pitch=16):
    """Return heights and links of a shuffled acyclic graph, often in several parts."""
    rng = random.Random(seed)
    count = rng.randint(2, 90)
    names = rng.sample(range(count), count)
    heights, links = [0] * count, []
    for node in range(count):
        inputs = rng.choice([0, 1, 1, 1, 1, 1, 1, 2, 2, 3]) if node else 0
        heights[names[node]] = rng.randint(100, 300)
        for port in range(inputs):
            source = max(0, node - rng.choice([1, 1, 2, rng.randint(1, reach)]))
            output = rng.choice([0, 0, 0, 0, 1])
            links.append(Link(names[source], names[node], 48 + pitch * output, 48 + pitch * port))
    return heights, links


def route_links(heights, links, positions, lanes=None):
    lanes = lanes or [()] * len(heights)
    boxes = np.hstack(get_node_boxes(heights, positions))
    sources, targets, source_ys, target_ys = np.array(links, int).reshape(-1, 4).T
    saved = [get_output_lanes(lanes[link.source], link.source_y) for link in links]
    return route_wires(
        WireEnds(boxes[sources].T, source_ys, np.ones(len(links))),
        WireEnds(boxes[targets].T, target_ys, np.ones(len(links))),
        np.reshape(saved, (-1, 5)).T,
        (target_ys - 48) // 16,
    )


def get_node_boxes(heights, positions):
    low = np.array(positions, dtype=float)
    return low, low + [(NODE_WIDTH, height) for height in heights]


def _get_segment_boxes(paths):
    a, b = paths[:, :-1].reshape(-1, 2), paths[:, 1:].reshape(-1, 2)
    return np.minimum(a, b), np.maximum(a, b)


def compute_intersections(first, second):
    """Return whether each pair of boxes intersects."""
    return ((first[0][:, None] < second[1]) & (second[0] < first[1][:, None])).all(axis=2)


def count_node_intersections(paths, heights, positions):
    return int(
        compute_intersections(_get_segment_boxes(paths), get_node_boxes(heights, positions)).sum()
    )


def _get_distinct_net_mask(links):
    outputs = np.repeat([(link.source, link.source_y) for link in links], 5, axis=0)
    return (outputs[:, None] != outputs).any(axis=2)


def count_crossings(paths, links):
    boxes = _get_segment_boxes(paths)
    return int((compute_intersections(boxes, boxes) & _get_distinct_net_mask(links)).sum()) // 2


def count_overlapping_segments(paths, links):
    """Count the pairs of horizontal, and of vertical, segments of two outputs that coincide."""
    low, high = _get_segment_boxes(paths)
    common = np.minimum(high[:, None], high) - np.maximum(low[:, None], low)
    touching = (common >= 0).all(axis=2) & _get_distinct_net_mask(links)
    return tuple(int((touching & (common[..., axis] > 0)).sum()) // 2 for axis in (0, 1))
