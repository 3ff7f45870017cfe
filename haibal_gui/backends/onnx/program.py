"""A list of ONNX operators under construction. It holds no weights, so building is cheap."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any, NamedTuple

from haibal_gui.analysis.weight_tables import WeightKey
from haibal_gui.backends.onnx.nan_propagation import NAN_DROPPING_OPERATORS, propagate_nan
from haibal_gui.core.lowering.onnx_builder import OnnxValue, Operand, ScanFunction
from haibal_gui.core.sizes.algebra import Atom, SymbolicSize, create_symbol
from haibal_gui.core.sizes.traced import Size, untrace_size
from haibal_gui.core.unique_names import UniqueNameGenerator

_COMPARISON_OPERATORS = ("Equal", "Less", "LessOrEqual", "Greater", "GreaterOrEqual")
# Pseudo-operators. The first two become initializers, and the last an error.
CONSTANT, WEIGHT, BLOCKED = "constant", "weight", "blocked"
VERBATIM = "verbatim"  # Stands for the `OperatorSpec` in its "spec" attribute.


class ScanBody(NamedTuple):
    """The inputs and outputs of a Scan body."""

    inputs: Sequence[OnnxValue]
    outputs: Sequence[OnnxValue]


@dataclass(slots=True, eq=False)
class OnnxOperator:
    """One ONNX operator, or a constant, weight or unsupported-layer marker."""

    op_type: str
    inputs: tuple[str, ...]
    outputs: list[OnnxValue]
    attributes: dict[str, Any]
    layer: str  # The path of the layer that created it.

    def get_dependencies(self) -> Iterable[str]:
        body = self.attributes.get("body")
        return (*self.inputs, *[value.name for value in body.outputs]) if body else self.inputs


class OnnxProgram:
    """A list of operators with common subexpression elimination and symbolic sizes."""

    def __init__(self) -> None:
        self.layer = ""  # The layer being lowered, after which new values are named.
        # Values hold this weak proxy, which avoids a reference cycle.
        self.weak_proxy: OnnxProgram = weakref.proxy(self)
        self.producers: dict[str, OnnxOperator] = {}
        self.loop_values: set[str] = set()  # The values that change from step to step of a Scan.
        self._ops: list[OnnxOperator] = []
        self._outputs_by_signature: dict[tuple[Any, ...], list[OnnxValue]] = {}
        self._sizes: dict[SymbolicSize, OnnxValue] = {}
        # The marker of each symbol that was used with no source. A later layer may still bind it.
        self._unbound_sizes: dict[SymbolicSize, OnnxOperator] = {}
        self._is_sorted = True
        self._names = UniqueNameGenerator()

    def generate_name(self, name: str) -> str:
        """Return an unused value name that is based on `name`."""
        sanitized = name.replace("\0", "?").encode(errors="replace").decode() or "_"
        return self._names.generate_name(sanitized)

    def add_op(self, op_type: str, *operands: Operand, **attributes: Any) -> OnnxValue:
        if op_type in NAN_DROPPING_OPERATORS:
            (result,) = self.add_multi_output_op(1, op_type, *operands, **attributes)
            return propagate_nan(result, op_type, operands, attributes)
        x = operands[0]
        if not isinstance(x, OnnxValue) or op_type not in ("Transpose", "Squeeze"):
            return self.add_multi_output_op(1, op_type, *operands, **attributes)[0]
        # Cancel inverse Transpose and Unsqueeze/Squeeze pairs between adjacent layers.
        producer = self.producers.get(x.name)
        if op_type == "Squeeze":
            axes = self._lower_operand(operands[1], "int64")
            if producer and producer.op_type == "Unsqueeze" and producer.inputs[1] == axes:
                return OnnxValue(self.weak_proxy, producer.inputs[0], x.dtype)
            return self.add_multi_output_op(1, op_type, *operands)[0]
        order = attributes["perm"]
        if producer and producer.op_type == "Transpose":
            x = OnnxValue(self.weak_proxy, producer.inputs[0], x.dtype)
            order = tuple(producer.attributes["perm"][axis] for axis in order)
        return (
            x
            if order == tuple(range(len(order)))
            else self.add_multi_output_op(1, op_type, x, perm=order)[0]
        )

    def add_multi_output_op(
        self, count: int, op_type: str, *operands: Operand, **attributes: Any
    ) -> list[OnnxValue]:
        typed = operands[1:] if op_type == "Where" else operands
        dtype = next((x.dtype for x in typed if isinstance(x, OnnxValue)), "float32")
        # ONNX Runtime 1.32 can crash on an omitted input that comes last, so none is written.
        while operands[-1] is None:
            operands = operands[:-1]
        inputs = tuple(self._lower_operand(operand, dtype) for operand in operands)
        dtype = (
            "bool" if op_type in _COMPARISON_OPERATORS else "int64" if op_type == "Shape" else dtype
        )
        return self._add_deduplicated(
            op_type, inputs, [attributes.get("to", dtype)] * count, attributes
        )

    def add_constant(
        self, values: Sequence[float], shape: Sequence[int], dtype: str = "float32"
    ) -> OnnxValue:
        return self._add_deduplicated(
            CONSTANT, (), [dtype], {"values": values, "shape": tuple(shape)}
        )[0]

    def add_weight(self, key: WeightKey, count: int) -> OnnxValue:
        """Return the value of weight `key`. All layers that use it share one initializer."""
        name = "/".join(map(str, (*key.path, key.name)))
        return self._add_deduplicated(WEIGHT, (), ["float32"], {"key": key, "count": count}, name)[
            0
        ]

    def add_identity(self, value: OnnxValue, name: str) -> OnnxValue:
        """Return an Identity copy of `value` under `name`, which must be unique."""
        copy = OnnxValue(self.weak_proxy, name, value.dtype)
        self.append_operator("Identity", (value.name,), [copy], {})
        return copy

    def add_scan(
        self,
        step: ScanFunction,
        states: Sequence[OnnxValue],
        sequences: Sequence[OnnxValue],
        *,
        backwards: bool,
    ) -> tuple[Sequence[OnnxValue], OnnxValue]:
        operands = [*states, *sequences]
        inputs = [self.create_value("step", value.dtype) for value in operands]
        self.loop_values.update(value.name for value in inputs)
        next_states, output = step(inputs[: len(states)], inputs[len(states) :])
        body_outputs = [
            self.add_identity(x, self.create_value("next", x.dtype).name)
            for x in (*next_states, output)
        ]
        results = [self.create_value("Scan", value.dtype) for value in body_outputs]
        attributes = {
            "body": ScanBody(inputs, body_outputs),
            "num_scan_inputs": len(sequences),
            "scan_input_axes": [1] * len(sequences),
            "scan_input_directions": [int(backwards)] * len(sequences),
            "scan_output_axes": [1],
        }
        self.append_operator("Scan", tuple(value.name for value in operands), results, attributes)
        return results[:-1], results[-1]

    def bind_size(self, size: SymbolicSize, source: OnnxValue, axis: int) -> None:
        """Bind `size` to `axis` of `source`, and solve for its symbol if `size` is linear."""
        value = self.add_op("Shape", source, start=axis, end=axis + 1).squeeze([0])
        self._sizes.setdefault(size, value)
        if marker := self._unbound_sizes.pop(size, None):
            marker.op_type, marker.inputs, marker.attributes = "Identity", (value.name,), {}
            self._is_sorted = False
        name = create_symbol(min(size.names))
        assert isinstance(name, SymbolicSize)
        (factors,) = name.terms
        if name not in self._sizes and set(size.terms) <= {factors, ()}:
            self._sizes[name] = (value - size.terms.get((), 0)) / size.terms[factors]

    def get_size(self, size: Size) -> OnnxValue:
        size = untrace_size(size)
        if isinstance(size, int):
            return self.add_constant([size], (), "int64")
        if size not in self._sizes:
            terms = []
            for factors, count in size.terms.items():
                scale = [] if count == 1 and factors else [self.get_size(count)]
                terms.append(reduce(OnnxValue.__mul__, [*map(self._lower_atom, factors), *scale]))
            self._sizes[size] = reduce(OnnxValue.__add__, terms)
        return self._sizes[size]

    def create_value(self, op_type: str, dtype: str) -> OnnxValue:
        return OnnxValue(self.weak_proxy, self.generate_name(f"{self.layer}/{op_type}"), dtype)

    def append_operator(
        self,
        op_type: str,
        inputs: tuple[str, ...],
        outputs: list[OnnxValue],
        attributes: dict[str, Any],
    ) -> None:
        op = OnnxOperator(op_type, inputs, outputs, attributes, self.layer)
        self._ops.append(op)
        is_in_loop = not self.loop_values.isdisjoint(inputs)
        for value in outputs:
            self.producers[value.name] = op
            if is_in_loop:
                self.loop_values.add(value.name)

    def add_unsupported(self, reason: str, dtype: str) -> OnnxValue:
        value = self.create_value(BLOCKED, dtype)
        self.append_operator(BLOCKED, (), [value], {"reason": reason})
        return value

    def require(self, condition: OnnxValue, name: str, message: str) -> OnnxValue:
        """Return a scalar True whose computation fails if the scalar `condition` is false.

        ONNX has no assertion operator, so this is a Gather whose index is then out of range.
        """
        inputs = self.add_constant([True], [1], "bool").name, (~condition).cast("int64").name
        attributes = {"doc_string": message}
        return self._add_deduplicated(
            "Gather", inputs, ["bool"], attributes, f"{self.layer}/{name}"
        )[0]

    def find_required_operators(self, outputs: Iterable[OnnxValue]) -> list[OnnxOperator]:
        """Return the operators that `outputs` depend on, in topological order."""
        if not self._is_sorted:
            self._sort_operators()
        names, required_ops = {value.name for value in outputs}, []
        for op in reversed(self._ops):
            if any(value.name in names for value in op.outputs):
                names.update(op.get_dependencies())
                required_ops.append(op)
        return required_ops[::-1]

    def _sort_operators(self) -> None:
        """Move the operators that compute a data-dependent size before its first use."""
        pending, visited = self._ops[::-1], set[OnnxOperator]()
        ordered: dict[OnnxOperator, None] = {}
        while pending:
            if (op := pending[-1]) in visited:
                ordered.setdefault(pending.pop())
                continue
            visited.add(op)
            producers = map(self.producers.get, op.get_dependencies())
            pending += [x for x in producers if x and x not in visited][::-1]
        self._ops, self._is_sorted = list(ordered), True

    def _lower_atom(self, atom: Atom) -> OnnxValue:
        if atom.kind == "name":
            name = create_symbol(atom.text)
            assert isinstance(name, SymbolicSize)
            reason = f"No input's shape gives {name}. Give it a value, as with --set {name}=8."
            if name not in self._sizes:
                self._sizes[name] = self.add_unsupported(reason, "int64")
                self._unbound_sizes[name] = self._ops[-1]
            return self._sizes[name]
        left, right = map(self.get_size, atom.operands)
        if atom.kind == "//":
            # Div rounds toward zero, and Mod takes the divisor's sign, as Python's does.
            return (left - self.add_op("Mod", left, right)) / right
        return self.add_op(atom.kind.capitalize(), left, right)

    def _lower_operand(self, operand: Operand, dtype: str) -> str:
        if operand is None:
            return ""
        if isinstance(operand, OnnxValue):
            return operand.name
        if isinstance(operand, int | float):
            return self.add_constant([operand], (), dtype).name
        sizes = [untrace_size(size) for size in operand]
        numbers = [size for size in sizes if isinstance(size, int)]
        if len(numbers) == len(sizes):
            return self.add_constant(numbers, [len(numbers)], "int64").name
        return self.add_op(
            "Concat", *[self.get_size(size).unsqueeze([0]) for size in sizes], axis=0
        ).name

    def _add_deduplicated(
        self,
        op_type: str,
        inputs: tuple[str, ...],
        dtypes: list[str],
        attributes: dict[str, Any],
        name: str = "",
    ) -> list[OnnxValue]:
        """Add an operator unless an identical one exists, and return its outputs."""
        key = (op_type, inputs, repr(attributes), *dtypes)
        outputs = self._outputs_by_signature.get(key)
        if outputs is None:
            name = name or f"{self.layer}/{op_type}"
            outputs = self._outputs_by_signature[key] = [
                OnnxValue(self.weak_proxy, self.generate_name(name), x) for x in dtypes
            ]
            self.append_operator(op_type, inputs, outputs, attributes)
        return list(outputs)
