"""Traversal of the operators that compute a value."""

from collections.abc import Callable, Iterable, Iterator
from itertools import takewhile

from haibal_gui.importers.onnx.graph import Operator, Value

_MAX_REGION_SIZE = 100


def iter_ancestors(value: Value) -> Iterator[Value]:
    """Yield `value` and what it is computed from, up to the outputs of layers with weights."""
    visited, pending = {value}, [value]
    while pending:
        yield (value := pending.pop())
        if value.producer and not has_weights(value.producer):
            operands = [x for x in dict.fromkeys(value.producer.inputs) if x and x not in visited]
            visited.update(operands)
            pending += operands


def has_weights(operator: Operator) -> bool:
    return bool(operator.layer and operator.layer.weights)


def is_data_dependent(value: Value) -> bool:
    """Return whether `value` depends on more than constants and the sizes of the model's inputs."""
    return any(
        has_weights(x.producer) if x.producer else not x.is_constant for x in iter_ancestors(value)
    )


def list_data_operands(operator: Operator) -> list[Value]:
    return [value for value in operator.inputs if value and is_data_dependent(value)]


def iter_regions(
    output: Value, list_operands: Callable[[Operator], list[Value]]
) -> Iterator[tuple[Value, list[Operator]]]:
    """Yield each dominator of `output`, nearest first, with the operators between the two.

    `list_operands` returns the inputs to follow, or none for an operator that ends the search.
    """
    frontier, operators = [output], list[Operator]()
    while len(operators) < _MAX_REGION_SIZE:
        producers = [value.producer for value in frontier if value.producer]
        operator = max(producers, key=lambda producer: producer.position, default=None)
        if operator is None or not (operands := list_operands(operator)):
            return
        operators = [operator, *operators]
        remaining = [value for value in frontier if value.producer is not operator]
        frontier = list(dict.fromkeys([*remaining, *operands]))
        if len(frontier) == 1:
            yield frontier[0], operators


def iter_operand_pairs(operator: Operator) -> Iterator[tuple[Value, Value]]:
    """Yield the two inputs of a commutative `operator` in both orders."""
    left, right = filter(None, operator.inputs)
    yield from ((left, right), (right, left))


def find_common_scope(operators: Iterable[Operator]) -> tuple[str, ...]:
    """Return the path of the innermost module that contains all `operators` that have a scope."""
    columns = zip(*[operator.scope for operator in operators if operator.scope], strict=False)
    return tuple(names[0] for names in takewhile(lambda names: len(set(names)) == 1, columns))
