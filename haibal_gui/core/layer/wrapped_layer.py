"""A parameter whose value is a whole layer, as in Bidirectional and TimeDistributed."""

from collections.abc import Callable
from typing import Any

from haibal_gui.core import limits, text_format
from haibal_gui.core.layer.base import LAYER_REGISTRY, Layer
from haibal_gui.core.layer.config import LayerConfig, parse_config
from haibal_gui.core.layer.params import Param, ParamError
from haibal_gui.core.sizes.parsing import Scope
from haibal_gui.core.sizes.traced import SizeOrigin


class WrappedLayerParam(Param[LayerConfig]):
    """A layer as `{"type": ..., "params": {...}}`, whose class must satisfy `accepts`."""

    def __init__(self, doc: str, accepts: Callable[[type[Layer]], bool], **options: Any) -> None:
        super().__init__(doc, **options)
        self.accepts = accepts

    def get_accepted_classes(self) -> dict[str, type[Layer]]:
        return {
            name: layer_class
            for name, layer_class in LAYER_REGISTRY.items()
            if self.accepts(layer_class)
        }

    def parse_value(self, raw: Any, scope: Scope, rank: int) -> LayerConfig:
        parts = _split_layer_spec(raw)
        if parts is None:
            raise ParamError('Give a layer, as in {"type": "LSTM", "params": {"units": 32}}.')
        name, params = parts
        layer_class = LAYER_REGISTRY.get(name)
        if layer_class is None or not self.accepts(layer_class):
            layer_classes = self.get_accepted_classes()
            hint = (
                text_format.format_suggestion(name, layer_classes)
                or f" Use {text_format.format_list(layer_classes, 'or')}."
            )
            raise ParamError(f'"{name:.60}" is not a layer that can go here.{hint}')
        for _ in range(limits.MAX_NESTING_DEPTH):
            parts = parts and _split_layer_spec(parts[1].get(self.name))
        if parts:
            raise ParamError(f"Wrappers can nest at most {limits.MAX_NESTING_DEPTH} deep.")
        config = parse_config(layer_class, params, scope)
        if config.errors:
            first_error = config.errors[0]
            raise ParamError(
                f"in {layer_class.title}, {first_error.message} {first_error.hint}".strip()
            )
        return config

    def trace_value(self, value: LayerConfig, origin: SizeOrigin) -> LayerConfig:
        return value.to_traced(origin)

    def from_text(self, text: str) -> Any:
        """Parse `text`. A bare type name gives that layer with its palette defaults."""
        for name, layer_class in self.get_accepted_classes().items():
            if name.lower() == text.strip().lower():
                return {"type": name, "params": layer_class.get_initial_params()}
        return super().from_text(text)

    def format_summary(self, raw: Any) -> str:
        """Return the wrapped layer's type and main parameters as one line for the canvas."""
        name, params = _split_layer_spec(raw) or ("", {})
        layer_class = LAYER_REGISTRY.get(name)
        # A nested wrapper shows only its name, which bounds the recursion.
        inner = (
            layer_class.format_summary(params)
            if layer_class and self.name not in layer_class.params
            else ""
        )
        return " · ".join(filter(None, (name, inner)))


def _split_layer_spec(raw: Any) -> tuple[str, dict[str, Any]] | None:
    if not isinstance(raw, dict):
        return None
    name, params = raw.get("type"), raw.get("params", {})
    return (name, params) if isinstance(name, str) and isinstance(params, dict) else None
