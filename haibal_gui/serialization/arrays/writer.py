"""Writers for .safetensors, .npz and directories of LabVIEW tables."""

import os
import re
import unicodedata
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path
from zipfile import BadZipFile, ZipFile, ZipInfo

import msgspec
import numpy as np
import safetensors.numpy
from numpy.lib import format as npy
from numpy.typing import ArrayLike

from haibal_gui.core.errors import FileError
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.core.unique_names import UniqueNameGenerator
from haibal_gui.serialization.arrays.array_file import Array
from haibal_gui.serialization.arrays.safetensors_files import METADATA_KEY
from haibal_gui.serialization.arrays.table_files import get_table_key
from haibal_gui.serialization.atomic_write import replace_atomically

_MAX_STEM_BYTES = 120
_PAGE_LINE_PATTERN = re.compile(r"(\[[\d,]+\])?\r\n")
_WINDOWS_DEVICE_PATTERN = re.compile(r"(con|prn|aux|nul|com[\d¹²³]|lpt[\d¹²³]) *(\.|$)", re.I)


def write_arrays(
    path: Path, arrays: Mapping[str, ArrayLike], *, metadata: dict[str, str] | None = None
) -> None:
    """Write `arrays` in the format of the extension of `path`. Only .npz preserves their order."""
    write = {".npz": _write_npz, ".safetensors": _write_safetensors}.get(path.suffix.lower())
    if write is None:
        raise FileError(f"{path} has an unsupported extension. Use .safetensors or .npz.")
    for key in arrays:
        reserved = key == METADATA_KEY and write is _write_safetensors
        if reserved or re.search("[\0\ud800-\udfff]", key) or len(key.encode()) > 60_000:
            raise FileError(f"{path} cannot store an array named {key[:80]!r}. Rename it.")
    numbers = {key: _to_numeric_array(path, key, values) for key, values in arrays.items()}
    with replace_atomically(path) as temporary_path:
        try:
            write(temporary_path, numbers, metadata)
        except safetensors.SafetensorError as error:
            raise FileError(f"{path} could not be written: {error}. Try .npz.") from error


def read_metadata(path: Path) -> dict[str, str]:
    """Return the `metadata` that `write_arrays` stored in `path`. It is empty for other files."""
    with suppress(OSError, BadZipFile, msgspec.DecodeError, safetensors.SafetensorError):
        if path.suffix.lower() == ".npz":
            with ZipFile(path) as archive:
                return msgspec.json.decode(archive.comment, type=dict[str, str])
        with safetensors.safe_open(path, "numpy") as file:
            return dict(file.metadata() or {})
    return {}


def _to_numeric_array(path: Path, key: str, values: ArrayLike) -> Array:
    array = np.asarray(values)
    if not np.can_cast(array.dtype, np.complex128, "same_kind"):
        raise FileError(f"{path} cannot store {key!r}: dtype {array.dtype} is not numeric.")
    return array


def _write_safetensors(
    path: Path, arrays: dict[str, Array], metadata: dict[str, str] | None
) -> None:
    # The library copies the raw buffer and ignores strides.
    contiguous_arrays = {
        key: np.asarray(a, a.dtype.newbyteorder("="), order="C") for key, a in arrays.items()
    }
    path.touch()  # Raises OSError for an invalid path, and applies the default permissions.
    mode = path.stat().st_mode
    safetensors.numpy.save_file(contiguous_arrays, path, metadata)
    path.chmod(mode)


def _write_npz(path: Path, arrays: dict[str, Array], metadata: dict[str, str] | None) -> None:
    """`numpy.savez` takes keys as keyword arguments, so it cannot write one called "file"."""
    with ZipFile(path, "w") as archive:
        archive.comment = msgspec.json.encode(metadata) if metadata else b""
        for key, array in arrays.items():
            member = ZipInfo()
            member.filename = f"{key}.npy"  # The constructor would alter backslashes on Windows.
            # .npy lacks bfloat16 and the float8 types, which float32 represents exactly.
            native_array = (
                array if issubclass(array.dtype.type, np.number | np.bool_) else array.astype("f4")
            )
            with archive.open(member, "w", force_zip64=True) as stream:
                npy.write_array(stream, native_array, allow_pickle=False)


def get_table_paths(
    directory: Path, keys: Iterable[str], *, numbered: bool = False
) -> dict[str, Path]:
    """Return the path that `write_tables` uses for each key.

    Names are valid and unique on every OS.
    """
    stems = {key: _sanitize_stem(key) for key in keys}
    generator = UniqueNameGenerator(first_index=2, ignore_case=True)
    for key in sorted(stems, key=lambda key: stems[key] != key):  # A safe key keeps its name.
        stems[key] = generator.generate_name(stems[key])
    if numbered:
        digits = max(len(str(len(stems))), 3)
        stems = {
            key: f"{index:0{digits}}__{stem}" for index, (key, stem) in enumerate(stems.items(), 1)
        }
    return {key: directory / f"{stem}.txt" for key, stem in stems.items()}


def _sanitize_stem(key: str) -> str:
    name = unicodedata.normalize("NFC", key).replace("/", ".")
    name = "".join(c if c.isprintable() and c not in '<>:"\\|?*' else "_" for c in name)
    name = name.encode()[:_MAX_STEM_BYTES].decode(errors="ignore").strip(". ") or "array"
    return f"_{name}" if _WINDOWS_DEVICE_PATTERN.match(name) else name


def write_tables(
    directory: Path,
    arrays: Mapping[str, ArrayLike],
    decimal_mark: str = ".",
    progress: ProgressCallback = ignore_progress,
    *,
    numbered: bool = False,
) -> dict[str, Path]:
    """Write each array as a LabVIEW spreadsheet string, and return the paths by key.

    No existing table is replaced until all are written.
    """
    if decimal_mark not in (".", ","):
        raise FileError(f"{directory}: the decimal mark cannot be {decimal_mark!r}. Use . or ,")
    paths = get_table_paths(directory, arrays, numbered=numbered)
    try:
        directory.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise FileError(
            f"{directory} could not be created: {error.strerror}. Choose another path."
        ) from error
    with ExitStack() as pending:
        for written_count, (key, path) in enumerate(paths.items()):
            progress(written_count / len(paths), f"Writing {path.name}")
            array = _to_numeric_array(path, key, arrays[key])
            if array.size == 0 or array.dtype.kind == "c":
                raise FileError(f"{path} cannot store {key!r}: it is empty or complex. Use .npz.")
            if os.path.islink(path):  # noqa: PTH114 - it never raises.
                raise FileError(f"{path} is a symbolic link. Choose an empty directory.")
            temporary_path = pending.enter_context(replace_atomically(path))
            with temporary_path.open("w", encoding="ascii", newline="\r\n") as stream:
                stream.writelines(_format_lines(array.astype(np.float32), decimal_mark))
    return paths


def is_exported_table(path: Path) -> bool:
    """Return whether `path` has a numbered name, and exactly the text that `write_tables` writes.

    LabVIEW's format has no room for a checksum. But other programs format numbers differently, and
    an edited number is rarely the nine-digit form of a float32.
    """
    if get_table_key(path) == path.stem:
        return False
    has_rows = False
    try:
        with path.open(encoding="ascii", newline="") as stream, np.errstate(over="ignore"):
            for line in stream:
                if _PAGE_LINE_PATTERN.fullmatch(line):
                    continue
                row = np.array(line.replace(",", ".").split("\t"), np.float64).astype(np.float32)
                (expected,) = _format_lines(row, "," if "," in line else ".")
                if line != expected.replace("\n", "\r\n"):
                    return False
                has_rows = True
    except (OSError, ValueError):
        return False
    return has_rows


def _format_lines(array: Array, decimal_mark: str) -> Iterator[str]:
    array = np.atleast_2d(array)
    # Nine digits round-trip any float32, and with an exponent 1,50000000E+00 cannot be two columns.
    row_format = "\t".join(["%.8E"] * array.shape[-1]) + "\n"
    for index in np.ndindex(array.shape[:-2]):
        if index:
            yield "\n" * any(index) + f"[{','.join(map(str, index))},0,0]\n"
        for row in array[index]:
            line = (row_format % tuple(row.tolist())).replace(".", decimal_mark)
            yield line.replace("NAN", "NaN").replace("INF", "Inf")
