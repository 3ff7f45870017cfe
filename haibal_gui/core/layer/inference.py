"""Shape inference for one layer, and the checks that layers share."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from haibal_gui.core import limits
from haibal_gui.core.diagnostics import (
    Diagnostic,
    InsertLayer,
    QuickFixCandidate,
    RankMismatch,
    ShapeError,
)
from haibal_gui.core.layer.traits import VECTORIZER_RANKS, BindableConfig, MaskPolicy
from haibal_gui.core.sizes import conditions
from haibal_gui.core.sizes.algebra import SizeError, SymbolicSize, list_symbols
from haibal_gui.core.sizes.traced import (
    Shape,
    Size,
    SizeOrigin,
    TracedSize,
    format_shape,
    get_formula,
    select_simpler,
    start_trace,
    untrace_size,
)
from haibal_gui.core.tensors import AxisPartition, Inputs, TensorSpec, WeightSpec
from haibal_gui.core.text_format import format_count, format_list

_MASK_DROPPED_MESSAGE = "The padding mask ends here: later layers will treat padding as data."


class InferenceContext:
    """Collects the outputs, weights, MACs and diagnostics of one layer for given inputs."""

    __slots__ = (
        "_first_input",
        "_trainable",
        "axes",
        "config",
        "diagnostics",
        "inputs",
        "macs",
        "outputs",
        "parameter_count",
        "weights",
    )

    def __init__(self, config: BindableConfig, inputs: Inputs) -> None:
        self.config = config
        self.inputs = inputs
        self.outputs: list[TensorSpec] = []
        self.weights: list[WeightSpec] = []
        self.diagnostics: list[Diagnostic] = []
        self.parameter_count = 0
        self.macs: Size = 0
        # What each axis means, by the name of a port or the index of an output.
        self.axes: dict[str | int, Sequence[str]] = {}
        self._trainable = config.values.get("trainable", True)
        self._first_input: TensorSpec | None = None
        for name in config.layer_class.ports:
            first = inputs.get(name)
            self._first_input = first[0] if isinstance(first, tuple) else first
            break

    def add_output(
        self,
        shape: Iterable[Size],
        *,
        dtype: str | None = None,
        mask_rank: int | None = None,
        axes: Sequence[str] = (),
        batched: bool | None = None,
    ) -> None:
        """Append an output. `dtype` and `mask_rank` default to what the layer's traits imply.

        Each axis inherits the meaning of its source size, unless `axes` names the meanings.
        """
        shape = tuple(shape)
        for size in shape:
            if type(size) is not int or not 0 < size <= limits.MAX_SIZE:
                self._check_size(size, shape)
        if len(shape) > limits.MAX_RANK:
            raise ShapeError(
                f"The output would have {len(shape)} axes; the limit is {limits.MAX_RANK}."
            )
        first_input, layer_class = self._first_input, self.config.layer_class
        if dtype is None:
            dtype = first_input.dtype if first_input and layer_class.keeps_dtype else "float32"
        if mask_rank is None:
            mask_rank = first_input.mask_rank if first_input and not self.outputs else 0
            if mask_rank and layer_class.mask_policy is not MaskPolicy.PASS:
                mask_rank = 0
                if layer_class.mask_policy is MaskPolicy.DROP:
                    self.drop_mask()
        if axes:
            self.axes[len(self.outputs)] = axes
        if batched is None:
            batched = (
                first_input is None
                or first_input.is_batched
                or any(t.is_batched for t in self.iter_input_tensors())
            )
        keeps_batch_axis = (
            first_input is not None
            and first_input.is_batched
            and first_input.moved_batch_size is None
            and first_input.shape[:1] == shape[:1]
        )
        batch_size = None if keeps_batch_axis else self._find_moved_batch_size(shape)
        self.outputs.append(TensorSpec(shape, dtype, mask_rank, batched, batch_size))

    def _find_moved_batch_size(self, shape: Shape) -> Size | None:
        """Return the inputs' batch size, or None if it is the first size of `shape`."""
        sizes = [untrace_size(t.batch_size) for t in self.iter_input_tensors() if t.is_batched]
        # An Input with a fixed first size may have no batch axis, so symbolic sizes come first.
        sizes = [size for size in sizes if isinstance(size, SymbolicSize)] or sizes
        return None if not sizes or (shape and shape[0] in sizes) else sizes[0]

    def iter_input_tensors(self) -> Iterator[TensorSpec]:
        """Yield the tensor of each incoming wire."""
        for port_value in self.inputs.values():
            yield from port_value if isinstance(port_value, tuple) else (port_value,)

    def add_weight(
        self,
        name: str,
        shape: Iterable[Size],
        initializer: Any = "zeros",
        *,
        trainable: bool = True,
        parts: AxisPartition | None = None,
    ) -> None:
        """Append a weight. Add weights in Keras's order."""
        shape = tuple(shape)
        count = 1
        for size in shape:
            count *= size if type(size) is int else self.require_static(size, f"The size of {name}")
        self.parameter_count += count
        self.weights.append(
            WeightSpec(name, shape, initializer, trainable and self._trainable, parts)
        )

    def add_macs(self, count: Size) -> None:
        """Add `count` multiply-accumulate operations per index of the first output's axis 0."""
        self.macs = self.macs + count

    def add_note(self, message: str) -> None:
        diagnostic = Diagnostic("note", message)
        if diagnostic not in self.diagnostics:
            self.diagnostics.append(diagnostic)

    def add_warning(
        self,
        message: str,
        hint: str = "",
        param: str | None = None,
        quick_fixes: Iterable[QuickFixCandidate] = (),
    ) -> None:
        self.diagnostics.append(Diagnostic("warning", message, hint, param, (), tuple(quick_fixes)))

    def drop_mask(self) -> None:
        self.add_note(_MASK_DROPPED_MESSAGE)

    def infer_wrapped_layer(
        self, inner: BindableConfig, inputs: Inputs, prefix: str = ""
    ) -> InferenceContext:
        """Infer the wrapped layer `inner`, and adopt its weights and diagnostics but not its
        MACs.
        """
        result = InferenceContext(inner, inputs)
        result._trainable = result._trainable and self._trainable
        try:
            inner.bind_inputs(inputs).infer_shapes(result)
        except ShapeError as error:
            # The inner layer's quick fixes name its own ports and parameters, not the wrapper's.
            diagnostic = error.diagnostic
            param = "layer" if diagnostic.param else None
            raise ShapeError(
                diagnostic.message,
                diagnostic.hint,
                param=param,
                sizes=diagnostic.sizes,
                quick_fixes=self._convert_rank_mismatches(diagnostic, inputs),
            ) from None
        self.parameter_count += result.parameter_count
        self.diagnostics += [
            f._replace(quick_fixes=()) for f in result.diagnostics if f not in self.diagnostics
        ]
        self.weights += [
            WeightSpec(
                prefix + weight.name,
                weight.shape,
                weight.initializer,
                weight.trainable,
                weight.parts,
            )
            for weight in result.weights
        ]
        return result

    def _convert_rank_mismatches(
        self, diagnostic: Diagnostic, inner_inputs: Inputs
    ) -> Iterator[RankMismatch]:
        """Restate a wrapped layer's rank mismatches for the tensors on the wrapper's ports."""
        for mismatch in diagnostic.quick_fixes:
            if isinstance(mismatch, RankMismatch):
                outer, inner = self.inputs.get(mismatch.port), inner_inputs.get(mismatch.port)
                if isinstance(outer, TensorSpec) and isinstance(inner, TensorSpec):
                    expected_rank = mismatch.expected_rank + outer.rank - inner.rank
                    yield mismatch._replace(expected_rank=expected_rank)

    def can_be_equal(self, left: Size, right: Size) -> bool:
        """Return whether the sizes can be equal. Add a note if that depends on their symbols."""
        return left == right or self._accept_condition(
            conditions.check_equal(untrace_size(left), untrace_size(right))
        )

    def can_be_at_least(self, size: Size, minimum: Size) -> bool:
        """Return whether `size` can be at least `minimum`. Add a note if that is conditional."""
        if type(size) is int and type(minimum) is int:
            return size >= minimum
        return self._accept_condition(
            conditions.check_at_least(untrace_size(size), untrace_size(minimum))
        )

    def can_divide(self, divisor: Size, size: Size) -> bool:
        """Return whether `size` can be a multiple of `divisor`.

        Add a note if that is conditional.
        """
        if type(size) is int and type(divisor) is int:
            return size % divisor == 0
        return self._accept_condition(
            conditions.check_divisible(untrace_size(size), untrace_size(divisor))
        )

    def require_equal(
        self, left: Size, right: Size, hint: str, quick_fixes: Iterable[QuickFixCandidate] = ()
    ) -> Size:
        """Return the simpler of two sizes, or raise ShapeError if they cannot be equal."""
        if not self.can_be_equal(left, right):
            axes = {origin.axis for size in (left, right) for origin in start_trace(size).origins}
            location = f" on axis {axes.pop()}" if len(axes) == 1 and None not in axes else ""
            raise ShapeError(
                f"{get_formula(left)} and {get_formula(right)} must match{location}: "
                f"{left} against {right}.",
                hint,
                sizes=(left, right),
                quick_fixes=quick_fixes,
            )
        return select_simpler(left, right)

    def require_static(self, size: Size, subject: str) -> int:
        """Return `size` as an int, or raise a ShapeError that starts with `subject`."""
        value = untrace_size(size)
        if isinstance(value, SymbolicSize):
            source = (
                f"{get_formula(size)} is {value}"
                if get_formula(size) != str(value)
                else f"it is {value}"
            )
            origins = size.origins if isinstance(size, TracedSize) else ()
            raise ShapeError(
                f"{subject} must be fixed, but {source}.",
                f"Give {format_list(list_symbols([value]))} a value, in the variables or where "
                "it is used.",
                param=next((origin.name for origin in origins if origin.axis is None), None),
                sizes=(size,),
            )
        return value

    def require_axes(self, port: str, axes: Sequence[str]) -> None:
        """Check the rank on `port` and record the meanings `axes`. "..." matches any axes."""
        tensor = self.inputs.get(port) or self.inputs[self.config.layer_class.ports[port].fallback]
        assert isinstance(tensor, TensorSpec)
        rank = len(tensor.shape)
        axis_names = axes
        if "..." in axes:
            ellipsis_index = axes.index("...")
            axis_names = (
                *axes[:ellipsis_index],
                *[""] * (rank - len(axes) + 1),
                *axes[ellipsis_index + 1 :],
            )
        if rank != len(axis_names):
            expected_rank = f"at least {len(axis_names)}" if "..." in axes else len(axis_names)
            raise ShapeError(
                f"{self.config.layer_class.title} needs {port} to have {expected_rank} axes, "
                f"{format_shape(axes)}, but it has {rank}: {tensor}.",
                "Flatten, pool or reshape it first."
                if rank > len(axis_names)
                else "Connect a tensor that has these axes.",
                quick_fixes=list_rank_fixes(tensor, len(axis_names), port),
            )
        self.axes[port] = axis_names

    def normalize_axis(self, axis: int, tensor: TensorSpec, param: str = "axis") -> int:
        """Return `axis` as a non-negative index into `tensor`, or raise ShapeError."""
        if not -tensor.rank <= axis < tensor.rank:
            raise ShapeError(
                f"{param} is {axis}, but {tensor} has only "
                f"{format_count(tensor.rank, 'axis', 'axes')}.",
                f"Choose an axis from {-tensor.rank} to {tensor.rank - 1}.",
                param=param,
            )
        return axis % tensor.rank

    def normalize_axes(
        self, axes: Iterable[int], tensor: TensorSpec, param: str = "axis"
    ) -> list[int]:
        """Return `axes` as non-negative indices. Raise ShapeError if empty or repeated."""
        normalized_axes = [self.normalize_axis(axis, tensor, param) for axis in axes]
        if not normalized_axes or len(set(normalized_axes)) < len(normalized_axes):
            raise ShapeError(f"{param} must name at least one axis, and none twice.", param=param)
        return normalized_axes

    def _accept_condition(self, condition: conditions.SizeCondition) -> bool:
        if isinstance(condition, str):
            self.add_note(f"This works only when {condition}.")
        return bool(condition)

    def _check_size(self, size: Size, shape: Shape) -> None:
        value = untrace_size(size)
        if isinstance(value, int) and not 0 < value <= limits.MAX_SIZE:
            reason = "is empty" if value < 1 else "exceeds the limit of 2**63"
            raise ShapeError(
                f"The output would be {format_shape(shape)}: {get_formula(size)} {reason}.",
                sizes=(size,),
            )


def list_rank_fixes(
    tensor: TensorSpec, rank: int, port: str, slot: int = 0
) -> list[QuickFixCandidate]:
    """Return the quick fix candidates for a `tensor` on `port` that should have `rank` axes."""
    if rank == tensor.rank:
        return []
    vectorizers = [
        name
        for spatial_rank in ((0, tensor.rank - 2) if rank == 2 < tensor.rank else ())
        for name, vectorizer_rank in VECTORIZER_RANKS.items()
        if vectorizer_rank == spatial_rank
    ]
    return [
        RankMismatch(rank, port, slot),
        *[
            InsertLayer(f"Insert {type_name}", type_name, {}, port, slot)
            for type_name in vectorizers
        ],
    ]


def infer_layer_shapes(config: BindableConfig, inputs: Inputs) -> InferenceContext:
    """Infer one layer with untraced sizes. On failure, the result has errors and no outputs."""
    context = InferenceContext(config, inputs)
    try:
        config.bind_inputs(inputs).infer_shapes(context)
    except (ShapeError, SizeError):
        context = InferenceContext(config, inputs)
    if context.diagnostics or len(context.outputs) < len(config.outputs):
        # Diagnostics need the formulas and origins that only traced sizes have.
        context.diagnostics = explain_layer(config, inputs).diagnostics
    return context


def explain_layer(config: BindableConfig, inputs: Inputs) -> InferenceContext:
    """Infer one layer with traced sizes, so that every size in the result has its formula."""
    traced_inputs: dict[str, TensorSpec | tuple[TensorSpec, ...]] = {}
    for name, port in config.layer_class.ports.items():
        source = name if name in inputs else port.fallback
        port_value = inputs.get(source)
        if isinstance(port_value, tuple):
            traced_inputs[name] = tuple(
                _trace_tensor(tensor, f"{name}[{slot}]", source, slot)
                for slot, tensor in enumerate(port_value)
            )
        elif port_value is not None:
            traced_inputs[name] = _trace_tensor(port_value, name, source, 0)
    context = InferenceContext(config.to_traced(), traced_inputs)
    try:
        context.config.bind_inputs(traced_inputs).infer_shapes(context)
    except (ShapeError, SizeError) as error:
        context.outputs, context.weights = [], []
        context.diagnostics = [
            error.diagnostic if isinstance(error, ShapeError) else Diagnostic("error", str(error))
        ]
    return context


def _trace_tensor(tensor: TensorSpec, label: str, port: str, slot: int) -> TensorSpec:
    shape = tuple(
        start_trace(size, f"{label}[{axis}]", SizeOrigin(port, axis, slot))
        for axis, size in enumerate(tensor.shape)
    )
    return TensorSpec(
        shape, tensor.dtype, tensor.mask_rank, tensor.is_batched, tensor.moved_batch_size
    )
