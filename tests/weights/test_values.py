"""Initializers and weight statistics."""

import numpy as np
import pytest

from haibal_gui.core.tensors import AxisPartition, WeightSpec
from haibal_gui.model.weight_sources import INITIALIZERS
from haibal_gui.weights.initializers import initialize_weight
from haibal_gui.weights.inspection import compute_histogram, compute_statistics, split_parts
from tests.support.weight_models import (
    analyze_in_directory,
    analyze_layer_with_block,
    build_node_chain,
    read_weight,
)


def assert_same_distribution(actual, expected):
    quantiles = [0.02, 0.25, 0.5, 0.75, 0.98]
    tolerance = 0.08 * float(expected.std())
    np.testing.assert_allclose(
        np.quantile(actual, quantiles), np.quantile(expected, quantiles), atol=tolerance
    )


@pytest.mark.reference
@pytest.mark.parametrize("name", INITIALIZERS)
def test_initializer_distributions_match_keras(name, monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "numpy")
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    shape = (200, 300) if name == "identity" else (3, 3, 40, 160)
    expected = np.asarray(keras.initializers.get(name)(shape))
    assert_same_distribution(initialize_weight(WeightSpec("w", shape), name, 0), expected)


@pytest.mark.reference
def test_attention_has_the_fans_of_keras(monkeypatch):
    monkeypatch.setenv("KERAS_BACKEND", "numpy")
    keras = pytest.importorskip("keras")
    keras.utils.set_random_seed(0)
    layer = keras.layers.MultiHeadAttention(8, 32)
    layer.build((1, 5, 100), (1, 5, 100))
    analysis = analyze_layer_with_block(
        None, (5, 100), "MultiHeadAttention", {"num_heads": 8, "key_dim": 32}
    )
    assert_same_distribution(read_weight(analysis, "query_kernel"), layer.get_weights()[0])
    assert_same_distribution(read_weight(analysis, "output_kernel"), layer.get_weights()[6])


def test_seed_gives_the_same_values_in_every_layout():
    def kernel(layout, name, seed):
        weights = {name: {"initializer": "he_normal", "seed": seed}}
        analysis = analyze_layer_with_block(
            None, (4,), "Dense", {"units": 3}, layout=layout, weights=weights
        )
        return read_weight(analysis, "kernel").tolist()

    assert kernel("keras", "kernel", 7) == kernel("pytorch", "weight", 7)
    assert kernel("keras", "kernel", 7) != kernel("keras", "kernel", 2**70)


def test_undefined_weights_are_seeded_by_their_path():
    a, b = ((name, "Dense", {"units": 4}) for name in "ab")
    one, other = (
        analyze_in_directory(None, *build_node_chain((4,), a, b)),
        analyze_in_directory(None, *build_node_chain((4,), b, a)),
    )
    np.testing.assert_equal(
        read_weight(one, "kernel", ("a",)), read_weight(other, "kernel", ("a",))
    )
    assert (read_weight(one, "kernel", ("a",)) != read_weight(one, "kernel", ("b",))).all()


def test_orthogonal_initializer_has_orthonormal_rows():
    values = initialize_weight(WeightSpec("w", (3, 12)), "orthogonal", 1)
    np.testing.assert_allclose(values @ values.T, np.eye(3), atol=1e-6)


def test_statistics_count_non_finite_values_separately():
    values = np.array([[1, 3, np.nan], [np.inf, -np.inf, np.nan]], "f4")
    assert compute_statistics(values) == (6, 1, 3, 2, 1, 2, 2)
    assert compute_histogram(values, 2)[0].tolist() == [1, 1]
    assert compute_statistics(values[:, 2]).mean is None
    assert compute_statistics(np.array([3e38, -3e38], "f4")).std == pytest.approx(3e38)
    assert compute_histogram(np.full(3, 1e30, "f4"))[0].sum() == 3


def test_slices_by_head():
    heads = split_parts(np.arange(8).reshape(2, 2, 2), AxisPartition(1, "head"))
    assert heads["head 1"].tolist() == [[2, 3], [6, 7]]
