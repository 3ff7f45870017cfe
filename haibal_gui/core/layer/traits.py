"""The declarative part of a layer class, which shape inference and weight layouts read."""

from __future__ import annotations

from collections.abc import Mapping
from enum import Enum
from typing import TYPE_CHECKING, Any, ClassVar, Generic, Protocol, Self, TypeVar, overload

from haibal_gui.core.layer.feature_order import FeatureOrder
from haibal_gui.core.layer.params import Param
from haibal_gui.core.tensors import Inputs

T = TypeVar("T")

# The spatial rank of each registered layer that sets `is_vectorizer`, by type name.
VECTORIZER_RANKS: dict[str, int] = {}
_COMPACT_CATEGORIES = frozenset(
    {"Activation", "Arithmetic", "Merging", "Normalization", "Regularization", "Reshaping"}
)


class BasePort(Generic[T]):
    """The declaration of one input of a layer."""

    is_list = False

    def __init__(self, doc: str = "", *, minimum: int, label: str = "", fallback: str = "") -> None:
        self.name = ""
        self.doc = doc
        self.minimum = minimum  # The minimum wire count.
        self.maximum = 1
        self.label = label
        self.fallback = fallback  # The port whose tensor is used while this one is unconnected.

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name
        self.label = self.label or name

    if TYPE_CHECKING:

        @overload
        def __get__(self, layer: None, owner: type) -> Self: ...
        @overload
        def __get__(self, layer: object, owner: type) -> T: ...
        def __get__(self, layer: object, owner: type) -> Self | T: ...


class MaskPolicy(Enum):
    """What a layer does with a padding mask on its first input."""

    PASS = "passes it on"
    USE = "uses it up"
    DROP = "drops it"
    OWN = "has a rule of its own"  # `infer_shapes` passes `mask_rank` for each output.


class LayerTraits:
    """The class attributes of a `Layer`: its traits, ports and parameters."""

    category: ClassVar[str] = ""
    aliases: ClassVar[tuple[str, ...]] = ()  # Other frameworks' names, for search.
    # The parameters that an alias implies, unless it is itself a choice of a main parameter.
    alias_params: ClassVar[dict[str, dict[str, Any]]] = {}
    rank: ClassVar[int] = 0  # Spatial axes, where 1D, 2D and 3D share a base class.
    mask_policy: ClassVar[MaskPolicy] = MaskPolicy.DROP
    feature_order: ClassVar[FeatureOrder]  # Required: no default is safe for porting.
    keeps_dtype: ClassVar[bool] = False  # Otherwise outputs are float32, as in Keras.
    # False for markers and notes, which are not in the model.
    is_computational: ClassVar[bool] = True
    pytorch_forms: ClassVar[tuple[str, ...]] = ()  # Non-standard checkpoint variants.
    haibal_forms: ClassVar[tuple[str, ...]] = ()  # The same for HAIBAL's layout.
    is_keras_layer: ClassVar[bool] = True  # If False, a Keras class of this name is a custom layer.
    is_lookup: ClassVar[bool] = False  # The input is integer indices into the only weight.
    is_sum: ClassVar[bool] = False  # Adds its inputs, as at the end of a residual block.
    is_vectorizer: ClassVar[bool] = False  # Offered as a quick fix to get `[batch, features]`.
    search_priority: ClassVar[int] = 0  # Breaks ties between search results: highest first.
    wrapped_param: ClassVar[str] = ""  # The parameter that holds a wrapper's inner layer.
    kernel_size_param: ClassVar[str] = ""  # The parameter that sets the kernel's spatial sizes.

    # The canvas summary. Each term names one parameter, and is omitted at its default value.
    # `{strides}` gives `2×2`, and `{strides:uniform}` gives `2`. None selects `format_summary`.
    summary_terms: ClassVar[tuple[str, ...] | None] = None
    badge_params: ClassVar[tuple[tuple[str, str], ...]] = ()  # Boolean parameters and badges.
    is_titled_by_summary: ClassVar[bool] = False  # The canvas shows the summary without the type.

    type_name: ClassVar[str]
    title: ClassVar[str]
    ports: ClassVar[dict[str, BasePort[Any]]]
    params: ClassVar[dict[str, Param[Any]]]
    defaults: ClassVar[dict[str, Any]]  # Validated values of the parameters that have a default.
    required_params: ClassVar[tuple[str, ...]]
    param_fallbacks: ClassVar[tuple[tuple[str, str], ...]]

    @classmethod
    def get_short_title(cls) -> str:
        """Return the title for the canvas, such as `GlobalAvgPool2D`."""
        title = cls.title.replace("Normalization", "Norm").replace("Pooling", "Pool")
        return title.replace("AveragePool", "AvgPool")

    @classmethod
    def is_compact(cls) -> bool:
        """Return whether the canvas draws the layer as one line, without the node's name."""
        return cls.category in _COMPACT_CATEGORIES

    @classmethod
    def is_trailing(cls) -> bool:
        """Return whether the layer ends the block before it, rather than starts one."""
        return cls.category in ("Activation", "Normalization", "Regularization")

    @classmethod
    def strip_instance_names(cls, raw: dict[str, Any]) -> dict[str, Any]:
        """Return the parameters without the names in which copies of one layer differ."""
        return raw


class BindableConfig(Protocol):
    """The part of `LayerConfig` that the modules below `Layer` use."""

    @property
    def layer_class(self) -> type[LayerTraits]: ...

    @property
    def raw_params(self) -> Mapping[str, Any]: ...

    @property
    def values(self) -> Mapping[str, Any]: ...

    @property
    def outputs(self) -> tuple[str, ...]: ...

    def bind_inputs(self, inputs: Inputs) -> Any: ...

    def to_traced(self) -> BindableConfig: ...
