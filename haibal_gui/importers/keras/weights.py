"""Find which Keras layers are shared, and the keys under which the file stores their weights."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

from haibal_gui.core.node_paths import format_path
from haibal_gui.importers.builder import NodeLocation
from haibal_gui.importers.keras.graph_translator import GraphTranslator
from haibal_gui.importers.keras.shared_layers import find_shared_storage_path
from haibal_gui.layers import LAYER_REGISTRY


def tie_shared_layers(translator: GraphTranslator) -> None:
    """Tie the nodes that the configuration identifies as one layer object."""
    translator.builder.remove_weightless_ties()
    locations_by_identity: dict[int, list[NodeLocation]] = defaultdict(list)
    for location in translator.builder.iter_weight_owners():
        layer = translator.source_layers[location.graph_id].get(location.path[-1])
        if layer and layer.shared_object_id is not None:
            locations_by_identity[layer.shared_object_id].append(location)
    for locations in locations_by_identity.values():
        translator.builder.tie_weights(locations)


def bind_stored_weights(translator: GraphTranslator, weights_file: Path) -> None:
    """Tie the layers that only `weights_file` shows to be shared, and bind every weight owner."""
    builder = translator.builder
    stored_paths: dict[tuple[str, ...], tuple[str, ...]] = {}
    for locations in _iter_tie_candidates(translator):
        paths = [location.path for location in locations]
        if stored_path := find_shared_storage_path(weights_file, paths):
            stored_paths |= dict.fromkeys(paths, stored_path)
            builder.tie_weights(locations)
    for path, graph_id in builder.iter_weight_owners():
        if builder.nodes[graph_id][path[-1]].type in LAYER_REGISTRY:
            builder.bind_weights(path, format_path(stored_paths.get(path, path)) + "/", "keras")


def _iter_tie_candidates(translator: GraphTranslator) -> Iterator[list[NodeLocation]]:
    """Yield groups of layers with equal names and parameters, in successively nested models."""
    builder = translator.builder
    groups: dict[tuple[str, str], list[NodeLocation]] = defaultdict(list)
    for location in builder.iter_weight_owners() if len(builder.nodes) > 1 else ():
        layer = translator.source_layers[location.graph_id].get(location.path[-1])
        if layer and layer.shared_object_id is None and not layer.model:
            node = builder.nodes[location.graph_id][location.path[-1]]
            groups[node.name, repr((node.type, node.params))].append(location)
    for locations in groups.values():
        locations.sort(key=lambda location: len(location.path))
        model_paths = [location.path[:-1] for location in locations]
        is_nested = all(len(a) < len(b) and b[: len(a)] == a for a, b in pairwise(model_paths))
        if len(locations) > 1 and is_nested:
            yield locations
