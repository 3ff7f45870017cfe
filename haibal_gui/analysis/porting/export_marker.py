"""The marker on PyTorch weights that were computed with the diagram's parameters as drawn.

Exported scripts add it to their state dict as a key. Weight exports store it as file metadata, so
that a user's own module still loads them with `strict=True`.
"""

from __future__ import annotations

from functools import lru_cache
from typing import TYPE_CHECKING

from haibal_gui.analysis.porting.defaults import DEFAULTS_KEY, iter_mismatches
from haibal_gui.analysis.porting.feature_orders import FeatureOrders

if TYPE_CHECKING:
    from haibal_gui.serialization.arrays import ArrayFile

MARKER_KEY = "_haibal_as_drawn"


def needs_marker(orders: FeatureOrders) -> bool:
    """Return whether unmarked PyTorch weights would be ambiguous for the model of `orders`.

    PyTorch's defaults may have been applied for this export only, so they are never marked.
    """
    if orders.graph.root.context.diagram.metadata.extra.get(DEFAULTS_KEY) == "pytorch":
        return False
    if not orders.graph.root.weight_tying.count_weights():
        return False
    return bool(orders.ambiguous_layers or orders.conflicts or any(iter_mismatches(orders.graph)))


@lru_cache(maxsize=8)
def has_marker(file: ArrayFile) -> bool:
    from haibal_gui.serialization.arrays.writer import read_metadata

    has_key = any(key.endswith(MARKER_KEY) for key in file.entries)
    return has_key or MARKER_KEY in read_metadata(file.path)
