"""The array storage for a scene's nodes and wires."""

import numpy as np
from numpy.typing import NDArray

FloatArray = NDArray[np.float64]
IndexArray = NDArray[np.intp]
Box = tuple[float, float, float, float]

_SPARE_ROWS = 256  # Spare capacity, so that the first edits do not reallocate.


class GeometryTable:
    """A column-major float array whose rows are reused. Free rows are filled with NaN."""

    def __init__(self, width: int) -> None:
        self.data: FloatArray = np.empty((0, width), order="F")
        self._free_rows: list[int] = []

    def allocate_rows(self, count: int) -> list[int]:
        if (missing_count := count - len(self._free_rows)) > 0:
            used, width = self.data.shape
            grown = np.full(
                (used + missing_count + max(used // 4, _SPARE_ROWS), width), np.nan, order="F"
            )
            grown[:used] = self.data
            self.data = grown
            self._free_rows[:0] = range(len(grown) - 1, used - 1, -1)
        return [self._free_rows.pop() for _ in range(count)]

    def release_rows(self, rows: list[int]) -> None:
        self.data[rows] = np.nan
        self._free_rows += rows

    def find_intersecting_rows(self, box: Box) -> IndexArray:
        """Return the rows whose bounding box (the first four columns) intersects `box`."""
        left, top, right, bottom = self.data.T[:4]
        return np.flatnonzero(
            (right >= box[0]) & (left <= box[2]) & (bottom >= box[1]) & (top <= box[3])
        )
