"""Compare a run with arrays that another framework computed, layer by layer."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.backends.onnx.input_sizes import get_input_tensors
from haibal_gui.core.errors import EditError
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.core.sizes.traced import format_shape
from haibal_gui.core.text_format import format_count, format_list, format_suggestion
from haibal_gui.runtime.inference.inputs import to_numeric_array
from haibal_gui.runtime.inference.runner import Probe, Run, find_probe, run_inference
from haibal_gui.serialization.arrays import open_arrays
from haibal_gui.serialization.arrays.array_file import Array

DEFAULT_TOLERANCE = 1e-4


class TensorDifference(NamedTuple):
    """How one tensor compares with its expected array."""

    key: str  # The key of the expected array.
    probe: Probe  # Its node is a path.
    agrees: bool
    largest: float  # The largest absolute difference. It is infinite where the shapes differ.
    message: str

    def __str__(self) -> str:
        return f"{self.key}: {self.message}"


@dataclass(frozen=True)
class Comparison:
    """A run, and its differences from the expected arrays."""

    run: Run
    differences: list[TensorDifference]  # In topological order.
    notes: list[str]  # The run's notes, and the expected keys that match no layer.

    @property
    def first(self) -> TensorDifference | None:
        """The first tensor that differs. Later differences may only be propagated from it."""
        return next((difference for difference in self.differences if not difference.agrees), None)

    def __str__(self) -> str:
        if self.first:
            return f"The first layer that differs is {self.first}"
        return f"Nothing differs in {format_count(len(self.differences), 'array')}."


def read_expected(path: Path) -> dict[str, Array]:
    file = open_arrays(path)
    return {key: file.read_array(key) for key in file.entries}


def compare_outputs(
    analysis: Analysis,
    expected: Mapping[str, ArrayLike],
    inputs: Mapping[str, ArrayLike] | None = None,
    *,
    tolerance: float = DEFAULT_TOLERANCE,
    probes: Iterable[Probe] = (),
    checkpoint: Path | None = None,
    seed: int | None = None,
    progress: ProgressCallback = ignore_progress,
) -> Comparison:
    """Run the model and compare it with arrays named `layer`, `subnet/0/layer` or `layer.output`.

    An array named after an Input feeds it, unless `inputs` does. Values agree if they differ by at
    most `tolerance * (1 + abs(expected))`.
    """
    analysis.require_no_errors("run the model")
    candidates = {key: find_probe(analysis, key) for key in expected}
    matched_probes = {
        key: matched_probe for key, matched_probe in candidates.items() if matched_probe
    }
    unknown_keys = [key for key in expected if key not in matched_probes]
    input_paths = {(name,) for name in get_input_tensors(analysis)}
    if all(probe.node in input_paths for probe in matched_probes.values()):
        hint = format_suggestion(unknown_keys[0], analysis.top.results) if unknown_keys else ""
        subject = "a layer other than an Input" if matched_probes else "a layer of this diagram"
        unmatched = (
            f" No layer is called {format_list(unknown_keys, 'or')}." if unknown_keys else ""
        )
        raise EditError(f"No expected array is named after {subject}.{unmatched}{hint}")
    expected_inputs = {
        name: expected[name] for name in get_input_tensors(analysis) if name in expected
    }
    result = run_inference(
        analysis,
        {**expected_inputs, **(inputs or {})},
        probes=[*matched_probes.values(), *probes],
        checkpoint=checkpoint,
        seed=seed,
        progress=progress,
    )
    order = {probe: index for index, probe in enumerate(result.probed)}
    differences = [
        TensorDifference(
            key,
            matched_probe,
            *compare_arrays(
                result.probed[matched_probe], to_numeric_array(key, expected[key]), tolerance
            ),
        )
        for key, matched_probe in sorted(matched_probes.items(), key=lambda item: order[item[1]])
    ]
    unused = [f"No layer is called {format_list(unknown_keys, 'or')}."] if unknown_keys else []
    return Comparison(result, differences, [*result.notes, *unused])


def compare_arrays(
    actual: Array, reference: Array, tolerance: float, scale: float = 1
) -> tuple[bool, float, str]:
    """Return whether the arrays agree, their maximum absolute difference and a message.

    The absolute tolerance is `tolerance * scale`.
    """
    actual, reference = actual.astype(np.float64), reference.astype(np.float64)

    def find_mismatches(expected: Array) -> Array:
        return ~np.isclose(actual, expected, tolerance, tolerance * scale, equal_nan=True)

    hint = ""
    if reference.ndim > 2:
        channels_last = np.moveaxis(reference, 1, -1)
        if channels_last.shape == actual.shape and not find_mismatches(channels_last).any():
            hint = " They agree once the expected array's channels are moved last."
    if actual.shape != reference.shape:
        shapes = (
            f"It is {format_shape(actual.shape)}, but {format_shape(reference.shape)} was expected."
        )
        return False, np.inf, shapes + hint
    with np.errstate(invalid="ignore"):
        same = (actual == reference) | (np.isnan(actual) & np.isnan(reference))
        errors = np.where(
            same, 0, np.nan_to_num(abs(actual - reference), nan=np.inf, posinf=np.inf)
        )
    max_error, differing = float(errors.max(initial=0)), find_mismatches(reference)
    if not differing.any():
        return True, max_error, f"It agrees to {max_error:.1e}."
    worst_index = np.unravel_index(np.where(differing, errors, 0).argmax(), errors.shape)
    message = (
        f"It differs in {differing.sum():,} of {format_count(errors.size, 'value')}, most at "
        f"{format_shape(worst_index)}: {actual[worst_index]:.7g} "
        f"where {reference[worst_index]:.7g} was expected.{hint}"
    )
    return False, max_error, message
