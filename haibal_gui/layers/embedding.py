"""Embedding tables, learned tensors, Masking and Identity."""

from haibal_gui.core.diagnostics import SetParams, ShapeError
from haibal_gui.core.layer.base import Layer, MaskPolicy, Port
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import (
    BoolParam,
    EnumParam,
    FloatParam,
    KerasObjectParam,
    SizeParam,
    SizeTupleParam,
)
from haibal_gui.core.layer.weight_layouts import WeightMapping
from haibal_gui.core.lowering.code_builder import (
    CodeBuilder,
    EmitResult,
    KerasCodeBuilder,
    TorchCodeBuilder,
)
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder
from haibal_gui.core.lowering.source_expr import (
    FULL_SLICE,
    SourceExpr,
    build_call,
    build_infix,
    build_slice,
)
from haibal_gui.core.sizes.traced import get_formula, to_json
from haibal_gui.layers.bases import IdentityBase, TrainableLayer
from haibal_gui.layers.onnx_helpers import create_filled, create_range


class EmbeddingBase(TrainableLayer):
    """Base class of layers with an `embeddings` table."""

    feature_order = FeatureOrder.DEPENDS

    embeddings_initializer = KerasObjectParam("The initializer of the table.", "uniform")
    embeddings_regularizer = KerasObjectParam("The regularizer of the table.")
    embeddings_constraint = KerasObjectParam("The constraint on the table.")

    def map_pytorch_weights(self, mapping: WeightMapping) -> None:
        mapping.add_array("weight", mapping["embeddings"], is_table=True)


class Embedding(EmbeddingBase, category="Core"):
    """Lookup table that maps integer indices to learned vectors."""

    summary_terms = ("{input_dim}", "→ {output_dim}")

    aliases = ("lookup", "token embedding")
    is_lookup = True
    mask_policy = MaskPolicy.OWN

    input = Port("Integer indices from 0 to input_dim - 1.")
    input_dim = SizeParam("The vocabulary size.", palette_default=1000, keras_argument="positional")
    output_dim = SizeParam(
        "The embedding size.",
        palette_default=32,
        axis_meaning="features",
        keras_argument="positional",
    )
    mask_zero = BoolParam(
        "Whether index 0 is padding, which is masked in later layers.",
        default=False,
        is_main=True,
        keras_argument="absent",
    )
    activity_regularizer = KerasObjectParam("The regularizer of the output.")

    def infer_shapes(self, context: InferenceContext) -> None:
        if self.input.rank == 2:
            context.require_axes("input", ("batch", "time"))
        context.add_weight(
            "embeddings", [self.input_dim, self.output_dim], self.embeddings_initializer
        )
        if self.input.mask_rank and not self.mask_zero:
            context.drop_mask()
        mask_rank = self.input.rank if self.mask_zero else 0
        context.add_output([*self.input.shape, self.output_dim], mask_rank=mask_rank)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        ids = builder.get_input(self.input, "int64")
        builder.declare_index_range(ids, int(self.input_dim))
        builder.set_mask(~builder.add_op("Equal", ids, 0))
        return builder.add_op("Gather", builder.get_weight("embeddings"), ids, axis=0)

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        ids = code.get_input(dtype=None)
        self._emit_output_mask(code, ids)
        return code.build_declared_layer()(ids)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        ids = code.get_input(dtype="int32" if self.input.dtype == "int32" else "int64")
        self._emit_output_mask(code, ids)
        return code.add_module("nn.Embedding", self.input_dim, self.output_dim)(ids)

    def _emit_output_mask(self, code: CodeBuilder, ids: SourceExpr) -> None:
        if self.mask_zero:
            code.set_mask(build_infix("!=", [ids, 0]))


class PositionEmbedding(EmbeddingBase, category="Core"):
    """Adds a learned or sinusoidal positional encoding to a sequence."""

    summary_terms = ("{max_length} positions", "{kind}")

    aliases = ("positional encoding", "sinusoid")
    is_keras_layer = False
    mask_policy = MaskPolicy.PASS

    input = Port()
    max_length = SizeParam(
        "The maximum sequence length of a learned table.", palette_default=512, axis_meaning="time"
    )
    kind = EnumParam(
        "A learned table, or fixed sinusoids: sines on even features and cosines on odd ones.",
        ("learned", "sinusoid"),
        default="learned",
        is_main=True,
    )

    def infer_shapes(self, context: InferenceContext) -> None:
        context.require_axes("input", ("batch", "time", "features"))
        _, steps, width = self.input.shape
        if self.kind == "learned":
            if not context.can_be_at_least(self.max_length, steps):
                raise ShapeError(
                    f"{get_formula(steps)} is {steps} steps, but max_length is {self.max_length}.",
                    "Increase max_length, or shorten the sequence.",
                    param="max_length",
                    sizes=(steps,),
                    quick_fixes=[
                        SetParams(f"Set max_length to {steps}", {"max_length": to_json(steps)})
                    ],
                )
            context.add_weight("embeddings", [self.max_length, width], self.embeddings_initializer)
        context.add_output(self.input.shape)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        _, steps, width = self.input.shape
        if self.kind == "learned":
            # Gather fails past the end of the table, whereas Slice would silently truncate.
            rows = builder.add_op(
                "Gather", builder.get_weight("embeddings"), create_range(builder, steps), axis=0
            )
            return builder.get_input(self.input) + rows
        features = create_range(builder, width)
        is_odd = builder.add_op("Mod", features, 2)
        exponents = (features - is_odd).cast("float32") / builder.get_size(width).cast("float32")
        angles = create_range(builder, steps).cast("float32").unsqueeze([1]) / builder.add_op(
            "Pow", 10_000, exponents
        )
        sinusoids = builder.add_op(
            "Where",
            is_odd.cast("bool"),
            builder.add_op("Cos", angles),
            builder.add_op("Sin", angles),
        )
        return builder.get_input(self.input) + sinusoids

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        if self.kind == "sinusoid":
            return code.build_layer("SinusoidEmbedding")(code.get_input())
        settings = code.get_keyword_arguments(*EmbeddingBase.params)
        return code.build_layer("PositionEmbedding", self.max_length, **settings)(code.get_input())

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        x = code.assign_variable("sequence", code.get_input())
        if self.kind == "sinusoid":
            return build_infix("+", [x, build_call("sinusoids", x)])
        table = code.add_module("nn.Embedding", self.max_length, self.input[2])
        positions = build_slice(stop=x.get_attribute("shape").get_item(1))
        return build_infix("+", [x, table.get_attribute("weight").get_item(positions)])


class ClassToken(TrainableLayer, category="Core"):
    """Prepends a learned class token to a sequence."""

    aliases = ("cls token",)
    is_keras_layer = False
    mask_policy = MaskPolicy.OWN
    feature_order = FeatureOrder.DEPENDS

    input = Port()
    initializer = KerasObjectParam("The initializer of the token.", "zeros")

    def infer_shapes(self, context: InferenceContext) -> None:
        context.require_axes("input", ("batch", "time", "features"))
        batch, steps, width = self.input.shape
        context.add_weight("token", [width], self.initializer)
        # The mask is extended too: the token is never masked.
        context.add_output([batch, steps + 1, width], mask_rank=self.input.mask_rank)

    def map_pytorch_weights(self, mapping: WeightMapping) -> None:
        mapping.add_array("token", mapping["token"], is_table=True)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        batch, rank = self.input[0], self.input.mask_rank
        if rank > 1:
            token_mask = create_filled(builder, [batch, 1, *self.input[2:rank]], True, "bool")
            builder.set_mask(
                builder.add_op("Concat", token_mask, builder.get_mask(self.input, rank), axis=1)
            )
        tokens = builder.add_op("Expand", builder.get_weight("token"), [batch, 1, 1])
        return builder.add_op("Concat", tokens, builder.get_input(self.input), axis=1)

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        self._emit_output_mask(code)
        return code.build_layer("ClassToken", **code.get_keyword_arguments(*self.params))(
            code.get_input()
        )

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        self._emit_output_mask(code)
        x = code.assign_variable("sequence", code.get_input())
        tokens = code.get_weight("token").call_method("expand", build_call("len", x), 1, -1)
        return code.call_function("concatenate", [tokens, x], axis=1)

    def _emit_output_mask(self, code: CodeBuilder) -> None:
        if (mask := code.get_mask()) and self.input.mask_rank > 1:
            token_mask = code.call_function(
                "ones_like", mask.get_item(FULL_SLICE, build_slice(stop=1))
            )
            code.set_mask(code.call_function("concatenate", [token_mask, mask], axis=1))


class Constant(TrainableLayer, category="Core"):
    """A weight used as a tensor, with no input and no batch axis."""

    aliases = ("Parameter", "buffer", "learned tensor")
    is_keras_layer = False
    mask_policy = MaskPolicy.OWN
    feature_order = FeatureOrder.DEPENDS

    shape = SizeTupleParam("The shape. It broadcasts from the last axis.", palette_default=[32])
    initializer = KerasObjectParam("The initializer of the value.", "zeros")

    def infer_shapes(self, context: InferenceContext) -> None:
        context.add_weight("value", self.shape, self.initializer)
        context.add_output(self.shape, batched=False)

    def map_pytorch_weights(self, mapping: WeightMapping) -> None:
        mapping.add_array("value", mapping["value"], is_table=True)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        return builder.get_weight("value")

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        settings = code.get_keyword_arguments("initializer", "trainable")
        return code.build_layer("Constant", self.shape, **settings)(code.get_anchor_tensor())

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        return code.get_weight("value")


class Masking(Layer, category="Core"):
    """Masks each time step whose features all equal mask_value."""

    aliases = ("padding mask",)
    mask_policy = MaskPolicy.OWN
    feature_order = FeatureOrder.PRESERVES

    input = Port()
    mask_value = FloatParam("The value that marks padding.", default=0.0, is_main=True)

    def infer_shapes(self, context: InferenceContext) -> None:
        context.require_axes("input", ("batch", "...", "features"))
        context.add_output(self.input.shape, mask_rank=self.input.rank - 1)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        x = builder.get_input(self.input)
        mask = (~builder.add_op("Equal", x, self.mask_value)).reduce("Max", [-1], keep_dims=False)
        builder.set_mask(mask)
        return builder.add_op("Where", mask.unsqueeze([-1]), x, 0)

    def to_keras(self, code: CodeBuilder) -> EmitResult:
        x = code.get_input()
        mask = code.set_mask(
            code.call_function("any", build_infix("!=", [x, self.mask_value]), axis=-1)
        )
        return (
            code.call_function("where", mask.get_item(..., None), x, 0.0) if self.mask_value else x
        )

    to_torch = to_keras


class Identity(IdentityBase, category="Core"):
    """Returns its input unchanged."""

    aliases = ("no-op",)
    keeps_dtype = True

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        return code.add_module("nn.Identity")(code.get_elementwise_input(dtype=None))
