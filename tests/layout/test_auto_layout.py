import random

import numpy as np
import pytest

from haibal_gui.layout.auto_layout import Link
from tests.support.layout_graphs import (
    compute_intersections,
    count_crossings,
    count_node_intersections,
    count_overlapping_segments,
    create_chain,
    create_links,
    create_random_graph,
    get_node_boxes,
    lay_out,
    route_links,
)


def count_overlaps(heights, positions):
    boxes = get_node_boxes(heights, positions)
    return int(compute_intersections(boxes, boxes).sum()) - len(heights)


def compute_aspect_ratio(heights, positions):
    low, high = get_node_boxes(heights, positions)
    width, height = high.max(axis=0) - low.min(axis=0)
    return width / height


def test_empty_graph_has_empty_layout():
    assert lay_out([], []) == ([], [])


def test_short_chain_is_one_row_without_lanes():
    positions, lanes = lay_out([64, 300, 96, 80], create_chain(4))
    assert positions == [(352 * n, 0) for n in range(4)]
    assert lanes == [()] * 4


def test_chain_stays_straight_through_a_second_port():
    assert lay_out([64, 96], [Link(0, 1, 48, 64)])[0] == [(0, 16), (352, 0)]


def test_secondary_source_precedes_consumer_outside_main_chain():
    positions, _ = lay_out([64, 64, 64, 64, 80], create_links([], [], [1], [2], [3, 0]))
    assert positions == [(704, 96), (0, 0), (352, 0), (704, 0), (1064, 0)]


@pytest.mark.parametrize(("inputs", "side"), [([0, 2], -1), ([2, 0], 1)])
def test_skip_lane_is_on_same_side_as_target_port(inputs, side):
    heights, links = [96] * 4, create_links([], [0], [1], inputs)
    paths = route_links(heights, links, *lay_out(heights, links))
    skip = paths[2 + inputs.index(0)]
    assert np.sign(skip[2, 1] - skip[0, 1]) == side
    assert count_crossings(paths, links) == 0


def test_branches_are_ordered_by_target_port():
    heights = [128] * 8
    links = create_links([], [0], [0], [0], [0], [0], [5], [3, 1, 6, 4, 2])
    positions, lanes = lay_out(heights, links)
    assert sorted([1, 2, 3, 4, 5], key=lambda node: positions[node][1]) == [3, 1, 5, 4, 2]
    assert count_crossings(route_links(heights, links, positions, lanes), links) == 0


def test_each_output_of_a_node_has_its_own_lane():
    heights = [112] * 3
    links = [*create_chain(3), Link(0, 2, 64, 64), Link(0, 2, 80, 80)]
    paths = route_links(heights, links, *lay_out(heights, links))
    assert count_overlapping_segments(paths, links) == (0, 0)


def test_wrapped_wires_do_not_overlap():
    heights = [80] * 25
    links = create_links([], [], *[[node] for node in range(22)], [22, 23])
    positions, lanes = lay_out(heights, links)
    assert max(x for x, _ in positions) < 352 * 12
    assert count_overlapping_segments(route_links(heights, links, positions, lanes), links) == (
        0,
        0,
    )


@pytest.mark.parametrize("aspect", [0.7, 1.6, 4])
@pytest.mark.parametrize("links", [create_chain(400), create_chain(400, skip=4), []], ids=len)
def test_layout_approximates_aspect_ratio(links, aspect):
    heights = [96] * 400
    assert 0.7 < compute_aspect_ratio(heights, lay_out(heights, links, aspect)[0]) / aspect < 1.4


def test_rows_are_cut_between_residual_blocks():
    heights, links = [96] * 121, create_chain(121, skip=4)
    positions, lanes = lay_out(heights, links)
    row_starts = [node for node in range(1, 121) if positions[node][0] == 0]
    assert {node % 4 for node in row_starts} == {1}
    assert count_overlapping_segments(route_links(heights, links, positions, lanes), links) == (
        0,
        0,
    )


def test_very_long_chain_does_not_recurse():
    links = [link._replace(source=link.target, target=link.source) for link in create_chain(5000)]
    assert len(set(lay_out([64] * 5000, links)[0])) == 5000


@pytest.mark.parametrize("seed", range(60))
def test_random_graph_layouts_have_no_overlaps(seed):
    heights, links = create_random_graph(
        seed, reach=[4, 12, 60][seed % 3], pitch=[16, 20][seed % 2]
    )
    positions, lanes = lay_out(heights, links)
    paths = route_links(heights, links, positions, lanes)
    assert (positions, lanes) == lay_out(heights, links)
    assert not (np.array(positions) % (8, [16, 4][seed % 2])).any()
    assert 0 <= min(y for _, y in positions) < 160
    assert count_overlaps(heights, positions) == 0
    assert count_node_intersections(paths, heights, positions) == 0
    assert count_overlapping_segments(paths, links)[1] == 0


@pytest.mark.parametrize("seed", range(20))
def test_layout_handles_cycles_and_self_loops(seed):
    rng = random.Random(seed)
    heights = [96] * 20
    links = create_links(*[rng.choices(range(20), k=rng.randint(0, 3)) for _ in heights])
    positions, lanes = lay_out(heights, links)
    assert count_overlaps(heights, positions) == 0
    assert np.isfinite(route_links(heights, links, positions, lanes)).all()
