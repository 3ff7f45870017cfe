"""Wrap a function call in a FunctionLayer, which evaluates size expressions when it runs."""

from collections.abc import Sequence
from typing import Protocol

from haibal_gui.codegen.python.emitter import TensorVariable
from haibal_gui.codegen.python.program import ScriptProgram
from haibal_gui.codegen.python.size_sources import SizeSource
from haibal_gui.core.lowering.code_builder import KerasCodeBuilder
from haibal_gui.core.lowering.source_expr import (
    OMITTED,
    RUNTIME_SIZE,
    Attribute,
    Brackets,
    Call,
    Keyword,
    Name,
    SourceExpr,
    build_call,
    collect_names,
    omit_default,
    to_expr,
)
from haibal_gui.core.sizes.traced import get_static_value
from haibal_gui.core.tensors import TensorSpec


class SizeReader(KerasCodeBuilder, Protocol):
    """The part of `KerasEmitter` that this module uses."""

    program: ScriptProgram
    node_inputs: dict[str, list[TensorVariable]]

    def get_size_argument(self, name: str) -> SourceExpr: ...

    def require_size_source(self, name: str, inputs: Sequence[TensorVariable]) -> SizeSource: ...


def build_function_layer(
    emitter: SizeReader, call: SourceExpr, output: TensorSpec, *, is_named: bool = True
) -> SourceExpr | None:
    """Return the layer call that replaces `call`, or None if it has sizes elsewhere than in its
    positional arguments. Unless `is_named`, the layer does not get the node's name.
    """
    match call:
        case Call(function=Name() | Attribute(value=Name(identifier="ops")) as function):
            items = call.arguments.items
        case _:
            return None
    arguments = [item for item in items if not isinstance(item, Keyword)]
    options = {item.name: item.value for item in items if isinstance(item, Keyword)}
    operands = [arguments.pop(0)] if any(emitter.node_inputs.values()) else []
    if _list_markers([*operands, *options.values()]):
        return None
    tensors: list[SourceExpr] = []
    sizes: dict[str, tuple[int, int]] = {}
    replacements: dict[SourceExpr, SourceExpr] = {}
    for marker in _list_markers(arguments):
        symbol = marker.removeprefix(RUNTIME_SIZE)
        source = emitter.require_size_source(symbol, emitter.program.top.inputs)
        tensor = emitter.get_size_argument(symbol)
        tensors += [tensor] * (tensor not in tensors)
        name = symbol if source.is_exact else f"{symbol}_axis"
        sizes[name] = len(operands) + tensors.index(tensor), source.axis
        replacements[Name(marker)] = source.solve_symbol(Name(name))

    def quote_sizes(argument: SourceExpr) -> SourceExpr:
        if RUNTIME_SIZE not in argument.text:
            return argument
        if isinstance(argument, Brackets):
            return to_expr(tuple(map(quote_sizes, argument.items)))
        return to_expr(argument.substitute_nodes(replacements).text)

    build_layer = emitter.build_layer if is_named else build_call
    layer = build_layer(
        "FunctionLayer",
        function,
        list(map(quote_sizes, arguments)),
        options=options or OMITTED,
        sizes=sizes or OMITTED,
        has_operand=omit_default(bool(operands), True),
        output_shape=tuple(map(get_static_value, output.shape)),
        output_dtype=omit_default(output.dtype, "float32"),
    )
    return layer([*operands, *tensors] or [emitter.get_anchor_tensor()])


def _list_markers(expressions: Sequence[SourceExpr]) -> list[str]:
    return sorted(name for name in collect_names(expressions) if name.startswith(RUNTIME_SIZE))
