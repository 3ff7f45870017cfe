"""Queue one run for each combination of values of a diagram's variables."""

import re
from collections.abc import Mapping, Sequence
from itertools import product
from pathlib import Path
from typing import Any

from haibal_gui.core.errors import DiagramError, EditError
from haibal_gui.core.progress import ProgressCallback, ignore_progress
from haibal_gui.core.text_format import format_list, to_text
from haibal_gui.editing.node_edits import set_variables
from haibal_gui.model.diagram import Diagram, Transaction
from haibal_gui.runtime.training.preparation import prepare_run
from haibal_gui.runtime.training.runs import TrainingRun
from haibal_gui.runtime.training.settings import TrainingSettings, update_settings


def prepare_sweep(
    diagram: Diagram,
    directory: Path,
    values: Mapping[str, Sequence[Any]],
    checkpoint: Path | None = None,
    defaults: str | None = None,
    progress: ProgressCallback = ignore_progress,
) -> list[TrainingRun]:
    """Write a run in `directory` for each combination of `values`, by variable or setting name."""
    variables = diagram.metadata.variables
    for name, choices in values.items():
        if name not in variables and name not in TrainingSettings.__struct_fields__:
            raise EditError(
                f'"{name}" is not a variable or a training setting. '
                f"The diagram's variables are: {format_list(variables) or 'none'}."
            )
        if not isinstance(choices, list | tuple) or not choices:
            raise EditError(f"Give the values of {name} as a list with at least one value.")
    prepared = []
    for index, combination in enumerate(product(*values.values()), 1):
        assignments = dict(zip(values, combination, strict=True))
        title = ",".join(f"{name}={to_text(value)}" for name, value in assignments.items())
        transaction = Transaction(diagram.create_snapshot())
        set_variables(transaction, {k: assignments.get(k, x) for k, x in variables.items()})
        update_settings(transaction, {k: x for k, x in assignments.items() if k not in variables})
        name = f"{index:03}-" + re.sub(r"[^\w=,.-]", "_", title)[:80]
        try:
            run = prepare_run(transaction.diagram, directory / name, checkpoint, defaults, progress)
        except DiagramError as error:
            raise DiagramError(f"With {title}: {error}") from error
        prepared.append(run)
    return prepared
