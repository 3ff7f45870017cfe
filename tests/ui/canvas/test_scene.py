"""Incremental scene updates reroute only the affected wires."""

import random

import pytest

from haibal_gui.editing import node_edits, wiring
from haibal_gui.model import naming
from haibal_gui.model.nodes import InputRef, Wire, replace
from haibal_gui.ui.documents.scene import Scene
from tests.support.diagrams import make_input, make_node
from tests.support.ui_monkey import assert_views_consistent


def load_fan(driver, width):
    fan = [make_node(f"n{index}", "Dense", "x", units=2) for index in range(width)]
    driver.load_nodes(
        make_input("x", 4), *fan, make_node("all", "Concatenate", [each["name"] for each in fan])
    )


def test_renaming_merge_input_reroutes_two_wires(driver, monkeypatch):
    load_fan(driver, 60)
    routed, reroute = set(), Scene.route_wires

    def record_reroute(scene, rows):
        routed.update(scene.wire_targets[row] for row in rows.tolist())
        reroute(scene, rows)

    monkeypatch.setattr(Scene, "route_wires", record_reroute)
    driver.controller.rename_node("n7", "seventh")
    assert routed == {("seventh", "input", 0), ("all", "inputs", 7)}
    assert_views_consistent(driver.window)


def apply_random_edit(rng, transaction):
    name = rng.choice([name for name in transaction.nodes if name not in ("x", "all")])
    merge = transaction.nodes["all"]
    input_ref = InputRef("all", "inputs", rng.randint(0, len(merge.list_wires())))
    loose = Wire(rng.choice([name, "all", "missing"]), rng.choice([None, None, "other"]))
    type_name = rng.choice(["Concatenate", "Add", "Subtract", "Split", "Dense"])
    position = rng.randint(-500, 900), rng.randint(0, 900)
    rng.choice(
        [
            lambda: naming.rename_node(transaction, name, name + "x"),
            lambda: transaction.put_node(wiring.replace_input_wire(merge, input_ref, loose)),
            lambda: transaction.put_node(
                wiring.replace_input_wire(transaction.nodes[name], InputRef(name, "input"), loose)
            ),
            lambda: wiring.disconnect_inputs(transaction, [input_ref]),
            lambda: wiring.splice_node(
                transaction, node_edits.add_node(transaction, "ReLU", {}, position), [input_ref]
            ),
            lambda: wiring.delete_nodes(transaction, [name], rejoin=rng.random() < 0.5),
            lambda: transaction.put_node(
                replace(transaction.nodes[rng.choice([name, "all"])], type=type_name)
            ),
            lambda: node_edits.move_nodes(transaction, [rng.choice([name, "all"])], *position),
        ]
    )()


@pytest.mark.parametrize("seed", range(4))
def test_incremental_scene_equals_rebuilt_scene(driver, seed):
    load_fan(driver, 12)
    rng = random.Random(seed)
    for _ in range(40):
        if rng.random() < 0.3:
            driver.controller.undo()
        else:
            with driver.controller.record_edit("Anything") as transaction:
                for _ in range(rng.randint(1, 2)):
                    apply_random_edit(rng, transaction)
        assert_views_consistent(driver.window)
