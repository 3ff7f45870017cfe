"""The ordered layer tree of a Keras model, from which weight keys are derived."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from haibal_gui.core import limits

_MODEL_CLASS_NAMES = {"Functional", "Model", "Sequential"}


class KerasLayer(NamedTuple):
    """A layer of the tree.

    `layers` are those of a nested model or wrapper. A plain tuple is accepted.
    """

    name: str
    class_name: str
    layers: Sequence[Any] = ()
    # It has appeared in another model already, and Keras saves its weights only there.
    is_shared: bool = False
    config: Mapping[str, Any] = {}

    @property
    def is_model(self) -> bool:
        return self.class_name in _MODEL_CLASS_NAMES

    @property
    def model(self) -> "KerasLayer | None":
        """The layer itself if it is a model, or the model that it wraps."""
        inner: KerasLayer = self.layers[0] if self.layers and not self.is_model else self
        return inner if inner.is_model else None


def build_outline(layers: Iterable[Sequence[Any]]) -> list[KerasLayer]:
    return [
        layer._replace(layers=build_outline(layer.layers))
        for layer in (KerasLayer(*fields) for fields in layers)
    ]


def parse_outline(model: Any, depth: int = 0) -> list[KerasLayer]:
    """Return the direct sublayers in the Keras JSON of a model, wrapper or stack of cells."""
    if depth > 2 * limits.MAX_NESTING_DEPTH:
        raise ValueError("its models are nested too deeply")
    config = model.get("config")
    if isinstance(config, dict):  # An old Sequential's is the list itself.
        wrapped = config.get("layer") or config.get("cell")
        config = config.get("layers") or config.get("cells") or [wrapped]
    return [
        KerasLayer(
            str(layer.get("name") or layer["config"].get("name")),
            str(layer["class_name"]).rpartition(">")[2],
            parse_outline(layer, depth + 1),
            "shared_object_id" in layer,
            layer["config"],
        )
        for layer in (config if isinstance(config, list) else ())
        if _is_layer(layer)
    ]


def _is_layer(item: Any) -> bool:
    """Return whether `item` is a layer.

    Keras lists operations such as `x + y` too, but does not number them.
    """
    return (
        isinstance(item, dict)
        and "class_name" in item
        and isinstance(item.get("config"), dict)
        and not str(item.get("module")).startswith("keras.src.ops")
    )
