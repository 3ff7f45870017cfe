"""Base classes and parameters of the general operators."""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.base import Layer, Port
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.params import (
    EnumParam,
    FloatParam,
    Param,
    resolve_variable,
)
from haibal_gui.core.lowering.code_builder import (
    CodeBuilder,
    EmitResult,
    KerasCodeBuilder,
    TorchCodeBuilder,
)
from haibal_gui.core.sizes.parsing import Scope
from haibal_gui.core.sizes.traced import (
    Shape,
    Size,
)
from haibal_gui.layers.broadcasting import promote_dtypes


class Operator(Layer):
    """A tensor operator that treats the batch axis like any other axis."""

    is_keras_layer = False
    keeps_dtype = True
    feature_order = FeatureOrder.DEPENDS

    def emit_code(self, code: CodeBuilder) -> EmitResult:
        """Return the code of an operator that Keras and PyTorch spell alike."""
        raise NotImplementedError

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        return self.emit_code(code)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        return self.emit_code(code)


class AxisOperator(Operator):
    """An operator on some axes of one input, which leaves the other axes as they are."""

    feature_order = FeatureOrder.FORWARDS

    input = Port()

    def get_affected_axes(self) -> Sequence[int]:
        """Return the input axes along which the operator moves or combines elements."""
        raise NotImplementedError

    def mixes_samples(self) -> bool:
        return any(axis % self.input.rank == 0 for axis in self.get_affected_axes())

    def get_feature_order(self) -> FeatureOrder:
        affects_features = {-1, self.input.rank - 1} & set(self.get_affected_axes())
        return FeatureOrder.DEPENDS if affects_features else self.feature_order


class ScalarParam(Param[float]):
    """An integer, a float, "inf" or "-inf". An integer stays one, for data type promotion."""

    _number = FloatParam("")

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> float:
        value = resolve_variable(raw, scope)
        if value in ("inf", "-inf"):
            return math.inf if value == "inf" else -math.inf
        if type(value) is int and abs(value) < 2**31:
            return value
        return ScalarParam._number.parse_value(value, scope, rank)


def promote_with_scalars(dtypes: Sequence[str], scalars: Iterable[float | None]) -> str:
    """Return the common data type. A scalar can change the kind of a type, but not its width."""
    dtype = promote_dtypes(["bool", *dtypes])
    numbers = [scalar for scalar in scalars if scalar is not None]
    if "float" in dtype or not numbers:
        return dtype
    if any(isinstance(number, float) for number in numbers):
        return "float32"
    is_negative_unsigned = dtype.startswith("u") and min(numbers) < 0
    return "int32" if dtype == "bool" or is_negative_unsigned else dtype


def create_index_dtype_param() -> EnumParam:
    return EnumParam("The data type of the indices.", ("int64", "int32"), default="int64")


def normalize_new_axis(axis: int, output_rank: int) -> int:
    """Return the non-negative index of an inserted `axis`, or raise ShapeError."""
    if not -output_rank <= axis < output_rank:
        raise ShapeError(
            f"axis is {axis}, but the output has {output_rank} axes.",
            f"Choose an axis from {-output_rank} to {output_rank - 1}.",
            param="axis",
        )
    return axis % output_rank


def replace_axis(shape: Shape, axis: int, sizes: Iterable[Size]) -> Shape:
    """Return `shape` with `sizes` in place of the non-negative `axis`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])
