"""Recurrent layers on sequences of vectors."""

from collections.abc import Sequence
from typing import Any

from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import BoolParam, SizeParam
from haibal_gui.core.layer.weight_layouts import LayoutError, WeightMapping
from haibal_gui.core.lowering.onnx_builder import OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import OMITTED, SourceExpr, build_call, omit_default
from haibal_gui.core.sizes.traced import Shape
from haibal_gui.layers.activation_onnx import ONNX_ACTIVATIONS
from haibal_gui.layers.onnx_helpers import split_equally
from haibal_gui.layers.recurrent.base import GatedRecurrentBase, LSTMBase, RecurrentBase
from haibal_gui.layers.recurrent.onnx_operators import lower_recurrent_operator


class DenseRecurrentBase(RecurrentBase):
    """Base class of recurrent layers whose input is `[batch, time, features]`."""

    pytorch_forms = tuple(f"l{level}" for level in range(1, 8))  # Layers 1-7 of a stack.
    feature_order = FeatureOrder.CONSUMES

    units = SizeParam(
        "The size of the hidden state and the output.", palette_default=32, axis_meaning="features"
    )

    def infer_shapes(self, context: InferenceContext) -> None:
        context.require_axes("input", ("batch", "time", "features"))
        batch, steps, features = self.input.shape
        context.add_macs(steps * self.add_cell_weights(context, (), features, self.units))
        self.add_outputs(context, (batch, self.units))

    def map_haibal_weights(self, mapping: WeightMapping) -> None:
        mapping.rename_weights(kernel="input_weights", recurrent_kernel="hidden_weights")
        if self.use_bias and self.get_bias_leading_shape():
            for name, row in zip(("input", "hidden"), mapping["bias"].split_rows(), strict=True):
                mapping.add_array(f"{name}_biases", row)
        else:
            mapping.rename_weights(bias="biases")

    def map_pytorch_weights(self, mapping: WeightMapping) -> None:
        level, order = mapping.form or "l0", self.get_pytorch_gate_order()
        kernel = mapping["kernel"].permute_features(mapping.order.input_features)
        mapping.add_array(f"weight_ih_{level}", kernel.reorder_gates(order).transpose_axes())
        mapping.add_array(
            f"weight_hh_{level}", mapping["recurrent_kernel"].reorder_gates(order).transpose_axes()
        )
        if self.use_bias:
            input_bias, hidden_bias = (
                mapping["bias"].split_rows()
                if self.get_bias_leading_shape()
                else [mapping["bias"]] * 2
            )
            mapping.add_array(f"bias_ih_{level}", input_bias.reorder_gates(order))
            mapping.add_array(
                f"bias_hh_{level}",
                hidden_bias.reorder_gates(order),
                is_addend=not self.get_bias_leading_shape(),
            )

    def get_pytorch_gate_order(self) -> tuple[int, ...]:
        """Return PyTorch's gate order as indices into `gates`, or () if it is the same."""
        return ()

    def get_onnx_operator(self) -> tuple[str, tuple[int, ...], dict[str, int]]:
        """Return the ONNX operator's type, its gate order and its attributes."""
        raise NotImplementedError

    def project_input(self, builder: OnnxBuilder, x: OnnxValue) -> OnnxValue:
        y = x @ builder.get_weight("kernel")
        return y + self.lower_bias(builder, 0) if self.use_bias else y

    def project_state(self, builder: OnnxBuilder, state: OnnxValue) -> OnnxValue:
        y = state @ builder.get_weight("recurrent_kernel")
        return (
            y + self.lower_bias(builder, 1)
            if self.use_bias and self.get_bias_leading_shape()
            else y
        )

    def lower_bias(self, builder: OnnxBuilder, row: int) -> OnnxValue:
        bias = builder.get_weight("bias")
        return (
            builder.add_op("Gather", bias, builder.get_size(row), axis=0)
            if self.get_bias_leading_shape()
            else bias
        )

    def lower_loop(
        self, builder: OnnxBuilder, states: Sequence[OnnxValue]
    ) -> tuple[Sequence[OnnxValue], OnnxValue]:
        gate = self.recurrent_activation if isinstance(self, GatedRecurrentBase) else "sigmoid"
        if self.should_skip_masked_steps() or (self.activation, gate) != ("tanh", "sigmoid"):
            return super().lower_loop(builder, states)
        type_name, gates, attributes = self.get_onnx_operator()
        return lower_recurrent_operator(
            builder,
            type_name,
            builder.get_input(self.input),
            states,
            gates=gates,
            units=int(self.units),
            bias_rows=self.use_bias * (1 + len(self.get_bias_leading_shape())),
            backwards=self.go_backwards,
            **attributes,
        )

    def emit_torch_call(self, type_name: str, bidirectional: bool, **options: object) -> SourceExpr:
        return build_call(
            type_name,
            self.input[-1],
            self.units,
            **options,
            bias=omit_default(self.use_bias, True),
            batch_first=True,
            bidirectional=omit_default(bidirectional, False),
        )

    def is_torch_native(self) -> bool:
        gate = self.recurrent_activation if isinstance(self, GatedRecurrentBase) else "sigmoid"
        has_default_activations = (self.activation, gate) == ("tanh", "sigmoid")
        return (
            has_default_activations
            and not self.should_skip_masked_steps()
            and self.emit_torch_constructor() is not None
        )


class SimpleRNN(DenseRecurrentBase, category="Recurrent"):
    """Fully connected (Elman) recurrent layer."""

    aliases = ("RNN", "Elman")

    def get_onnx_operator(self) -> tuple[str, tuple[int, ...], dict[str, int]]:
        return "RNN", (0,), {}

    def lower_step(
        self, builder: OnnxBuilder, projected_input: OnnxValue, states: Sequence[OnnxValue]
    ) -> Sequence[OnnxValue]:
        return [
            ONNX_ACTIVATIONS[self.activation](
                projected_input + self.project_state(builder, states[0])
            )
        ]

    def emit_torch_constructor(self, bidirectional: bool = False) -> SourceExpr | None:
        relu = "relu" if self.activation == "relu" else OMITTED
        return self.emit_torch_call("nn.RNN", bidirectional, nonlinearity=relu)

    def is_torch_native(self) -> bool:
        return self.activation in ("tanh", "relu") and not self.should_skip_masked_steps()

    def get_torch_loop(self) -> tuple[str, dict[str, Any]]:
        return "run_rnn", {}


class GRU(DenseRecurrentBase, GatedRecurrentBase, category="Recurrent"):
    """Gated recurrent unit layer."""

    aliases = ("gated recurrent unit",)
    gates = ("update", "reset", "candidate")

    reset_after = BoolParam(
        "Whether the reset gate is applied after the recurrent kernel, which then has its own "
        "bias.",
        default=True,
    )

    def get_bias_leading_shape(self) -> Shape:
        return (2,) if self.reset_after else ()

    def map_haibal_weights(self, mapping: WeightMapping) -> None:
        if not self.reset_after:
            raise LayoutError("HAIBAL's GRU has two biases, so it needs reset_after")
        super().map_haibal_weights(mapping)

    def get_pytorch_gate_order(self) -> tuple[int, ...]:
        if not self.reset_after:
            raise LayoutError("PyTorch's GRU resets after the product, so it needs reset_after")
        return (1, 0, 2)

    def get_onnx_operator(self) -> tuple[str, tuple[int, ...], dict[str, int]]:
        return "GRU", (0, 1, 2), {"linear_before_reset": int(self.reset_after)}

    def lower_step(
        self, builder: OnnxBuilder, projected_input: OnnxValue, states: Sequence[OnnxValue]
    ) -> Sequence[OnnxValue]:
        (state,) = states
        input_parts, recurrent_parts = (
            split_equally(projected_input, 3, -1),
            split_equally(self.project_state(builder, state), 3, -1),
        )
        update, reset = (
            ONNX_ACTIVATIONS[self.recurrent_activation](input_parts[n] + recurrent_parts[n])
            for n in (0, 1)
        )
        if self.reset_after:
            reset_state = reset * recurrent_parts[2]
        else:
            reset_state = (reset * state) @ split_equally(
                builder.get_weight("recurrent_kernel"), 3, -1
            )[2]
        candidate = ONNX_ACTIVATIONS[self.activation](input_parts[2] + reset_state)
        return [update * state + builder.add_op("Sub", 1, update) * candidate]

    def emit_torch_constructor(self, bidirectional: bool = False) -> SourceExpr | None:
        return self.emit_torch_call("nn.GRU", bidirectional) if self.reset_after else None

    def get_torch_loop(self) -> tuple[str, dict[str, Any]]:
        return (
            "run_gru" if self.reset_after else "run_early_reset_gru",
            self.get_torch_gate_options(),
        )


class LSTM(DenseRecurrentBase, LSTMBase, category="Recurrent"):
    """Long short-term memory layer."""

    aliases = ("long short-term memory",)
    search_priority = 10

    def get_onnx_operator(self) -> tuple[str, tuple[int, ...], dict[str, int]]:
        return "LSTM", (0, 3, 1, 2), {}

    def emit_torch_constructor(self, bidirectional: bool = False) -> SourceExpr | None:
        return self.emit_torch_call("nn.LSTM", bidirectional)

    def get_torch_loop(self) -> tuple[str, dict[str, Any]]:
        return "run_lstm", self.get_torch_gate_options()
