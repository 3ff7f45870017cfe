"""Convolutional LSTM layers."""

from typing import Any

from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.weight_layouts import LayoutError, WeightMapping
from haibal_gui.core.lowering.code_builder import KerasCodeBuilder
from haibal_gui.core.lowering.onnx_builder import OnnxBuilder, OnnxValue
from haibal_gui.core.lowering.source_expr import SourceExpr, omit_default
from haibal_gui.core.sizes.traced import multiply_sizes
from haibal_gui.layers.convolution.base import ConvolutionBase, FiltersMixin
from haibal_gui.layers.onnx_helpers import get_static_pads
from haibal_gui.layers.recurrent.base import LSTMBase


class ConvLSTM(LSTMBase, ConvolutionBase, FiltersMixin):
    """Base class of convolutional LSTMs. The recurrent convolution is `same`, undilated."""

    leading_axes = ("batch", "time")

    def infer_shapes(self, context: InferenceContext) -> None:
        sizes, channels = self.split_input_shape(context)
        output_sizes = self.infer_output_sizes(context, sizes)
        step_macs = self.add_cell_weights(context, self.kernel_size, channels, self.filters)
        context.add_macs(self.input[1] * multiply_sizes(output_sizes) * step_macs)
        self.add_outputs(context, self.build_output_shape(output_sizes, self.filters))

    def map_haibal_weights(self, mapping: WeightMapping) -> None:
        for name in ("kernel", "recurrent_kernel"):
            mapping.add_array(name, mapping[name].transpose_axes(-1, -2))

    def map_pytorch_weights(self, mapping: WeightMapping) -> None:
        raise LayoutError("PyTorch has no convolutional LSTM")

    def get_gate_axis(self) -> int:
        return 1 if self.channels_first else -1

    def project_input(self, builder: OnnxBuilder, x: OnnxValue) -> OnnxValue:
        images = self.to_channels_first(x.reshape([-1, *self.input[2:]]))
        y = self.lower_conv_op(
            images,
            builder.get_weight("kernel"),
            builder.get_weight("bias") if self.use_bias else None,
        )
        sizes = list(builder.outputs[0][-self.rank - 1 :])
        sizes[0 if self.channels_first else -1] = 4 * self.filters
        return self.from_channels_first(y).reshape([*self.input[:2], *sizes])

    def project_state(self, builder: OnnxBuilder, state: OnnxValue) -> OnnxValue:
        pads = get_static_pads([((size - 1) // 2, size // 2) for size in self.kernel_size])
        kernel = self.transpose_kernel(builder.get_weight("recurrent_kernel"))
        return self.from_channels_first(
            builder.add_op("Conv", self.to_channels_first(state), kernel, pads=pads)
        )

    def emit_keras_layer(self, code: KerasCodeBuilder) -> tuple[SourceExpr, SourceExpr]:
        return self.emit_keras_padded(code)

    def get_torch_loop(self) -> tuple[str, dict[str, Any]]:
        return "run_conv_lstm", {
            "stride": self.strides,
            "padding": self.padding,
            "dilation": self.dilation_rate,
            "channels_first": omit_default(self.channels_first, False),
            **self.get_torch_gate_options(),
        }


class ConvLSTM1D(ConvLSTM, category="Recurrent"):
    """1D convolutional LSTM: each time step is a sequence."""

    rank = 1


class ConvLSTM2D(ConvLSTM, category="Recurrent"):
    """2D convolutional LSTM: each time step is an image."""

    rank = 2


class ConvLSTM3D(ConvLSTM, category="Recurrent"):
    """3D convolutional LSTM: each time step is a volume."""

    rank = 3
