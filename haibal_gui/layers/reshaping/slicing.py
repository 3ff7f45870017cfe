"""The Slice layer: NumPy indexing with sizes that may be symbolic."""

import ast
from collections.abc import Iterable, Mapping
from types import EllipsisType
from typing import Any, NamedTuple

from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.base import Layer, Port
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import Param, ParamError
from haibal_gui.core.lowering.code_builder import EmitResult, KerasCodeBuilder, TorchCodeBuilder
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder
from haibal_gui.core.lowering.source_expr import SourceExpr, build_call, build_slice
from haibal_gui.core.sizes.algebra import SizeError, compute_bounds
from haibal_gui.core.sizes.parsing import Scope, evaluate_expression, parse_expression
from haibal_gui.core.sizes.traced import (
    Size,
    ceil_div,
    get_formula,
    max_size,
    min_size,
    untrace_size,
)
from haibal_gui.core.text_format import format_count
from haibal_gui.layers.onnx_helpers import SLICE_END


class SliceRange(NamedTuple):
    """A `start:stop:step` range whose bounds may be symbolic."""

    start: Size | None = None
    stop: Size | None = None
    step: int = 1


# A range keeps its axis, a size selects one element and drops the axis, and None adds an axis.
IndexItem = SliceRange | Size | None
_NOTATION_HINT = 'Use NumPy notation, such as ":, 0" or "..., 1:-1".'


class IndexParam(Param[tuple[IndexItem | EllipsisType, ...]]):
    """A NumPy index expression, as text without the square brackets."""

    def parse_value(
        self, raw: Any, scope: Scope, rank: int
    ) -> tuple[IndexItem | EllipsisType, ...]:
        try:
            tree = parse_expression(f"_[{raw}]") if type(raw) in (str, int) else None
        except SizeError:
            tree = None
        if not isinstance(tree, ast.Subscript) or not isinstance(tree.value, ast.Name):
            raise ParamError(f"{raw!r:.60} is not an index. {_NOTATION_HINT}")
        parts = tree.slice.elts if isinstance(tree.slice, ast.Tuple) else [tree.slice]
        index_items = tuple(_parse_item(part, scope) for part in parts)
        if index_items.count(...) > 1:
            raise ParamError('Use "..." at most once.')
        return index_items

    def from_text(self, text: str) -> Any:
        text = text.strip()
        return text[1:-1] if text.startswith("[") and text.endswith("]") else text


def _parse_item(tree: ast.expr, scope: Scope) -> IndexItem | EllipsisType:
    if isinstance(tree, ast.Constant) and (tree.value is None or tree.value is ...):
        return tree.value
    if not isinstance(tree, ast.Slice):
        return evaluate_expression(tree, scope)
    start, stop, step = (
        None if part is None or ast.unparse(part) == "None" else evaluate_expression(part, scope)
        for part in (tree.lower, tree.upper, tree.step)
    )
    if step == 0 or not isinstance(step, int | None):
        raise ParamError(f"A step must be a fixed number other than 0, not {step}.")
    return SliceRange(start, stop, step or 1)


class Slice(Layer, category="Reshaping"):
    """Indexes or slices a tensor, in NumPy notation."""

    aliases = ("index", "GetItem", "select", "narrow")
    is_keras_layer = False
    keeps_dtype = True
    feature_order = FeatureOrder.FORWARDS

    input = Port()
    index = IndexParam(
        'The index expression, batch axis first: ":, 0" is the first time step.',
        palette_default=":, 0",
    )

    @classmethod
    def format_summary(cls, raw: Mapping[str, Any]) -> str:
        return f"[{raw.get('index', '')}]"

    def expand_index(self) -> list[IndexItem]:
        """Return `index` with "..." expanded, so that each input axis has an item."""
        indexed_count = sum(item is not None and item is not ... for item in self.index)
        if indexed_count > self.input.rank:
            raise ShapeError(
                f"index covers {format_count(indexed_count, 'axis', 'axes')}, "
                f"but the input is {self.input}.",
                f"Index at most {self.input.rank}.",
                param="index",
            )
        index_items: list[IndexItem] = []
        for item in self.index if ... in self.index else (*self.index, ...):
            index_items += (
                [SliceRange()] * (self.input.rank - indexed_count) if item is ... else [item]
            )
        return index_items

    def mixes_samples(self) -> bool:
        return any(isinstance(x, SliceRange) and x.step < 0 for x in self.expand_index()[:1])

    def infer_shapes(self, context: InferenceContext) -> None:
        sizes = iter(self.input.shape)
        shape: list[Size] = []
        for item in self.expand_index():
            if item is None:
                shape.append(1)
            elif isinstance(item, SliceRange):
                shape.append(_infer_slice_length(context, item, next(sizes)))
            else:
                size = next(sizes)
                if not context.can_be_at_least(
                    size, 0 - item if _is_negative_index(context, item) else item + 1
                ):
                    raise ShapeError(
                        f"index takes element {item}, but {get_formula(size)} is only {size}.",
                        f"Choose one from 0 to {size - 1}.",
                        param="index",
                        sizes=(size,),
                    )
        context.add_output(shape)

    def get_feature_order(self) -> FeatureOrder:
        return (
            self.feature_order
            if self.expand_index()[-1:] == [SliceRange()]
            else FeatureOrder.DEPENDS
        )

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x, items = builder.get_input(self.input, self.input.dtype), self.expand_index()
        # Iterate from the last axis, so that dropping one does not shift the remaining indices.
        for axis, item in reversed(list(enumerate(item for item in items if item is not None))):
            if not isinstance(item, SliceRange):
                x = builder.add_op("Gather", x, builder.get_size(item), axis=axis)
            elif item != SliceRange():
                first, last = (0, SLICE_END) if item.step > 0 else (-1, -SLICE_END)
                start = first if item.start is None else item.start
                stop = last if item.stop is None else item.stop
                x = builder.add_op("Slice", x, [start], [stop], [axis], [item.step])
        output_items = [item for item in items if item is None or isinstance(item, SliceRange)]
        return x.unsqueeze([axis for axis, item in enumerate(output_items) if item is None])

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        return _emit_subscript(code.get_input(dtype=None), self.index)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        x = code.get_input(dtype=None)
        if not any(isinstance(item, SliceRange) and item.step < 0 for item in self.index):
            return _emit_subscript(x, self.index)
        items, axis = self.expand_index(), 0
        for position, item in enumerate(items):
            if isinstance(item, SliceRange) and item.step < 0:
                x = (
                    x.call_method("flip", axis)
                    if item == SliceRange(step=-1)
                    else build_call("take", x, axis, *item)
                )
                items[position] = SliceRange()
            axis += item is not None
        return x if set(items) == {SliceRange()} else _emit_subscript(x, items)


def _is_negative_index(context: InferenceContext, index: Size) -> bool:
    """Return whether `index` is negative. A symbolic one has its sign for large sizes."""
    low, high = compute_bounds(untrace_size(index))
    is_negative = -low > high
    if is_negative:
        context.can_be_at_least(-1, index)
    else:
        context.can_be_at_least(index, 0)
    return is_negative


def _infer_slice_length(context: InferenceContext, span: SliceRange, size: Size) -> Size:
    # A negative step from `start` to `stop` covers the same range as `stop + 1 : start + 1`.
    shift = int(span.step < 0)
    low, high = (span.stop, span.start) if shift else (span.start, span.stop)
    first: Size = 0
    end = size
    if low is not None:
        first = (
            max_size(size + (low + shift), 0) if _is_negative_index(context, low) else low + shift
        )
    if high is not None:
        end = (
            size - (0 - high - shift)
            if _is_negative_index(context, high)
            else min_size(high + shift, size)
        )
    length = end - first
    if not context.can_be_at_least(length, 1):
        raise ShapeError(
            f"index leaves nothing of {get_formula(size)}, which is {size}.",
            "Use a range within the axis.",
            param="index",
            sizes=(size,),
        )
    return length if abs(span.step) == 1 else ceil_div(length, abs(span.step))


def _emit_subscript(x: SourceExpr, items: Iterable[IndexItem | EllipsisType]) -> SourceExpr:
    return x.get_item(
        *[
            build_slice(item.start, item.stop, None if item.step == 1 else item.step)
            if isinstance(item, SliceRange)
            else item
            for item in items
        ]
    )
