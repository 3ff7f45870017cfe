"""The operator graph that import passes rewrite: values, operators and recovered layers."""

from __future__ import annotations

import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from haibal_gui.core.lowering.onnx_operator import OperatorSpec
from haibal_gui.core.sizes.algebra import UntracedSize, create_symbol, list_symbols
from haibal_gui.core.unique_names import UniqueNameGenerator
from haibal_gui.importers.onnx.stored_arrays import StoredArray
from haibal_gui.layers.onnx_op.layer import MAX_INFERRED_VALUE_COUNT
from haibal_gui.layers.onnx_op.shape_rules import RuleContext, Sizes, StaticOperand
from haibal_gui.serialization.arrays.array_file import Array, ArrayFile
from haibal_gui.serialization.arrays.derived_arrays import evaluate_expression

LAYER_DOMAIN = "haibal layer"  # The domain of an operator that is already a layer.
# A constant up to this length is in memory, and takes part in constant folding.
MAX_FOLDED_COUNT = 4096


@dataclass(eq=False, slots=True, repr=False)
class Value:
    """A tensor: a model input, a constant, or the output of `producer`."""

    name: str  # In the source file. Empty for a value that a pass created.
    dtype: str
    shape: Sizes | None  # None if the rank is unknown.
    # The elements of a small constant. The dtype is `object` if some are symbolic sizes.
    array: Array | None = None
    stored: StoredArray | None = None  # Where the file has this constant, whatever its length.
    producer: Operator | None = None
    consumers: list[Operator] = field(default_factory=list)  # One entry for each use.
    is_output: bool = False

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype} {self.shape}"

    @property
    def is_constant(self) -> bool:
        """Whether the elements depend on nothing but the sizes of tensors."""
        return self.array is not None or self.stored is not None

    @property
    def is_symbolic(self) -> bool:
        return self.array is not None and self.array.dtype == object and self.dtype != "object"

    @property
    def rank(self) -> int | None:
        return None if self.shape is None else len(self.shape)

    @property
    def element_count(self) -> int | None:
        """The number of elements, or None unless the shape is static."""
        count = None if self.shape is None else math.prod(self.shape)
        return count if isinstance(count, int) else None

    @property
    def scalar(self) -> Any:
        """The only element of a constant, as a Python number or a size. Otherwise None."""
        return self.array.item() if self.array is not None and self.array.size == 1 else None

    @property
    def elements(self) -> list[Any] | None:
        """The elements of a small constant in row-major order. Otherwise None."""
        return None if self.array is None else self.array.ravel().tolist()

    @property
    def sole_consumer(self) -> Operator | None:
        """The operator that uses this value, unless anything else does too."""
        return self.consumers[0] if len(set(self.consumers)) == 1 and not self.is_output else None

    def describe_operand(self) -> StaticOperand:
        is_short = self.array is not None and self.array.size <= MAX_INFERRED_VALUE_COUNT
        return StaticOperand(
            self.dtype, self.shape, tuple(self.elements or ()) if is_short else None
        )


class LayerDetails(NamedTuple):
    """What an operator in `LAYER_DOMAIN` has besides its type and its parameters."""

    ports: tuple[str, ...]  # The port of each input.
    output_names: tuple[str, ...]
    weights: Mapping[str, StoredArray]  # In Keras's layout.


@dataclass(eq=False, slots=True, repr=False)
class Operator:
    """An ONNX operator, or a layer. A layer's `attributes` are its parameters."""

    spec: OperatorSpec
    inputs: list[Value | None]
    outputs: list[Value]
    scope: tuple[str, ...] = ()  # The path of its module, such as ("encoder", "layer", "0").
    position: int = 0  # Its index in the file, or that of the operator that it replaces.
    layer: LayerDetails | None = None
    is_rejected: bool = False  # By ONNX's shape inference.

    def __repr__(self) -> str:
        return f"{self.spec.title}({self.inputs}, {self.attributes!s:.200}) -> {self.outputs}"

    @property
    def op_type(self) -> str:
        return self.spec.op_type

    @property
    def attributes(self) -> Mapping[str, Any]:
        return self.spec.attributes

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def is_onnx(self, *op_types: str) -> bool:
        return not self.spec.domain and self.op_type in op_types

    def is_layer(self, *type_names: str) -> bool:
        return self.layer is not None and self.op_type in type_names

    def get_input(self, index: int) -> Value | None:
        """Return the input at `index`, or None if it is omitted."""
        return self.inputs[index] if index < len(self.inputs) else None

    def describe_operands(self) -> list[StaticOperand | None]:
        return [value.describe_operand() if value else None for value in self.inputs]

    def create_rule_context(self) -> RuleContext:
        return RuleContext(self.spec, self.describe_operands())


class OperatorGraph:
    """The operators that remain after constant folding. `file` has the stored arrays."""

    def __init__(self, file: ArrayFile, variable_keys: Iterable[str] = ()) -> None:
        self.file = file
        # Arrays that a checkpoint may replace. Their values are never folded or made parameters.
        self.variable_keys = frozenset(variable_keys)
        self.inputs: list[Value] = []
        self.outputs: dict[str, Value] = {}
        # Each size that depends on the data, and the operator whose output defines it.
        self.runtime_symbols: dict[str, Operator | None] = {}
        self.output_cautions: dict[str, str] = {}  # For outputs that differ from the file's.
        self._pinned: set[Operator | None] = set()
        self.symbol_names = UniqueNameGenerator(first_index=2, separator="")
        self._operators: dict[Operator, None] = {}

    def __contains__(self, operator: object) -> bool:
        return operator in self._operators

    def create_runtime_size(self, source: Operator | None = None) -> UntracedSize:
        name = self.symbol_names.generate_name("N")
        self.runtime_symbols[name] = source
        return create_symbol(name)

    def list_runtime_symbols(self, *sizes: UntracedSize) -> list[str]:
        return [name for name in list_symbols(sizes) if name in self.runtime_symbols]

    def pin_size_sources(self, shape: Sizes) -> None:
        """Keep the operators that define the sizes of `shape`, even if their outputs are unused."""
        self._pinned.update(map(self.runtime_symbols.get, self.list_runtime_symbols(*shape)))

    def read_array(self, value: Value) -> Array | None:
        """Return the elements of a constant of any length, or None for another value."""
        if value.array is not None or value.stored is None:
            return value.array
        return evaluate_expression(value.stored.expression, self.file.read_array)

    def add_operator(self, operator: Operator) -> None:
        self._operators[operator] = None
        for value in filter(None, operator.inputs):
            value.consumers.append(operator)
        for value in operator.outputs:
            value.producer = operator

    def replace_uses(self, old: Value, new: Value) -> None:
        """Make the consumers of `old`, and the outputs that it is, use `new`."""
        for consumer in dict.fromkeys(old.consumers):
            consumer.inputs = [new if value is old else value for value in consumer.inputs]
        new.consumers += old.consumers
        if old.is_output:
            self.outputs = {name: new if x is old else x for name, x in self.outputs.items()}
        new.is_output |= old.is_output
        old.consumers, old.is_output = [], False

    def remove_unused(self, candidates: Iterable[Operator | None]) -> None:
        """Remove those of `candidates` whose outputs are unused, and then their producers."""
        pending = list(candidates)
        while pending:
            operator = pending.pop()
            if operator is None or operator not in self._operators or operator in self._pinned:
                continue
            if not any(value.consumers or value.is_output for value in operator.outputs):
                del self._operators[operator]
                for value in filter(None, operator.inputs):
                    value.consumers.remove(operator)
                    pending.append(value.producer)

    def iter_operators(self) -> Iterator[Operator]:
        """Yield the operators in topological order, skipping those that are removed meanwhile."""
        ordered: dict[Operator, None] = {}
        pending = sorted(self._operators, key=lambda operator: operator.position)[::-1]
        while pending:
            producers = (value.producer for value in pending[-1].inputs if value)
            if missing := [x for x in producers if x and x not in ordered]:
                pending += reversed(missing)
            else:
                ordered[pending.pop()] = None
        return (operator for operator in ordered if operator in self._operators)
