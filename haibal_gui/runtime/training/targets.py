"""Infer the loss and the classes of an output from its head and its target data."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from haibal_gui.core.diagnostics import QuickFix, SetParams
from haibal_gui.core.node_paths import format_path
from haibal_gui.core.sizes.traced import format_shape
from haibal_gui.core.text_format import format_count, format_list
from haibal_gui.runtime.training.fields import DataMismatchError, Field, check_finite
from haibal_gui.runtime.training.heads import Head
from haibal_gui.runtime.training.mapping import fit_sample_shape

_MAX_CLASS_COUNT = 2**18  # More distinct integers are measurements.
_SOFTMAXES = ("softmax", "log_softmax")


@dataclass(frozen=True)
class Target:
    """The expected values of one output, and the loss that compares them."""

    head: Head
    field: Field  # Class indices if `field.class_indices` is set, else of the output's shape.
    loss: str
    class_names: tuple[str, ...] = ()  # Empty for regression.
    class_counts: tuple[int, ...] = ()  # In the order of `class_names`.

    @property
    def is_classifier(self) -> bool:
        return bool(self.class_names)


@dataclass
class _ValueSummary:
    counts: Counter[int] | None  # The count of each value, or None unless all are integers.
    is_probability: bool = True  # All values are in [0, 1].
    is_distribution: bool = True  # They also sum to 1 along the last axis.


def infer_target(
    head: Head, field: Field, loss: str, saved_names: Sequence[str], *, is_training: bool
) -> Target:
    """Return the target of `head`, or raise DataMismatchError. `loss` may be "auto"."""
    summary = _summarize_values(head, field)
    dense_shape = fit_sample_shape(field.sample_shape, head.sample_sizes)
    index_shape = fit_sample_shape(field.sample_shape, head.sample_sizes[:-1])
    has_labels = summary.counts is not None and index_shape is not None
    if loss == "auto":
        loss = _infer_loss(head, field, summary, has_labels)
    is_binary = loss == "binary_cross_entropy"
    if loss.endswith("cross_entropy"):
        if head.activation in (_SOFTMAXES if is_binary else ("sigmoid",)):
            activation = "sigmoid" if is_binary else "softmax"
            raise DataMismatchError(
                head.activation_path,
                f"The loss of {head.name} is {loss}, but its activation is {head.activation}.",
                quick_fixes=[SetParams(f"Use {activation}", {"activation": activation})],
            )
        if has_labels and not (is_binary and head.width != 1):
            assert summary.counts is not None and index_shape is not None
            shape = dense_shape if is_binary and dense_shape is not None else index_shape
            target = Target(head, field.reshape_samples(shape), loss)
            return _assign_classes(target, summary.counts, saved_names, is_training)
    if field.labels is not None:
        raise DataMismatchError(
            (head.name,),
            f"{field.title} contains text, which {loss} cannot compare with {head.tensor}.",
            "Choose a numeric target, or one label for each prediction and cross_entropy.",
        )
    if dense_shape is None:
        width = field.sample_shape[-1] if field.sample_shape else 1
        is_width_only = len(field.sample_shape) <= len(head.sample_sizes) == 1 or (
            fit_sample_shape(field.sample_shape, (*head.sample_sizes[:-1], width)) is not None
        )
        raise DataMismatchError(
            head.width_path,
            f"The samples of {field.title} are {format_shape(field.sample_shape)}, but "
            f"{head.name} is {head.tensor}.",
            quick_fixes=_list_width_fixes(head, width) if is_width_only else (),
        )
    target = Target(head, field.reshape_samples(dense_shape), loss)
    if not loss.endswith("cross_entropy"):
        return target
    if not (summary.is_probability if is_binary else summary.is_distribution):
        raise DataMismatchError(
            head.activation_path,
            f"{field.title} contains values that are not class labels or probabilities, but "
            f"{head.name} has the activation {head.activation} and the loss {loss}.",
            "For regression, use a linear activation and the loss mse.",
            [SetParams("Use a linear activation", {"activation": "linear"})],
        )
    return _count_dense_classes(target, saved_names, summary.counts is not None)


def _summarize_values(head: Head, field: Field) -> _ValueSummary:
    summary = _ValueSummary(Counter())
    for rows, values in field.iter_chunks():
        check_finite(head.name, field, rows, values)
        summary.is_probability &= bool(values.min() >= 0 and values.max() <= 1)
        summary.is_distribution &= summary.is_probability and np.allclose(
            values.sum(-1) if values.ndim > 1 else 0, 1, atol=1e-2
        )
        if summary.counts is not None:
            distinct, counts = np.unique(values, return_counts=True)
            if (distinct % 1).any() or len(summary.counts) + len(distinct) > _MAX_CLASS_COUNT:
                summary.counts = None
            else:
                summary.counts.update(dict(zip(map(int, distinct), map(int, counts), strict=True)))
    return summary


def _infer_loss(head: Head, field: Field, summary: _ValueSummary, has_labels: bool) -> str:
    has_classes = has_labels and (field.labels is not None or head.width != 1)
    if head.activation in _SOFTMAXES or (has_classes and head.width != 1):
        return "cross_entropy"
    if head.activation == "sigmoid" or has_classes:
        return "binary_cross_entropy"
    if head.activation == "linear" and summary.is_probability and summary.counts is not None:
        is_one_hot = summary.is_distribution and head.width != 1
        return "cross_entropy" if is_one_hot else "binary_cross_entropy"
    return "mse"


def _assign_classes(
    target: Target, counts: Counter[int], saved_names: Sequence[str], is_training: bool
) -> Target:
    """Return `target` with the class index of each label."""
    head, field = target.head, target.field
    labels = {x: field.labels[x] if field.labels else str(x) for x in sorted(counts)}
    distinct = sorted(labels.values()) if field.labels else list(labels.values())
    class_count = 2 if target.loss == "binary_cross_entropy" else head.width or 0
    are_indices = not field.labels and min(counts) >= 0 and max(counts) < class_count
    has_saved_names = len(saved_names) == class_count
    if has_saved_names and set(distinct) <= set(saved_names):
        names = list(saved_names)
    elif are_indices and (not is_training or head.tensor.rank > 2 or len(counts) == class_count):
        if has_saved_names and not is_training and all(map(str.isdecimal, saved_names)):
            raise _create_unknown_class_error(target, distinct, saved_names)
        names = list(saved_names if has_saved_names else map(str, range(class_count)))
        labels = {value: names[value] for value in labels}
    elif has_saved_names and not is_training:
        raise _create_unknown_class_error(target, distinct, saved_names)
    elif len(distinct) == class_count:
        names = distinct
    else:
        subject = f"{head.width_param}={head.width}" if head.width_param else f"{head.tensor}"
        raise DataMismatchError(
            head.width_path,
            f"The data has {format_count(len(distinct), 'class', 'classes')} in {field.title}, "
            f"but {format_path(head.width_path)} has {subject}.",
            quick_fixes=_list_width_fixes(head, len(distinct)) if len(distinct) > 1 else (),
        )
    indices = {name: index for index, name in enumerate(names)}
    label_counts = {labels[value]: count for value, count in counts.items()}
    return replace(
        target,
        field=replace(field, class_indices={x: indices[label] for x, label in labels.items()}),
        class_names=tuple(names),
        class_counts=tuple(label_counts.get(name, 0) for name in names),
    )


def _create_unknown_class_error(
    target: Target, labels: Sequence[str], saved_names: Sequence[str]
) -> DataMismatchError:
    unknown = format_list(f'"{label}"' for label in labels if label not in saved_names)
    return DataMismatchError(
        (target.head.name,),
        f"{target.field.title} contains {unknown}, but the classes of {target.head.name} are "
        f"{format_list(saved_names)}.",
    )


def _count_dense_classes(target: Target, saved_names: Sequence[str], is_integer: bool) -> Target:
    """Return `target`, whose values have one probability for each class, with its classes."""
    field = target.field
    if target.loss == "binary_cross_entropy" and not is_integer:
        return target  # Intensities, as for an autoencoder.
    width = field.sample_shape[-1] if field.sample_shape else 1
    totals = sum(values.reshape(-1, width).sum(0, np.float64) for _, values in field.iter_chunks())
    names = next(x for x in (saved_names, field.names, range(width)) if len(x) == width)
    counts = tuple(map(int, np.rint(np.asarray(totals))))
    return replace(target, class_names=tuple(map(str, names)), class_counts=counts)


def _list_width_fixes(head: Head, width: int) -> list[QuickFix]:
    if head.width_param is None:
        return []
    params: dict[str, object] = {head.width_param: width}
    label = f"Set {head.width_param} to {width}"
    replacement = {"sigmoid": "softmax" if head.width == 1 else None}.get(head.activation)
    if width == 1 and head.activation in _SOFTMAXES:
        replacement = "linear"
    if replacement and head.activation_path == head.width_path:
        params["activation"] = replacement
        label += f" and activation to {replacement}"
    return [SetParams(label, params)]
