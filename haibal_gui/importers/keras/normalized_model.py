"""The version-independent representation of a Keras model."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple


@dataclass(slots=True, eq=False)
class KerasTensorRef:
    """A tensor: one output of one call of a layer, with its shape if the file has it."""

    layer: str
    call: int = 0
    output: int = 0
    shape: Any = None
    dtype: Any = None


class LayerCall(NamedTuple):
    """The arguments of one layer call: JSON values, `KerasTensorRef`, `slice` and `...`."""

    args: list[Any]
    kwargs: dict[str, Any]

    def list_tensors(self) -> list[KerasTensorRef]:
        return find_tensors([self.args, list(self.kwargs.values())])


@dataclass(slots=True, eq=False)
class NormalizedLayer:
    """A Keras layer or operation, with its settings named as in Keras 3."""

    name: str
    class_name: str
    # A wrapped layer or an activation object in here is a PlainLayer too.
    config: dict[str, Any]
    saved_config: Any  # The unmodified configuration, which a Placeholder stores.
    # Files without `module` keys do not distinguish built-in from custom classes.
    # A generated class is one of the helpers in this program's Keras code.
    origin: Literal["keras", "unstated", "custom", "operation", "generated"]
    calls: list[LayerCall] = field(default_factory=list)
    model: NormalizedModel | None = None
    shared_object_id: int | None = None  # Equal for one layer that appears in several models.
    input_shape: Any = None  # From `build_config`.
    output_shape: Any = None
    original_class_name: str = ""  # Set where `class_name` replaces an augmentation class.


class NormalizedModel(NamedTuple):
    layers: list[NormalizedLayer]
    inputs: list[KerasTensorRef]
    outputs: list[KerasTensorRef]
    # The key of each input in a dict argument. Empty if those are the input layers' names.
    input_keys: Sequence[str] = ()


class PlannedNode(NamedTuple):
    """A planned node. Of a call's nodes, the one without `suffix` gets the layer's name."""

    type: str
    params: dict[str, Any]
    inputs: dict[str, list[KerasTensorRef]]
    suffix: str = ""
    tied_to: str | None = None  # The layer whose weights the node uses.
    output_index: int | None = None  # Set if each output of the call has a node of its own.


# These refer to the outputs of the two preceding nodes of the same call.
PREVIOUS_OUTPUT, SECOND_PREVIOUS_OUTPUT = KerasTensorRef(""), KerasTensorRef("")


def iter_leaves(value: Any) -> Iterator[Any]:
    """Yield the leaves of nested lists and dicts. Dicts are sorted by key, as in Keras."""
    if isinstance(value, dict):
        value = [value[key] for key in sorted(value)]
    if isinstance(value, list):
        for item in value:
            yield from iter_leaves(item)
    else:
        yield value


def find_tensors(value: Any) -> list[KerasTensorRef]:
    return [leaf for leaf in iter_leaves(value) if isinstance(leaf, KerasTensorRef)]


def encode_value(value: Any) -> Any:
    """Convert a value of the normalized model to JSON that a diagram can save."""
    if isinstance(value, list):
        return [encode_value(item) for item in value]
    if isinstance(value, dict):
        return {key: encode_value(item) for key, item in value.items()}
    if isinstance(value, KerasTensorRef):
        return {"tensor": value.layer}
    if isinstance(value, NormalizedLayer):
        return {"class_name": value.class_name, "config": value.saved_config}
    if isinstance(value, slice):
        return {"slice": encode_value([value.start, value.stop, value.step])}
    return "..." if value is ... else value
