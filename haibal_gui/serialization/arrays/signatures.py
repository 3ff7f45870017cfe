"""Detection of binary formats from their first bytes, without importing their readers."""

import re

_HDF5_SIGNATURE = b"\x89HDF\r\n\x1a\n"
_HDF5_OFFSETS = (0, 512, 1024, 2048)  # A user block, such as MATLAB's, can come first.


def is_safetensors(head: bytes) -> bool:
    """Detect a 64-bit length followed by a JSON object.

    Test this first: a length can resemble another signature.
    """
    return head[4:9] == b"\0\0\0\0{"


def is_npy(head: bytes) -> bool:
    return head.startswith(b"\x93NUMPY")


def is_onnx(head: bytes) -> bool:
    """Detect a protobuf message with a small ir_version, and then another field of ModelProto."""
    is_model = re.match(rb"\x08[\x01-\x20][\x12\x1a\x22\x28\x32\x3a\x42]", head) is not None
    return is_model and not is_safetensors(head)


def is_zip(head: bytes) -> bool:
    return head.startswith((b"PK\x03\x04", b"PK\x05\x06"))


def is_keras_shard_index(head: bytes) -> bool:
    """The keys of Keras's `weight_map` are absolute HDF5 paths, unlike those of safetensors."""
    return re.match(rb'\s*\{.*"weight_map"\s*:\s*\{\s*"/', head, re.DOTALL) is not None


def is_hdf5(head: bytes) -> bool:
    return any(head.startswith(_HDF5_SIGNATURE, offset) for offset in _HDF5_OFFSETS)
