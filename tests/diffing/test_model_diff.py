import json

import pytest

import haibal_gui as hg
from tests.support.diff_models import (
    build_classifier,
    build_trained_classifier,
    write_repeated_model,
)


def list_changes(old, new):
    return [
        ("/".join(map(str, x["path"])), x["change"]) for x in hg.diff(old, new).report()["nodes"]
    ]


def test_report_has_causes_consequences_and_costs():
    report = hg.diff(build_classifier(), build_classifier(3, "hidden")).report()
    assert report["nodes"] == [
        {"path": ["hidden"], "change": "renamed", "old_path": ["dense"]},
        {"path": ["head"], "change": "changed", "params": {"units": [10, 3]}},
    ]
    assert report["incompatible_weights"] == [
        {"path": ["head"], "name": "kernel", "shapes": [[64, 10], [64, 3]]},
        {"path": ["head"], "name": "bias", "shapes": [[10], [3]]},
    ]
    assert [x["shapes"] for x in report["shapes"]] == [[["batch", 10], ["batch", 3]]]
    assert report["parameters"] == [9 * 64 + 65 * 10, 9 * 64 + 65 * 3]
    assert report["macs"] == [8 * 64 + 64 * 10, 8 * 64 + 64 * 3]


def test_notation_positions_and_notes_are_no_change(tmp_path):
    hg.save(build_classifier(), path := tmp_path / "model.haibal.json")
    document = json.loads(path.read_text())
    document["variables"] = {"width": 32}
    document["nodes"][1]["params"] = {"use_bias": True, "activation": "linear", "units": "2*width"}
    document["nodes"][2] |= {"position": [500, 70]}
    document["nodes"].append({"name": "note", "type": "Note", "params": {"text": "A remark."}})
    document["nodes"].reverse()
    path.write_text(json.dumps(document, sort_keys=True))
    assert not hg.diff(build_classifier(), path)


def test_node_that_is_renamed_and_changed_keeps_its_identity():
    new = build_classifier(hidden_name="hidden")
    new.set("hidden", units=32)
    assert list_changes(build_classifier(), new) == [("hidden", "renamed"), ("hidden", "changed")]


def test_type_change_is_one_change():
    old, new = build_classifier(), build_classifier()
    old.add("ReLU", "head", name="last")
    new.add("Softmax", "head", name="last")
    assert hg.diff(old, new).report()["nodes"] == [
        {"path": ["last"], "change": "changed", "types": ["ReLU", "Softmax"]}
    ]


def test_insertion_is_found_when_every_name_differs():
    old, new = build_classifier(), hg.Diagram()
    tensor = new.add("Input", name="a", shape=["batch", 8])
    tensor = new.add("Dense", new.add("ReLU", tensor, name="b"), name="c", units=64)
    new.add("Dense", tensor, name="d", units=10)
    changes = [x for x in list_changes(old, new) if x[1] != "renamed"]
    assert changes == [("b", "added"), ("c", "rewired")]


def test_rename_keeps_ties_and_weight_definitions_unchanged():
    old = build_classifier(64)
    old.add("Dense", "head", name="tied", units=64)
    old.share("tied", "head")
    old.define_weights("head", {"bias": [0.5] * 64})
    new = hg.Diagram.copy_of(old)
    new.rename("head", "owner")
    assert list_changes(old, new) == [("owner", "renamed")]
    new.share("tied", None)
    assert ("tied", "changed") in list_changes(old, new)


@pytest.mark.parametrize(
    ("options", "expected_changes", "incompatible_count"),
    [
        ({"inner_name": "expand"}, [("blocks/0/expand", "renamed")], 0),
        ({"activation": "gelu"}, [("blocks/0/up", "changed")], 0),
        ({"width": 5}, [("blocks", "changed")], 3 * 3),
        ({"repeat": 1}, [("blocks", "changed")], 0),
    ],
)
def test_edit_in_repeated_subnet_is_one_change(
    tmp_path, options, expected_changes, incompatible_count
):
    old = write_repeated_model(tmp_path / "old.json")
    new = write_repeated_model(tmp_path / "new.json", **options)
    assert list_changes(old, new) == expected_changes
    report = hg.diff(old, new).report()
    assert len(report["incompatible_weights"]) == incompatible_count
    assert len(report["removed_weights"]) == (8 if "repeat" in options else 0)


def test_weights_follow_a_layer_into_a_subnet():
    new = build_classifier()
    new.create_subnet("Head", ["head"])
    report = hg.diff(build_classifier(), new).report()
    assert report["added_weights"] == report["removed_weights"] == []


def test_largest_value_difference_is_given_for_each_layer(tmp_path):
    old, _ = build_trained_classifier(tmp_path / "old.npz")
    new, _ = build_trained_classifier(tmp_path / "new.npz", offset=-0.25)
    diff = hg.diff(old, new)
    assert [(*x["path"], x["max_difference"]) for x in diff.report()["values"]] == [
        ("dense", 0),
        ("head", 0.25),
    ]
    assert "head  0.25 in bias" in str(diff)
    assert diff
    assert not hg.diff(old, new, values=False)
    assert not hg.diff(old, old)
    (tmp_path / "old.npz").unlink()
    assert "were not compared" in hg.diff(old, new).report()["notes"][0]


def test_model_with_errors_is_compared():
    new = build_classifier()
    new.disconnect("x", "dense")
    report = hg.diff(build_classifier(), new).report()
    assert report["nodes"] == [
        {"path": ["dense"], "change": "rewired", "inputs": {"input": [["x"], []]}}
    ]
    assert "The new model has 1 error" in report["notes"][0]
    assert report["removed_weights"] == []


def test_html_escapes_names():
    html = hg.diff(build_classifier(), build_classifier(hidden_name="<b>&"))._repr_html_()
    assert "&lt;b&gt;&amp;" in html
    assert "<b>" not in html


def test_wrong_argument_type_names_the_argument():
    with pytest.raises(hg.EditError, match="new must be a diagram or a path"):
        hg.diff(build_classifier(), 3)
