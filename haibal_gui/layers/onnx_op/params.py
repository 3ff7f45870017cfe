"""The parameter types of OnnxOp."""

import json
import math
from typing import Any, NamedTuple, TypeVar

from haibal_gui.core import limits
from haibal_gui.core.layer.params import Param, ParamError, parse_list
from haibal_gui.core.sizes.parsing import Scope, parse_size
from haibal_gui.core.tensors import DTYPE_BYTES
from haibal_gui.layers.onnx_op.shape_rules import StaticOperand

T = TypeVar("T")
WIRE = "wire"
_CONSTANT_DTYPES = (
    *DTYPE_BYTES,
    *("uint64", "int4", "uint4", "int2", "uint2", "object", "float4_e2m1fn", "float8_e8m0fnu"),
    *("float8_e4m3fn", "float8_e4m3fnuz", "float8_e5m2", "float8_e5m2fnuz"),
)


class JsonParam(Param[T]):
    """A parameter that the inspector shows and reads as JSON."""

    def to_text(self, raw: Any) -> str:
        return "" if raw is None else json.dumps(raw, ensure_ascii=False)

    def from_text(self, text: str) -> Any:
        try:
            return json.loads(text, parse_constant=str) if text.strip() else None
        except (ValueError, RecursionError):
            return text  # `parse_value` reports it.


class ConstantOperand(NamedTuple):
    """An operand that is not a wire. Without `values`, it is a weight."""

    dtype: str
    shape: tuple[int, ...]
    values: tuple[Any, ...] | None


class OperandsParam(JsonParam[tuple[ConstantOperand | str | None, ...]]):
    """For each operand: "wire", null if it is omitted, or a constant."""

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> tuple[Any, ...]:
        if not isinstance(raw, list):
            raise ParamError(f'Give a list, such as ["{WIRE}", null].')
        return tuple(x if x in (WIRE, None) else _parse_constant(x, scope) for x in raw)


def _parse_constant(raw: Any, scope: Scope) -> ConstantOperand:
    if not isinstance(raw, dict) or raw.get("dtype") not in _CONSTANT_DTYPES:
        raise ParamError(
            f'{raw!r:.60} is not "{WIRE}", null, or a constant such as '
            '{"dtype": "int64", "shape": [2], "values": [0, 1]}.'
        )
    dtype, values = raw["dtype"], raw.get("values")
    shape = tuple(int(parse_size(size, scope)) for size in parse_list(raw.get("shape", []), scope))
    if min(shape, default=1) < (values is None):
        raise ParamError(f"{list(shape)} is not the shape of a constant.")
    if values is None:
        return ConstantOperand(dtype, shape, None)
    if not isinstance(values, list) or len(values) != math.prod(shape):
        raise ParamError(f"A constant of shape {list(shape)} needs {math.prod(shape):,} values.")
    return ConstantOperand(dtype, shape, tuple(_parse_element(x, dtype, scope) for x in values))


def _parse_element(raw: Any, dtype: str, scope: Scope) -> Any:
    if dtype == "object":
        return str(raw)
    if "float" in dtype and (type(raw) in (int, float) or raw in ("inf", "-inf", "nan")):
        return float(str(raw))
    return raw if isinstance(raw, int) and abs(raw) < 2**64 else parse_size(raw, scope)


class OutputTypesParam(JsonParam[tuple[StaticOperand, ...]]):
    """The dtype of each output, and its shape unless its rank is unknown."""

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> tuple[StaticOperand, ...]:
        if (
            not isinstance(raw, list)
            or not 0 < len(raw) <= limits.MAX_OUTPUT_COUNT
            or not all(isinstance(x, dict) and x.get("dtype") in (None, *DTYPE_BYTES) for x in raw)
        ):
            raise ParamError(
                f"Give 1 to {limits.MAX_OUTPUT_COUNT} types, such as "
                '[{"dtype": "int64", "shape": ["N", 3]}].'
            )
        return tuple(
            StaticOperand(
                item.get("dtype") or "float32",
                None
                if item.get("shape") is None
                else tuple(parse_size(size, scope) for size in parse_list(item["shape"], scope)),
            )
            for item in raw
        )


class MappingParam(JsonParam[dict[str, Any]]):
    """A JSON object whose values have `value_type`."""

    def __init__(self, doc: str, value_type: type, **options: Any) -> None:
        super().__init__(doc, default={}, **options)
        self._value_type = value_type

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> dict[str, Any]:
        if not isinstance(raw, dict) or not all(
            isinstance(value, self._value_type) for value in raw.values()
        ):
            raise ParamError('Give a value for each name, as in {"axis": 1}.')
        return raw


class NameListParam(JsonParam[tuple[str, ...]]):
    def parse_value(self, raw: Any, scope: Scope, rank: int) -> tuple[str, ...]:
        if not isinstance(raw, list) or not all(isinstance(name, str) for name in raw):
            raise ParamError('Give a list of names, such as ["state"].')
        return tuple(raw)
