"""Shape broadcasting and data type promotion."""

from collections.abc import Iterable, Sequence

from haibal_gui.core.diagnostics import InsertLayer, QuickFixCandidate, ShapeError
from haibal_gui.core.layer.inference import InferenceContext, list_rank_fixes
from haibal_gui.core.sizes.traced import Shape, Size, format_shape, select_simpler, to_json
from haibal_gui.core.tensors import DTYPE_BYTES, TensorSpec


class BroadcastError(ShapeError):
    """Two sizes do not broadcast. A caller that knows the ports can add quick fixes."""


def describe_mismatch(axis: int, left: Size, right: Size) -> str:
    """Return the error message for two inputs whose sizes differ on `axis`."""
    return f"The inputs differ on axis {axis}: {left} against {right}."


def broadcast_size(context: InferenceContext, left: Size, right: Size, axis: int) -> Size:
    """Return the broadcast of two sizes on `axis`, or raise `BroadcastError`."""
    if left == right or right == 1:
        return left
    if left == 1:
        return right
    if not context.can_be_equal(left, right):
        raise BroadcastError(
            describe_mismatch(axis, left, right),
            "Make the sizes equal, or one of them 1.",
            sizes=(left, right),
        )
    return select_simpler(left, right)


def broadcast_shapes(context: InferenceContext, left: Shape, right: Shape) -> Shape:
    """Broadcast as NumPy does: axes align from the end, and a size of 1 expands."""
    if left == right:
        return left
    shared_rank = min(len(left), len(right))
    pairs = zip(left[len(left) - shared_rank :], right[len(right) - shared_rank :], strict=True)
    leading = max(left, right, key=len)[: abs(len(left) - len(right))]
    sizes = [broadcast_size(context, a, b, axis) for axis, (a, b) in enumerate(pairs, len(leading))]
    return (*leading, *sizes)


def create_merge_error(
    error: ShapeError,
    first: TensorSpec,
    second: TensorSpec,
    quick_fixes: Iterable[QuickFixCandidate] = (),
) -> ShapeError:
    """Return `error` with the shapes of both operands, and with `quick_fixes`."""
    diagnostic = error.diagnostic
    return ShapeError(
        f"Cannot combine {first} and {second}. {diagnostic.message}",
        diagnostic.hint,
        sizes=diagnostic.sizes,
        quick_fixes=quick_fixes,
    )


def suggest_branch_fixes(
    branch: TensorSpec, target: TensorSpec, port: str, slot: int = 0
) -> list[QuickFixCandidate]:
    """Return layer insertions that may give `branch` the shape of `target`."""
    if branch.rank != target.rank:
        return list_rank_fixes(branch, target.rank, port, slot)
    if branch.rank < 2 or branch[1:] == target[1:]:
        return []
    width = to_json(target[-1])
    strides = _find_strides(branch[1:-1], target[1:-1])
    if strides is None:
        return []
    label = f"Project {branch} to {format_shape(target.shape)} with"
    if branch.rank <= 3 and set(strides) <= {1}:
        return [InsertLayer(f"{label} Dense", "Dense", {"units": width}, port, slot)]
    layer_type = f"Conv{branch.rank - 2}D"
    params = {"filters": width, "kernel_size": 1}
    strided_params = params if set(strides) == {1} else {**params, "strides": strides}
    return [InsertLayer(f"{label} {layer_type}", layer_type, strided_params, port, slot)] * (
        branch.rank <= 5
    )


def _find_strides(sizes: Sequence[Size], targets: Sequence[Size]) -> list[int] | None:
    """Return the strides at which a kernel of size 1 maps `sizes` to `targets`, or None."""
    strides = [
        next((stride for stride in range(1, 33) if (size + stride - 1) // stride == target), 0)
        for size, target in zip(sizes, targets, strict=True)
    ]
    return strides if all(strides) else None


def promote_dtypes(dtypes: Iterable[str]) -> str:
    """Return the common data type: float before integer before bool, then the widest."""
    return max(dtypes, key=lambda name: ("float" in name, name != "bool", DTYPE_BYTES[name]))
