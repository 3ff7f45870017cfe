"""A restricted unpickler for `torch.save` files. It imports and calls nothing that a file names.

Tensors become `TensorView` records, and every other global an inert `OpaqueObject`.
"""

import io
import pickle
import pickletools
from typing import IO, Any, ClassVar, NamedTuple

import ml_dtypes
import numpy as np

_STORAGE_DTYPES = {
    "Double": "float64",
    "Float": "float32",
    "Half": "float16",
    "BFloat16": "bfloat16",
    "Long": "int64",
    "Int": "int32",
    "Short": "int16",
    "Char": "int8",
    "Byte": "uint8",
    "Bool": "bool",
    "ComplexFloat": "complex64",
    "ComplexDouble": "complex128",
    "Untyped": "uint8",
}
_EXTRA_DTYPES = ("uint16", "uint32", "uint64", "float8_e4m3fn", "float8_e5m2")
_MEMO_OPCODES = ("PUT", "BINPUT", "LONG_BINPUT")


class Storage(NamedTuple):
    key: str
    dtype_name: str
    element_count: int


class TensorView(NamedTuple):
    """A strided view of `storage`. `offset` and `strides` count elements of `dtype_name`."""

    storage: Storage
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype_name: str


class OpaqueObject:
    """The stand-in for a global that is not allowed. It discards its arguments and its state."""

    qualified_name: ClassVar[str] = ""

    def __init__(self, *arguments: object, **keywords: object) -> None:
        pass

    __call__ = __setstate__ = __setitem__ = append = extend = add = __init__


def get_dtype(name: str) -> np.dtype[Any]:
    return np.dtype(getattr(ml_dtypes, name, name))


def load_pickle(stream: IO[bytes], storages: dict[str, Storage]) -> Any:
    """Read one pickle from `stream`, and leave the position after it. Fill `storages` by key."""
    start = stream.tell()
    for index, (opcode, argument, _) in enumerate(pickletools.genops(stream)):
        # The unpickler would allocate a memo table up to the index, or use copyreg's registry.
        is_oversized = opcode.name in _MEMO_OPCODES and int(argument or 0) > index + 1
        if is_oversized or opcode.name.startswith("EXT"):
            raise pickle.UnpicklingError(f"its pickle has an invalid {opcode.name} opcode")
    byte_count = stream.tell() - start
    stream.seek(start)
    return _RestrictedUnpickler(stream.read(byte_count), storages).load()


def _create_opaque_class(qualified_name: str) -> type[OpaqueObject]:
    return type("OpaqueObject", (OpaqueObject,), {"qualified_name": qualified_name})


class _RestrictedUnpickler(pickle.Unpickler):
    def __init__(self, content: bytes, storages: dict[str, Storage]) -> None:
        super().__init__(io.BytesIO(content), encoding="latin1")
        self._storages = storages

    def find_class(self, module: str, name: str) -> Any:
        """Return a new object on every call, because a pickle can set attributes on it."""
        match module, name:
            case "collections", "OrderedDict":
                return type(name, (dict,), {})
            case "torch._utils", "_rebuild_tensor" | "_rebuild_tensor_v2":
                return lambda *arguments: _create_view(*(*arguments[:4], None, *arguments[6:]))
            case "torch._utils", "_rebuild_tensor_v3":
                return lambda *arguments: _create_view(*arguments[:4], *arguments[6:])
            case "torch._utils", "_rebuild_parameter" | "_rebuild_parameter_with_state":
                return lambda tensor, *_: tensor
            case "torch" | "torch.cuda" | "torch.storage", _:
                if name.endswith("Storage") and name.removesuffix("Storage") in _STORAGE_DTYPES:
                    return _STORAGE_DTYPES[name.removesuffix("Storage")]
                if name in _EXTRA_DTYPES:
                    return name
        return _create_opaque_class(f"{module}.{name}")

    def persistent_load(self, pid: Any) -> Any:
        match pid:
            case ["storage", str(dtype_name), str(key), _, int(element_count), *views]:
                if dtype_name in _STORAGE_DTYPES.values() and element_count >= 0 and not any(views):
                    return self._storages.setdefault(key, Storage(key, dtype_name, element_count))
            case ["module", module_class, *_]:  # The legacy format's record of a module's source.
                return module_class
        raise pickle.UnpicklingError("it has a storage of an unknown kind")


def _create_view(
    storage: Any, offset: Any, shape: Any, strides: Any, dtype: Any, flags: Any = None
) -> TensorView | OpaqueObject:
    """Validate the arguments of `torch._utils._rebuild_tensor_v2`, and return the view."""
    numbers = (offset, *shape, *strides)
    if not isinstance(storage, Storage) or len(shape) != len(strides):
        raise pickle.UnpicklingError("it has a tensor with no storage or strides")
    if not all(type(number) is int and number >= 0 for number in numbers):
        raise pickle.UnpicklingError("it has a tensor with an invalid shape, stride or offset")
    if flags or dtype not in (None, *_EXTRA_DTYPES):  # A lazy negation, or a rare dtype.
        return _create_opaque_class("torch._tensor.Tensor")()
    return TensorView(storage, offset, tuple(shape), tuple(strides), dtype or storage.dtype_name)
