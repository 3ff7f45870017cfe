"""The base class of all layers, the port types and the layer registry."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from haibal_gui.core.diagnostics import ShapeError
from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.params import Param
from haibal_gui.core.layer.traits import VECTORIZER_RANKS, BasePort, LayerTraits, MaskPolicy
from haibal_gui.core.sizes.traced import Size, format_shape
from haibal_gui.core.tensors import TensorSpec, WeightSpec
from haibal_gui.core.text_format import format_list, to_text

if TYPE_CHECKING:
    from haibal_gui.core.layer.inference import InferenceContext
    from haibal_gui.core.layer.weight_layouts import WeightMapping
    from haibal_gui.core.lowering.code_builder import EmitResult, KerasCodeBuilder, TorchCodeBuilder
    from haibal_gui.core.lowering.onnx_builder import LoweredOutputs, OnnxBuilder

__all__ = [
    "LAYER_REGISTRY",
    "BasePort",
    "Layer",
    "ListPort",
    "MaskPolicy",
    "OptionalPort",
    "Port",
    "TiedWeight",
]

LAYER_REGISTRY: dict[str, type[Layer]] = {}


class Port(BasePort[TensorSpec]):
    """A required input. It may be unconnected only if its `fallback` port is connected."""

    def __init__(self, doc: str = "", *, label: str = "", fallback: str = "") -> None:
        super().__init__(doc, minimum=0 if fallback else 1, label=label, fallback=fallback)


class OptionalPort(BasePort[TensorSpec | None]):
    """An input that is None while it is unconnected."""

    def __init__(self, doc: str = "") -> None:
        super().__init__(doc, minimum=0)


class ListPort(BasePort[tuple[TensorSpec, ...]]):
    """An input that takes an ordered list of wires."""

    is_list = True

    def __init__(self, doc: str = "", *, minimum: int, maximum: int = 10_000) -> None:
        super().__init__(doc, minimum=minimum)
        self.maximum = maximum


class TiedWeight(NamedTuple):
    """A reference to the owner's weight that replaces one of a tied layer's."""

    name: str
    transposed: bool = False


class Layer(LayerTraits):
    """A node type: its ports, parameters, shape inference and lowerings.

    A subclass with a `category` is added to `LAYER_REGISTRY` under its class name. On an instance,
    each port attribute is the connected tensor, and each parameter attribute is the validated
    value.
    """

    has_output_activation: ClassVar[bool] = True  # If False, `activation` is applied internally.
    is_sparse: ClassVar[bool] = False  # A token uses only some of the weights.

    def __init_subclass__(cls, category: str = "", title: str = "") -> None:
        declared: dict[str, Any] = {}
        for base in reversed(cls.__mro__):
            declared.update(vars(base))
        cls.type_name, cls.title = cls.__name__, title or cls.__name__
        params = [value for value in declared.values() if isinstance(value, Param)]
        ports = [value for value in declared.values() if isinstance(value, BasePort)]
        cls.declare_members(
            ports, sorted(params, key=lambda p: (p.is_advanced, not p.is_required, not p.is_main))
        )
        if category:
            cls.category = category
            LAYER_REGISTRY[cls.__name__] = cls
            if cls.is_vectorizer:
                VECTORIZER_RANKS[cls.__name__] = cls.rank

    @classmethod
    def declare_members(cls, ports: Sequence[BasePort[Any]], params: Sequence[Param[Any]]) -> None:
        """Set the class's `ports` and `params`, and the tables derived from them."""
        cls.ports = {port.name: port for port in ports}
        cls.params = {param.name: param for param in params}
        cls.required_params = tuple(param.name for param in params if param.is_required)
        cls.param_fallbacks = tuple(
            (param.name, param.fallback) for param in params if param.fallback
        )
        cls.defaults = {
            param.name: None
            if param.default is None
            else param.parse_value(param.default, {}, cls.rank)
            for param in params
            if not param.is_required
        }

    @classmethod
    def get_initial_params(cls) -> dict[str, Any]:
        """Return the raw parameters of a node that is created from the palette."""
        return {
            name: p.palette_default
            for name, p in cls.params.items()
            if p.palette_default != p.default
        }

    @classmethod
    def format_summary(cls, raw: Mapping[str, Any]) -> str:
        """Return the main non-default parameters as one line for the canvas."""
        words = []
        for name, param in cls.params.items():
            value = raw.get(name, param.default)
            if not param.is_main or name not in raw or value == param.default:
                continue
            if value is True:
                words.append(name)
            elif param.choices and isinstance(value, str):
                words.append(value)
            else:
                words.append(f"{name}={to_text(value, nested=True)}")
        return " · ".join(words)

    @classmethod
    def can_share_weights(cls, owner: type[Layer]) -> bool:
        """Return whether weights can be tied to an `owner` layer, given matching shapes."""
        return owner is cls

    @classmethod
    def get_tied_weights(
        cls,
        own_weights: Sequence[WeightSpec],
        owner: type[Layer],
        owner_weights: Sequence[WeightSpec],
    ) -> dict[str, TiedWeight]:
        """Map the names of `own_weights` to the `owner_weights` that they are tied to."""
        if owner is not cls:
            raise ShapeError(f"{cls.title} cannot share the weights of {owner.title}.")
        own_shapes, owner_shapes = (
            {w.name: format_shape(w.shape) for w in weights}
            for weights in (own_weights, owner_weights)
        )
        if differing := [
            name
            for name in own_shapes | owner_shapes
            if own_shapes.get(name) != owner_shapes.get(name)
        ]:
            details = (
                f"{name} is {own_shapes.get(name, 'absent')} here and "
                f"{owner_shapes.get(name, 'absent')} there"
                for name in differing
            )
            raise ShapeError(
                f"The tied weights do not match: {format_list(details, maximum=3)}.",
                "Give both layers the same parameters and input width.",
            )
        return {name: TiedWeight(name) for name in own_shapes}

    def validate_params(self) -> None:
        """Raise ShapeError if the parameters contradict each other. Ports are not set yet."""

    def get_output_names(self) -> tuple[str, ...]:
        """Return the output names. They may depend on parameters; ports are not set yet."""
        return ("output",)

    def infer_shapes(self, context: InferenceContext) -> None:
        """Report the weights, outputs and MACs to `context`, or raise ShapeError."""
        raise NotImplementedError

    def map_haibal_weights(self, mapping: WeightMapping) -> None:
        """Name and arrange the weights as HAIBAL does, or raise LayoutError."""

    def map_pytorch_weights(self, mapping: WeightMapping) -> None:
        """Name and arrange the weights as in the standard PyTorch module's state_dict."""

    def get_pytorch_params(self, raw_params: Mapping[str, Any]) -> dict[str, Any]:
        """Return the parameter values that differ in PyTorch's module, given the `raw_params`."""
        values = {
            name: param.get_pytorch_value(raw_params.get(name), getattr(self, name))
            for name, param in self.params.items()
        }
        return {name: value for name, value in values.items() if value is not None}

    def get_feature_order(self) -> FeatureOrder:
        """Return `feature_order`, refined by the parameters and the input."""
        return self.feature_order

    def mixes_samples(self) -> bool:
        """Return whether the layer moves or combines elements along axis 0."""
        return False

    def get_indexed_axes(self) -> list[int]:
        """Return the input axes, as negative indices, along which element-wise weights vary."""
        return []

    def get_proven_data_format(self) -> str | None:
        """Return the position of the channel axis, if PyTorch's module requires channels first."""
        return None

    def can_permute_output(self) -> bool:
        """Return whether `map_pytorch_weights` applies `WeightOrder.output_features`."""
        return False

    def unwrap_layer(self) -> Layer:
        """Return the layer that a wrapper applies to each time step, or else this layer."""
        return self

    def get_fan_in_axes(self, weight: str) -> Sequence[int] | None:
        """Return the fan-in axes of `weight`, or None if Keras's default rule applies."""
        return None

    def count_inactive_parameters(self) -> int:
        """Return how many parameters of a layer that `is_sparse` one token does not use."""
        return 0

    def count_kv_cache_elements(self) -> Size:
        """Return how many key and value elements a decoder caches here per token and sample."""
        return 0

    def to_onnx(self, builder: OnnxBuilder) -> LoweredOutputs:
        """Add the ONNX operators that compute the outputs, and return those outputs."""
        return builder.mark_unsupported(
            f"{self.title} cannot be computed. Replace it with other layers."
        )

    def to_keras(self, code: KerasCodeBuilder) -> EmitResult:
        """Return Keras code for the outputs. The default calls the Keras layer of this name."""
        return code.build_declared_layer()(
            code.get_input(dtype=None if self.keeps_dtype else "float32")
        )

    def to_torch(self, code: TorchCodeBuilder) -> EmitResult:
        """Return PyTorch code for the outputs."""
        code.raise_unsupported(f"{self.title} has no PyTorch code. Replace it with other layers.")
