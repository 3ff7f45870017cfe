"""Wires avoid nodes at arbitrary positions, with bounded work for each frame."""

import random
from itertools import pairwise

import numpy as np
import pytest

from haibal_gui.layout.route_search import search_route
from haibal_gui.model.nodes import replace
from haibal_gui.ui.canvas.view_transform import ViewTransform
from haibal_gui.ui.documents.scene import PortHit, Scene
from tests.support.diagrams import analyze_nodes, make_input, make_node
from tests.support.ui_monkey import assert_views_consistent

NODE_COUNT = 40


def build_scattered_nodes(seed, min_gap, **metadata):
    """Return a random tree whose nodes have random positions, at least `min_gap` apart."""
    rng, nodes, boxes = random.Random(seed), [make_input("n0", 4)], []
    for index in range(1, NODE_COUNT):
        type_name, params = rng.choice([("Dense", {"units": 4}), ("ReLU", {})])
        nodes.append(make_node(f"n{index}", type_name, f"n{rng.randrange(index)}", **params))
    geometries = Scene(analyze_nodes(*nodes, **metadata).top).geometries
    for node in nodes:
        width, height = (size + min_gap for size in geometries[node["name"]][:2])
        while "position" not in node:
            x, y = rng.randrange(850), rng.randrange(600)
            if not any(has_intersection((x, y), (x + width, y + height), box) for box in boxes):
                boxes.append((x, y, x + width, y + height))
                node["position"] = [x, y]
    return nodes


def has_intersection(start, end, box):
    return all(
        min(start[axis], end[axis]) < box[axis + 2] and max(start[axis], end[axis]) > box[axis]
        for axis in (0, 1)
    )


def list_crossings(scene):
    """Return a (target, node) pair for each wire segment that is over 1 unit inside a node."""
    interiors = {name: np.add(scene.get_box(name), (1, 1, -1, -1)).tolist() for name in scene.rows}
    return [
        (target, name)
        for row, target in scene.wire_targets.items()
        for start, end in pairwise(scene.get_wire_corners([row])[0].tolist())
        for name, box in interiors.items()
        if has_intersection(start, end, box)
    ]


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("min_gap", [4, 16])
@pytest.mark.parametrize("metadata", [{}, {"direction": "down"}])
def test_wires_join_their_ports_and_avoid_scattered_nodes(seed, min_gap, metadata):
    top = analyze_nodes(*build_scattered_nodes(seed, min_gap, **metadata), **metadata).top
    scene = Scene(top)
    assert not list_crossings(scene)
    paths = scene.get_wire_corners(list(scene.wire_targets))
    assert paths.shape[1] > 6
    # The painter requires segments that alternate between the flow axis and the other axis.
    steps, axis = np.diff(paths, axis=1), int(scene.is_vertical)
    assert not steps[:, ::2, 1 - axis].any()
    assert not steps[:, 1::2, axis].any()
    # No wire reverses along itself, which would be drawn as a dead end.
    assert not (steps[:, :-2] * steps[:, 2:] < 0).any(axis=2)[~steps[:, 1:-1].any(axis=2)].any()
    for path, (target, port, _) in zip(paths, scene.wire_targets.values(), strict=True):
        source = top.graph.nodes[target].get_wire(port).node
        ports = (
            PortHit(source, scene.geometries[source].outputs[0], True),
            PortHit(target, scene.geometries[target].inputs[0], False),
        )
        np.testing.assert_allclose(path[[0, -1]], list(map(scene.get_port_position, ports)))


@pytest.mark.parametrize("sign", [1, -1])
def test_route_leaves_an_enclosure_only_if_it_has_an_opening(sign):
    boxes = np.array(
        [[-99, -90, 90, -60], [-99, 60, 90, 90], [60, -60, 90, 60], [-99, -60, -70, 60]]
    )
    boxes = boxes if sign > 0 else boxes[:, [2, 1, 0, 3]] * (-1, 1, -1, 1)
    ports = np.array([[0.0, 0], [sign * 300, 0]])
    assert search_route(ports, (sign, sign), boxes) is None
    route = search_route(ports, (sign, sign), boxes[:3])
    assert route[[0, -1]].tolist() == ports.tolist()
    assert not any(has_intersection(*ends, box) for ends in pairwise(route) for box in boxes[:3])


def test_searched_routes_are_updated_after_move_and_undo(driver):
    driver.load_nodes(*build_scattered_nodes(0, 16))
    with driver.controller.record_edit("Move") as transaction:
        transaction.put_node(replace(transaction.get_node("n1"), position=(1300, 300)))
    assert not list_crossings(driver.canvas.scene)
    assert_views_consistent(driver.window)
    driver.controller.undo()
    assert_views_consistent(driver.window)


def test_large_scene_defers_searches_and_completes_them_over_several_frames(driver):
    distant_nodes = [
        make_input(f"x{index}", 4) | {"position": [9000, 100 * index]} for index in range(200)
    ]
    nodes = [*build_scattered_nodes(0, 16), *distant_nodes]
    scene = Scene(analyze_nodes(*nodes).top)
    assert not scene.complete_detours(scene.compute_bounds(), max_search_count=2)
    assert list_crossings(scene)
    driver.load_nodes(*nodes)
    driver.canvas.set_view(ViewTransform(-50, -50, 0.4))
    driver.wait_until(lambda: not list_crossings(driver.canvas.scene))
