"""Operators that sum along axes: Einsum and CumSum."""

import re
from collections import Counter
from collections.abc import Sequence
from string import ascii_letters
from typing import Any

from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.base import ListPort
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import (
    IntParam,
    ParamError,
    StringParam,
)
from haibal_gui.core.lowering.code_builder import (
    CodeBuilder,
    EmitResult,
)
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder
from haibal_gui.core.sizes.parsing import Scope
from haibal_gui.core.sizes.traced import (
    Size,
    multiply_sizes,
)
from haibal_gui.layers.broadcasting import broadcast_size, promote_dtypes
from haibal_gui.layers.onnx_helpers import get_numeric_dtype
from haibal_gui.layers.ops.base import (
    AxisOperator,
    Operator,
)

_TERM = r"[a-zA-Z]*(?:\.\.\.[a-zA-Z]*)?"
_EQUATION = re.compile(rf"{_TERM}(,{_TERM})*(->{_TERM})?")


class EinsumEquationParam(StringParam):
    """An einsum equation. Its parsed value always has an output term."""

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> str:
        text: str = super().parse_value(raw, scope, rank).replace(" ", "")
        if not _EQUATION.fullmatch(text):
            raise ParamError('Write it like "bij,bjk->bik" or "...i,...i->...".')
        inputs, arrow, output = text.partition("->")
        counts = Counter(filter(str.isalpha, inputs))
        if len(counts) > len(ascii_letters) // 2:
            raise ParamError(f"Use at most {len(ascii_letters) // 2} letters.")
        if not arrow:
            output = "..." * ("..." in inputs) + "".join(
                sorted(x for x in counts if counts[x] == 1)
            )
        for letter in filter(str.isalpha, output):
            if letter not in counts or output.count(letter) > 1:
                raise ParamError(
                    f"The output subscript {letter} must appear once, and in an input."
                )
        return f"{inputs}->{output}"


class Einsum(Operator, category="Arithmetic"):
    """Sums products of tensors, in Einstein notation."""

    aliases = ("contraction", "outer product")

    inputs = ListPort("The operands, in the order of the equation.", minimum=1)
    equation = EinsumEquationParam("The equation, as in NumPy.", palette_default="bid,bjd->bij")

    def get_output_dtype(self) -> str:
        return get_numeric_dtype(promote_dtypes(tensor.dtype for tensor in self.inputs))

    def expand_terms(self) -> list[str]:
        """Return the input terms and then the output term, with letters for each ellipsis."""
        *terms, output = re.split(",|->", self.equation)
        if len(terms) != len(self.inputs):
            raise ShapeError(
                f"equation has {len(terms)} input terms, but inputs has {len(self.inputs)} wires.",
                "Connect one tensor for each term.",
                param="equation",
            )
        spare_letters = "".join(x for x in ascii_letters if x not in self.equation)
        expanded, ellipsis_rank = [], 0
        for term, tensor in zip(terms, self.inputs, strict=True):
            rank = tensor.rank - len(term.replace("...", ""))
            if rank < 0 or (rank and "..." not in term):
                raise ShapeError(
                    f'The term "{term}" does not match {tensor}.',
                    "Give one subscript for each axis.",
                    param="equation",
                )
            expanded.append(term.replace("...", spare_letters[:rank][::-1]))
            ellipsis_rank = max(ellipsis_rank, rank)
        return [*expanded, output.replace("...", spare_letters[:ellipsis_rank][::-1])]

    def infer_shapes(self, context: InferenceContext) -> None:
        *terms, output = self.expand_terms()
        sizes: dict[str, Size] = {}
        for term, tensor in zip(terms, self.inputs, strict=True):
            for axis, (letter, size) in enumerate(zip(term, tensor.shape, strict=True)):
                context.require_equal(
                    tensor[term.index(letter)], size, "A diagonal needs equal sizes."
                )
                sizes[letter] = broadcast_size(context, sizes.get(letter, size), size, axis)
        context.add_output([sizes[letter] for letter in output], dtype=self.get_output_dtype())
        # The operands are contracted in pairs from the left.
        letters = set(terms[0])
        for index, term in enumerate(terms[1:], 2):
            letters |= set(term)
            context.add_macs(
                multiply_sizes(sizes[x] for x in sizes if x in letters and x != output[:1])
            )
            letters &= set("".join([*terms[index:], output]))

    def get_explicit_equation(self) -> str:
        *terms, output = self.expand_terms()
        return f"{','.join(terms)}->{output}"

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        operands = [builder.get_input(tensor, self.get_output_dtype()) for tensor in self.inputs]
        return builder.add_op("Einsum", *operands, equation=self.get_explicit_equation())

    def emit_code(self, code: CodeBuilder) -> EmitResult:
        dtype = self.get_output_dtype()
        operands = [code.get_input("inputs", slot, dtype=dtype) for slot in range(len(self.inputs))]
        return code.call_function("einsum", self.get_explicit_equation(), *operands)


class CumSum(AxisOperator, category="Arithmetic"):
    """Cumulative sum along an axis."""

    aliases = ("cumulative sum", "prefix sum")

    axis = IntParam("The axis to sum along.", default=-1, is_main=True)

    def get_affected_axes(self) -> Sequence[int]:
        return [self.axis]

    def get_output_dtype(self) -> str:
        return promote_dtypes([self.input.dtype, "int32"])

    def infer_shapes(self, context: InferenceContext) -> None:
        context.normalize_axis(self.axis, self.input)
        context.add_output(self.input.shape, dtype=self.get_output_dtype())

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x = builder.get_input(self.input, self.get_output_dtype())
        return builder.add_op("CumSum", x, builder.get_size(self.axis))

    def emit_code(self, code: CodeBuilder) -> EmitResult:
        return code.call_function(
            "cumsum", code.get_input(dtype=self.get_output_dtype()), axis=self.axis
        )
