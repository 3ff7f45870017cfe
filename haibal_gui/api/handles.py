"""The value that `Diagram.add` returns: a node's name that also has a shape and arithmetic."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol, Self

from haibal_gui.core.errors import EditError

# The merge layer for two tensors. Any other operation or operand uses Arithmetic.
_MERGE_TYPES = {"add": "Add", "subtract": "Subtract", "multiply": "Multiply"}


class HandleOwner(Protocol):
    def add(self, type_name: str, /, *sources: str, **keywords: Any) -> NodeHandle: ...
    def _get_output_shape(self, node: str) -> tuple[int | str, ...]: ...


def _create_operator(operation: str, *, is_reflected: bool = False) -> Callable[..., Any]:
    def apply_operator(self: NodeHandle, other: object) -> Any:
        if isinstance(other, NodeHandle):
            self._require_same_diagram(other)
            if operation in _MERGE_TYPES:
                return self._diagram.add(_MERGE_TYPES[operation], self, other)
            return self._diagram.add("Arithmetic", self, other, operation=operation)
        if isinstance(other, str) and operation == "add":  # As in `lstm + ".state_h"`.
            return "".join((other, self) if is_reflected else (self, other))
        params = {"constant": other, "constant_first": is_reflected or None}
        return self._diagram.add("Arithmetic", self, operation=operation, **params)

    return apply_operator


class NodeHandle(str):
    """A node's name or path. Operators add nodes to its diagram, as in `x + x` or `x * 0.5`."""

    _diagram: HandleOwner
    __array_ufunc__ = None  # Makes numpy defer to the reflected operators.

    def __new__(cls, path_text: str, diagram: HandleOwner) -> Self:
        handle = super().__new__(cls, path_text)
        handle._diagram = diagram
        return handle

    def __reduce__(self) -> tuple[Any, ...]:
        return str, (str(self),)

    @property
    def shape(self) -> tuple[int | str, ...]:
        """The current shape of the node's first output."""
        return self._diagram._get_output_shape(self)

    def _require_same_diagram(self, other: NodeHandle) -> None:
        if other._diagram is not self._diagram:
            raise EditError(f"{self} and {other} are nodes of different diagrams.")

    def __matmul__(self, other: NodeHandle) -> NodeHandle:
        if isinstance(other, NodeHandle):
            self._require_same_diagram(other)
        return self._diagram.add("MatMul", self, other)

    def __neg__(self) -> NodeHandle:
        return self._diagram.add("Math", self, function="negative")

    __add__, __radd__ = _create_operator("add"), _create_operator("add", is_reflected=True)
    __sub__ = _create_operator("subtract")
    __rsub__ = _create_operator("subtract", is_reflected=True)
    __mul__ = _create_operator("multiply")
    __rmul__ = _create_operator("multiply", is_reflected=True)
    __truediv__ = _create_operator("divide")
    __rtruediv__ = _create_operator("divide", is_reflected=True)
    __pow__ = _create_operator("power")
