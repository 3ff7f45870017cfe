"""Replace literal values with the diagram's variable names, so that code has `WIDTH`, not 384."""

import ast
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from haibal_gui.core.layer.config import LayerConfig
from haibal_gui.core.lowering.named_values import NamedNumber, NamedSize, NamedString
from haibal_gui.core.sizes.algebra import SizeError, SymbolicSize, create_symbol
from haibal_gui.core.sizes.parsing import Scope, collect_identifiers, parse_expression, parse_size
from haibal_gui.core.sizes.traced import Size
from haibal_gui.layers.array_param import ConstantArray

_OPERATORS: dict[type[ast.operator], Callable[[Any, Any], Any]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
}


def is_nameable(value: object) -> bool:
    return type(value) in (int, float, str, bool)


@dataclass
class ConstantNamer:
    """Attaches the script's variable names to parsed parameter values."""

    scope: Scope
    names: Mapping[str, str]  # The script's name for each variable that has one.

    def name_value(self, value: Any, raw: Any) -> Any:
        """Return the parsed `value`, annotated with the variable names that `raw` uses."""
        if isinstance(value, LayerConfig):
            return self.name_config(value)
        if isinstance(value, ConstantArray):
            return value._replace(values=self.name_value(value.values, raw))
        if type(value) in (tuple, list):
            raw_items = (
                raw if isinstance(raw, list) and len(raw) == len(value) else [raw] * len(value)
            )
            return type(value)(map(self.name_value, value, raw_items))
        if not isinstance(raw, str):
            return value
        if type(value) is int:
            return self._name_size(value, raw)
        if type(value) in (float, str) and raw in self.names and self.scope[raw] == value:
            named = NamedString(value) if isinstance(value, str) else NamedNumber(value)
            named.formula = self.names[raw]
            return named
        return value

    def name_config(self, config: LayerConfig) -> LayerConfig:
        """Return a copy of `config` whose values carry their variable names."""
        declared = {name: raw for name, raw in config.raw_params.items() if name in config.values}
        named = {name: self.name_value(config.values[name], raw) for name, raw in declared.items()}
        values = config.values | named
        for name, fallback_name in config.layer_class.param_fallbacks:
            if config.raw_params.get(name) is None:
                values[name] = values[fallback_name]
        return LayerConfig(
            config.layer_class, config.raw_params, values, config.errors, config.outputs
        )

    def _name_size(self, value: int, raw: str) -> int:
        try:
            if parse_size(raw, self.scope) != value:
                return value
            scope = {
                name: create_symbol(self.names[name])
                if name in self.names and (name == raw or self.scope[name] >= 1)
                else self.scope[name]
                for name in collect_identifiers(raw) & self.scope.keys()
            }
            formula = parse_size(raw, scope)
        except SizeError:
            return value
        is_symbolic = (
            isinstance(formula, SymbolicSize) and collect_identifiers(raw) <= self.scope.keys()
        )
        return NamedSize(value, formula) if is_symbolic else value


def _evaluate_formula(tree: ast.expr, values: Mapping[str, Any]) -> Any:
    """Evaluate integer arithmetic and subscripts on `values`. Raise LookupError otherwise."""
    match tree:
        case ast.Constant(value=number):
            return number
        case ast.Name(id=name):
            return values[name]
        case ast.Subscript(value=container, slice=index):
            return _evaluate_formula(container, values)[_evaluate_formula(index, values)]
        case ast.BinOp(left=left, op=operator_node, right=right):
            operands = _evaluate_formula(left, values), _evaluate_formula(right, values)
            if all(isinstance(operand, int) for operand in operands):
                return _OPERATORS[type(operator_node)](*operands)
    raise LookupError


def name_size_by_formula(size: Size, formula: str, values: Mapping[str, Any]) -> Size:
    """Return `size` as a NamedSize if `formula`, evaluated on `values`, gives an equal one."""
    if not isinstance(size, int):
        return size
    try:
        result = _evaluate_formula(parse_expression(formula), values)
    except (LookupError, TypeError, SizeError, ZeroDivisionError):
        return size
    return result if isinstance(result, NamedSize) and result == size else int(size)
