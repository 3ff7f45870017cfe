"""Source expression helpers that several layer categories share."""

from collections.abc import Iterable, Sequence

from haibal_gui.core.lowering.source_expr import (
    FULL_SLICE,
    SourceExpr,
    build_infix,
    build_reference,
    build_slice,
)
from haibal_gui.core.sizes.traced import Size, get_static_value

TRAINING = build_reference("self.training")


def emit_expand_axes(x: SourceExpr, axes: Sequence[int], rank: int) -> SourceExpr:
    """Expand `x`, whose axes map to `axes`, to `rank` by inserting axes of size 1."""
    if len(axes) == rank:
        return x
    return x.get_item(*[FULL_SLICE if axis in axes else None for axis in range(rank)])


def emit_broadcast_axes(x: SourceExpr, axes: Sequence[int], rank: int) -> SourceExpr:
    """Like `emit_expand_axes`, but omit the leading axes, which broadcasting adds."""
    first_axis = min(axes, default=rank)
    return emit_expand_axes(x, [axis - first_axis for axis in axes], rank - first_axis)


def combine_masks(operator: str, masks: Iterable[SourceExpr | None]) -> SourceExpr | None:
    """Combine the distinct `masks` with `operator`. Return None if there are none."""
    distinct = dict.fromkeys(filter(None, masks))
    return build_infix(operator, distinct) if distinct else None


def to_torch_pads(pads: Sequence[tuple[Size, Size]]) -> tuple[Size, ...]:
    """Flatten `pads` to the order of F.pad, which takes the last axis first."""
    return tuple(amount for pair in reversed(pads) for amount in pair)


def replace_unknown_size(sizes: Sequence[Size]) -> Sequence[Size]:
    """Return `sizes` with its symbolic size replaced by -1, if it has exactly one."""
    unknown_sizes = [size for size in sizes if get_static_value(size) in (None, -1)]
    return (
        [-1 if size in unknown_sizes else size for size in sizes]
        if len(unknown_sizes) == 1
        else sizes
    )


def emit_crop_slice(before: Size, after: Size) -> SourceExpr:
    """Return the slice that removes `before` leading and `after` trailing elements."""
    return build_slice(before or None, 0 - after if after else None)


def get_static_size(size: Size | None) -> int | None:
    """Return `size` as an integer, or None if it is symbolic, as Keras expects."""
    return None if size is None else get_static_value(size)
