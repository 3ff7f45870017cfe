"""Describes the outputs of a classifier by class name."""

from collections.abc import Mapping, Sequence

import numpy as np

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.core.errors import HaibalError
from haibal_gui.runtime.evaluation.evaluator import get_class_names
from haibal_gui.runtime.training.heads import PROBABILITY_ACTIVATIONS, find_heads
from haibal_gui.serialization.arrays.array_file import Array

_MAX_LISTED_COUNT = 6


def describe_predictions(analysis: Analysis, outputs: Mapping[str, Array]) -> dict[str, str]:
    """Return a sentence for each output that has class names and one prediction per sample."""
    try:
        class_names = get_class_names(analysis.diagram)
    except HaibalError:  # Invalid training settings must not prevent a run.
        return {}
    sentences = {}
    for head in find_heads(analysis) if class_names else ():
        names, scores = class_names.get(head.name), outputs.get(head.name)
        if not names or scores is None or scores.ndim != 2 or not np.isfinite(scores).all():
            continue
        if scores.shape[1] == len(names) or (scores.shape[1], len(names)) == (1, 2):
            entries = [
                _describe_sample(x, names, head.activation) for x in scores[:_MAX_LISTED_COUNT]
            ]
            suffix = "; …" * (len(scores) > _MAX_LISTED_COUNT)
            sentences[head.name] = f"Predicted: {'; '.join(entries)}{suffix}"
    return sentences


def _describe_sample(scores: Array, names: Sequence[str], activation: str) -> str:
    is_probability = activation in PROBABILITY_ACTIVATIONS
    if len(scores) < len(names):  # One unit scores the second of two classes.
        scores = np.array([is_probability - scores[0], scores[0]])
    elif activation == "sigmoid":
        labels = [
            f"{names[index]} ({scores[index]:.0%})"
            for index in range(len(names))
            if scores[index] > 0.5
        ]
        return ", ".join(labels[:_MAX_LISTED_COUNT]) or "none"
    return names[int(scores.argmax())] + f" ({scores.max():.0%})" * is_probability
