"""The metrics of one output, from its actual and predicted values."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from haibal_gui.runtime.training.heads import PROBABILITY_ACTIVATIONS
from haibal_gui.runtime.training.targets import Target
from haibal_gui.serialization.arrays.array_file import Array

_MAX_CONFUSION_CLASS_COUNT = 1_000  # For JSON: the matrix grows with the square.


@dataclass(frozen=True)
class Predictions:
    """The actual and the predicted values of the dataset's `rows`, along the first axis."""

    rows: Array
    actual: Array
    predicted: Array

    def to_json(self) -> dict[str, Any]:
        raise NotImplementedError


@dataclass(frozen=True)
class Classification(Predictions):
    """Class indices. In a multi-label output, each label is one binary prediction."""

    class_names: tuple[str, ...]

    @property
    def accuracy(self) -> float:
        return float(np.mean(self.actual == self.predicted))

    @property
    def confusion_matrix(self) -> Array:
        """The count of each actual class (row) and predicted class (column)."""
        count = len(self.class_names)
        cells = self.actual.ravel().astype(np.int64) * count + self.predicted.ravel()
        return np.bincount(cells, minlength=count**2).reshape(count, count)

    def find_rows(self, actual_class: int, predicted_class: int) -> Array:
        """Return the dataset rows in one cell of the confusion matrix."""
        matches = (self.actual == actual_class) & (self.predicted == predicted_class)
        rows: Array = self.rows[matches.reshape(len(self.rows), -1).any(axis=1)]
        return rows

    def list_class_metrics(self) -> list[dict[str, Any]]:
        """Return the name, precision, recall and count of each class. 0 / 0 is None."""
        counts = [
            np.bincount(indices.ravel(), minlength=len(self.class_names)).tolist()
            for indices in (self.actual[self.actual == self.predicted], self.predicted, self.actual)
        ]
        return [
            {
                "name": name,
                "precision": correct / predicted if predicted else None,
                "recall": correct / actual if actual else None,
                "count": actual,
            }
            for name, correct, predicted, actual in zip(self.class_names, *counts, strict=True)
        ]

    def to_json(self) -> dict[str, Any]:
        report = {"accuracy": self.accuracy, "classes": self.list_class_metrics()}
        if len(self.class_names) <= _MAX_CONFUSION_CLASS_COUNT:
            report["confusion_matrix"] = self.confusion_matrix.tolist()
        return report


@dataclass(frozen=True)
class Regression(Predictions):
    """Continuous values."""

    @property
    def errors(self) -> Array:
        errors: Array = np.subtract(self.predicted, self.actual, dtype=np.float64)
        return errors

    @property
    def mae(self) -> float:
        return float(np.abs(self.errors).mean())

    @property
    def rmse(self) -> float:
        return float(np.sqrt(np.square(self.errors).mean()))

    def to_json(self) -> dict[str, Any]:
        return {"mae": self.mae, "rmse": self.rmse}


def decode_batch(target: Target, rows: Array, output: Array) -> tuple[Array, Array]:
    """Return the actual and the predicted values of `rows`: class indices, for a classifier."""
    actual = target.field.read_rows(rows)
    if target.loss == "cross_entropy":
        is_dense = target.field.class_indices is None
        return actual.argmax(-1) if is_dense else actual, output.argmax(-1)
    if target.loss == "binary_cross_entropy":
        if target.head.activation not in PROBABILITY_ACTIVATIONS:
            output = (1 + np.tanh(output / 2)) / 2  # The sigmoid, without overflow.
        if target.is_classifier:
            return (actual > 0.5).astype(np.uint8), (output > 0.5).astype(np.uint8)
    return actual, output


def create_predictions(target: Target, rows: Array, actual: Array, predicted: Array) -> Predictions:
    if not target.is_classifier:
        return Regression(rows, actual, predicted)
    is_multi_label = target.loss == "binary_cross_entropy" and target.field.class_indices is None
    names = ("absent", "present") if is_multi_label else target.class_names
    return Classification(rows, actual, predicted, names)
