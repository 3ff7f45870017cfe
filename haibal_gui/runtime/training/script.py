"""Generate train.py from its template."""

import json
from pprint import pformat
from typing import Any

from haibal_gui.backends.onnx.lowering import get_storage_dtype
from haibal_gui.core.resources import RESOURCES
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.runtime.training.heads import PROBABILITY_ACTIVATIONS
from haibal_gui.runtime.training.runs import CHECKPOINT_SETTINGS, METADATA_KEY
from haibal_gui.runtime.training.settings import TrainingSettings
from haibal_gui.runtime.training.targets import Target

_SCALAR_SETTINGS = """
    optimizer learning_rate weight_decay schedule warmup_epochs batch_size epochs
    early_stopping_epochs seed
"""


def describe_input(index: int, name: str, tensor: TensorSpec) -> dict[str, Any]:
    """Return an entry of the script's `INPUTS`."""
    return {"name": name, "file": f"input_{index}.npy", "dtype": get_storage_dtype(tensor.dtype)}


def describe_target(index: int, target: Target, weight: float, is_logits: bool) -> dict[str, Any]:
    """Return an entry of the script's `TARGETS`. `is_logits` says that model.py omits softmax."""
    has_indices = target.loss == "cross_entropy" and target.field.class_indices is not None
    return {
        "name": target.head.name,
        "file": f"target_{index}.npy",
        "dtype": "int64" if has_indices else "float32",
        "loss": target.loss,
        "weight": weight,
        "metric": "accuracy" if target.is_classifier else "mae",
        "is_probability": target.head.activation in PROBABILITY_ACTIVATIONS and not is_logits,
    }


def generate_training_script(
    settings: TrainingSettings,
    inputs: list[dict[str, Any]],
    targets: list[dict[str, Any]],
    metadata: dict[str, str],
) -> str:
    """Return the text of train.py. Its checkpoints have `metadata`, and their settings."""
    saved = {name: getattr(settings, name) for name in CHECKPOINT_SETTINGS}
    metadata = {METADATA_KEY: json.dumps(saved)} | metadata
    constants = {name.upper(): getattr(settings, name) for name in _SCALAR_SETTINGS.split()}
    constants |= {"INPUTS": inputs, "TARGETS": targets, "CHECKPOINT_METADATA": metadata}
    assignments = []
    for name, value in constants.items():
        first, *others = pformat(value, width=85 - len(name), sort_dicts=False).split("\n")
        assignments += [f"{name} = {first}", *(" " * (len(name) + 3) + line for line in others)]
    template = (RESOURCES / "code" / "train.py").read_text("utf-8")
    before, _, remainder = template.partition("# Settings\n")
    return before + "\n".join(assignments) + "\n" + remainder.partition("# End of settings\n")[2]
