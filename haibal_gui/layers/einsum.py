"""The EinsumDense layer and its equation parameter."""

import re
from string import ascii_letters
from typing import Any, NamedTuple

from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.base import Port
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import ParamError, StringParam
from haibal_gui.core.lowering.code_builder import EmitResult, KerasCodeBuilder, TorchCodeBuilder
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder
from haibal_gui.core.lowering.source_expr import build_call, build_infix
from haibal_gui.core.sizes.parsing import Scope
from haibal_gui.core.sizes.traced import Size, multiply_sizes
from haibal_gui.layers.activation_code import apply_torch_activation
from haibal_gui.layers.activation_onnx import ONNX_ACTIVATIONS
from haibal_gui.layers.bases import (
    KernelBiasMixin,
    PartialShapeParam,
    create_activation_param,
    infer_activation_shape,
)
from haibal_gui.layers.code_helpers import get_static_size

_EQUATION = re.compile(r"(\.{3})?([a-zA-Z]+)(\.{3})?,([a-zA-Z]+)->(\.{3})?([a-zA-Z]+)(\.{3})?")
_SPARE_LETTERS = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz"


class EinsumTerms(NamedTuple):
    """The subscripts of the input, the kernel and the output."""

    input: str
    kernel: str
    output: str


class EquationParam(StringParam):
    """An einsum equation with an input, a kernel and an output term."""

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> str:
        text: str = super().parse_value(raw, scope, rank).replace(" ", "")
        match = _EQUATION.fullmatch(text)
        if not match or match.group(1, 3) != match.group(5, 7) or all(match.group(1, 3)):
            raise ParamError('Write it like "abc,cd->abd", "...x,xy->...y" or "ab...,bc->ac...".')
        input_term, kernel, output_term = match.group(2, 4, 6)
        if any(len(set(term)) < len(term) for term in (input_term, kernel, output_term)):
            raise ParamError("Use a subscript at most once in each term.")
        if unbound_letters := sorted((set(kernel) ^ set(output_term)) - set(input_term)):
            raise ParamError(
                f"{unbound_letters[0]} is in only one term, so its size cannot be inferred."
            )
        if len(set(input_term + kernel)) > len(_SPARE_LETTERS) // 2:
            raise ParamError(f"Use at most {len(_SPARE_LETTERS) // 2} letters.")
        return text


class EinsumDense(KernelBiasMixin, category="Core"):
    """Dense layer whose contraction is given by an einsum equation."""

    aliases = ("einsum",)
    feature_order = FeatureOrder.DEPENDS

    input = Port()
    equation = EquationParam(
        "The einsum equation: input,kernel->output.", palette_default="...x,xy->...y"
    )
    output_shape = PartialShapeParam(
        'The output sizes, without the batch and "...". null takes the input\'s.',
        palette_default=[32],
    )
    activation = create_activation_param(default="linear", is_main=True)
    bias_axes = StringParam(
        "The output subscripts that have a bias. No bias if unset.", default=None
    )

    def get_terms(self) -> EinsumTerms:
        """Return the terms of `equation`, with "..." expanded to unused letters."""
        input_term = self.equation.partition(",")[0].strip(".")
        unused_letters = "".join(letter for letter in _SPARE_LETTERS if letter not in self.equation)
        elided = unused_letters[: max(self.input.rank - len(input_term), 0)]
        return EinsumTerms(*re.split(",|->", self.equation.replace("...", elided)))

    def validate_params(self) -> None:
        output_term = self.equation.partition("->")[2].strip(".")
        if not set(self.bias_axes or "") <= set(output_term):
            raise ShapeError(f'bias_axes must be among "{output_term}".', param="bias_axes")

    def infer_shapes(self, context: InferenceContext) -> None:
        terms = self.get_terms()
        if len(terms.input) != self.input.rank:
            context.require_axes("input", list(terms.input))
        sizes = self._infer_subscript_sizes(context, terms)
        context.add_weight(
            "kernel", [sizes[letter] for letter in terms.kernel], self.kernel_initializer
        )
        if self.bias_axes:
            letters = terms.output[min(map(terms.output.index, self.bias_axes)) :]
            bias = [sizes[letter] if letter in self.bias_axes else 1 for letter in letters]
            context.add_weight("bias", bias, self.bias_initializer)
        context.add_output(
            infer_activation_shape(
                context, self.activation, [sizes[letter] for letter in terms.output]
            )
        )
        context.add_macs(multiply_sizes(list(sizes.values())[1:]))

    def _infer_subscript_sizes(
        self, context: InferenceContext, terms: EinsumTerms
    ) -> dict[str, Size]:
        """Return the size of each subscript, from the input and `output_shape`."""
        sizes = dict(zip(terms.input, self.input.shape, strict=True))
        output_letters = [letter for letter in terms.output[1:] if letter in self.equation]
        if terms.output[0] != terms.input[0]:
            raise ShapeError("The output must start with the batch subscript.", param="equation")
        if len(output_letters) != len(self.output_shape):
            raise ShapeError(
                f"output_shape has {len(self.output_shape)} sizes, "
                f"but needs {len(output_letters)}.",
                f'Give one for each of "{"".join(output_letters)}".',
                param="output_shape",
            )
        for letter, size in zip(output_letters, self.output_shape, strict=True):
            if size is None and letter not in sizes:
                message = f"{letter} is not an axis of the input, so it needs a size."
                raise ShapeError(message, param="output_shape")
            if size is not None:
                fix = "Write null in output_shape for an axis that the input has."
                sizes[letter] = context.require_equal(sizes.get(letter, size), size, fix)
        return sizes

    def get_fan_in_axes(self, weight: str) -> list[int] | None:
        terms = self.get_terms()
        summed = [axis for axis, letter in enumerate(terms.kernel) if letter not in terms.output]
        return summed if weight == "kernel" else None

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        terms = self.get_terms()
        # ONNX's checker accepts only lowercase subscripts.
        to_lowercase = dict(zip(dict.fromkeys("".join(terms)), ascii_letters, strict=False))
        equation = "{},{}->{}".format(*terms).translate(str.maketrans(to_lowercase))
        y = builder.add_op(
            "Einsum", builder.get_input(self.input), builder.get_weight("kernel"), equation=equation
        )
        return ONNX_ACTIVATIONS[self.activation](
            y + builder.get_weight("bias") if self.bias_axes else y
        )

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        layer = code.build_declared_layer(
            output_shape=tuple(map(get_static_size, self.output_shape))
        )
        # Keras infers the axes of a leading "..." in reverse.
        has_reversed_axes = self.equation.startswith("...") and self.input.rank > 3
        return (
            code.force_shape(layer(code.get_input()))
            if has_reversed_axes
            else layer(code.get_input())
        )

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        y = build_call("torch.einsum", self.equation, code.get_input(), code.get_weight("kernel"))
        y = build_infix("+", [y, code.get_weight("bias")]) if self.bias_axes else y
        return apply_torch_activation(self.activation, y)
