"""Input arrays for a run: read from files, converted from images or generated randomly."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.backends.onnx.input_sizes import get_input_tensors
from haibal_gui.backends.onnx.lowering import EmbeddingLookup, LoweredModel, get_storage_dtype
from haibal_gui.core.errors import EditError, FileError
from haibal_gui.core.sizes.traced import format_shape, get_static_value
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.core.text_format import format_list, format_suggestion
from haibal_gui.runtime.inference.table_inputs import find_input_shape, read_input_table
from haibal_gui.serialization.arrays import ArrayFile, open_arrays
from haibal_gui.serialization.arrays.array_file import Array
from haibal_gui.serialization.arrays.table_files import find_table_path

# Operators that pass through all, or some, of the elements of their first operand.
_PASS_THROUGH_OPERATORS = (
    "Cast",
    "Reshape",
    "Flatten",
    "Transpose",
    "Squeeze",
    "Unsqueeze",
    "Expand",
    "Pad",
)
_SELECTING_OPERATORS = ("Slice", "Split", "Gather")
_LUMA_COEFFICIENTS = (0.299, 0.587, 0.114)  # ITU-R BT.601.


def get_input_tensor(analysis: Analysis, name: str) -> TensorSpec:
    tensors = get_input_tensors(analysis)
    if name not in tensors:
        raise EditError(describe_unknown_input(name, tensors))
    return tensors[name]


def describe_unknown_input(name: str, tensors: Mapping[str, TensorSpec]) -> str:
    available = f" It has {format_list(tensors) or 'none'}."
    return f'The diagram has no Input "{name:.80}".{format_suggestion(name, tensors) or available}'


def read_inputs(analysis: Analysis, path: Path) -> dict[str, Array]:
    """Read the arrays in `path`, by Input name. An unnamed array feeds the only Input."""
    file, tensors = open_arrays(path), get_input_tensors(analysis)
    keys = list(file.entries)
    if len(keys) == len(tensors) == 1 and (keys == ["arr_0"] or _is_single_array_file(path)):
        return {name: _read_array(file, keys[0], tensor) for name, tensor in tensors.items()}
    if unknown_keys := [key for key in keys if key not in tensors]:
        raise FileError(f"{path}: {describe_unknown_input(unknown_keys[0], tensors)}")
    return {key: _read_array(file, key, tensors[key]) for key in keys}


def read_input(analysis: Analysis, name: str, path: Path, key: str | None = None) -> Array:
    """Read the array for Input `name`: the one at `key` or `name`, or the file's only array."""
    file = open_arrays(path)
    if key is None or key not in file.entries:
        if name not in file.entries and len(file.entries) != 1:
            raise FileError(
                f'{path} has no array "{name}", only {format_list(file.entries) or "nothing"}.'
            )
        key = name if name in file.entries else next(iter(file.entries))
    return _read_array(file, key, get_input_tensor(analysis, name))


def _is_single_array_file(path: Path) -> bool:
    return path.suffix.lower() not in (".npz", ".safetensors", ".h5")


def _read_array(file: ArrayFile, key: str, tensor: TensorSpec) -> Array:
    """Read array `key`, adding the batch axis if it is a single sample."""
    if table_path := find_table_path(file, key):
        return read_input_table(table_path, tensor)
    array = file.read_array(key)
    match = find_input_shape([array.shape], tensor)
    return array.reshape(match[0]) if match else array


def fit_image(analysis: Analysis, name: str, image: ArrayLike) -> tuple[Array, list[str]]:
    """Convert a height × width × channels uint8 `image` to a batch for Input `name`.

    Return the batch and notes on the conversion. Values stay in 0 to 255. The image is never
    resized, because a model depends on a specific interpolation.
    """
    tensor, pixels = get_input_tensor(analysis, name), np.atleast_3d(np.asarray(image))
    if pixels.dtype != np.uint8 or pixels.ndim != 3 or not 1 <= pixels.shape[2] <= 4:
        raise EditError("An image is height × width × channels of uint8, with 1 to 4 channels.")
    sizes = [get_static_value(size) for size in tensor[1:]]
    is_channels_first = len(sizes) == 3 and sizes[2] not in (1, 3, 4) and sizes[0] in (1, 3, 4)
    expected_sizes = (
        [*sizes[1:], sizes[0]] if is_channels_first else [*sizes, 1] if len(sizes) == 2 else sizes
    )
    if len(expected_sizes) != 3 or expected_sizes[2] not in (1, 3, 4, None):
        raise EditError(
            f'The Input "{name}" takes {tensor}, which is not an image shape. '
            "An image is [batch, height, width, channels], with 1, 3 or 4 channels."
        )
    height, width, channels = (a or b for a, b in zip(expected_sizes, pixels.shape, strict=True))
    if (height, width) != pixels.shape[:2]:
        raise EditError(
            f'The image is {pixels.shape[1]} × {pixels.shape[0]} pixels, but the Input "{name}" '
            f"takes {width} × {height}. Resize it first."
        )
    pixels, notes = _convert_channels(pixels, channels)
    pixels = (
        pixels.transpose(2, 0, 1)
        if is_channels_first
        else pixels[..., 0]
        if len(sizes) == 2
        else pixels
    )
    if tensor.is_float:
        notes.append("Pixels run from 0 to 255. Add a Rescaling layer if the model expects less.")
    return cast_input(
        name, np.repeat(pixels[None], get_static_value(tensor[0]) or 1, 0), tensor
    ), notes


def _convert_channels(pixels: Array, channels: int) -> tuple[Array, list[str]]:
    channel_count = pixels.shape[2]
    if channel_count == channels:
        return pixels, []
    colors, notes = pixels[..., : 3 if channel_count > 2 else 1], []
    alpha = pixels[..., -1:] if channel_count in (2, 4) else np.full_like(pixels[..., :1], 255)
    if channels != 4 and alpha.min() < 255:
        notes.append("The image's alpha channel was dropped.")
    if channels > 1:
        colors = np.broadcast_to(colors, (*pixels.shape[:2], 3))
        return np.concatenate([colors, alpha], 2)[..., :channels], notes
    if channel_count > 2:
        colors = np.rint(colors @ np.array(_LUMA_COEFFICIENTS)).astype(np.uint8)[..., None]
        notes.append("The image was converted to grayscale.")
    return colors, notes


def to_numeric_array(name: str, values: ArrayLike) -> Array:
    try:
        array = np.asarray(values)
    except (ValueError, TypeError):
        array = np.array(None)
    if not np.can_cast(array.dtype, np.float64, "same_kind"):
        raise EditError(f'"{name}" was not given an array of real numbers.')
    return array


def cast_input(name: str, array: Array, tensor: TensorSpec) -> Array:
    """Cast `array` to the Input's dtype. Raise EditError on any loss other than float rounding."""
    with np.errstate(invalid="ignore", over="ignore"):
        result = array.astype(get_storage_dtype(tensor.dtype), order="C", copy=False)
        if result.dtype == array.dtype:
            return result
        is_integer = array.dtype.kind in "iub"
        allows_rounding = tensor.is_float and not is_integer
        lost = np.isfinite(array) & ~np.isfinite(result) if allows_rounding else result != array
        if is_integer and tensor.is_float:
            lost |= result.astype(array.dtype) != array
    if lost.any():
        index = np.unravel_index(lost.argmax(), lost.shape)
        raise EditError(
            f'The Input "{name}" is {tensor.dtype}, which cannot hold the {array[index]} at '
            f"{format_shape(index)}. Change the array, or the Input's dtype."
        )
    return result


def find_input_lookups(model: LoweredModel, *, include_partial: bool) -> dict[str, EmbeddingLookup]:
    """Return the smallest embedding table that each Input indexes.

    With `include_partial`, include Inputs of which only some elements are used as indices.
    """
    program, lookups = model.program, dict[str, EmbeddingLookup]()
    inputs = {tensor.value.name: name for name, tensor in model.inputs.items()}
    pass_through_ops = (
        *_PASS_THROUGH_OPERATORS,
        *(_SELECTING_OPERATORS if include_partial else ()),
    )
    seen: set[str] = set()
    for lookup in sorted(model.lookups, key=lambda lookup: lookup.row_count):
        pending = [lookup.ids.name]
        while pending:
            if (name := pending.pop()) in seen:
                continue
            seen.add(name)
            op = program.producers.get(name)
            if op is None:
                lookups[inputs[name]] = lookup
            elif op.op_type == "Concat" or op.op_type in pass_through_ops:
                pending += op.inputs if op.op_type == "Concat" else op.inputs[:1]
    return lookups


def check_ids(name: str, array: Array, lookup: EmbeddingLookup) -> None:
    is_invalid = ~((array >= 0) & (array < lookup.row_count) & (array == np.floor(array)))
    if is_invalid.any():
        index = np.unravel_index(is_invalid.argmax(), is_invalid.shape)
        raise EditError(
            f'The Input "{name}" has {array[index]} at {format_shape(index)}, but {lookup.layer} '
            f"takes integers from 0 to {lookup.row_count - 1}. Check the tokenizer, or input_dim."
        )


def generate_random_input(
    name: str, tensor: TensorSpec, lookup: EmbeddingLookup | None, seed: int
) -> Array:
    """Return random values that depend only on `seed`, `name`, `tensor` and `lookup`."""
    rng = np.random.default_rng([seed % 2**64, *name.encode(errors="replace")])
    shape, dtype = [int(size) for size in tensor.shape], get_storage_dtype(tensor.dtype)
    if tensor.is_float and lookup is None:
        return rng.standard_normal(shape, np.float32).astype(dtype, copy=False)
    if dtype == "bool":
        return rng.integers(0, 2, shape, np.bool_)
    # Every float dtype is exact for integers up to 2048. Ids start at 1, since 0 may be padding.
    dtype_max = 2048 if tensor.is_float else int(np.iinfo(dtype).max)
    high = min(lookup.row_count - 1 if lookup else 255 if dtype == "uint8" else 9, dtype_max)
    return rng.integers(min(high, 1) if lookup else 0, high + 1, shape).astype(dtype)
