"""Read the HDF5 shards that a Keras `.weights.json` index lists as one tree."""

from collections.abc import Iterable
from pathlib import Path

import msgspec

from haibal_gui.serialization.arrays.array_file import create_corruption_error
from haibal_gui.serialization.arrays.hdf5 import Hdf5Group
from haibal_gui.serialization.arrays.shard_index import (
    validate_shard_name,
)
from haibal_gui.serialization.json_files import parse_json


def parse_shard_names(index_path: Path, content: bytes) -> list[str]:
    """Return the file names in the index's `weight_map`, without duplicates."""
    weight_map = msgspec.convert(
        parse_json(content, index_path)["weight_map"], dict[str, str | list[str]]
    )
    name_lists = ([value] if isinstance(value, str) else value for value in weight_map.values())
    shard_names = list(dict.fromkeys(name for names in name_lists for name in names))
    for name in shard_names:
        validate_shard_name(index_path, name)
    return shard_names


def merge_trees(index_path: Path, trees: Iterable[Hdf5Group]) -> Hdf5Group:
    """Merge the shards' groups. The variables of one layer can span several shards."""
    root = Hdf5Group()
    pending = [(root, tree) for tree in trees]
    for target, source in pending:
        if duplicates := target.arrays.keys() & source.arrays.keys():
            raise create_corruption_error(
                index_path, f"two shards contain variable {min(duplicates)!r} of a layer"
            )
        target.arrays |= source.arrays
        target.string_attributes |= source.string_attributes
        pending += [
            (target.get_or_create_group([name]), group) for name, group in source.groups.items()
        ]
    return root
