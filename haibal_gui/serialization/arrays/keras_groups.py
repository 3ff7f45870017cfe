"""Assign keys to the arrays of model.weights.h5, whose groups are numbered per layer class."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from haibal_gui.core.snake_case import to_keras_snake_case
from haibal_gui.serialization.arrays.array_file import LazyArray
from haibal_gui.serialization.arrays.hdf5 import Hdf5Group
from haibal_gui.serialization.arrays.keras_conversions import assign_weight_keys
from haibal_gui.serialization.arrays.keras_outline import KerasLayer

# The groups met so far, by the name and class of their layers.
_GroupsByLayer = dict[tuple[str, str], list[Hdf5Group]]

_KERAS_2_13_LAYERS = "_layer_checkpoint_dependencies"
_TRAINING_STATE_GROUPS = {
    "optimizer",
    "metrics",
    "compiled_metrics",
    "seed_generator",
    "seed_generators",
}
# The parts of Keras's own layers, in the order of `layer.weights`.
_SUBLAYER_ORDER = (
    *("forward_layer", "backward_layer", "layer", "cell"),
    *("query_dense", "key_dense", "gate_dense", "value_dense", "output_dense"),
)
# Classes that Keras exports under one name and defines under another.
_INTERNAL_CLASS_NAMES = {"GroupQueryAttention": "GroupedQueryAttention", "Model": "Functional"}


def has_keras_groups(root: Hdf5Group) -> bool:
    paths = (
        path for group in _get_member_groups(root).values() for path, _ in group.iter_arrays("/")
    )
    return "vars" in root.groups or any("/vars/" in path for path in paths)


def assign_group_keys(
    root: Hdf5Group, layers: Sequence[KerasLayer] | None
) -> Iterator[tuple[str, LazyArray]]:
    """Yield arrays keyed `<layer>/<i>`, using `layers` or else the names that newer files record.

    An array whose layer or index is unknown keeps its HDF5 path.
    """
    _drop_training_state(root)
    assigned_ids: set[int] = set()
    for prefix, layer, group in _iter_layer_groups(root, layers, "", {}):
        assigned_ids.update(id(lazy_array) for _, lazy_array in group.iter_arrays())
        yield from _assign_array_keys(prefix, layer, group)
    yield from (
        (path, lazy_array)
        for path, lazy_array in root.iter_arrays()
        if id(lazy_array) not in assigned_ids
    )


def _assign_array_keys(
    prefix: str, layer: KerasLayer, group: Hdf5Group
) -> Iterator[tuple[str, LazyArray]]:
    if (weights := _get_ordered_weights(group, layer)) is not None:
        yield from assign_weight_keys(prefix, layer, weights)
        return
    yield from group.iter_arrays(prefix)
    for cell in _get_member_groups(group.groups.get("cell", Hdf5Group())).values():
        if name := _get_recorded_name(cell):
            yield from cell.groups["vars"].iter_arrays(f"{prefix}{name}/")


def _drop_training_state(group: Hdf5Group) -> None:
    for name in list(group.groups):
        if name.lstrip("_") in _TRAINING_STATE_GROUPS:
            del group.groups[name]
        else:
            _drop_training_state(group.groups[name])


def _iter_layer_groups(
    model: Hdf5Group, layers: Sequence[KerasLayer] | None, prefix: str, seen: _GroupsByLayer
) -> Iterator[tuple[str, KerasLayer, Hdf5Group]]:
    """Yield the key prefix and the group of each layer that is not a model."""
    for layer, group in (
        _iter_recorded_layers(model) if layers is None else _pair_layers_with_groups(model, layers)
    ):
        same_name_groups = seen.setdefault((layer.name, layer.class_name), [])
        if group is not None:
            same_name_groups.append(group)
        elif layer.is_shared and len(same_name_groups) == 1:
            group = same_name_groups[0]
        else:
            continue
        layer_prefix = f"{prefix}{layer.name}/"
        if inner := layer.model:
            group = group if inner is layer else group.groups.get("layer", group)
            yield from _iter_layer_groups(group, inner.layers or None, layer_prefix, seen)
        else:
            yield layer_prefix, layer, group


def _get_member_groups(group: Hdf5Group) -> dict[str, Hdf5Group]:
    """Return the groups of a model's layers, or of a stacked RNN's cells."""
    for name in ("layers", _KERAS_2_13_LAYERS, "cells"):
        if name in group.groups:
            return group.groups[name].groups
    return {}


def _get_recorded_name(group: Hdf5Group) -> str:
    return "".join(group.groups.get("vars", Hdf5Group()).string_attributes.get("name", ()))


def _iter_recorded_layers(model: Hdf5Group) -> Iterator[tuple[KerasLayer, Hdf5Group | None]]:
    for group in _get_member_groups(model).values():
        if name := _get_recorded_name(group):
            yield KerasLayer(name, "Model" if "layers" in group.groups else "Layer"), group


def _pair_layers_with_groups(
    model: Hdf5Group, layers: Sequence[KerasLayer]
) -> list[tuple[KerasLayer, Hdf5Group | None]]:
    """Pair each of `layers` with its group in `model`, or with None."""
    positions: dict[str, list[int]] = defaultdict(list)
    for position, layer in enumerate(layers):
        positions[_get_group_name(layer.class_name)].append(position)
    numbered: dict[str, dict[int, Hdf5Group]] = defaultdict(dict)
    for name, group in _get_member_groups(model).items():
        base_name, _, number = name.rpartition("_")
        if name in positions or not number.isdecimal():
            base_name, number = name, "0"
        numbered[base_name][int(number)] = group

    # A custom class may share its name with a built-in one whose groups are named differently.
    recorded = {_get_recorded_name(group): group for group in _get_member_groups(model).values()}
    group_by_index: dict[int, Hdf5Group | None] = {}
    for base_name, indices in positions.items():
        groups = numbered[base_name]
        if all(layers[index].name in recorded for index in indices):
            group_by_index |= {index: recorded[layers[index].name] for index in indices}
        elif len(groups) == len(indices):  # Keras 2.13 skips numbers.
            group_by_index |= dict(zip(indices, (groups[n] for n in sorted(groups)), strict=True))
        elif _KERAS_2_13_LAYERS not in model.groups:
            group_by_index |= {index: groups.get(number) for number, index in enumerate(indices)}
    return [(layer, group_by_index.get(position)) for position, layer in enumerate(layers)]


def _get_group_name(class_name: str) -> str:
    """Return the name of the HDF5 group of the first layer of class `class_name`."""
    return to_keras_snake_case(re.sub(r"\W", "", _INTERNAL_CLASS_NAMES.get(class_name, class_name)))


def _get_ordered_weights(group: Hdf5Group, layer: KerasLayer) -> list[LazyArray] | None:
    """Return a layer's own weights and then its sublayers', or None if their order is unknown."""
    variables = group.groups.get("vars", Hdf5Group()).arrays
    weights = [variables[name] for name in sorted(variables, key=lambda name: (len(name), name))]
    nonempty_groups = {
        n.lstrip("_"): g for n, g in group.groups.items() if n != "vars" and any(g.iter_arrays())
    }
    wrapped = layer.layers[0] if layer.layers else layer
    if layer.layers and _get_member_groups(group):
        parts = _pair_layers_with_groups(group, layer.layers)
    elif len(nonempty_groups) == 1:
        parts = [(wrapped, part) for part in nonempty_groups.values()]
    else:
        parts = [(wrapped, nonempty_groups.get(name)) for name in _SUBLAYER_ORDER]
    for inner, part in parts:
        if part is not None:
            weights += _get_ordered_weights(part, inner) or ()
    return weights if len(weights) == sum(1 for _ in group.iter_arrays()) else None
