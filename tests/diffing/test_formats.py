"""Diffs between the formats that can be opened."""

import json
from pathlib import Path
from zipfile import ZipFile

import haibal_gui as hg
from tests.support.diff_models import build_trained_classifier


def test_keras_file_equals_its_diagram_with_equal_values(tmp_path):
    with ZipFile(Path(__file__).parents[1] / "importers/keras/keras3.zip") as archive:
        name = next(name for name in archive.namelist() if Path(name).name == "chain.keras")
        path = archive.extract(name, tmp_path)
    hg.save(hg.load(path), tmp_path / "chain.haibal.json")
    report = hg.diff(path, tmp_path / "chain.haibal.json").report()
    assert report["equal"]
    assert {x["max_difference"] for x in report["values"]} == {0}


def test_onnx_files_differ_in_values(tmp_path):
    for name, offset in (("old", 0), ("new", 2)):
        diagram, _ = build_trained_classifier(tmp_path / f"{name}.npz", offset)
        hg.export(diagram, tmp_path / f"{name}.onnx")
    report = hg.diff(tmp_path / "old.onnx", tmp_path / "new.onnx").report()
    assert report["nodes"] == []
    assert max(x["max_difference"] for x in report["values"]) == 2


def test_hugging_face_configs_differ_in_one_size(tmp_path):
    config = {"model_type": "bert", "architectures": ["BertModel"], "hidden_size": 24}
    for name, size in (("old", 32), ("new", 48)):
        (tmp_path / name).mkdir()
        (tmp_path / name / "config.json").write_text(
            json.dumps(config | {"intermediate_size": size})
        )
    report = hg.diff(tmp_path / "old", tmp_path / "new").report()
    assert {x["change"] for x in report["nodes"]} == {"changed"}
    # Two kernels and one bias in each of BERT's 12 layers.
    assert len(report["incompatible_weights"]) == 12 * 3
    assert report["parameters"][1] - report["parameters"][0] == 12 * (2 * 24 + 1) * 16


def test_folding_keeps_every_weight():
    old = hg.Diagram()
    tensor = old.add("Input", shape=["batch", 4])
    for _ in range(4):
        tensor = old.add("ReLU", old.add("LayerNormalization", old.add("Dense", tensor, units=4)))
    new = hg.Diagram.copy_of(old)
    assert new.fold()
    report = hg.diff(old, new).report()
    assert report["added_weights"] == report["removed_weights"] == []
