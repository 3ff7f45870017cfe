"""Find the input axis from which generated code reads a symbolic size."""

from collections.abc import Sequence
from typing import NamedTuple

from haibal_gui.core.lowering.source_expr import SourceExpr, build_infix
from haibal_gui.core.sizes.algebra import SymbolicSize, create_symbol, get_terms
from haibal_gui.core.tensors import TensorSpec


class SizeSource(NamedTuple):
    """An axis of an input whose size is `scale * symbol + offset`."""

    input_index: int
    axis: int
    scale: int
    offset: int

    @property
    def is_exact(self) -> bool:
        return (self.scale, self.offset) == (1, 0)

    def solve_symbol(self, axis_size: SourceExpr) -> SourceExpr:
        """Return the expression for the symbol, given that for the size of the axis."""
        if self.offset:
            axis_size = build_infix("-" if self.offset > 0 else "+", [axis_size, abs(self.offset)])
        return axis_size if self.scale == 1 else build_infix("//", [axis_size, self.scale])


def find_size_source(name: str, tensors: Sequence[TensorSpec]) -> SizeSource | None:
    """Return an axis whose size is the symbol `name`, or else one that is linear in it."""
    (factors,) = get_terms(create_symbol(name))
    sources = [
        SizeSource(index, axis, size.terms[factors], size.terms.get((), 0))
        for index, tensor in enumerate(tensors)
        for axis, size in enumerate(tensor.shape)
        if isinstance(size, SymbolicSize) and size.terms.keys() - {()} == {factors}
    ]
    return min(sources, key=lambda source: not source.is_exact, default=None)
