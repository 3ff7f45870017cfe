"""Fully connected layers."""

from collections.abc import Sequence

from haibal_gui.core.diagnostics import SetParams, ShapeError
from haibal_gui.core.layer.base import Layer, MaskPolicy, Port, TiedWeight
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import BoolParam, SizeParam
from haibal_gui.core.layer.weight_layouts import UNTRANSPOSED, WeightMapping
from haibal_gui.core.lowering.code_builder import EmitResult, KerasCodeBuilder, TorchCodeBuilder
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder
from haibal_gui.core.lowering.source_expr import OMITTED, build_call, omit_default
from haibal_gui.core.sizes.traced import format_shape, multiply_sizes
from haibal_gui.core.tensors import WeightSpec
from haibal_gui.layers.activation_code import apply_torch_activation
from haibal_gui.layers.activation_onnx import ONNX_ACTIVATIONS
from haibal_gui.layers.bases import KernelBiasMixin, create_activation_param, infer_activation_shape


class Dense(KernelBiasMixin, category="Core"):
    """Fully connected layer: multiplies the last axis by a kernel and adds a bias."""

    summary_terms = ("→ {units}", "{activation}")

    aliases = ("Linear", "fully connected")
    search_priority = 80
    pytorch_forms = (UNTRANSPOSED,)
    mask_policy = MaskPolicy.PASS
    feature_order = FeatureOrder.CONSUMES

    input = Port()
    units = SizeParam(
        "The size of the last output axis.", palette_default=32, axis_meaning="features"
    )
    activation = create_activation_param(default="linear", is_main=True)
    use_bias = BoolParam("Whether to add a bias.", default=True)

    def infer_shapes(self, context: InferenceContext) -> None:
        context.require_axes("input", ("batch", "...", "features"))
        context.add_weight("kernel", [self.input[-1], self.units], self.kernel_initializer)
        if self.use_bias:
            context.add_weight("bias", [self.units], self.bias_initializer)
        context.add_output(
            infer_activation_shape(context, self.activation, [*self.input[:-1], self.units])
        )
        context.add_macs(multiply_sizes(self.input[1:]) * self.units)

    @classmethod
    def can_share_weights(cls, owner: type[Layer]) -> bool:
        return owner is cls or owner.is_lookup

    @classmethod
    def get_tied_weights(
        cls, weights: Sequence[WeightSpec], owner: type[Layer], owner_weights: Sequence[WeightSpec]
    ) -> dict[str, TiedWeight]:
        """Tie the kernel to an Embedding's transposed table. The bias is not tied."""
        if not owner.is_lookup:
            return super().get_tied_weights(weights, owner, owner_weights)
        kernel, table = weights[0], owner_weights[0]
        if kernel.shape != table.shape[::-1]:
            rows, width = table.sizes
            raise ShapeError(
                f"The kernel is {format_shape(kernel.shape)}, but the shared table, transposed, is "
                f"{format_shape(table.shape[::-1])}.",
                f"It requires units={rows} and an input with {width} features.",
                quick_fixes=[SetParams(f"Set units to {rows}", {"units": rows})],
            )
        return {kernel.name: TiedWeight(table.name, transposed=True)}

    def can_permute_output(self) -> bool:
        return self.activation != "glu"

    def map_haibal_weights(self, mapping: WeightMapping) -> None:
        mapping.rename_weights(kernel="weights", bias="biases")

    def map_pytorch_weights(self, mapping: WeightMapping) -> None:
        kernel = (
            mapping["kernel"]
            .permute_features(mapping.order.input_features)
            .permute_features(mapping.order.output_features, axis=1)
        )
        mapping.add_array(
            "weight", kernel if mapping.form == UNTRANSPOSED else kernel.transpose_axes()
        )
        if self.use_bias:
            mapping.add_array(
                "bias", mapping["bias"].permute_features(mapping.order.output_features)
            )

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        y = builder.get_input(self.input) @ builder.get_weight("kernel")
        return ONNX_ACTIVATIONS[self.activation](
            y + builder.get_weight("bias") if self.use_bias else y
        )

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        if table := code.get_tied_embedding():
            settings = code.get_keyword_arguments("activation", "use_bias", "activity_regularizer")
            return code.build_layer("TiedDense", table, **settings)(code.get_input())
        return super().to_keras(code)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        x = code.get_feature_input(preserves_features=False)
        if table := code.get_tied_embedding():
            # One tensor under two names could not be saved as safetensors.
            bias = code.get_weight("bias") if self.use_bias else OMITTED
            y = build_call("F.linear", x, table.get_attribute("weight"), bias)
        else:
            bias = omit_default(self.use_bias, True)
            y = code.add_module("nn.Linear", self.input[-1], self.units, bias=bias)(x)
        return apply_torch_activation(self.activation, y)
