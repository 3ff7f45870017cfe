"""Inference of subnet parameters from the values in which equivalent blocks differ."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from haibal_gui.core.sizes.parsing import is_symbol_name
from haibal_gui.core.unique_names import UniqueNameGenerator
from haibal_gui.editing.folding.blocks import Block
from haibal_gui.editing.folding.templates import ValuePath, replace_values

# Integers from this size on are widths, which are related if they are proportional. Smaller
# ones, such as strides and kernel sizes, are often equal by coincidence.
_MIN_WIDTH = 4


class _Column(NamedTuple):
    """One scalar of one node, with its value in each block."""

    node_name: str  # In the first block.
    path: ValuePath
    values: list[Any]

    @property
    def param_name(self) -> str:
        return next(step for step in reversed(self.path) if isinstance(step, str))

    @property
    def is_width(self) -> bool:
        return all(type(value) is int and value >= _MIN_WIDTH for value in self.values)


class Parameterization(NamedTuple):
    """The parameters of a subnet, and their use."""

    node_params: dict[str, dict[str, Any]]  # The changed raw parameters of the first block's nodes.
    arguments: list[dict[str, Any]]  # For each block.


def infer_parameters(
    blocks: Sequence[Block], inner_names: Mapping[str, str], reserved: Iterable[str]
) -> Parameterization:
    """Create one parameter for each independent value that differs between `blocks`."""
    first = blocks[0]
    positions = {name: position for position, name in enumerate(first.node_names)}
    independent: list[_Column] = []
    uses: list[tuple[_Column, int, str]] = []  # With the parameter's index and a format string.
    for name in inner_names:
        rows = [b.index.get_template(b.node_names[positions[name]]).values for b in blocks]
        for path in rows[0] if any(row is not rows[0] for row in rows) else ():
            column = _Column(name, path, [row[path] for row in rows])
            if len(set(map(repr, column.values))) == 1:
                continue
            for index, base in enumerate(independent):
                if formula := _find_formula(column, base):
                    uses.append((column, index, formula))
                    break
            else:
                uses.append((column, len(independent), "{}"))
                independent.append(column)

    names = _name_parameters(independent, inner_names, set(reserved))
    replacements: dict[str, dict[ValuePath, Any]] = {}
    for column, index, formula in uses:
        replacements.setdefault(column.node_name, {})[column.path] = formula.format(names[index])
    node_params = {
        name: {
            key: replace_values(first.index.get_template(name).params[key], (key,), expressions)
            for key, *_ in expressions
        }
        for name, expressions in replacements.items()
    }
    arguments = [
        {name: column.values[row] for name, column in zip(names, independent, strict=True)}
        for row in range(len(blocks))
    ]
    return Parameterization(node_params, arguments)


def _find_formula(column: _Column, base: _Column) -> str | None:
    """Return a format string that computes `column` from `base`, or None."""
    are_widths = column.is_width and base.is_width
    if repr(column.values) == repr(base.values):
        return "{}" if are_widths or column.param_name == base.param_name else None
    if are_widths and column.param_name == base.param_name:
        pairs = list(zip(column.values, base.values, strict=True))
        factor, divisor = pairs[0][0] // pairs[0][1], pairs[0][1] // pairs[0][0]
        if all(value == factor * base_value for value, base_value in pairs):
            return f"{factor} * {{}}"
        if all(value * divisor == base_value for value, base_value in pairs):
            return f"{{}} // {divisor}"
    return None


def _name_parameters(
    columns: list[_Column], inner_names: Mapping[str, str], reserved: set[str]
) -> list[str]:
    """Name each parameter as the layers do, qualified where that would be ambiguous."""
    node_counts = Counter(name for name, _ in {(c.param_name, c.node_name) for c in columns})
    column_counts = Counter((column.param_name, column.node_name) for column in columns)
    generator, names = UniqueNameGenerator(reserved, first_index=2), []
    for column in columns:
        name = column.param_name
        if node_counts[name] > 1 or name in reserved or name == "rate":
            qualified_name = f"{inner_names[column.node_name].removesuffix('_conv')}_{name}"
            name = qualified_name if is_symbol_name(qualified_name) else name
        if column_counts[column.param_name, column.node_name] > 1:
            is_pair = len(column.path) == 3 and column.path[-1] in (0, 1)  # Padding or cropping.
            name += f"_{('start', 'end')[column.path[-1]] if is_pair else column.path[-1]}"
        names.append(generator.generate_name(name))
    return names
