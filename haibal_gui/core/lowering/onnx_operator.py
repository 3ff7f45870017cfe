"""The description of an ONNX operator that is kept as its source file has it."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from haibal_gui.core.sizes.algebra import create_symbol

# onnx's default is newer than ONNX Runtime accepts.
OPSET = 20
# The shape of a value whose rank is known only at run time, or that is not a numeric tensor.
UNKNOWN_SHAPE = (create_symbol("unknown_rank"),)
# The size of an Input's axis that has no elements.
EMPTY_SIZE = create_symbol("empty")


class OperatorSpec(NamedTuple):
    """An ONNX operator, apart from its operands."""

    op_type: str
    attributes: Mapping[str, Any]  # A number, text, a list, or {"proto": AttributeProto as JSON}.
    output_count: int = 1
    domain: str = ""
    version: int = OPSET  # Of the domain's operator set.
    # The names by which subgraphs refer to the last operands, which are not inputs of the operator.
    captures: tuple[str, ...] = ()
    imports: Mapping[str, int] = {}  # The version of each other domain that subgraphs use.

    @property
    def title(self) -> str:
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type
