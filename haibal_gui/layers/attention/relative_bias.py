"""T5's relative position bias."""

from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.base import MaskPolicy, Port
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.inference import InferenceContext
from haibal_gui.core.layer.params import BoolParam, KerasObjectParam, SizeParam
from haibal_gui.core.layer.weight_layouts import WeightMapping
from haibal_gui.core.lowering.code_builder import EmitResult, KerasCodeBuilder, TorchCodeBuilder
from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder
from haibal_gui.core.lowering.source_expr import omit_default
from haibal_gui.core.tensors import AxisPartition
from haibal_gui.layers.attention.position_tables import load_table_function
from haibal_gui.layers.bases import TrainableLayer
from haibal_gui.layers.onnx_helpers import create_range

_MAX_DISTANCE = 2**20  # The bucket table has an entry for each offset up to max_distance.


class RelativePositionBias(TrainableLayer, category="Attention"):
    """A learned score bias for each head and bucket of query-key distance, for attention_bias."""

    aliases = ("T5 position bias", "relative attention bias")
    is_keras_layer = False
    mask_policy = MaskPolicy.USE
    feature_order = FeatureOrder.CONSUMES

    query = Port("The query sequence. Only its length is read.")
    key = Port("The key sequence. Defaults to query if unconnected.", fallback="query")
    num_heads = SizeParam("The number of attention heads.", palette_default=8, axis_meaning="heads")
    num_buckets = SizeParam(
        "The number of buckets. Half hold one distance each, and half grow logarithmically.",
        default=32,
        is_static=True,
    )
    max_distance = SizeParam(
        "The distance from which all positions share the last bucket.", default=128, is_static=True
    )
    bidirectional = BoolParam(
        "Whether later keys have their own half of the buckets, as in an encoder.", default=True
    )
    embeddings_initializer = KerasObjectParam("The initializer of the table.", "uniform")

    def validate_params(self) -> None:
        divisor = 4 if self.bidirectional else 2
        exact_count = int(self.num_buckets) // divisor
        if not exact_count:
            raise ShapeError(
                f"num_buckets is {self.num_buckets}, but it must be at least {divisor}.",
                param="num_buckets",
            )
        if not exact_count < int(self.max_distance) <= _MAX_DISTANCE:
            raise ShapeError(
                f"max_distance is {self.max_distance}, but it must be more than num_buckets // "
                f"{divisor} = {exact_count} and at most {_MAX_DISTANCE:,}.",
                param="max_distance",
            )

    def infer_shapes(self, context: InferenceContext) -> None:
        for port in ("query", "key"):
            context.require_axes(port, ("batch", "time", "..."))
        context.add_weight(
            "embeddings",
            [self.num_buckets, self.num_heads],
            self.embeddings_initializer,
            parts=AxisPartition(1, "head"),
        )
        context.add_output([1, self.num_heads, self.query[1], self.key[1]], batched=False)

    def map_pytorch_weights(self, mapping: WeightMapping) -> None:
        mapping.rename_weights(embeddings="weight")

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        limit = int(self.max_distance)
        table = load_table_function("compute_position_buckets")(
            int(self.num_buckets), limit, self.bidirectional
        )
        queries = create_range(builder, self.query[1]).unsqueeze([1])
        offsets = builder.add_op(
            "Clip", create_range(builder, self.key[1]) - queries, -limit, limit
        )
        buckets = builder.add_op(
            "Gather", builder.add_constant(tuple(table), [len(table)], "int64"), offsets + limit
        )
        bias = builder.add_op("Gather", builder.get_weight("embeddings"), buckets)
        return bias.transpose([2, 0, 1]).unsqueeze([0])

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        query, key = (code.get_input(port, dtype=None) for port in ("query", "key"))
        return code.build_declared_layer(subclass=self.type_name)(query, omit_default(key, query))

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        module = code.add_module(
            self.type_name,
            self.num_buckets,
            self.num_heads,
            self.max_distance,
            bidirectional=omit_default(self.bidirectional, True),
        )
        return module(*[code.get_input(port, dtype=None) for port in ("query", "key")])
