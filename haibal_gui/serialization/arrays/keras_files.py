"""HDF5 files and .keras archives, with Keras's weights keyed by layer name and position."""

import shutil
import tempfile
import weakref
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any
from zipfile import ZIP_STORED, ZipInfo

from haibal_gui.core import limits
from haibal_gui.serialization.arrays.archives import open_member, open_uncompressed
from haibal_gui.serialization.arrays.array_file import (
    ArrayFile,
    LazyArray,
    create_corruption_error,
    create_size_limit_error,
    translate_read_errors,
)
from haibal_gui.serialization.arrays.hdf5 import Hdf5Group, read_tree
from haibal_gui.serialization.arrays.keras_groups import assign_group_keys, has_keras_groups
from haibal_gui.serialization.arrays.keras_legacy import assign_legacy_keys, find_legacy_weights
from haibal_gui.serialization.arrays.keras_outline import KerasLayer, build_outline, parse_outline
from haibal_gui.serialization.arrays.keras_shards import merge_trees, parse_shard_names
from haibal_gui.serialization.arrays.shard_index import (
    read_shard_index,
    resolve_shard_path,
)
from haibal_gui.serialization.json_files import parse_json


def name_keras_weights(path: Path, layers: Iterable[Sequence[Any]]) -> ArrayFile:
    """Open a weights-only HDF5 file, given the `layers` that it was saved from.

    `layers` are in the order of `model.layers`. Each is `(name, class name)`, with an optional
    third item that lists the layers of a nested model or wrapper in the same form. Only the order
    within a class matters. Arrays that belong to no layer keep their HDF5 path.
    """
    with translate_read_errors(path):
        return ArrayFile(path, list_hdf5(path, build_outline(layers)))


def list_hdf5(
    path: Path, layers: list[KerasLayer] | None = None
) -> Iterator[tuple[str, LazyArray]]:
    return _assign_keys(path, _read_file_tree(path), layers)


def list_keras_shards(index_path: Path) -> Iterator[tuple[str, LazyArray]]:
    """List the arrays of the shards that a `.weights.json` index refers to."""
    trees = []
    for name in parse_shard_names(index_path, read_shard_index(index_path)):
        shard_path = resolve_shard_path(index_path, name)
        with translate_read_errors(shard_path):
            trees.append(_read_file_tree(shard_path))
    return _assign_keys(index_path, merge_trees(index_path, trees), None)


def list_keras_archive(path: Path, members: dict[str, ZipInfo]) -> Iterator[tuple[str, LazyArray]]:
    member_names = ["model.weights.h5"]
    if index := members.get("model.weights.json"):
        member_names = parse_shard_names(path, _read_json_member(path, index))
    if missing := [name for name in member_names if name not in members]:
        raise create_corruption_error(path, f"it has no {missing[0]}")
    layers = None
    if config := members.get("config.json"):
        layers = parse_outline(parse_json(_read_json_member(path, config), path)) or None
    trees = [_read_member_tree(path, members[name]) for name in member_names]
    return _assign_keys(path, merge_trees(path, trees), layers)


def _read_json_member(path: Path, member: ZipInfo) -> bytes:
    if member.file_size > limits.MAX_JSON_BYTES:
        raise create_size_limit_error(path, member.filename, limits.MAX_JSON_BYTES)
    with open_member(path, member) as stream:
        return stream.read(member.file_size)


def _read_file_tree(path: Path) -> Hdf5Group:
    return read_tree(path, lambda: path.open("rb"))


def _read_member_tree(path: Path, member: ZipInfo) -> Hdf5Group:
    if member.compress_type == ZIP_STORED:
        return read_tree(path, partial(open_uncompressed, path, member))
    return read_tree(path, _ExtractedMember(path, member))


def _assign_keys(
    path: Path, root: Hdf5Group, layers: list[KerasLayer] | None
) -> Iterator[tuple[str, LazyArray]]:
    if weights := find_legacy_weights(root):
        config = "".join(root.string_attributes.get("model_config", ["{}"]))
        backend = "".join(
            weights.string_attributes.get("backend") or root.string_attributes.get("backend", ())
        )
        return assign_legacy_keys(
            path, weights, layers or parse_outline(parse_json(config, path)), backend
        )
    return assign_group_keys(root, layers) if has_keras_groups(root) else root.iter_arrays()


class _ExtractedMember:
    """A temporary copy of a compressed member, because HDF5 needs random access.

    Keras does not compress, so only repacked archives need this.
    """

    def __init__(self, path: Path, member: ZipInfo) -> None:
        if member.file_size > limits.MAX_ARRAY_BYTES:
            raise create_size_limit_error(
                path, f"its compressed {member.filename}", limits.MAX_ARRAY_BYTES
            )
        with tempfile.NamedTemporaryFile(prefix="haibal-", delete=False) as copy:
            self._copy = Path(copy.name)
            weakref.finalize(self, self._copy.unlink, missing_ok=True)
            with open_member(path, member) as stream:
                shutil.copyfileobj(stream, copy)

    def __call__(self) -> IO[bytes]:
        return self._copy.open("rb")
