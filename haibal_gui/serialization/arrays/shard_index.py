"""Shard indexes: reading Hugging Face's, and the validation that Keras's shares."""

from collections.abc import Callable, Iterator
from pathlib import Path, PureWindowsPath

import msgspec

from haibal_gui.core import limits
from haibal_gui.core.errors import FileError
from haibal_gui.serialization.arrays.array_file import (
    LazyArray,
    create_corruption_error,
    create_size_limit_error,
)
from haibal_gui.serialization.json_files import parse_json


def read_shard_index(index_path: Path) -> bytes:
    """Return the content of `index_path`, which must be within the JSON size limit."""
    if index_path.stat().st_size > limits.MAX_JSON_BYTES:
        raise create_size_limit_error(index_path, "the index", limits.MAX_JSON_BYTES)
    return index_path.read_bytes()


def validate_shard_name(index_path: Path, shard_name: str) -> None:
    """Raise FileError unless `shard_name` is a file name without a directory or drive."""
    # Windows path syntax is a superset of POSIX's, so it detects both kinds of separator.
    if PureWindowsPath(shard_name).name != shard_name or not shard_name.isprintable():
        raise FileError(
            f"{index_path} lists the shard {shard_name!r} by a path. "
            "Put the shards in the directory of the index, and list only their file names."
        )


def resolve_shard_path(index_path: Path, shard_name: str) -> Path:
    """Return the path of an existing shard. Symbolic links are allowed: Hugging Face uses them."""
    validate_shard_name(index_path, shard_name)
    shard_path = index_path.parent / shard_name
    if not shard_path.is_file():
        raise FileError(
            f"{index_path} needs the shard {shard_name!r}. Put it in the same directory."
        )
    return shard_path


def list_shards(
    index_path: Path, list_shard: Callable[[Path], dict[str, LazyArray]]
) -> Iterator[tuple[str, LazyArray]]:
    """List the arrays of a Hugging Face shard index, whose shards `list_shard` reads."""
    content = parse_json(read_shard_index(index_path), index_path)
    if "weight_map" not in content:
        raise FileError(
            f"{index_path} is JSON without a weight_map, so it is not a shard index. "
            "Choose the weights file itself."
        )
    shard_by_key = msgspec.convert(content["weight_map"], dict[str, str])
    shards = {
        name: list_shard(resolve_shard_path(index_path, name))
        for name in dict.fromkeys(shard_by_key.values())
    }
    for key, name in shard_by_key.items():
        if key not in shards[name]:
            raise create_corruption_error(index_path, f"{key!r} is not in the shard {name!r}")
        yield key, shards[name][key]
