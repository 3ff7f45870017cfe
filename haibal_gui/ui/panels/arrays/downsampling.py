"""Downsampling of large matrices for the heat map."""

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
ColourRange = tuple[float, float]

_MAX_CELLS_PER_AXIS = 768  # Maximum number of cells drawn per axis.


class HeatMapData(NamedTuple):
    """Downsampled cells, and the value range of the colour map."""

    cells: Array
    levels: ColourRange


def downsample_matrix(
    matrix: Array, max_shape: tuple[int, int] = (_MAX_CELLS_PER_AXIS, _MAX_CELLS_PER_AXIS)
) -> Array:
    """Downsample `matrix` to `max_shape`, keeping each block's largest-magnitude value."""
    for axis, size in enumerate(matrix.shape):
        if size > max_shape[axis]:
            blocks = np.array_split(matrix, max_shape[axis], axis)
            high = np.stack([block.max(axis) for block in blocks], axis).astype(np.float64)
            low = np.stack([block.min(axis) for block in blocks], axis).astype(np.float64)
            matrix = np.where(high >= -low, high, low)
    return matrix.astype(np.float64)


def compute_heat_map_data(matrix: Array) -> HeatMapData:
    """Downsample `matrix` and choose a symmetric colour range for it."""
    cells = downsample_matrix(matrix)
    finite = cells[np.isfinite(cells)]
    magnitudes = np.abs(finite[finite != 0])
    # Use a percentile, so that outliers do not compress the colour range.
    limit = float(np.percentile(magnitudes, 99.5)) if magnitudes.size else 1.0
    return HeatMapData(cells, (-limit, limit))
