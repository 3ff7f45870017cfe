import itertools

import numpy as np
import pytest

from haibal_gui.layout.auto_layout import Link
from haibal_gui.layout.detours import find_blocked_wires, find_detour
from haibal_gui.layout.wire_routing import NO_LANES, get_output_lanes
from tests.support.layout_graphs import (
    count_node_intersections,
    create_links,
    get_node_boxes,
    route_links,
)

HEIGHTS = [96, 128]
SAVED_LANES = [(-48, -64, 112, 20, 28, 352), ()]


def get_corners(target, lanes=None, target_y=48):
    """Return the distinct points of the wire from a node at the origin to one at `target`."""
    path = route_links(HEIGHTS, [Link(0, 1, 48, target_y)], [(0, 0), target], lanes)[0]
    return [point for point, _ in itertools.groupby(map(tuple, path.tolist()))]


def test_no_wires():
    assert route_links(HEIGHTS, [], [(0, 0), (352, 0)]).shape == (0, 6, 2)


def test_forward_wire_turns_after_its_label():
    assert get_corners((352, 160)) == [(192, 48), (340, 48), (340, 208), (352, 208)]


def test_backward_wire_runs_between_the_nodes():
    assert {y for _, y in get_corners((0, 160))} == {48, 128, 208}


def test_saved_lanes_are_followed():
    forward = [(192, 48), (332, 48), (332, -16), (676, -16), (676, 48), (704, 48)]
    to_next_row = [(192, 48), (332, 48), (332, 160), (-28, 160), (-28, 272), (0, 272)]
    assert get_corners((704, 0), SAVED_LANES) == forward
    assert get_corners((0, 224), SAVED_LANES) == to_next_row


def test_saved_lanes_are_ignored_after_target_moves():
    assert {y for _, y in get_corners((352, 0), SAVED_LANES)} == {48}
    assert {y for _, y in get_corners((0, -192), SAVED_LANES)} == {48, -32, -144}


@pytest.mark.parametrize("lanes", [None, SAVED_LANES])
@pytest.mark.parametrize("target_y", [48, 64, 112])
def test_wire_is_orthogonal_and_avoids_endpoint_nodes(lanes, target_y):
    links = [Link(0, 1, 48, target_y)]
    for x, y in itertools.product(range(-612, 700, 103), range(-400, 400, 32)):
        if abs(x) < 212 and -148 < y < 116:
            continue  # The nodes overlap or nearly touch.
        positions = [(0, 0), (x, y)]
        paths = route_links(HEIGHTS, links, positions, lanes)
        assert paths[0, [0, -1]].tolist() == [[192, 48], [x, y + target_y]]
        assert (np.diff(paths, axis=1) == 0).any(axis=2).all()
        assert count_node_intersections(paths, HEIGHTS, positions) == 0, (x, y)


@pytest.mark.parametrize("gap", [20, 160, 900, -400])
def test_wires_to_different_ports_use_distinct_channels(gap):
    turns = [
        (port, get_corners((192 + gap, y), target_y=48 + 16 * port)[-2][0])
        for port in range(5)
        for y in (-400, 400)
    ]
    assert len({x for _, x in turns}) == len(turns)


@pytest.mark.parametrize("pitch", [240, 352])
def test_unrouted_skip_connection_avoids_intermediate_node(pitch):
    heights, positions = [64, 200, 80], [(0, 0), (pitch, 0), (2 * pitch, 0)]
    paths = route_links(heights, create_links([], [0], [1, 0]), positions)
    boxes = np.hstack(get_node_boxes(heights, positions))
    assert find_blocked_wires(paths, boxes).tolist() == [False, False, True]
    paths[2] = find_detour(paths[2], (1, 1), boxes)
    assert count_node_intersections(paths, heights, positions) == 0


def test_saved_lanes_are_selected_by_output():
    lanes = (-48, -64, 0, 20, 20, 200, -64, 80, 0, 12, 28, 200)
    assert get_output_lanes(lanes, 48) == (-64, 0, 20, 20, 200)
    assert get_output_lanes(lanes, 64.0) == (80, 0, 12, 28, 200)
    assert get_output_lanes(lanes, 80) == NO_LANES


@pytest.mark.parametrize(
    "lanes",
    [(), (-48,), (48, 1, 2, 3, 4), (-48, 10**400, 0, 0, 0, 0), (-48, 0, 0, -24, 0, 0), (7,) * 99],
)
def test_malformed_lanes_are_ignored(lanes):
    assert get_output_lanes(lanes, 48) == NO_LANES
