"""Bidirectional and TimeDistributed, which wrap another layer."""

from collections.abc import Mapping
from typing import Any

from haibal_gui.core.diagnostics import SetParams, ShapeError
from haibal_gui.core.layer.base import Layer, ListPort, MaskPolicy, Port
from haibal_gui.core.layer.config import LayerConfig
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext, list_rank_fixes
from haibal_gui.core.layer.params import EnumParam
from haibal_gui.core.layer.weight_layouts import WeightMapping
from haibal_gui.core.layer.wrapped_layer import WrappedLayerParam
from haibal_gui.core.lowering.code_builder import EmitResult, KerasCodeBuilder, TorchCodeBuilder
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder
from haibal_gui.core.lowering.source_expr import FULL_SLICE, SourceExpr, build_call, build_infix
from haibal_gui.core.tensors import Inputs, TensorSpec
from haibal_gui.layers.bases import TrainableLayer
from haibal_gui.layers.recurrent.base import (
    RecurrentBase,
    pack_torch_states,
    unpack_torch_states,
)
from haibal_gui.layers.recurrent.onnx_operators import reverse_time_axis


def _is_recurrent(layer_class: type[Layer]) -> bool:
    return issubclass(layer_class, RecurrentBase)


def _has_single_input(layer_class: type[Layer]) -> bool:
    return layer_class.is_computational and [
        name for name, port in layer_class.ports.items() if port.minimum
    ] == ["input"]


class WrapperLayer(TrainableLayer):
    """Base class of layers that wrap another layer."""

    mask_policy = MaskPolicy.OWN
    wrapped_param = "layer"

    input = Port()

    @classmethod
    def format_summary(cls, raw: Mapping[str, Any]) -> str:
        param = cls.params["layer"]
        assert isinstance(param, WrappedLayerParam)
        return param.format_summary(raw.get("layer"))

    def get_inner_input(self) -> TensorSpec:
        """Return the tensor that the wrapped layer receives."""
        return self.input

    def get_pytorch_params(self, raw_params: Mapping[str, Any]) -> dict[str, Any]:
        params = {}
        for name, inner in vars(self).items():
            if isinstance(inner, LayerConfig):
                layer = inner.bind_inputs({"input": self.get_inner_input()})
                if changes := layer.get_pytorch_params(inner.raw_params):
                    params[name] = {
                        "type": inner.layer_class.type_name,
                        "params": {**inner.raw_params, **changes},
                    }
        return params


class Bidirectional(WrapperLayer, category="Recurrent"):
    """Runs recurrent layers forward and backward over a sequence, and merges their outputs."""

    aliases = ("BiLSTM", "BiGRU")
    haibal_forms = ("prefixed",)  # Keras's forward_ and backward_ before HAIBAL's weight names.
    feature_order = FeatureOrder.CONSUMES

    initial_state = ListPort("The forward states, then the backward ones.", minimum=0)
    layer = WrappedLayerParam(
        "The forward layer.",
        _is_recurrent,
        palette_default={"type": "LSTM", "params": {"units": 32}},
    )
    merge_mode = EnumParam(
        "How the two outputs are merged. null keeps them separate.",
        ("concat", "sum", "mul", "ave", None),
        default="concat",
    )
    backward_layer = WrappedLayerParam(
        "The backward layer. Defaults to a reversed copy of layer.", _is_recurrent, default=None
    )

    def get_direction_configs(self) -> dict[str, LayerConfig]:
        """Return the effective configuration of each direction, by weight prefix."""
        overrides = {"zero_output_for_mask": self.layer.values["return_sequences"]}
        backward = self.backward_layer or _override_config(self.layer, {"go_backwards": True})
        return {
            "forward_": _override_config(self.layer, overrides),
            "backward_": _override_config(backward, overrides),
        }

    def get_direction_inputs(self, prefix: str) -> Inputs:
        """Return the input and initial states of the direction `prefix`."""
        half = len(self.initial_state) // 2
        states = self.initial_state[:half] if prefix == "forward_" else self.initial_state[half:]
        return {"input": self.input, "initial_state": states}

    def validate_params(self) -> None:
        forward, backward = (config.values for config in self.get_direction_configs().values())
        param = "backward_layer" if self.backward_layer else "layer"
        if forward["go_backwards"] == backward["go_backwards"]:
            raise ShapeError(
                "Both layers run in one direction.", "Set go_backwards on one only.", param=param
            )
        for name in ("return_sequences", "return_state", "stateful"):
            if forward[name] != backward[name]:
                raise ShapeError(f"The two layers differ in {name}.", "Use one value.", param=param)

    def get_output_names(self) -> tuple[str, ...]:
        results = ("output",) if self.merge_mode else ("output", "backward_output")
        directions = self.get_direction_configs().items()
        return (
            *results,
            *[direction + name for direction, config in directions for name in config.outputs[1:]],
        )

    def infer_shapes(self, context: InferenceContext) -> None:
        if len(self.initial_state) % 2:
            raise ShapeError(
                "initial_state has an odd number of wires.",
                "Connect the forward states, then the backward ones.",
            )
        try:
            forward, backward = [
                context.infer_wrapped_layer(config, self.get_direction_inputs(prefix), prefix)
                for prefix, config in self.get_direction_configs().items()
            ]
        except ShapeError as error:
            quick_fixes = list_rank_fixes(self.input, self.layer.layer_class.rank + 3, "input")
            error.diagnostic = error.diagnostic._replace(quick_fixes=tuple(quick_fixes))
            raise
        context.axes["input"] = forward.axes["input"]
        context.add_macs(forward.macs + backward.macs)
        results = [forward.outputs[0], backward.outputs[0]]
        if self.merge_mode:
            results = [self._infer_merged_output(context, *results)]
        for tensor in (*results, *forward.outputs[1:], *backward.outputs[1:]):
            context.add_output(tensor.shape, mask_rank=tensor.mask_rank)

    def _infer_merged_output(
        self, context: InferenceContext, forward: TensorSpec, backward: TensorSpec
    ) -> TensorSpec:
        fix = "Give both layers the same sizes."
        concat = [SetParams("Concatenate them", {"merge_mode": "concat"})]
        shape = [
            context.require_equal(a, b, fix)
            for a, b in zip(forward[:-1], backward[:-1], strict=True)
        ]
        if self.merge_mode == "concat":
            width = 2 * forward[-1] if forward[-1] == backward[-1] else forward[-1] + backward[-1]
        else:
            width = context.require_equal(forward[-1], backward[-1], fix, concat)
        return TensorSpec((*shape, width), mask_rank=forward.mask_rank)

    def get_proven_data_format(self) -> str | None:
        layer: Layer = self.layer.bind_inputs(self.get_direction_inputs("forward_"))
        return layer.get_proven_data_format()

    def map_haibal_weights(self, mapping: WeightMapping) -> None:
        for prefix, config in self.get_direction_configs().items():
            attribute_prefix = "layer." if prefix == "forward_" else "backward_layer."
            name = prefix if mapping.form == "prefixed" else attribute_prefix
            mapping.map_wrapped_layer(
                config, self.get_direction_inputs(prefix), prefix, name + "{}"
            )

    def map_pytorch_weights(self, mapping: WeightMapping) -> None:
        for prefix, config in self.get_direction_configs().items():
            name = "{}" if prefix == "forward_" else "{}_reverse"
            mapping.map_wrapped_layer(config, self.get_direction_inputs(prefix), prefix, name)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        (forward, *forward_states), (backward, *backward_states) = (
            [
                builder.get_input(tensor)
                for tensor in builder.lower_wrapped_layer(
                    config, self.get_direction_inputs(prefix), prefix
                )
            ]
            for prefix, config in self.get_direction_configs().items()
        )
        if self.layer.values["return_sequences"]:
            backward = reverse_time_axis(backward)
        merged = {
            "concat": [builder.add_op("Concat", forward, backward, axis=-1)],
            "sum": [forward + backward],
            "mul": [forward * backward],
            "ave": [(forward + backward) / 2],
        }
        return [
            *merged.get(self.merge_mode, [forward, backward]),
            *forward_states,
            *backward_states,
        ]

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        configs = {"layer": self.layer, "backward_layer": self.backward_layer}
        if any(
            direction and not isinstance(direction.values.get("padding", ""), str)
            for direction in configs.values()
        ):
            code.raise_unsupported('Keras has no numeric padding here. Use "same" or "valid".')
        inner: dict[str, Any] = {
            name: code.build_declared_layer(direction)
            for name, direction in configs.items()
            if direction
        }
        layer = code.build_declared_layer(**inner)
        forward = self.layer.bind_inputs(self.get_direction_inputs("forward_"))
        y: SourceExpr = forward.emit_keras_call(
            code, layer, code.get_input(), len(self.initial_state)
        )
        if not self.backward_layer:
            return y
        # Keras infers every shape from the forward layer.
        names = self.get_output_names()
        results = code.unpack_values(y, *names) if len(names) > 1 else [y]
        widths = {
            direction.values.get("units") or direction.values["filters"]
            for direction in configs.values()
        }
        return (
            [code.force_shape(x, index) for index, x in enumerate(results)]
            if len(widths) > 1
            else results
        )

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        forward, backward = (
            config.bind_inputs(self.get_direction_inputs(prefix))
            for prefix, config in self.get_direction_configs().items()
        )
        module_call, x = (
            forward.emit_torch_constructor(bidirectional=True),
            forward.emit_torch_input(code),
        )
        has_same_module = module_call and module_call == backward.emit_torch_constructor(
            bidirectional=True
        )
        module = (
            code.register_module(module_call) if has_same_module else code.add_parameter_module()
        )
        initial_states = [
            code.get_input("initial_state", index) for index in range(len(self.initial_state))
        ]
        half, return_sequences = len(initial_states) // 2, forward.return_sequences
        if (
            has_same_module
            and forward.is_torch_native()
            and backward.is_torch_native()
            and backward.go_backwards
        ):
            pairs = [
                build_call("torch.stack", list(pair))
                for pair in zip(initial_states[:half], initial_states[half:], strict=True)
            ]
            results = module(x, pack_torch_states(pairs))
            if return_sequences and self.merge_mode == "concat" and not forward.return_state:
                return results.get_item(0)
            y, state_result = code.unpack_values(results, "sequence", "state")
            packed_states = unpack_torch_states(state_result, len(forward.states))
            states = [state.get_item(direction) for direction in (0, 1) for state in packed_states]
            outputs = [packed_states[0].get_item(direction) for direction in (0, 1)]
            if return_sequences:
                outputs = code.unpack_values(
                    y.call_method("chunk", 2, dim=-1), "forward_output", "backward_output"
                )
        else:
            if bool(module_call) != bool(backward.emit_torch_constructor()):
                code.raise_unsupported(
                    "Only one direction has a torch.nn module. Use the same type for both."
                )
            x, outputs, states = code.assign_variable("sequence", x), [], []
            for layer, name, direction_states in (
                (forward, "forward_output", initial_states[:half]),
                (backward, "backward_output", initial_states[half:]),
            ):
                weight_location = {"prefix": "forward_" if layer is forward else "backward_"}
                if module_call:
                    weight_location = {} if layer is forward else {"suffix": "_reverse"}
                steps = layer.emit_torch_loop(code, module, x, direction_states, **weight_location)
                y, *final_states = code.unpack_values(steps, name, *layer.states)
                outputs.append(y if return_sequences else y.get_item(FULL_SLICE, -1))
                states += final_states
            if return_sequences:
                outputs[1] = outputs[1].call_method("flip", 1)
        merged = {
            "concat": [code.call_function("concatenate", outputs, axis=-1)],
            "sum": [build_infix("+", outputs)],
            "mul": [build_infix("*", outputs)],
            "ave": [build_infix("/", [build_infix("+", outputs), 2])],
        }
        return [*merged.get(self.merge_mode, outputs), *states * forward.return_state]


def _override_config(config: LayerConfig, values: Mapping[str, Any]) -> LayerConfig:
    raw = {**config.raw_params, **values}
    return LayerConfig(
        config.layer_class, raw, {**config.values, **values}, config.errors, config.outputs
    )


class TimeDistributed(WrapperLayer, category="Recurrent"):
    """Applies one layer, with shared weights, to each time step."""

    feature_order = FeatureOrder.DEPENDS  # Porting asks the layer that `unwrap_layer` returns.

    layer = WrappedLayerParam(
        "The layer to apply.",
        _has_single_input,
        palette_default={"type": "Dense", "params": {"units": 32}},
    )

    def validate_params(self) -> None:
        if len(self.layer.outputs) != 1:
            raise ShapeError(
                f"{self.layer.layer_class.title} has {len(self.layer.outputs)} outputs here.",
                "TimeDistributed takes a layer with one.",
                param="layer",
            )

    def get_step_input(self) -> TensorSpec:
        """Return the wrapped layer's input: the input without its time axis."""
        input_tensor = self.input
        mask_rank = input_tensor.mask_rank - 1 if input_tensor.mask_rank > 2 else 0
        return TensorSpec((input_tensor[0], *input_tensor[2:]), input_tensor.dtype, mask_rank)

    def infer_shapes(self, context: InferenceContext) -> None:
        context.require_axes("input", ("batch", "time", "...", "features"))
        inner = context.infer_wrapped_layer(self.layer, {"input": self.get_step_input()})
        context.axes["input"] = (
            "batch",
            "time",
            *inner.axes.get("input", context.axes["input"][1:])[1:],
        )
        (result,) = inner.outputs
        if result[:1] != self.input[:1]:
            raise ShapeError(
                f"The layer turns each step, {self.get_step_input()}, into {result}.",
                "It must keep the batch axis.",
                param="layer",
            )
        if self.layer.bind_inputs({"input": self.get_step_input()}).mixes_samples():
            raise ShapeError(
                f"{self.layer.layer_class.title} acts along axis 0 of each step, the batch axis.",
                "Choose another axis, or use the layer without TimeDistributed.",
                param="layer",
            )
        mask_rank = self.input.mask_rank and max(2, result.mask_rank + 1)
        context.add_output([*self.input[:2], *result[1:]], dtype=result.dtype, mask_rank=mask_rank)
        context.add_macs(self.input[1] * inner.macs)

    def unwrap_layer(self) -> Layer:
        layer: Layer = self.layer.bind_inputs({"input": self.get_step_input()})
        return layer.unwrap_layer()

    def get_inner_input(self) -> TensorSpec:
        return self.get_step_input()

    def map_haibal_weights(self, mapping: WeightMapping) -> None:
        mapping.map_wrapped_layer(self.layer, {"input": self.get_step_input()})

    map_pytorch_weights = map_haibal_weights

    def get_fan_in_axes(self, weight: str) -> Any:
        return self.layer.bind_inputs({"input": self.get_step_input()}).get_fan_in_axes(weight)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        """Merge the time axis into the batch axis, and apply the wrapped layer once."""
        input_tensor, step, (result,) = self.input, self.get_step_input(), builder.outputs
        merged_batch = TensorSpec(
            (input_tensor[0] * input_tensor[1], *step[1:]), step.dtype, step.mask_rank
        )
        x = builder.get_input(input_tensor, input_tensor.dtype).reshape([-1, *step[1:]])
        mask = builder.get_mask(input_tensor, max(input_tensor.mask_rank, 2))
        mask = mask and mask.reshape([-1, *input_tensor[2 : input_tensor.mask_rank]])
        (inner,) = builder.lower_wrapped_layer(
            self.layer, {"input": builder.bind_tensor(merged_batch, x, mask)}
        )
        if result.mask_rank > 2 and (inner_mask := builder.get_mask(inner, inner.mask_rank)):
            builder.set_mask(inner_mask.reshape(result[: result.mask_rank]))
        return builder.get_input(inner, inner.dtype).reshape(result.shape)

    def to_keras(self, code: KerasCodeBuilder | TorchCodeBuilder) -> EmitResult:
        layer = self.layer
        if not self.trainable and "trainable" in layer.values:
            layer = _override_config(layer, {"trainable": False})
        return code.apply_per_step(layer, self.get_step_input())

    to_torch = to_keras
