"""The interface that `to_onnx` builds with. backends/onnx implements it, so this needs no onnx."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Protocol, TypeAlias

from haibal_gui.core.lowering.onnx_operator import OperatorSpec
from haibal_gui.core.sizes.traced import Size
from haibal_gui.core.tensors import TensorSpec

if TYPE_CHECKING:
    from haibal_gui.core.lowering import ConfigHandle
    from haibal_gui.core.tensors import Inputs


@dataclass(frozen=True, slots=True)
class OnnxValue:
    """One tensor in the ONNX graph. Python operators on it add ONNX nodes."""

    graph: OnnxOps = field(compare=False)
    name: str
    dtype: str

    def __add__(self, other: Operand) -> OnnxValue:
        return self.graph.add_op("Add", self, other)

    def __sub__(self, other: Operand) -> OnnxValue:
        return self.graph.add_op("Sub", self, other)

    def __mul__(self, other: Operand) -> OnnxValue:
        return self.graph.add_op("Mul", self, other)

    def __truediv__(self, other: Operand) -> OnnxValue:
        return self.graph.add_op("Div", self, other)

    def __matmul__(self, other: Operand) -> OnnxValue:
        return self.graph.add_op("MatMul", self, other)

    def __neg__(self) -> OnnxValue:
        return self.graph.add_op("Neg", self)

    def __and__(self, other: OnnxValue) -> OnnxValue:
        return self.graph.add_op("And", self, other)

    def __or__(self, other: OnnxValue) -> OnnxValue:
        return self.graph.add_op("Or", self, other)

    def __invert__(self) -> OnnxValue:
        return self.graph.add_op("Not", self)

    def cast(self, dtype: str) -> OnnxValue:
        return self if dtype == self.dtype else self.graph.add_op("Cast", self, to=dtype)

    def reshape(self, shape: Sequence[Size]) -> OnnxValue:
        """Reshape as in ONNX: 0 copies the size at that index, and -1 is inferred."""
        return self.graph.add_op("Reshape", self, shape)

    def transpose(self, order: Sequence[int]) -> OnnxValue:
        return self.graph.add_op("Transpose", self, perm=tuple(order))

    def unsqueeze(self, axes: Sequence[int]) -> OnnxValue:
        return self.graph.add_op("Unsqueeze", self, axes) if axes else self

    def squeeze(self, axes: Sequence[int]) -> OnnxValue:
        return self.graph.add_op("Squeeze", self, axes) if axes else self

    def reduce(self, reduction: str, axes: Sequence[int], *, keep_dims: bool = True) -> OnnxValue:
        """Add the ONNX operator `Reduce{reduction}`: Sum, Mean, Max, Min or Prod."""
        if not axes:
            return self
        if self.dtype == "bool":
            return self.cast("int32").reduce(reduction, axes, keep_dims=keep_dims).cast("bool")
        return self.graph.add_op(f"Reduce{reduction}", self, axes, keepdims=int(keep_dims))


# A number takes the type of the operator's other operands. Sizes, which may be symbolic, become a
# vector of int64. None leaves an optional input out.
Operand: TypeAlias = OnnxValue | float | Sequence[Size] | None
LoweredOutputs: TypeAlias = OnnxValue | Sequence[OnnxValue]
# Given the states and this step of each sequence, it returns the new states and this step's output.
ScanFunction: TypeAlias = Callable[
    [Sequence[OnnxValue], Sequence[OnnxValue]], tuple[Sequence[OnnxValue], OnnxValue]
]


class OnnxOps(Protocol):
    """Adds operators and constants. Identical requests are deduplicated."""

    def add_op(self, op_type: str, *operands: Operand, **attributes: Any) -> OnnxValue: ...

    def add_multi_output_op(
        self, count: int, op_type: str, *operands: Operand, **attributes: Any
    ) -> list[OnnxValue]:
        """Add an operator with `count` outputs."""

    def add_constant(
        self, values: Sequence[float], shape: Sequence[int], dtype: str = "float32"
    ) -> OnnxValue: ...

    def get_size(self, size: Size) -> OnnxValue:
        """Return an int64 scalar. A symbolic `size` is computed from the model's input shapes."""

    def add_scan(
        self,
        step: ScanFunction,
        states: Sequence[OnnxValue],
        sequences: Sequence[OnnxValue],
        *,
        backwards: bool,
    ) -> tuple[Sequence[OnnxValue], OnnxValue]:
        """Loop along axis 1. Return the final states, and the outputs in iteration order."""


class OnnxBuilder(OnnxOps, Protocol):
    """The builder that `Layer.to_onnx` receives.

    The values that `to_onnx` returns are cast to the inferred dtypes. An output with an inferred
    mask gets the first input's, unless the layer calls `set_mask`.
    """

    @property
    def outputs(self) -> Sequence[TensorSpec]:
        """The layer's inferred outputs."""

    def get_input(self, tensor: TensorSpec, dtype: str = "float32") -> OnnxValue:
        """Return the value of a port's `tensor`, in an ONNX Runtime type that can hold `dtype`."""

    def get_exact_input(self, tensor: TensorSpec) -> OnnxValue:
        """Return the value of a port's `tensor` in its own dtype, however narrow."""

    def add_verbatim_op(
        self, spec: OperatorSpec, operands: Sequence[OnnxValue | None]
    ) -> list[OnnxValue]:
        """Add the operator `spec` as it is. It computes this layer's outputs."""

    def bind_sizes(self, shape: Sequence[Size], value: OnnxValue) -> None:
        """Define the unbound symbols of `shape` by the run-time shape of `value`."""

    def get_mask(self, tensor: TensorSpec, rank: int) -> OnnxValue | None:
        """Return the mask of `tensor`, false at padding, expanded or OR-reduced to `rank`."""

    def set_mask(self, mask: OnnxValue) -> None: ...

    def get_weight(self, name: str) -> OnnxValue:
        """Return the weight `name`, in Keras's layout."""

    def expose_value(self, name: str, value: OnnxValue) -> None:
        """Make the intermediate `value` available to probes as `name`."""

    def declare_index_range(self, ids: OnnxValue, rows: int) -> None:
        """Record the index range of `ids`, for generating and validating inputs."""

    def add_assertion(self, condition: OnnxValue, name: str, message: str) -> OnnxValue:
        """Return a scalar True, which the layer must use, or fail if `condition` is false.

        A run reports `message`. In an exported model, the operator called `name` fails.
        """

    def bind_tensor(
        self, tensor: TensorSpec, value: OnnxValue, mask: OnnxValue | None
    ) -> TensorSpec:
        """Bind `value` and `mask` to a copy of `tensor`, for a wrapped layer's port."""

    def lower_wrapped_layer(
        self, inner: ConfigHandle, inputs: Inputs, prefix: str = ""
    ) -> Sequence[TensorSpec]:
        """Lower the wrapped layer `inner`, whose weight names have `prefix`."""

    def mark_unsupported(self, reason: str) -> LoweredOutputs:
        """Return placeholder outputs that raise an error with `reason` only if they are used."""
