"""Bind the symbolic sizes of a model's Inputs, from array shapes or by searching small values."""

import math
import re
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.core.errors import DiagramError, EditError
from haibal_gui.core.lowering.onnx_operator import EMPTY_SIZE
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.core.sizes.algebra import SizeError, SymbolicSize, list_symbols, substitute_symbols
from haibal_gui.core.sizes.traced import format_shape, untrace_size
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.core.text_format import format_count, format_list

_MAX_ATTEMPTS = 400
_GROUP_COUNT = 8
_DEFAULT_SIZES = (8, 16, 32)
_FALLBACK_SIZES = (64, 128, 256, 224, *range(2, 66), 512, 1024, 1)


def get_input_tensors(analysis: Analysis) -> dict[str, TensorSpec]:
    """Return the tensor of each Input that has no error, in file order."""
    top = analysis.top
    return {
        node.name: tensor
        for node in top.graph.find_by_type("Input")
        for tensor in top.results[node.name].outputs
    }


def infer_input_sizes(
    tensors: Mapping[str, TensorSpec], shapes: Mapping[str, Sequence[int]]
) -> dict[str, int]:
    """Return the values of the symbolic sizes in `tensors` that match the array `shapes`."""
    axes = []
    for name, shape in shapes.items():
        tensor = tensors[name]
        if len(shape) == tensor.rank and 0 in shape and EMPTY_SIZE in tensor.shape:
            continue
        if len(shape) != tensor.rank or 0 in shape:
            lacks_batch_axis = len(shape) == tensor.rank - 1
            reason = "is empty" if 0 in shape else f"has {format_count(len(shape), 'axis', 'axes')}"
            raise EditError(
                f"{_describe_mismatch(name, tensor, shape)}, which {reason}. "
                + (
                    "Add the batch axis in front."
                    if lacks_batch_axis
                    else "Give it an array that fits."
                )
            )
        axes += [(name, axis, untrace_size(size)) for axis, size in enumerate(tensor.shape)]
    values: dict[str, int] = {}
    origins: dict[str, str] = {}
    for name, axis, size in sorted(axes, key=lambda x: (len(list_symbols(x[2:])), len(str(x[2])))):
        actual, remaining = shapes[name][axis], substitute_symbols(size, values)
        if (
            isinstance(remaining, SymbolicSize)
            and len(remaining.names) == 1
            and (root := _solve_size(remaining, actual))
        ):
            (free,) = remaining.names
            values[free], origins[free] = root, f'axis {axis} of "{name}"'
        elif remaining != actual:
            bindings = [
                f"{origins[n]} makes {n} {values[n]}" for n in list_symbols([size]) if n in values
            ]
            constraint = f"{format_list(bindings)}" if bindings else f"it must be {size}"
            raise EditError(
                f"{_describe_mismatch(name, tensors[name], shapes[name])}: axis {axis} is "
                f"{actual}, but "
                f"{constraint}. {_suggest_fix(tensors[name], shapes[name])}"
            )
    return values


def _suggest_fix(tensor: TensorSpec, shape: Sequence[int]) -> str:
    order = (0, *range(2, len(shape)), 1)
    pairs = zip(tensor.shape, order, strict=False)
    is_channels_first = len(shape) > 2 and tensor[-1] == shape[1] != shape[-1]
    if is_channels_first and all(
        size == shape[axis] or not isinstance(size, int) for size, axis in pairs
    ):
        return f"Its channels seem to come first, as in PyTorch: give array.transpose{order}."
    return "Change the array, or the Input's shape."


def _describe_mismatch(name: str, tensor: TensorSpec, shape: Sequence[int]) -> str:
    return f'The Input "{name}" takes {tensor}, but was given {format_shape(shape)}'


def _solve_size(size: SymbolicSize, expected: int) -> int | None:
    """Return the smallest value at which the monotonic expression `size` equals `expected`."""
    (name,) = size.names

    def start(value: int) -> int:
        return int(substitute_symbols(size, {name: value}))

    try:
        root = 1 + bisect_left(range(1, 2**40), expected, key=start)
        return root if start(root) == expected else None
    except (SizeError, ZeroDivisionError):
        return None


def find_small_sizes(
    analysis: Analysis, progress: ProgressCallback = ignore_progress
) -> dict[str, int]:
    """Return small values for the Inputs' unbound sizes, at which the diagram has no errors."""
    names = list_symbols(
        untrace_size(s) for tensor in get_input_tensors(analysis).values() for s in tensor.shape
    )
    for sizes in islice(_search_sizes(analysis, _split_into_groups(names), {}), _MAX_ATTEMPTS):
        if sizes is not None:
            return sizes
        progress(0, "Choosing sizes")
    raise DiagramError(
        f"No small value of {format_list(names)} suits this diagram. "
        f"Give the inputs, or the sizes, as with --set {names[0]}=100."
    )


def _split_into_groups(names: Sequence[str]) -> list[Sequence[str]]:
    step = math.ceil(len(names) / _GROUP_COUNT) or 1
    return [names[start : start + step] for start in range(0, len(names), step)]


def _search_sizes(
    analysis: Analysis, groups: Sequence[Sequence[str]], bound_sizes: dict[str, int]
) -> Iterator[dict[str, int] | None]:
    """Bind one group at a time, while the rest stay symbolic. Yield None for each failed attempt.

    Each attempt analyzes the whole diagram, so a group is first tried with all its default values.
    """
    if not groups:
        yield bound_sizes
        return
    names, *rest = groups
    if len(names) == 1:
        options = [{names[0]: value} for value in _get_candidate_sizes(analysis, names[0])]
    else:
        options = [{name: _get_default_sizes(name)[0] for name in names}]
    for option in options:
        candidate_analysis = Analysis(analysis.diagram, analysis.size_overrides | option)
        yield from (
            [None]
            if candidate_analysis.list_model_errors()
            else _search_sizes(candidate_analysis, rest, bound_sizes | option)
        )
    if len(names) > 1:
        yield from _search_sizes(analysis, [*_split_into_groups(names), *rest], bound_sizes)


def _get_default_sizes(name: str) -> tuple[int, ...]:
    return (2, *_DEFAULT_SIZES) if name == "batch" else _DEFAULT_SIZES


def _get_candidate_sizes(analysis: Analysis, name: str) -> Iterable[int]:
    # A note such as "This works only when T is 100" contains candidate values.
    notes = [problem.diagnostic.message for problem in analysis.list_problems()]
    mentioned_values = {
        int(n) for note in notes if name in note for n in re.findall(r"\b[1-9]\d{0,5}\b", note)
    }
    hinted = [value for n in sorted(mentioned_values - {1}) for value in (n, n + 1)]
    return dict.fromkeys([*_get_default_sizes(name), *hinted, *_FALLBACK_SIZES])
