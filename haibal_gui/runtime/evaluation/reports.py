"""The text summary of an evaluation."""

from haibal_gui.runtime.evaluation.evaluator import Evaluation
from haibal_gui.runtime.evaluation.metrics import Classification
from haibal_gui.runtime.training.reports import format_columns, format_metrics

_MAX_MATRIX_CLASS_COUNT = 20


def format_evaluation(evaluation: Evaluation) -> list[str]:
    """Return each output's metrics, and for a classifier one line for each class in the data."""
    lines = []
    for name, output in evaluation.outputs.items():
        lines.append(f"{name}: {format_metrics(output.to_json())} on {len(output.rows):,} samples")
        if isinstance(output, Classification):
            header = ["Class", "Precision", "Recall", "Count"]
            rows = [list(metrics.values()) for metrics in output.list_class_metrics()]
            if len(rows) <= _MAX_MATRIX_CLASS_COUNT:
                header += [f"as {class_name}" for class_name in output.class_names]
                counts = output.confusion_matrix.tolist()
                rows = [row + cells for row, cells in zip(rows, counts, strict=True)]
            lines += format_columns([header, *(row for row in rows if row[3])])
    return lines
