import numpy as np
import pytest

import haibal_gui as hg
from haibal_gui.api.diagram import unwrap_diagram
from haibal_gui.model.diagram import Transaction
from haibal_gui.runtime.weight_transfer import apply_transfer, prepare_transfer
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.support.diff_models import build_classifier, build_trained_classifier


def transfer_weights(old, new):
    transfer = prepare_transfer(analyze_diagram(unwrap_diagram(old)), unwrap_diagram(new))
    apply_transfer(Transaction(unwrap_diagram(new)), transfer)
    return transfer


def test_fitting_weight_of_a_partly_incompatible_layer_is_kept(tmp_path):
    old, arrays = build_trained_classifier(tmp_path / "old.npz")
    new = hg.Diagram.copy_of(old)
    new.set("dense", units=16)
    transfer = transfer_weights(old, new)
    assert transfer.reinitialized == ["dense: kernel, bias", "head: kernel"]
    weights = hg.read_weights(new, "head")
    np.testing.assert_array_equal(weights["bias"], arrays["head/bias"])
    assert weights["kernel"].shape == (16, 10)


def test_values_of_the_new_model_remain_where_no_old_ones_fit(tmp_path):
    old, arrays = build_trained_classifier(tmp_path / "old.npz")
    new = build_classifier(3)
    new.define_weights("head", {"kernel": np.ones((64, 3)), "bias": np.zeros(3)})
    new.create_subnet("Trunk", ["dense"])
    assert transfer_weights(old, new).reinitialized == []
    inputs = np.ones((1, 8), "float32")
    expected = (inputs @ arrays["dense/kernel"] + arrays["dense/bias"]) @ np.ones((64, 3))
    (actual,) = hg.run(new, {"x": inputs}).outputs.values()
    np.testing.assert_allclose(actual, expected)


def test_definition_that_no_longer_fits_is_reinitialized():
    old = build_classifier()
    old.define_weights("dense", {"bias": np.ones(64)})
    old.define_weights("head", {"bias": np.ones(10)})
    new = hg.Diagram.copy_of(old)
    new.set("head", units=3)
    assert transfer_weights(old, new).reinitialized == ["dense: kernel", "head: kernel, bias"]
    np.testing.assert_array_equal(hg.read_weights(new, "dense")["bias"], np.ones(64))


def test_old_model_without_values_is_an_error():
    with pytest.raises(hg.EditError, match="no weight values that fit"):
        transfer_weights(build_classifier(), build_classifier(3))
