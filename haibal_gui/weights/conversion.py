"""Convert one layer's arrays between Keras's layout and another."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray

from haibal_gui.core.layer.weight_layouts import LayoutArray, WeightMapping, WeightView

WeightArray = NDArray[np.float32]


def compute_slot_values(slot: LayoutArray, get_weight: Callable[[str], WeightArray]) -> WeightArray:
    """Return the array of `slot`, built from the Keras weights that `get_weight` returns."""
    if slot.is_addend:
        return np.zeros(slot.shape, np.float32)
    pieces = [_convert_piece(piece, get_weight(piece.weight)) for piece in slot.views]
    concatenated = np.concatenate(pieces, slot.axis) if len(pieces) > 1 else pieces[0]
    return np.asarray(concatenated, np.float32, order="C")


def compute_weight_values(
    mapping: WeightMapping, name: str, read_slot: Callable[[LayoutArray], WeightArray]
) -> WeightArray:
    """Return the Keras weight `name`, built from the arrays of the slots that contain it."""
    rows: dict[int | None, WeightArray] = {}
    for slot in mapping.arrays.values():
        if name in slot.weights:
            piece_index = slot.weights.index(name)
            piece, values = slot.views[piece_index], np.asarray(read_slot(slot), np.float32)
            if not slot.accepts_shape(values.shape):
                raise ValueError(f"{slot.name} is {list(slot.shape)}, not {list(values.shape)}.")
            values = values.reshape(slot.shape)
            if len(slot.views) > 1:
                split_indexes = np.cumsum([piece.shape[slot.axis] for piece in slot.views])
                values = np.split(values, split_indexes, slot.axis)[piece_index]
            for step in reversed(piece.transforms):
                values = step.apply_inverse(values)
            rows[piece.row] = rows[piece.row] + values if piece.row in rows else values
    weight = rows[None] if None in rows else np.stack([rows[row] for row in range(len(rows))])
    return np.asarray(weight, order="C")


def _convert_piece(piece: WeightView, values: WeightArray) -> WeightArray:
    values = values if piece.row is None else values[piece.row]
    for step in piece.transforms:
        values = step.apply_forward(values)
    return values
