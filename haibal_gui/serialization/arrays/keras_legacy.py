"""Assign keys to the arrays of a legacy Keras .h5, which lists them per top-level layer."""

import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from haibal_gui.serialization.arrays.array_file import LazyArray, create_corruption_error
from haibal_gui.serialization.arrays.hdf5 import Hdf5Group
from haibal_gui.serialization.arrays.keras_conversions import assign_weight_keys
from haibal_gui.serialization.arrays.keras_outline import KerasLayer
from haibal_gui.serialization.arrays.keras_weight_order import restore_weights

# The folders of a weight's name: ("block", "dense") for "block/dense/kernel:0".
_Scope = tuple[str, ...]


class _WeightOwner(NamedTuple):
    """A layer that is not a model, with its path through the enclosing models."""

    path: tuple[str, ...]
    layer: KerasLayer


def find_legacy_weights(root: Hdf5Group) -> Hdf5Group | None:
    """Return the group that has `layer_names`, in a full model file or a weights-only file."""
    group = root.groups.get("model_weights", root)
    return group if _get_name_list(group, "layer_names") else None


def assign_legacy_keys(
    path: Path, weights: Hdf5Group, layers: Sequence[KerasLayer], backend: str
) -> Iterator[tuple[str, LazyArray]]:
    layers_by_name = {layer.name: layer for layer in layers}
    for name in _get_name_list(weights, "layer_names"):
        group = weights.get_or_create_group(re.split(r"[/\\]", name))
        if not {"weight_names", "weight_names0"} & group.string_attributes.keys():
            raise create_corruption_error(path, f"the weights of {name!r} are not listed")
        arrays = dict(group.iter_arrays())
        names = [
            n for n in _get_name_list(group, "weight_names") if "seed_generator_state" not in n
        ]
        if missing := [weight for weight in names if weight not in arrays]:
            raise create_corruption_error(path, f"{missing[0]!r} of {name!r} is missing")
        layer = layers_by_name.get(name) or _infer_layer(name, names)
        yield from _assign_owner_keys(layer, {weight: arrays[weight] for weight in names}, backend)
    yield from weights.groups.get("top_level_model_weights", Hdf5Group()).iter_arrays()


def _get_name_list(group: Hdf5Group, attribute: str) -> list[str]:
    """Return the names in `attribute`, which Keras splits into numbered attributes when it is
    long.
    """
    names = list(group.string_attributes.get(attribute, ()))
    for number in count():
        if f"{attribute}{number}" not in group.string_attributes:
            break
        names += group.string_attributes[f"{attribute}{number}"]
    return names


def _get_scope(weight: str) -> _Scope:
    return tuple(weight.split("/")[:-1])


def _infer_layer(name: str, weights: list[str]) -> KerasLayer:
    """Infer a layer from its weight names. Several distinct scopes indicate a nested model."""
    inner = dict.fromkeys(scope[0] for scope in map(_get_scope, weights) if scope)
    if len(inner) < 2:
        return KerasLayer(name, "Layer")
    return KerasLayer(name, "Model", [KerasLayer(layer, "Layer") for layer in inner])


def _iter_owners(layer: KerasLayer, path: tuple[str, ...] = ()) -> Iterator[_WeightOwner]:
    if layer.model:
        for inner in layer.model.layers:
            yield from _iter_owners(inner, (*path, layer.name))
    else:
        yield _WeightOwner((*path, layer.name), layer)


def _iter_wrapped_names(layer: KerasLayer) -> Iterator[str]:
    for inner in layer.layers:
        if not inner.is_model:
            yield inner.name
        yield from _iter_wrapped_names(inner)


def _assign_owner_keys(
    layer: KerasLayer, weights: dict[str, LazyArray], backend: str
) -> Iterator[tuple[str, LazyArray]]:
    """Assign `weights` to the layers in `layer`. A model lists all its trainable weights first."""
    owners = list(_iter_owners(layer))
    scopes = list(dict.fromkeys(map(_get_scope, weights)))
    owner_indices = _match_scopes(scopes, owners) if layer.model else dict.fromkeys(scopes, 0)
    weights_by_owner: dict[int | None, list[str]] = defaultdict(list)
    for weight in weights:
        weights_by_owner[owner_indices.get(_get_scope(weight))].append(weight)
    for owner_index, owner in enumerate(owners):
        ordered = restore_weights(
            owner.layer, {n: weights[n] for n in weights_by_owner[owner_index]}, backend
        )
        yield from assign_weight_keys("/".join((*owner.path, "")), owner.layer, ordered)
    yield from ((f"{layer.name}/{weight}", weights[weight]) for weight in weights_by_owner[None])


def _match_scopes(scopes: list[_Scope], owners: list[_WeightOwner]) -> dict[_Scope, int]:
    """Map each of `scopes` to the index in `owners` of the layer that it is named after."""
    indices_by_name: dict[str, list[int]] = defaultdict(list)
    for owner_index, owner in enumerate(owners):
        for name in {owner.layer.name, *_iter_wrapped_names(owner.layer)}:
            indices_by_name[name].append(owner_index)
    models = {name for owner in owners for name in owner.path[:-1]}
    claims: dict[tuple[int, str], _Scope] = {}
    owner_indices: dict[_Scope, int] = {}
    # TensorFlow makes a scope unique by adding a number, so that the layers dense and dense_1 can
    # have the scopes dense_1 and dense_1_1. The longer scope therefore claims its layer first.
    for scope in sorted(scopes, key=lambda scope: -len("/".join(scope))):
        for name, scope_prefix in _iter_candidate_names(scope, models):
            candidates = indices_by_name.get(name, [])
            if len(candidates) > 1:
                candidates = [c for c in candidates if owners[c].path[-2] in scope]
            if (
                len(candidates) == 1
                and claims.setdefault((candidates[0], name), scope_prefix) == scope_prefix
            ):
                owner_indices[scope] = candidates[0]
                break
    return owner_indices


def _iter_candidate_names(scope: _Scope, models: set[str]) -> Iterator[tuple[str, _Scope]]:
    """Yield candidate layer names for `scope`, most likely first, each with its scope prefix."""
    for start in sorted(range(len(scope)), key=lambda start: scope[start] in models):
        for end in range(len(scope), start, -1):  # A name can hold slashes: conv1/bn.
            name = "/".join(scope[start:end])
            yield name, scope[:end]
            yield re.sub(r"_\d+$", "", name), scope[:end]
