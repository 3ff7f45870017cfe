"""Saved Keras models compute here what they compute in Keras."""

import numpy as np
import pytest

import haibal_gui
from tests.support.keras_reference import get_keras_class


@pytest.mark.reference
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("directions", [1, 2])
def test_mask_with_initial_state_is_propagated_but_unused(directions, tmp_path):
    keras, gru = pytest.importorskip("keras"), get_keras_class("GRU")
    ids, state = keras.Input([4], dtype="int32", name="ids"), keras.Input([3], name="state")
    decoder = gru(3, return_sequences=True)
    decoder = keras.layers.Bidirectional(decoder) if directions == 2 else decoder
    table = keras.layers.Embedding(5, 2, mask_zero=True)(ids)
    model = keras.Model([ids, state], gru(2)(decoder(table, initial_state=[state] * directions)))
    model.save(tmp_path / "model.keras")
    inputs = {"ids": np.array([[1, 0, 2, 0]], "int32"), "state": np.ones((1, 3), "float32")}
    (actual,) = haibal_gui.run(haibal_gui.load(tmp_path / "model.keras"), inputs).outputs.values()
    np.testing.assert_allclose(actual, model(list(inputs.values())), atol=1e-5)
