import json

import numpy as np
import pytest

from haibal_gui.analysis.weights.source_validation import iter_weight_mappings
from haibal_gui.backends.exports import ExportRequest
from haibal_gui.core.errors import DiagramError, EditError, FileError
from haibal_gui.io.exporting import run_export
from haibal_gui.serialization.arrays import open_arrays
from haibal_gui.weights.store import WeightStore
from tests.support.diagrams import make_node
from tests.support.weight_models import (
    CASES_WITH_WEIGHTS,
    analyze_in_directory,
    analyze_layer_with_block,
    build_case_nodes,
    build_node_chain,
    make_random_array,
    save_arrays,
)

TARGETS = [
    ("w.npz", {"layout": "keras"}),
    ("w.safetensors", {"layout": "pytorch"}),
    ("w.NPZ", {"layout": "haibal"}),
    ("tables", {"layout": "haibal", "to": "labview", "decimal_mark": ","}),
]
DENSE = ((4,), "Dense", {"units": 3})


@pytest.mark.parametrize("case", CASES_WITH_WEIGHTS, ids=lambda case: case.id)
def test_export_round_trips_as_checkpoint_and_define_weights_source(tmp_path, case):
    nodes = build_case_nodes(case)
    analysis = analyze_in_directory(tmp_path, *nodes)
    resolved_node = analysis.locate(("it",))
    weights = {
        w.name: make_random_array(*w.sizes, seed=index)
        for index, w in enumerate(resolved_node.result.weights)
    }
    checkpoint = tmp_path / "given.npz"
    save_arrays(checkpoint, {f"it/{name}": values for name, values in weights.items()})
    for name, options in TARGETS:
        if not any(iter_weight_mappings(resolved_node, options["layout"])):
            continue
        run_export(ExportRequest(analysis, tmp_path / name, weights=checkpoint, **options))
        run_export(
            ExportRequest(
                analysis, tmp_path / f"one{name}", layer=("it",), weights=checkpoint, **options
            )
        )
        block = {"name": "it", "file": f"one{name}", "layout": options["layout"]}
        blocked = analyze_in_directory(
            tmp_path, *nodes, make_node("d", "DefineWeights", "it", **block)
        )
        for store in (WeightStore(analysis, tmp_path / name), WeightStore(blocked)):
            np.testing.assert_equal({w: store.read_weight(("it",), w) for w in weights}, weights)


@pytest.mark.parametrize(("name", "options"), TARGETS)
def test_special_layer_names_round_trip(tmp_path, name, options):
    layer_names = ["a/b", "a.b", "A.b", "../up", "con", "层", "?", "*", "n" * 200, "n" * 201, "a"]
    analysis = analyze_in_directory(
        tmp_path,
        *build_node_chain(
            (2,), *[(layer_name, "Dense", {"units": 2}) for layer_name in layer_names]
        ),
    )
    assert "randomly" in run_export(ExportRequest(analysis, tmp_path / name, **options))[0]
    before, after = WeightStore(analysis), WeightStore(analysis, tmp_path / name)
    for layer_name in layer_names:
        np.testing.assert_equal(
            after.read_weight((layer_name,), "kernel"), before.read_weight((layer_name,), "kernel")
        )
    assert after.collect_notes() == []
    assert [path.name for path in tmp_path.iterdir()] == [name]


def test_tied_table_is_written_once(tmp_path):
    table = build_node_chain((5,), ("table", "Embedding", {"input_dim": 3, "output_dim": 2}))
    analysis = analyze_in_directory(
        tmp_path, *table, make_node("head", "Dense", "table", shares="table", units=3)
    )
    run_export(ExportRequest(analysis, tmp_path / "w.npz", layout="pytorch"))
    assert list(open_arrays(tmp_path / "w.npz").entries) == ["table.weight", "head.bias"]
    assert WeightStore(analysis, tmp_path / "w.npz").collect_notes() == []


def test_labview_tables_use_haibal_names_and_decimal_mark(tmp_path):
    analysis = analyze_layer_with_block(
        tmp_path, *DENSE, weights={"bias": {"values": [1.5, -2, 0]}}
    )
    run_export(ExportRequest(analysis, tmp_path / "t", to="labview", decimal_mark=","))
    assert sorted(p.name for p in (tmp_path / "t").iterdir()) == [
        "001__it.weights.txt",
        "002__it.biases.txt",
    ]
    text = (tmp_path / "t/002__it.biases.txt").read_bytes()
    assert text == b"1,50000000E+00\t-2,00000000E+00\t0,00000000E+00\r\n"


def test_reexport_replaces_renumbered_tables(tmp_path):
    run_export(
        ExportRequest(analyze_layer_with_block(tmp_path, *DENSE), tmp_path / "t", to="labview")
    )
    (tmp_path / "t/README.txt").write_text("Weights for the 2 rigs.\nDo not edit.")
    both = analyze_in_directory(
        tmp_path, *build_node_chain((4,), ("a", "Dense", {"units": 4}), ("it", *DENSE[1:]))
    )
    run_export(ExportRequest(both, tmp_path / "t", to="labview"))
    keys = ["a.weights", "a.biases", "it.weights", "it.biases"]
    assert list(open_arrays(tmp_path / "t").entries) == keys
    (tmp_path / "t/torn.txt").write_text("1\t2\n3\t4x\n5\t6\n")
    with pytest.raises(FileError, match="torn"):
        open_arrays(tmp_path / "t")


def test_failed_export_writes_nothing(tmp_path):
    analysis = analyze_layer_with_block(tmp_path, (5, 4), "GRU", {"units": 2, "reset_after": False})
    with pytest.raises(DiagramError, match="reset_after"):
        run_export(ExportRequest(analysis, tmp_path / "w.npz", layout="pytorch"))
    with pytest.raises(EditError, match="Choose it"):
        run_export(ExportRequest(analysis, tmp_path / "w.npz", layer=("other",)))
    assert not list(tmp_path.iterdir())


def test_export_never_overwrites_source_files(tmp_path):
    shard = tmp_path / "part.safetensors"
    save_arrays(shard, {"it.kernel": (4, 3), "it.bias": (3,)})
    index = tmp_path / "model.safetensors.index.json"
    index.write_text(
        json.dumps({"weight_map": dict.fromkeys(["it.kernel", "it.bias"], shard.name)})
    )
    plain = analyze_layer_with_block(tmp_path, *DENSE)
    run_export(ExportRequest(plain, tmp_path / "t", to="labview"))
    one_table = analyze_layer_with_block(
        tmp_path, *DENSE, weights={"bias": {"file": "t/002__it.biases.txt"}}
    )
    for request in (
        ExportRequest(
            analyze_layer_with_block(tmp_path, *DENSE, file=index.name, prefix="it."), shard
        ),
        ExportRequest(plain, shard, weights=index),
        ExportRequest(plain, tmp_path / "t", to="labview", weights=tmp_path / "t"),
        ExportRequest(one_table, tmp_path / "t", to="labview"),
    ):
        with pytest.raises(FileError, match=r"this diagram reads|is read to compute"):
            run_export(request)
