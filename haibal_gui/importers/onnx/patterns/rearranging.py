"""Simplification of consecutive operators that only rearrange a tensor."""

from contextlib import suppress

from haibal_gui.importers.onnx.graph import Operator, Value
from haibal_gui.importers.onnx.patterns.views import (
    View,
    create_axis,
    is_reshape,
    list_view_sources,
)
from haibal_gui.importers.onnx.rewriting import (
    MATCH_ERRORS,
    Rewrite,
    get_operand,
    get_shape,
    require,
    require_present,
)


def add_transpose(rewrite: Rewrite, x: Value, order: list[int]) -> Value:
    if order == sorted(order):
        return x
    if order[0] == 0:
        return rewrite.add_layer("Permute", x, {"dims": order[1:]})
    return rewrite.add_layer("Transpose", x, {"axes": order})


def _find_axis_order(source: View, view: View) -> list[int]:
    """Return the transposition of `source` that is `view`. Axes of size 1 keep their order."""
    order: list[int] = []
    for axis in view.axes:
        unused_axes = [None if n in order else x for n, x in enumerate(source.axes)]
        order.append(unused_axes.index(axis))
    require(source.transpose(*order) == view)
    return order


def merge_views(rewrite: Rewrite, last: Operator) -> None:
    """Replace several views that end with `last` by a transpose, or by nothing."""
    chain = list_view_sources(last.output)
    for index, x in enumerate(chain[:-2]):
        with suppress(*MATCH_ERRORS):
            source = View.from_shape(get_shape(x))
            order = _find_axis_order(source, source.apply(chain[index + 1 :]))
            rewrite.commit({last.output: add_transpose(rewrite, x, order)})
            return


def merge_reshapes(rewrite: Rewrite, reshape: Operator) -> None:
    """Apply the Reshape layer `reshape` to the input of the reshaping layers before it."""
    source = x = get_operand(reshape)
    while (previous := source.producer) and is_reshape(previous) and source.sole_consumer:
        if (get_operand(previous).shape or ())[:1] != get_shape(x)[:1]:
            break
        source = get_operand(previous)
    require(source is not x)
    y = rewrite.add_layer("Reshape", source, reshape.attributes)
    rewrite.commit({reshape.output: source if y.shape == source.shape else y})


def merge_concatenated_views(rewrite: Rewrite, concat: Operator) -> None:
    """Replace the concatenation of two adjacent slices of a tensor by a transpose of it."""
    first, second = (list_view_sources(require_present(value)) for value in concat.inputs)
    require(first[0] is second[0])
    source = View.from_shape(get_shape(first[0]))
    left, right = source.apply(first[1:]), source.apply(second[1:])
    require(left.axes == right.axes)
    axes, axis = [*left.axes], concat.attributes["axis"]
    axes[axis] = create_axis((2, right.offset - left.offset), *axes[axis])
    order = _find_axis_order(source, View(tuple(axes), left.offset))
    rewrite.commit({concat.output: add_transpose(rewrite, first[0], order)})


def select_stacked_input(rewrite: Rewrite, gather: Operator) -> None:
    """Replace the selection of one of several stacked tensors, such as final states, by it."""
    require(gather.attributes.get("axis", 0) == 0 and get_operand(gather, 1).rank == 0)
    stack, parts = require_present(get_operand(gather).producer), []
    require(stack.attributes.get("axis", 0) == 0)
    for value in stack.inputs if stack.is_onnx("Concat") else stack.outputs:
        operator = require_present(require_present(value).producer)
        require(
            operator.is_layer("Stack", "ExpandDims") and operator.attributes.get("axis", 0) == 0
        )
        parts += operator.inputs
    rewrite.commit({gather.output: require_present(parts[get_operand(gather, 1).scalar])})
