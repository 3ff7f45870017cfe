"""Sampled content hashes that detect changes to weight files."""

import json
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import BinaryIO

from haibal_gui.core import limits
from haibal_gui.core.errors import FileError
from haibal_gui.model.diagram import Diagram
from haibal_gui.serialization.arrays.signatures import is_safetensors, is_zip

_SAMPLED_BLOCK_COUNT, _BLOCK_BYTES = 256, 4096
_TENSOR_SAMPLE_BYTES = 1024


def compute_fingerprint(path: Path) -> str | None:
    """Return "size:hash", or None if `path` cannot be read.

    The hash covers at most 1 MiB of each shard or table. A small array, such as a fine-tuned head,
    can lie between those samples, so a larger file gets a third field that covers every array.
    """
    try:
        parts = [(part, part.stat()) for part in iter_source_files(path)]
        stamps = [(part, s.st_size, s.st_mtime_ns, s.st_ino) for part, s in parts]
        digests = [_hash_sampled_blocks(*stamp) for stamp in stamps]
        array_digests = [digest for stamp in stamps if (digest := _hash_arrays(*stamp))]
    except (OSError, ValueError, FileError):
        return None
    size = sum(status.st_size for _, status in parts)
    hashes = [_hash_chunks(each).hex()[:16] for each in (digests, array_digests) if each]
    return ":".join([str(size), *hashes]) if parts else None


def compute_reference_fingerprint(diagram: Diagram, reference: str) -> str | None:
    return compute_fingerprint(diagram.resolve_path(reference))


def iter_source_files(path: Path) -> Iterator[Path]:
    """Return the files that are read for `path`: itself, and its shards or tables."""
    sources = [path]
    if path.is_dir() or path.suffix.lower() in (".json", ".onnx"):
        from haibal_gui.serialization.arrays import open_arrays

        sources = open_arrays(path).sources
    return (source for source in sources if source.is_file())


@lru_cache(maxsize=2**14)
def _hash_sampled_blocks(path: Path, size: int, *stamp: int) -> bytes:
    with path.open("rb", buffering=0) as stream:
        if size <= _SAMPLED_BLOCK_COUNT * _BLOCK_BYTES:
            return _hash_chunks([stream.read(size)])
        blocks = []
        for block in range(_SAMPLED_BLOCK_COUNT):
            stream.seek((size - _BLOCK_BYTES) * block // (_SAMPLED_BLOCK_COUNT - 1))
            blocks.append(stream.read(_BLOCK_BYTES))
    return _hash_chunks(blocks)


@lru_cache(maxsize=2**14)
def _hash_arrays(path: Path, size: int, *stamp: int) -> bytes | None:
    """Return a hash that depends on each array of a large safetensors or zip file, else None."""
    if size <= _SAMPLED_BLOCK_COUNT * _BLOCK_BYTES:
        return None
    from zipfile import BadZipFile, ZipFile

    with path.open("rb") as stream:
        head = stream.read(_BLOCK_BYTES)
        try:
            if is_safetensors(head):
                return _hash_chunks(list(_sample_tensors(stream)))
            if is_zip(head):
                return _hash_chunks([info.CRC.to_bytes(4) for info in ZipFile(stream).infolist()])
        except (BadZipFile, NotImplementedError, ValueError, RecursionError, OverflowError):
            pass  # Opening the file reports the damage.
    return None


def _sample_tensors(stream: BinaryIO) -> Iterator[bytes]:
    """Yield the first and last bytes of each tensor of a safetensors file."""
    stream.seek(0)
    header_length = min(int.from_bytes(stream.read(8), "little"), limits.MAX_JSON_BYTES)
    header = json.loads(stream.read(header_length))
    for tensor in header.values():
        match tensor:
            case {"data_offsets": [int(start), int(end)]} if 0 <= start < end:
                sample_length = min(end - start, _TENSOR_SAMPLE_BYTES)
                for offset in (start, end - sample_length):
                    stream.seek(8 + header_length + offset)
                    yield stream.read(sample_length)


def _hash_chunks(chunks: list[bytes]) -> bytes:
    from hashlib import sha256  # It loads OpenSSL, which most diagrams can do without.

    return sha256(b"".join(chunks)).digest()
