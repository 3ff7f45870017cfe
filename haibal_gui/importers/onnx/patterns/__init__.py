"""Recovery of layers that exporters decompose into several operators."""

from haibal_gui.importers.onnx.patterns import (
    channels_last,
    convolution,
    einsum,
    embeddings,
    feed_forward,
    normalization,
    rearranging,
    recurrent,
)
from haibal_gui.importers.onnx.patterns.activations import ACTIVATION_PATTERNS
from haibal_gui.importers.onnx.patterns.attention import recover_attention
from haibal_gui.importers.onnx.rewriting import Pattern
from haibal_gui.importers.onnx.translations import translate_operator
from haibal_gui.importers.onnx.translations.weighted import (
    ACTIVATION_FUSION,
    BIAS_FUSION,
    SCALE_FUSION,
)

# In order of application. The remaining operators are translated one by one afterwards.
PATTERNS: tuple[Pattern, ...] = (
    Pattern(("MatMul", "Gemm", "Conv", "ConvTranspose"), translate_operator),
    Pattern(("Dense",), feed_forward.remove_dense_reshapes, matches_layers=True),
    Pattern(("Einsum",), einsum.recover_einsum_dense),
    BIAS_FUSION,
    Pattern(("Dense",), feed_forward.fuse_reshaped_bias, matches_layers=True),
    Pattern(("Einsum",), einsum.expose_attention_product),
    Pattern(("Sqrt", "Pow"), normalization.recover_normalization),
    Pattern(("LayerNormalization",), normalization.remove_centering),
    Pattern(("BatchNormalization",), normalization.recover_fused_layer_normalization),
    SCALE_FUSION,
    Pattern(("InstanceNormalization",), normalization.recover_group_normalization),
    Pattern(("LayerNormalization", "RMSNormalization"), translate_operator),
    *ACTIVATION_PATTERNS,
    Pattern(("Gather",), embeddings.recover_relative_position_bias),
    Pattern(("Softmax",), recover_attention),
    Pattern(("Add",), embeddings.recover_position_embedding),
    Pattern(("Concat",), embeddings.recover_class_token),
    Pattern(("Gather",), embeddings.recover_constant_indices),
    Pattern(("Mul",), feed_forward.recover_layer_scale),
    Pattern(("ReduceMean", "ReduceMax"), channels_last.recover_global_pooling),
    Pattern(("Add",), recurrent.remove_nan_propagation),
    Pattern(recurrent.RECURRENT_OPERATORS, recurrent.recover_recurrent_layer),
    Pattern(("Gather",), rearranging.select_stacked_input),
    Pattern(("Concat",), rearranging.merge_concatenated_views),
    Pattern(recurrent.RECURRENT_LAYERS, recurrent.recover_last_output, matches_layers=True),
    Pattern(("Conv2D", "DepthwiseConv2D"), convolution.recover_conv_1d, matches_layers=True),
    Pattern(("Transpose", "Reshape", "Squeeze", "Gather"), rearranging.merge_views),
    Pattern(("Transpose", "Squeeze"), rearranging.merge_views, matches_layers=True),
    BIAS_FUSION,  # For the layers whose views are now removed.
)
# These apply after the translation.
LAYER_PATTERNS: tuple[Pattern, ...] = (
    Pattern(recurrent.RECURRENT_LAYERS, recurrent.recover_go_backwards, matches_layers=True),
    Pattern(("Concatenate",), recurrent.recover_bidirectional, matches_layers=True),
    Pattern(("Reshape",), rearranging.merge_reshapes, matches_layers=True),
    ACTIVATION_FUSION,
    Pattern(("Dense",), feed_forward.recover_gated_mlp, matches_layers=True),
)
