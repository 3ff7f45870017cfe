"""Statistics, histograms and slices of a weight's values."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from haibal_gui.core.tensors import AxisPartition
from haibal_gui.weights.conversion import WeightArray

_CHUNK_ELEMENTS = 2**20


class WeightStatistics(NamedTuple):
    """`minimum`, `maximum`, `mean` and `std` cover the finite values, and are None without any."""

    size: int
    minimum: float | None
    maximum: float | None
    mean: float | None
    std: float | None
    nan_count: int
    infinity_count: int


def compute_statistics(values: WeightArray) -> WeightStatistics:
    finite = _select_finite(values)
    nan_count = int(np.count_nonzero(np.isnan(values)))
    infinity_count = values.size - finite.size - nan_count
    if not finite.size:
        return WeightStatistics(values.size, None, None, None, None, nan_count, infinity_count)
    mean = float(finite.mean(dtype=np.float64))
    # float64 keeps the squares from overflowing, and chunks keep it from doubling the memory.
    chunks = (
        finite[index : index + _CHUNK_ELEMENTS].astype(np.float64)
        for index in range(0, finite.size, _CHUNK_ELEMENTS)
    )
    std = (sum(float(np.square(chunk - mean).sum()) for chunk in chunks) / finite.size) ** 0.5
    minimum, maximum = float(finite.min()), float(finite.max())
    return WeightStatistics(values.size, minimum, maximum, mean, std, nan_count, infinity_count)


def compute_histogram(values: WeightArray, bins: int = 64) -> tuple[NDArray[np.intp], NDArray[Any]]:
    """Return the bin counts of the finite `values`, and the bin edges."""
    finite = _select_finite(values)
    minimum, maximum = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    margin = max(abs(minimum) / 2, 0.5) if minimum == maximum else 0
    return np.histogram(finite, np.linspace(minimum - margin, maximum + margin, bins + 1))


def split_parts(values: WeightArray, parts: AxisPartition | None) -> dict[str, WeightArray]:
    """Return each head or gate of `values` by name, or an empty dict if `parts` is None."""
    if parts is None:
        return {}
    if parts.names:
        return dict(zip(parts.names, np.split(values, len(parts.names), parts.axis), strict=True))
    return {
        f"{parts.part_label} {index}": x
        for index, x in enumerate(np.moveaxis(values, parts.axis, 0))
    }


def _select_finite(values: WeightArray) -> WeightArray:
    mask = np.isfinite(values)
    return values.ravel() if mask.all() else values[mask].ravel()
