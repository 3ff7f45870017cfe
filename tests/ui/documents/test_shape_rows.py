"""Tests of the shape panel's row index: sorting, paging and cost formatting."""

import random
from itertools import pairwise

import pytest

from haibal_gui.analysis.provenance.grouped_entries import EntryGrouper
from haibal_gui.editing import node_edits
from haibal_gui.model import naming
from haibal_gui.model.diagram import Transaction
from haibal_gui.ui.documents.shape_rows import COST_COLUMNS, ShapeRowIndex
from tests.support.diagrams import analyze_nodes, apply_test_edit, make_input, make_node

SORT_KEYS = {
    -1: lambda graph_node: 0,
    0: lambda graph_node: graph_node.name.lower(),
    1: lambda graph_node: (3 + 1) * graph_node.params.get("units", 0),
}


@pytest.mark.parametrize(
    ("column", "descending"), [(-1, False), (0, False), (0, True), (1, False), (1, True)]
)
def test_rows_stay_sorted_with_ties_in_file_order(column, descending):
    rng = random.Random(column)
    analysis = analyze_nodes(
        make_input("x", 3), *(make_node(f"d{n}", "Dense", "x", units=2) for n in range(12))
    )
    listing = ShapeRowIndex(analysis.top, COST_COLUMNS, (), (column, descending))
    for _ in range(60):
        with Transaction(analysis.diagram) as transaction:
            name = rng.choice(sorted(transaction.nodes.keys() - {"x"}))
            new_name = "".join(rng.choices("aAbé", k=rng.randint(1, 3)))
            if new_name in transaction.nodes:
                node_edits.set_params(transaction, name, {"units": rng.randint(1, 4)})
            else:
                naming.rename_node(transaction, name, new_name)
        listing.update_nodes(analysis.refresh(transaction.build_edit("")).get(analysis.top, set()))
        listing.reindex_rows()
        expected = sorted(
            transaction.graph.list_in_file_order(), key=SORT_KEYS[column], reverse=descending
        )
        assert [listing.get_row(index).node for index in range(len(listing))] == [
            n.name for n in expected
        ]


def analyze_stack(layer_count):
    """Analyse one instance of a subnet that chains `layer_count` Dense layers."""
    names = ["input", *(f"d{index}" for index in range(layer_count))]
    layers = [make_node(name, "Dense", source, units=3) for source, name in pairwise(names)]
    subnets = {"Block": {"nodes": [make_input("input", 3), *layers]}}
    return analyze_nodes(make_input("x", 3), make_node("stack", "Block", "x"), subnets=subnets)


def record_traversals(monkeypatch):
    traversals, iter_entries = [], EntryGrouper.iter_entries
    monkeypatch.setattr(
        EntryGrouper, "iter_entries", lambda *args: traversals.append(args) or iter_entries(*args)
    )
    return traversals


def test_instance_weights_use_one_traversal_until_edited(monkeypatch):
    analysis, traversals = analyze_stack(300), record_traversals(monkeypatch)
    listing = ShapeRowIndex(analysis.top)
    rows = listing.get_row_range("stack")[3:]  # After its own row, its input and its output.
    assert [listing.get_row(index).entry.path[1] for index in rows[:180]] == [
        f"d{index // 2}" for index in range(180)
    ]
    assert len(traversals) == 1
    apply_test_edit(analysis, naming.rename_node, "d95", "dense", graph_id="Block")
    assert listing.query[0] is analysis.top
    listing.update_nodes({"stack"})
    assert listing.get_row(rows[190]).entry.path == ("stack", "dense")  # The next page's first.


def test_filtered_instance_weights_use_one_traversal_from_any_offset(monkeypatch):
    listing = ShapeRowIndex(analyze_stack(200).top, filter_words=("bias",))
    while not listing.is_complete:
        listing.advance_search()
    listing.reindex_rows()
    traversals = record_traversals(monkeypatch)
    rows = listing.get_row_range("stack")[1:]
    row_entries = [listing.get_row(index).entry for index in rows[70:]]
    assert [(e.path[1], e.spec.name) for e in row_entries] == [
        (f"d{index}", "bias") for index in range(70, 200)
    ]
    assert len(traversals) == 1


def test_symbolic_costs_are_displayed_compactly_and_copied_exactly():
    analysis = analyze_nodes(
        make_input("x", "T", 1000), make_node("dense", "Dense", "x", units=1234)
    )
    row, column = ShapeRowIndex(analysis.top, COST_COLUMNS).get_row(1), COST_COLUMNS.index("MACs")
    assert (row.display_cells[column], row.cells[column]) == ("1.23M·T", "1234000 * T")
