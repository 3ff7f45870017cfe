"""The training settings that a diagram saves."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, get_args

import msgspec
from msgspec import Meta

from haibal_gui.core.errors import EditError
from haibal_gui.core.text_format import format_list, format_suggestion
from haibal_gui.model.diagram import Diagram, Transaction
from haibal_gui.model.file_references import TRAINING_KEY
from haibal_gui.model.nodes import replace

Loss = Literal["cross_entropy", "binary_cross_entropy", "mse", "mae", "huber"]
Optimizer = Literal["adam", "adamw", "sgd", "rmsprop"]
Schedule = Literal["constant", "cosine", "linear"]
CHOICES: dict[str, tuple[str, ...]] = {
    "loss": ("auto", *get_args(Loss)),
    "optimizer": get_args(Optimizer),
    "schedule": get_args(Schedule),
}
_Count = Annotated[int, Meta(ge=1, le=10**9)]
_Factor = Annotated[float, Meta(ge=0, le=1e30)]


class TrainingSettings(msgspec.Struct, frozen=True, omit_defaults=True):
    """What to train on, and how. An Input or output that a mapping omits is inferred."""

    data: str | None = None  # Absolute, or relative to the diagram.
    inputs: dict[str, list[str]] = {}  # The arrays or columns of each Input.
    targets: dict[str, list[str]] = {}  # The arrays or columns of each output.
    class_names: dict[str, list[str]] = {}  # By output, in the order of its units.
    loss: Literal["auto", Loss] | dict[str, Loss] = "auto"
    loss_weights: dict[str, _Factor] = {}
    optimizer: Optimizer = "adam"
    learning_rate: Annotated[float, Meta(gt=0, le=1e30)] = 1e-3
    weight_decay: _Factor = 0.0
    schedule: Schedule = "constant"
    warmup_epochs: _Factor = 0.0
    batch_size: _Count = 32
    epochs: _Count = 30
    early_stopping_epochs: _Count | None = None  # Epochs without improvement before stopping.
    validation_fraction: Annotated[float, Meta(ge=0, lt=1)] = 0.2
    seed: Annotated[int, Meta(ge=0, le=2**32 - 1)] = 0


def read_settings(diagram: Diagram) -> TrainingSettings:
    """Return the settings that `diagram` saves. Raise EditError if they are invalid."""
    return _parse_settings(diagram.metadata.extra.get(TRAINING_KEY, {}))


def update_settings(transaction: Transaction, changes: Mapping[str, Any]) -> None:
    """Apply `changes` to the saved settings. None restores a default, and unknown keys are kept."""
    metadata, fields = transaction.diagram.metadata, TrainingSettings.__struct_fields__
    for name in changes:
        if name not in fields:
            raise EditError(f'"{name}" is not a training setting.{format_suggestion(name, fields)}')
    extra = dict(metadata.extra)
    saved = extra.pop(TRAINING_KEY, None)
    merged = {**(saved if isinstance(saved, dict) else {}), **changes}
    settings = _parse_settings({key: x for key, x in merged.items() if x is not None})
    unknown = {key: value for key, value in merged.items() if key not in fields}
    if values := msgspec.to_builtins(settings) | unknown:
        extra[TRAINING_KEY] = values
    transaction.set_metadata(replace(metadata, extra=extra))


def _parse_settings(values: Any) -> TrainingSettings:
    try:
        return msgspec.convert(values, TrainingSettings)
    except msgspec.ValidationError as error:
        reason, _, location = str(error).partition(" - at `$.")
        name = location.rstrip("`").partition("[")[0]
        subject = f"setting {name}={values[name]!r:.60} is" if name else "settings are"
        hint = f" Choose {format_list(CHOICES[name], 'or', 10)}." if name in CHOICES else ""
        raise EditError(f"The training {subject} invalid: {reason}.{hint}") from error
