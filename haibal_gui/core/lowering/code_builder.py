"""The interfaces that a layer's `to_keras` and `to_torch` generate code through."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeAlias

from haibal_gui.core.lowering.source_expr import SourceExpr
from haibal_gui.core.tensors import WeightOrder

if TYPE_CHECKING:
    from haibal_gui.core.lowering import ConfigHandle
    from haibal_gui.core.tensors import TensorSpec

# One expression, which is a tuple if the layer has several outputs, or else one for each output.
EmitResult: TypeAlias = SourceExpr | list[SourceExpr]


class CodeBuilder(Protocol):
    """The operations that code generation offers a layer for both frameworks."""

    @property
    def target(self) -> str:
        """The framework: "keras" or "pytorch"."""

    def get_input(
        self, port: str = "input", slot: int = 0, *, dtype: str | None = "float32"
    ) -> SourceExpr:
        """Return the tensor on `port`, in diagram axis order. `dtype=None` skips the cast."""

    def get_mask(self, port: str = "input", slot: int = 0) -> SourceExpr | None:
        """Return the padding mask on `port`: booleans over its first `mask_rank` axes."""

    def set_mask(self, mask: SourceExpr) -> SourceExpr:
        """Set the outputs' mask, which defaults to the first input's. Return its variable."""

    def cast_tensor(self, tensor: SourceExpr, dtype: str) -> SourceExpr: ...

    def call_function(self, name: str, /, *arguments: object, **keywords: object) -> SourceExpr:
        """Call a function by its numpy name. For PyTorch, `axis` becomes `dim`."""

    def assign_variable(self, name: str, value: SourceExpr) -> SourceExpr:
        """Assign `value` to a new variable, and return the variable."""

    def unpack_values(self, value: SourceExpr, *names: str) -> list[SourceExpr]:
        """Unpack the tuple `value` into new variables, and return them."""

    def get_tied_embedding(self) -> SourceExpr | None:
        """Return the Embedding that this layer's weights are tied to, or None."""

    def add_note(self, sentence: str) -> None:
        """Report behaviour that the generated code omits."""

    def raise_unsupported(self, reason: str) -> NoReturn: ...


class KerasCodeBuilder(CodeBuilder, Protocol):
    """The builder that `Layer.to_keras` receives."""

    def build_declared_layer(
        self, config: ConfigHandle | None = None, subclass: str = "", **changes: object
    ) -> SourceExpr:
        """Construct the Keras layer with this layer's, or a wrapped layer's, parameters."""

    def build_layer(
        self, class_name: str, /, *arguments: object, part: str = "", **keywords: object
    ) -> SourceExpr:
        """Construct any Keras layer. `part` names an auxiliary layer of the node."""

    def get_keyword_arguments(self, *names: str) -> dict[str, Any]:
        """Return the parameters `names` as keyword arguments, omitting default values."""

    def emit_intermediate(self, value: SourceExpr) -> SourceExpr:
        """Emit the intermediate result `value` as its own statement."""

    def is_input_non_negative(self) -> bool:
        """Return whether the input is the output of a rectifier."""

    def force_shape(self, value: SourceExpr, output: int = 0) -> SourceExpr:
        """Force `value` to the shape of `output`, where Keras would infer a different one."""

    def wrap_function(self, call: SourceExpr) -> SourceExpr:
        """Run `call`, which must be the layer's result, in a Keras layer instead of symbolically.

        Its first argument is the input, if the layer has one. Other positional ones are numbers.
        """

    def get_anchor_tensor(self) -> SourceExpr:
        """Return any model tensor, since a functional model needs an input to each layer."""

    def apply_per_step(self, config: ConfigHandle, step: TensorSpec) -> SourceExpr:
        """Apply a wrapped layer to each step of the input."""


class TorchCodeBuilder(CodeBuilder, Protocol):
    """The builder that `Layer.to_torch` receives."""

    def get_channels_first_input(self, port: str = "input") -> SourceExpr:
        """Return the input with its last axis at index 1. The outputs get the same order."""

    def get_aligned_input(
        self, port: str = "input", slot: int = 0, *, dtype: str | None = "float32"
    ) -> SourceExpr:
        """Return the input in the axis order of most inputs. The outputs get the same order."""

    def map_axis(self, axis: int) -> int:
        """Convert a diagram `axis` to its index in the tensor that `get_aligned_input` returned."""

    def add_module(self, class_name: str, /, *arguments: object, **keywords: object) -> SourceExpr:
        """Construct the node's module. Its state_dict must match the layer's PyTorch layout."""

    def register_module(self, module: SourceExpr) -> SourceExpr:
        """Register the expression `module` as the node's module."""

    def get_weight(self, name: str) -> SourceExpr:
        """Return a weight of the parameter module, by its name in the PyTorch layout."""

    def apply_channels_first(
        self, module: SourceExpr, axis: int, *, reorder: bool = True
    ) -> SourceExpr:
        """Apply a channels-first `module`. `reorder` allows the other axes in any order."""

    def get_device(self) -> object:
        """Return the `device` argument for a new tensor."""

    def mark_diagram_order(self) -> None:
        """Mark the outputs as being in diagram axis order, regardless of the input's."""

    def add_parameter_module(self) -> SourceExpr:
        """Create a module with only the layer's weights, for a layer that PyTorch lacks."""

    def get_elementwise_input(self, *, dtype: str | None = "float32") -> SourceExpr:
        """Return the input in its current axis order, for an element-wise layer."""

    def get_feature_input(self, *, preserves_features: bool = True) -> SourceExpr:
        """Return the input, with flattened features in the order of the PyTorch weights.

        If the layer preserves features, the output has that order too.
        """

    def get_weight_order(self) -> WeightOrder:
        """Return the order of the layer's PyTorch weights."""

    def flatten_input(self) -> SourceExpr:
        """Return the input with its non-batch axes merged, in the order that consumers expect."""

    def unflatten_input(self, batch: SourceExpr) -> SourceExpr | None:
        """Return the channels-first output if the flat input is in that order, or else None."""

    def get_concatenation_inputs(self, port: str, dtype: str) -> list[SourceExpr]:
        """Return the flat tensors on `port` in their current order, for concatenation."""

    def apply_per_step(self, config: ConfigHandle, step: TensorSpec) -> SourceExpr:
        """Apply a wrapped layer to each step of the input."""
