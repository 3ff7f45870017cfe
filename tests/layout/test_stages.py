"""The division of a flat graph into stages."""

from haibal_gui.layout.stages import find_stages
from tests.support.diagrams import analyze_nodes, get_output_shape, make_input, make_node


def test_stages_without_spatial_sizes_follow_name_prefixes():
    names = ["x", *(f"layer_{block}_dense{index}" for block in range(4) for index in range(12))]
    nodes = [
        make_node(name, "Dense", names[index], units=4) for index, name in enumerate(names[1:])
    ]
    stages = find_stages(analyze_nodes(make_input("x", 4), *nodes).top)
    assert [stage.title for stage in stages] == ["layer_0", "layer_1", "layer_2", "layer_3"]


def test_stages_are_found_where_no_node_separates_the_blocks():
    """As in NASNet, each cell reads the two cells before it."""
    nodes, cells = [make_input("x", 32, 32, 4)], ["x", "x"]
    for stage in range(3):
        nodes += [make_node(f"p{stage}{i}", "MaxPooling2D", c) for i, c in enumerate(cells[-2:])]
        cells += [f"p{stage}0", f"p{stage}1"]
        for cell in range(40):
            nodes.append(make_node(f"c{stage}_{cell}", "Add", cells[-2:]))
            cells.append(nodes[-1]["name"])
    analysis = analyze_nodes(*nodes)
    shapes = [get_output_shape(analysis, stage.output_name) for stage in find_stages(analysis.top)]
    assert shapes == ["[batch, 16, 16, 4]", "[batch, 8, 8, 4]", "[batch, 4, 4, 4]"]
