import haibal_gui as hg
from haibal_gui.api.diagram import unwrap_diagram
from tests.support.diagrams import make_diagram, make_input, make_node


def test_instance_taller_than_every_vacated_area_moves_below_the_obstacles():
    # A Dense node is 56 high. An instance with two input and two output ports is taller than 80.
    positions = {"x": [0, 0], "y": [0, 96], "a": [352, 0], "b": [704, 0]}
    positions |= {"below_a": [352, 80], "below_b": [704, 80]}
    nodes = [make_input("x", 4), make_input("y", 4)]
    nodes += [make_node(name, "Dense", "x", units=2) for name in ("a", "below_a", "below_b")]
    nodes.append(make_node("b", "Dense", "y", units=2))
    model = hg.Diagram.copy_of(
        make_diagram(*(n | {"position": positions[n["name"]]} for n in nodes))
    )
    instance = model.create_subnet("Block", ["a", "b"])
    assert unwrap_diagram(model).nodes[instance].position == (
        352,
        160,
    )  # Below 80 + 56, on the grid.
    assert all(each.position for _, each in unwrap_diagram(model).iter_all_nodes())
