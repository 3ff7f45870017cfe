"""The Input, Output and DefineWeights nodes."""

from collections.abc import Mapping
from typing import Any

from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.base import Layer, MaskPolicy, Port
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import (
    EnumParam,
    IntParam,
    Param,
    ParamError,
    SizeTupleParam,
    StringParam,
    parse_list,
)
from haibal_gui.core.layer.weight_layouts import LAYOUTS
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder
from haibal_gui.core.node_paths import NodePath, parse_node_path
from haibal_gui.core.sizes.parsing import Scope
from haibal_gui.core.sizes.traced import Shape
from haibal_gui.core.tensors import DTYPE_BYTES
from haibal_gui.core.text_format import to_text


class BatchShapeParam(SizeTupleParam):
    """A shape that includes the batch size."""

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> Shape:
        sizes = parse_list(raw, scope)
        if not sizes:
            return ()
        if None in sizes[1:]:
            raise ParamError("Give each dynamic size a name, such as T or H, instead of null.")
        return super().parse_value(
            ["batch" if sizes[0] is None else sizes[0], *sizes[1:]], scope, rank
        )


class Input(Layer, category="Model"):
    """An input tensor of the model."""

    summary_terms = ()  # The label of its wire has the shape and the dtype.

    aliases = ("InputLayer",)
    is_keras_layer = False
    search_priority = 60
    mask_policy = MaskPolicy.OWN
    feature_order = FeatureOrder.DEPENDS

    shape = BatchShapeParam(
        "The shape, normally batch axis first, or [] for a scalar. A named size stays symbolic.",
        palette_default=["batch", 16, 32],
    )
    dtype = EnumParam("The data type.", DTYPE_BYTES, default="float32", is_main=True)

    @classmethod
    def format_summary(cls, raw: Mapping[str, Any]) -> str:
        # The output wire already displays the shape.
        return to_text(raw.get("dtype") or "float32")

    def infer_shapes(self, context: InferenceContext) -> None:
        context.add_output(self.shape, dtype=self.dtype, batched=bool(self.shape))


class Output(Layer, category="Model"):
    """An output tensor of the model."""

    mask_policy = MaskPolicy.PASS
    is_keras_layer = False
    search_priority = 50
    keeps_dtype = True
    is_computational = False
    feature_order = FeatureOrder.PRESERVES

    input = Port("The tensor to output.")

    def infer_shapes(self, context: InferenceContext) -> None:
        context.add_output(self.input.shape)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        return builder.get_input(self.input, self.input.dtype)


class LayerPathParam(Param[NodePath]):
    """A layer's name, or its path through subnets."""

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> NodePath:
        path = parse_node_path(raw)
        if path is None:
            raise ParamError('Give a name, or a path such as ["encoder", 0, "attention"].')
        return path


class WeightSourcesParam(Param[dict[str, Any]]):
    """A source for each weight. The analysis validates them against the selected layer."""

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> dict[str, Any]:
        if not isinstance(raw, dict):
            raise ParamError('Give a source for each weight, as in {"bias": {"constant": 0}}.')
        return raw


class DefineWeights(Layer, category="Model", title="Define Weights"):
    """Sets the weights of one upstream layer, and passes the tensor through."""

    aliases = ("set weights", "load weights")
    is_keras_layer = False
    mask_policy = MaskPolicy.PASS
    keeps_dtype = True
    is_computational = False
    feature_order = FeatureOrder.PRESERVES

    model = Port("Any wire downstream of the layer.", label="Model in")
    name = LayerPathParam("The layer whose weights are defined.", default=None)
    index = IntParam(
        "Alternatively, the layer's index among the upstream layers, from 0.",
        default=None,
        minimum=0,
    )
    layout = EnumParam("The convention for weight names and axis order.", LAYOUTS, default="keras")
    file = StringParam(
        "A file with all of the layer's weights, relative to the diagram.", default=None
    )
    fingerprint = StringParam(
        "The file's fingerprint when it was selected.", default=None, is_advanced=True
    )
    prefix = StringParam("The prefix of the layer's keys in the file.", default="")
    form = StringParam(
        "The storage variant in the file, such as l1 for the second layer of a stacked RNN.",
        default=None,
    )
    weights = WeightSourcesParam(
        "A source for each individual weight, which overrides the file.", default={}
    )

    def validate_params(self) -> None:
        if self.name is not None and self.index is not None:
            raise ShapeError("Both name and index are set.", "Keep one of them.", param="index")

    def infer_shapes(self, context: InferenceContext) -> None:
        context.add_output(self.model.shape)

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        return builder.get_input(self.model, self.model.dtype)
