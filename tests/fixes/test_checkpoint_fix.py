"""The quick fix that excludes a layer from checkpoint matching."""

import pytest

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.core.diagnostics import SetCheckpointRule
from haibal_gui.editing.node_edits import add_node
from haibal_gui.fixes.quick_fixes import apply_quick_fix
from haibal_gui.model.diagram import Diagram, Transaction
from haibal_gui.model.nodes import DiagramMetadata

HEAD_RULE = {"layer": "head", "keys": "fc.", "layout": "pytorch"}
REPEAT_RULE = {"layer": ["encoder", "{i}", "dense"], "keys": "layers.{i}."}


@pytest.mark.parametrize(
    ("layer", "expected_rules"),
    [
        (("head",), [REPEAT_RULE, {"layer": "head", "keys": None}]),
        (
            ("encoder", 1, "dense"),
            [HEAD_RULE, REPEAT_RULE, {"layer": ["encoder", 1, "dense"], "keys": None}],
        ),
    ],
)
def test_rule_is_replaced_in_one_undoable_edit(layer, expected_rules):
    checkpoint = {"file": "model.safetensors", "matching": [HEAD_RULE, REPEAT_RULE]}
    diagram = Diagram(DiagramMetadata(checkpoint=checkpoint))
    name = add_node(Transaction(diagram), "Dense", {"units": 2}, (0, 0))
    with Transaction(diagram) as transaction:
        apply_quick_fix(
            transaction, Analysis(diagram), (name,), SetCheckpointRule("Reinitialize", layer)
        )
    assert diagram.metadata.checkpoint == {"file": "model.safetensors", "matching": expected_rules}
    diagram.apply_edit(transaction.build_edit("Reinitialize").build_inverse())
    assert diagram.metadata.checkpoint["matching"] == [HEAD_RULE, REPEAT_RULE]
