"""Regularization layers, which are the identity at inference."""

from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import FloatParam
from haibal_gui.core.lowering.code_builder import EmitResult, KerasCodeBuilder, TorchCodeBuilder
from haibal_gui.core.lowering.source_expr import OMITTED, build_call
from haibal_gui.layers.bases import IdentityBase, PartialShapeParam, create_seed_param
from haibal_gui.layers.code_helpers import TRAINING, get_static_size
from haibal_gui.layers.spatial import DataFormatLayer, SpatialLayer


class DropoutBase(IdentityBase):
    """Base class of dropout layers."""

    summary_terms = ("{rate}",)

    rate = FloatParam("The dropout rate.", palette_default=0.1, minimum=0, maximum=1)
    seed = create_seed_param()


class NoiseShapeDropout(DropoutBase):
    """Base class of dropout layers that have a `noise_shape`."""

    noise_shape = PartialShapeParam(
        "The shape of the dropout mask. A size of 1 shares the mask along that axis.",
        default=None,
        is_advanced=True,
    )

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        shape = tuple(map(get_static_size, self.noise_shape)) if self.noise_shape else OMITTED
        x = code.get_input(dtype=None if self.keeps_dtype else "float32")
        return code.build_declared_layer(noise_shape=shape)(x)


class Dropout(NoiseShapeDropout, category="Regularization"):
    """Dropout: zeroes random elements during training."""

    keeps_dtype = True
    search_priority = 30

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        if self.noise_shape:
            shape = tuple(map(get_static_size, self.noise_shape))
            return build_call(
                "shaped_dropout", code.get_input(dtype=None), self.rate, shape, TRAINING
            )
        return code.add_module("nn.Dropout", self.rate)(code.get_elementwise_input(dtype=None))


class AlphaDropout(NoiseShapeDropout, category="Regularization"):
    """Dropout that preserves the mean and variance, for use with selu."""

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        if self.noise_shape:
            code.add_note("The PyTorch code omits noise_shape.")
        return code.add_module("nn.AlphaDropout", self.rate)(code.get_elementwise_input())


class GaussianDropout(DropoutBase, category="Regularization"):
    """Multiplicative Gaussian noise with mean 1, during training."""

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        return build_call("gaussian_dropout", code.get_elementwise_input(), self.rate, TRAINING)


class GaussianNoise(IdentityBase, category="Regularization"):
    """Additive Gaussian noise with mean 0, during training."""

    stddev = FloatParam("The standard deviation of the noise.", palette_default=0.1, minimum=0)
    seed = create_seed_param()

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        return build_call("gaussian_noise", code.get_elementwise_input(), self.stddev, TRAINING)


class ActivityRegularization(IdentityBase, category="Regularization"):
    """Adds an L1 or L2 penalty on the activations to the training loss."""

    l1 = FloatParam("The L1 regularization factor.", default=0.0, minimum=0, is_main=True)
    l2 = FloatParam("The L2 regularization factor.", default=0.0, minimum=0, is_main=True)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        penalty = code.add_module("ActivityPenalty", l1=self.l1, l2=self.l2)
        return penalty(code.get_elementwise_input())


class SpatialDropout(SpatialLayer, DropoutBase):
    """Base class of layers that drop entire channels."""

    def infer_shapes(self, context: InferenceContext) -> None:
        self.split_input_shape(context)
        context.add_output(self.input.shape)

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        return code.add_module(f"nn.Dropout{self.rank}d", self.rate)(self.emit_torch_image(code))


class SpatialDropout1D(SpatialDropout, category="Regularization"):
    """1D spatial dropout: zeroes entire channels of a sequence during training."""

    aliases = ("Dropout1d",)
    rank = 1


class SpatialDropout2D(SpatialDropout, DataFormatLayer, category="Regularization"):
    """2D spatial dropout: zeroes entire channels of an image during training."""

    aliases = ("Dropout2d",)
    rank = 2


class SpatialDropout3D(SpatialDropout, DataFormatLayer, category="Regularization"):
    """3D spatial dropout: zeroes entire channels of a volume during training."""

    aliases = ("Dropout3d",)
    rank = 3
