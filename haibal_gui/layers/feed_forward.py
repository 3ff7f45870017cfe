"""The gated feed-forward blocks of transformers: one MLP, or a routed mixture of them."""

from dataclasses import replace
from typing import ClassVar

from haibal_gui.core.diagnostics import SetParams, ShapeError
from haibal_gui.core.layer.base import MaskPolicy, Port
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import BoolParam, EnumParam, KerasObjectParam, SizeParam
from haibal_gui.core.layer.weight_layouts import WeightMapping
from haibal_gui.core.lowering.code_builder import EmitResult, KerasCodeBuilder, TorchCodeBuilder
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import OMITTED, omit_default
from haibal_gui.core.sizes.traced import Size, multiply_sizes, to_json
from haibal_gui.core.tensors import AxisPartition
from haibal_gui.layers.activation_code import AXIS_ACTIVATIONS, emit_torch_activation
from haibal_gui.layers.activation_onnx import ONNX_ACTIVATIONS
from haibal_gui.layers.bases import ACTIVATIONS, TrainableLayer
from haibal_gui.layers.onnx_helpers import create_filled

# The module names of the gate, up and down projections, in each form with one module per expert.
_EXPERT_MODULES = {
    "per_expert": ("w1", "w3", "w2"),
    "per_expert_proj": ("gate_proj", "up_proj", "down_proj"),
}


class GatedBase(TrainableLayer):
    """Base class of layers that compute down(activation(gate(x)) * up(x))."""

    is_keras_layer = False
    has_output_activation = False
    mask_policy = MaskPolicy.PASS
    feature_order = FeatureOrder.DEPENDS

    input = Port()
    hidden_dim = SizeParam(
        "The output size of the gate and up projections.",
        palette_default=64,
        axis_meaning="features",
    )
    activation = EnumParam(
        "The activation function of the gate: silu for SwiGLU, gelu for GEGLU.",
        [name for name in ACTIVATIONS if name not in AXIS_ACTIVATIONS],
        default="silu",
        is_main=True,
    )
    kernel_initializer = KerasObjectParam("The initializer of the kernels.", "glorot_uniform")

    def get_kernel_shapes(self, units: Size) -> dict[str, tuple[Size, Size]]:
        """Return the kernel shape of each projection of one MLP with `units` outputs."""
        expansion = (self.input[-1], self.hidden_dim)
        return {"gate": expansion, "up": expansion, "down": (self.hidden_dim, units)}

    def lower_projection(self, builder: OnnxBuilder, name: str, x: OnnxValue) -> OnnxValue:
        return x @ builder.get_weight(f"{name}_kernel")

    def lower_mlp(self, builder: OnnxBuilder, x: OnnxValue) -> OnnxValue:
        gate = ONNX_ACTIVATIONS[self.activation](self.lower_projection(builder, "gate", x))
        hidden = gate * self.lower_projection(builder, "up", x)
        return self.lower_projection(builder, "down", hidden)

    def emit_activation_argument(self) -> object:
        """Return the `activation` argument of the PyTorch module."""
        return OMITTED if self.activation == "silu" else emit_torch_activation(self.activation)

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        return code.build_declared_layer(subclass=self.type_name)(code.get_input())


class GatedMLP(GatedBase, category="Core"):
    """Gated feed-forward block: down(activation(gate(x)) * up(x))."""

    aliases = ("SwiGLU", "GEGLU", "feed-forward", "FFN")
    alias_params: ClassVar = {"GEGLU": {"activation": "gelu"}}
    pytorch_forms = ("packed",)
    feature_order = FeatureOrder.CONSUMES

    units = SizeParam(
        "The size of the last output axis. Defaults to the input's.",
        default=None,
        axis_meaning="features",
    )
    use_bias = BoolParam("Whether the projections have a bias.", default=False)

    def infer_shapes(self, context: InferenceContext) -> None:
        context.require_axes("input", ("batch", "...", "features"))
        units = self.units or self.input[-1]
        for name, shape in self.get_kernel_shapes(units).items():
            context.add_weight(f"{name}_kernel", shape, self.kernel_initializer)
            if self.use_bias:
                context.add_weight(f"{name}_bias", shape[1:])
            context.add_macs(multiply_sizes([*self.input[1:-1], *shape]))
        context.add_output([*self.input[:-1], units])

    def map_pytorch_weights(self, mapping: WeightMapping) -> None:
        for module in ("gate_up", "down") if mapping.form else ("gate", "up", "down"):
            names = module.split("_")
            permutation = () if module == "down" else mapping.order.input_features
            kernels = [mapping[f"{name}_kernel"].permute_features(permutation) for name in names]
            mapping.add_array(
                f"{module}_proj.weight", *[kernel.transpose_axes() for kernel in kernels]
            )
            if self.use_bias:
                mapping.add_array(
                    f"{module}_proj.bias", *[mapping[f"{name}_bias"] for name in names]
                )

    def lower_projection(self, builder: OnnxBuilder, name: str, x: OnnxValue) -> OnnxValue:
        y = super().lower_projection(builder, name, x)
        return y + builder.get_weight(f"{name}_bias") if self.use_bias else y

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        return self.lower_mlp(builder, builder.get_input(self.input))

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        x = code.get_feature_input(preserves_features=False)
        return code.add_module(
            self.type_name,
            self.input[-1],
            self.hidden_dim,
            self.units or self.input[-1],
            activation=self.emit_activation_argument(),
            bias=omit_default(self.use_bias, False),
        )(x)


class MixtureOfExperts(GatedBase, category="Core"):
    """Sparse mixture of gated MLPs: a softmax router selects and weights top_k for each token."""

    aliases = ("MoE", "Mixtral", "sparse experts")
    pytorch_forms = tuple(_EXPERT_MODULES)
    is_sparse = True

    num_experts = SizeParam("The number of experts.", palette_default=8, is_static=True)
    top_k = SizeParam("The number of experts for each token.", default=2, is_static=True)
    normalize_top_k = BoolParam(
        "Whether the selected experts' probabilities are rescaled to sum to 1.", default=True
    )

    def validate_params(self) -> None:
        if int(self.top_k) > int(self.num_experts):
            count = to_json(self.num_experts)
            raise ShapeError(
                f"top_k is {self.top_k}, but num_experts is only {count}.",
                param="top_k",
                quick_fixes=[SetParams(f"Set top_k to {count}", {"top_k": count})],
            )

    def infer_shapes(self, context: InferenceContext) -> None:
        context.require_axes("input", ("batch", "...", "features"))
        width, count = self.input[-1], self.num_experts
        context.add_weight(
            "router_kernel",
            [width, count],
            self.kernel_initializer,
            parts=AxisPartition(1, "expert"),
        )
        context.add_macs(multiply_sizes(self.input[1:]) * count)
        for name, shape in self.get_kernel_shapes(width).items():
            context.add_weight(
                f"{name}_kernel",
                [count, *shape],
                self.kernel_initializer,
                parts=AxisPartition(0, "expert"),
            )
            context.add_macs(multiply_sizes([*self.input[1:-1], self.top_k, *shape]))
        context.add_output(self.input.shape)

    def count_inactive_parameters(self) -> int:
        expert_size = sum(map(multiply_sizes, self.get_kernel_shapes(self.input[-1]).values()))
        return int((self.num_experts - self.top_k) * expert_size)

    def get_fan_in_axes(self, weight: str) -> tuple[int, ...]:
        return (0,) if weight == "router_kernel" else (1,)

    def map_pytorch_weights(self, mapping: WeightMapping) -> None:
        mapping.add_array("gate.weight", mapping["router_kernel"].transpose_axes())
        kernels = [mapping[f"{name}_kernel"] for name in ("gate", "up", "down")]
        if mapping.form not in _EXPERT_MODULES:
            gate, up, down = (kernel.transpose_axes(0, 2, 1) for kernel in kernels)
            mapping.add_array("experts.gate_up_proj", gate, up, axis=1)
            mapping.add_array("experts.down_proj", down)
            return
        for module, kernel in zip(_EXPERT_MODULES[mapping.form], kernels, strict=True):
            for index, matrix in enumerate(kernel.split_rows()):
                mapping.add_array(f"experts.{index}.{module}.weight", matrix.transpose_axes())

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        """Compute every expert, with a weight of 0 for those that the router does not select."""
        tokens = builder.get_input(self.input).reshape([-1, self.input[-1]])
        probabilities = builder.add_op("Softmax", tokens @ builder.get_weight("router_kernel"))
        selected, indices = builder.add_multi_output_op(2, "TopK", probabilities, [self.top_k])
        if self.normalize_top_k:
            selected = selected / selected.reduce("Sum", [1])
        zeros = create_filled(builder, [multiply_sizes(self.input[:-1]), self.num_experts], 0)
        weights = builder.add_op(
            "ScatterElements", zeros, replace(indices, dtype="int64"), selected, axis=1
        )
        weighted = self.lower_mlp(builder, tokens) * weights.transpose([1, 0]).unsqueeze([2])
        return weighted.reduce("Sum", [0], keep_dims=False).reshape(self.input.shape)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        return code.add_module(
            self.type_name,
            self.input[-1],
            self.hidden_dim,
            self.num_experts,
            self.top_k,
            activation=self.emit_activation_argument(),
            normalize=omit_default(self.normalize_top_k, True),
        )(code.get_input())
