"""Base classes of recurrent layers."""

from collections.abc import Sequence
from typing import Any, ClassVar

from haibal_gui.core.diagnostics import InsertLayer, ShapeError
from haibal_gui.core.layer.base import ListPort, MaskPolicy, Port
from haibal_gui.core.layer.inference import InferenceContext, list_rank_fixes
from haibal_gui.core.layer.params import BoolParam, EnumParam, FloatParam, KerasObjectParam
from haibal_gui.core.lowering.code_builder import EmitResult, KerasCodeBuilder, TorchCodeBuilder
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import (
    FULL_SLICE,
    OMITTED,
    SourceExpr,
    build_call,
    build_reference,
    omit_default,
)
from haibal_gui.core.sizes.traced import (
    Shape,
    Size,
    format_shape,
    get_static_value,
    multiply_sizes,
    to_json,
)
from haibal_gui.core.tensors import AxisPartition
from haibal_gui.core.text_format import format_count, format_list
from haibal_gui.layers.activation_code import emit_torch_activation
from haibal_gui.layers.activation_onnx import ONNX_ACTIVATIONS
from haibal_gui.layers.bases import ACTIVATIONS, KernelBiasMixin, create_seed_param
from haibal_gui.layers.code_helpers import TRAINING
from haibal_gui.layers.onnx_helpers import create_filled, split_equally

# glu would halve the state at each step.
STATE_ACTIVATIONS = tuple(name for name in ACTIVATIONS if name != "glu")


class RecurrentBase(KernelBiasMixin):
    """Base class of recurrent layers."""

    summary_terms: ClassVar[tuple[str, ...] | None] = ("{kernel_size}", "→ {filters}", "→ {units}")
    badge_params = (("return_sequences", "seq"),)

    mask_policy = MaskPolicy.OWN
    gates: ClassVar[tuple[str, ...]] = ()  # In the order that the weights pack them.
    states: ClassVar[tuple[str, ...]] = ("state_h",)

    input = Port()
    initial_state = ListPort("The initial states. Zeros if unconnected.", minimum=0)
    activation = EnumParam(
        "The activation function of the state.",
        STATE_ACTIVATIONS,
        default="tanh",
        null_value="linear",
    )
    use_bias = BoolParam("Whether to add a bias.", default=True)
    return_sequences = BoolParam(
        "Whether to output every time step, or only the last.", default=False, is_main=True
    )
    return_state = BoolParam("Whether to output the final states too.", default=False)
    go_backwards = BoolParam(
        "Whether to process the sequence in reverse, and output it reversed.", default=False
    )
    zero_output_for_mask = BoolParam(
        "Whether a masked time step outputs zeros instead of the previous output.", default=False
    )
    use_mask = BoolParam(
        "Whether to skip masked time steps. Keras 3 does not when it has an initial_state and "
        "no mask argument. The mask is propagated in both cases.",
        default=True,
        is_advanced=True,
        keras_argument="absent",
    )
    stateful = BoolParam(
        "Whether states carry over between batches.", default=False, is_advanced=True
    )
    unroll = BoolParam("Whether Keras unrolls the loop.", default=False, is_advanced=True)
    dropout = FloatParam(
        "The dropout rate of the input.", default=0.0, minimum=0, maximum=1, is_advanced=True
    )
    recurrent_dropout = FloatParam(
        "The dropout rate of the recurrent state.",
        default=0.0,
        minimum=0,
        maximum=1,
        is_advanced=True,
    )
    seed = create_seed_param()
    recurrent_initializer = KerasObjectParam(
        "The initializer of the recurrent kernel.", "orthogonal"
    )
    recurrent_regularizer = KerasObjectParam("The regularizer of the recurrent kernel.")
    recurrent_constraint = KerasObjectParam("The constraint on the recurrent kernel.")

    def get_output_names(self) -> tuple[str, ...]:
        return ("output", *self.states) if self.return_state else ("output",)

    def should_skip_masked_steps(self) -> bool:
        return self.use_mask and self.input.mask_rank > 0

    def get_bias_leading_shape(self) -> Shape:
        """Return the sizes of the bias's axes before the packed gate axis."""
        return ()

    def get_bias_initializer(self) -> Any:
        return self.bias_initializer

    def add_cell_weights(
        self, context: InferenceContext, kernel_size: Shape, features: Size, units: Size
    ) -> Size:
        """Add the cell's weights. Return the MACs for one position and time step."""
        packed_units = max(len(self.gates), 1) * units
        kernel, recurrent = (
            (*kernel_size, features, packed_units),
            (*kernel_size, units, packed_units),
        )
        weights = [
            ("kernel", kernel, self.kernel_initializer),
            ("recurrent_kernel", recurrent, self.recurrent_initializer),
        ]
        if self.use_bias:
            weights.append(
                (
                    "bias",
                    (*self.get_bias_leading_shape(), packed_units),
                    self.get_bias_initializer(),
                )
            )
        for name, shape, initializer in weights:
            parts = AxisPartition(len(shape) - 1, "gate", self.gates) if self.gates else None
            context.add_weight(name, shape, initializer, parts=parts)
        return multiply_sizes(kernel) + multiply_sizes(recurrent)

    def add_outputs(self, context: InferenceContext, state: Shape) -> None:
        """Check the initial states against the shape `state`, and add the outputs."""
        self._check_initial_state(context, state)
        if self.return_sequences:
            mask_rank = min(self.input.mask_rank, 2)
            context.add_output((state[0], self.input[1], *state[1:]), mask_rank=mask_rank)
        else:
            context.add_output(state)
        for _ in self.states if self.return_state else ():
            context.add_output(state)

    def _check_initial_state(self, context: InferenceContext, state: Shape) -> None:
        if len(self.initial_state) not in (0, len(self.states)):
            raise ShapeError(
                f"initial_state has {format_count(len(self.initial_state), 'wire')}, but "
                f"{self.title} "
                f"has {format_count(len(self.states), 'state')}.",
                f"Connect {format_list(self.states)}, or leave it unconnected.",
            )
        for slot, initial_state in enumerate(self.initial_state):
            pairs = zip(initial_state.shape, state, strict=False)
            mismatched_sizes = next((pair for pair in pairs if not context.can_be_equal(*pair)), ())
            if mismatched_sizes or initial_state.rank != len(state):
                units = {"units": to_json(state[-1])}
                raise ShapeError(
                    f"The initial {self.states[slot]} is {initial_state}, "
                    f"but the state is {format_shape(state)}.",
                    "Project it to that shape, or change this layer's state size.",
                    sizes=mismatched_sizes,
                    quick_fixes=[
                        InsertLayer("Project it with Dense", "Dense", units, "initial_state", slot),
                        *list_rank_fixes(initial_state, len(state), "initial_state", slot),
                    ],
                )

    def project_input(self, builder: OnnxBuilder, x: OnnxValue) -> OnnxValue:
        """Return the input projection of all time steps, with the gates packed."""
        raise NotImplementedError

    def project_state(self, builder: OnnxBuilder, state: OnnxValue) -> OnnxValue:
        """Return the recurrent projection of `state`, with the gates packed."""
        raise NotImplementedError

    def lower_step(
        self, builder: OnnxBuilder, projected_input: OnnxValue, states: Sequence[OnnxValue]
    ) -> Sequence[OnnxValue]:
        """Return the next states. The first is also the output."""
        raise NotImplementedError

    def get_gate_axis(self) -> int:
        return -1

    def lower_loop(
        self, builder: OnnxBuilder, states: Sequence[OnnxValue]
    ) -> tuple[Sequence[OnnxValue], OnnxValue]:
        """Return the final states and the output sequence. A masked step keeps the states."""
        sequences = [self.project_input(builder, builder.get_input(self.input))]
        mask = builder.get_mask(self.input, 2) if self.should_skip_masked_steps() else None
        if mask:
            mask = builder.add_op("Expand", mask, self.input[:2])
            sequences.append(mask.unsqueeze(range(2, self.input.rank)))

        def scan_step(
            previous_states: Sequence[OnnxValue], step_inputs: Sequence[OnnxValue]
        ) -> tuple[Sequence[OnnxValue], OnnxValue]:
            new_states = self.lower_step(builder, step_inputs[0], previous_states)
            if mask is None:
                return new_states, new_states[0]
            next_states = [
                builder.add_op("Where", step_inputs[1], *pair)
                for pair in zip(new_states, previous_states, strict=True)
            ]
            return next_states, builder.add_op(
                "Where", step_inputs[1], new_states[0], 0
            ) if self.zero_output_for_mask else next_states[0]

        return builder.add_scan(scan_step, states, sequences, backwards=self.go_backwards)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        shape = (self.input[0], *builder.outputs[0][1 + self.return_sequences :])
        initial_states = [builder.get_input(state) for state in self.initial_state]
        states, y = self.lower_loop(
            builder, initial_states or [create_filled(builder, shape, 0)] * len(self.states)
        )
        if not self.return_sequences:
            is_zeroed = self.zero_output_for_mask and self.should_skip_masked_steps()
            y = (
                builder.add_op("Gather", y, builder.get_size(-1), axis=1)
                if is_zeroed
                else states[0]
            )
        return [y, *states] if self.return_state else y

    def emit_keras_layer(self, code: KerasCodeBuilder) -> tuple[SourceExpr, SourceExpr]:
        """Return the expressions for the Keras layer and its input."""
        return code.build_declared_layer(), code.get_input()

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        return self.emit_keras_call(code, *self.emit_keras_layer(code), len(self.initial_state))

    def emit_keras_call(
        self, code: KerasCodeBuilder, layer: SourceExpr, x: SourceExpr, state_count: int
    ) -> SourceExpr:
        """Return the call of `layer`, this layer or its wrapper, with `state_count` initial
        states.
        """
        if self.stateful and get_static_value(self.input[0]) is None:
            code.raise_unsupported(
                "Keras needs a fixed batch size for stateful. Give the Input one."
            )
        if None in map(get_static_value, self.input[2:]):
            code.raise_unsupported(
                f"Keras needs fixed sizes in each step of {self.input}. Give them a value."
            )
        states = [code.get_input("initial_state", slot) for slot in range(state_count)]
        mask = code.get_mask()
        if mask and not self.use_mask:
            # A copy has no attached mask that Keras could apply implicitly.
            x, mask = x if states else code.call_function("copy", x), None
        return layer(x, initial_state=states or OMITTED, mask=mask or OMITTED)

    def emit_torch_constructor(self, bidirectional: bool = False) -> SourceExpr | None:
        """Return the constructor call of the torch.nn module that can store the weights, or
        None.
        """
        return None

    def is_torch_native(self) -> bool:
        """Return whether the torch.nn module also computes this layer, with no custom loop."""
        return False

    def get_torch_loop(self) -> tuple[str, dict[str, Any]]:
        """Return the name of the helper that runs the time loop, and its specific arguments."""
        raise NotImplementedError

    def emit_torch_input(self, code: TorchCodeBuilder) -> SourceExpr:
        if self.recurrent_dropout or self.stateful:
            code.add_note("The PyTorch code omits recurrent_dropout and stateful.")
        x = code.get_feature_input(preserves_features=False)
        if not self.dropout:
            return x
        shape = (None, 1, *[None] * (self.input.rank - 2))
        return build_call("shaped_dropout", x, self.dropout, shape, TRAINING)

    def emit_torch_loop(
        self,
        code: TorchCodeBuilder,
        module: SourceExpr,
        x: SourceExpr,
        states: list[SourceExpr],
        **weight_location: str,
    ) -> SourceExpr:
        """Return the call that computes the output sequence and the final states.

        `weight_location` is the prefix or suffix of the weights' names in `module`.
        """
        function, options = self.get_torch_loop()
        mask = code.get_mask() if self.use_mask else None
        return build_call(
            function,
            module,
            x,
            states or OMITTED,
            **options,
            **weight_location,
            activation=omit_default(
                emit_torch_activation(self.activation), build_reference("torch.tanh")
            ),
            mask=mask or OMITTED,
            backwards=omit_default(self.go_backwards, False),
            zero_padding=omit_default(bool(mask) and self.zero_output_for_mask, False),
        )

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        module_call, x = self.emit_torch_constructor(), self.emit_torch_input(code)
        module = code.register_module(module_call) if module_call else code.add_parameter_module()
        initial_states = [
            code.get_input("initial_state", slot) for slot in range(len(self.initial_state))
        ]
        if self.is_torch_native():
            x = x.call_method("flip", 1) if self.go_backwards else x
            results = module(
                x, pack_torch_states([state.get_item(None) for state in initial_states])
            )
        else:
            results = self.emit_torch_loop(code, module, x, initial_states)
        if not self.return_state:
            y, states = results.get_item(0), []
        elif self.is_torch_native():
            y, final_states = code.unpack_values(results, "sequence", "state")
            states = [
                state.get_item(0) for state in unpack_torch_states(final_states, len(self.states))
            ]
        else:
            y, *states = code.unpack_values(results, "sequence", *self.states)
        return [y if self.return_sequences else y.get_item(FULL_SLICE, -1), *states]


class GatedRecurrentBase(RecurrentBase):
    """Base class of recurrent layers with gates."""

    recurrent_activation = EnumParam(
        "The activation function of the gates.",
        STATE_ACTIVATIONS,
        default="sigmoid",
        null_value="linear",
    )

    def get_torch_gate_options(self) -> dict[str, Any]:
        return {
            "gate": omit_default(
                emit_torch_activation(self.recurrent_activation), build_reference("torch.sigmoid")
            )
        }


class LSTMBase(GatedRecurrentBase):
    """Base class of LSTM and convolutional LSTM layers."""

    gates = ("input", "forget", "cell", "output")
    states = ("state_h", "state_c")

    unit_forget_bias = BoolParam(
        "Whether to initialize the forget gate's bias to 1.", default=True, is_advanced=True
    )

    def get_bias_initializer(self) -> Any:
        if not self.unit_forget_bias:
            return self.bias_initializer
        initializers = [
            "ones" if gate == "forget" else self.bias_initializer for gate in self.gates
        ]
        return {"class_name": "ByPart", "config": {"initializers": initializers}}

    def lower_step(
        self, builder: OnnxBuilder, projected_input: OnnxValue, states: Sequence[OnnxValue]
    ) -> Sequence[OnnxValue]:
        gate, activation = (
            ONNX_ACTIVATIONS[self.recurrent_activation],
            ONNX_ACTIVATIONS[self.activation],
        )
        input_gate, forget_gate, cell, output_gate = split_equally(
            projected_input + self.project_state(builder, states[0]), 4, self.get_gate_axis()
        )
        cell_state = gate(forget_gate) * states[1] + gate(input_gate) * activation(cell)
        return gate(output_gate) * activation(cell_state), cell_state


def pack_torch_states(states: Sequence[SourceExpr]) -> object:
    """Return `states` as the initial state argument of a torch.nn recurrent module."""
    return tuple(states) if len(states) > 1 else states[0] if states else OMITTED


def unpack_torch_states(states: SourceExpr, state_count: int) -> list[SourceExpr]:
    return [states.get_item(index) for index in range(state_count)] if state_count > 1 else [states]
