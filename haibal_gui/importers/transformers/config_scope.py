"""The names that a family's expressions can read: config keys, derived values and functions."""

import json
from collections.abc import Mapping
from functools import partial
from typing import Any

from haibal_gui.core.errors import FileError
from haibal_gui.core.text_format import format_list
from haibal_gui.importers.transformers.checkpoints import CheckpointIndex
from haibal_gui.importers.transformers.expressions import (
    BUILTINS,
    evaluate_expression,
    fill_template,
)
from haibal_gui.importers.transformers.families import Family

OTHER_IMPORT_HINT = (
    "Export the model to ONNX and open that file, or pass its PyTorch module to "
    "haibal_gui.from_torch."
)
_TYPE_NAMES = {
    bool: "true or false",
    int: "an integer",
    float: "a number",
    str: "text",
    list: "a list of integers",
    dict: "an object",
}
_MAX_LISTED_KEYS = 3


class ConfigScope:
    """Evaluates the expressions of `family` for one config. `source` names it in errors."""

    def __init__(
        self, family: Family, config: Mapping[str, Any], checkpoint: CheckpointIndex, source: object
    ) -> None:
        self._family, self._source = family, source
        self._spellings = {key: alias for alias, key in family.aliases.items() if alias in config}
        renamed = {key: config[alias] for key, alias in self._spellings.items()}
        values = {**family.config, **config, **renamed}
        self._config = {key: self._validate_option(key, values[key]) for key in family.config}
        self._names = {
            **BUILTINS,
            "head": self._select_head(config.get("architectures")),
            "has_keys": checkpoint.has_keys,
            "arrays_differ": checkpoint.has_different_arrays,
        }
        self._read_keys: list[str] = []  # Those of the latest expression, for error messages.

    def _select_head(self, architectures: Any) -> str:
        heads = self._family.architectures
        if not architectures:
            return next(iter(heads.values()))
        name = architectures[0] if isinstance(architectures, list) else architectures
        if not isinstance(name, str) or name not in heads:
            raise FileError(
                f"{self._source} has architectures={format_value(name)}, and the supported "
                f"{self._family.title} classes are {format_list(heads, maximum=20)}. "
                f"{OTHER_IMPORT_HINT}"
            )
        return heads[name]

    def _validate_option(self, key: str, value: Any) -> Any:
        """Return `value` if it is null or has its default's type. An integer can be a pair."""
        default = self._family.config[key]
        expected_type = type(default)
        if value is None or default is None or (expected_type, type(value)) == (float, int):
            return value
        if expected_type is list and len(default) == 2 and type(value) is int:
            return [value, value]
        if type(value) is expected_type and (
            expected_type is not list or (value and all(type(item) is int for item in value))
        ):
            return value
        raise FileError(
            f"{self._source} has {self._spellings.get(key, key)}={format_value(value)}, which must "
            f"be {_TYPE_NAMES[expected_type]}."
        )

    def reject_unsupported_options(self) -> None:
        for key, condition in self._family.unsupported.items():
            if condition and self.evaluate_expression(condition, {}):
                sizes = [other for other in self._read_keys if type(self._config[other]) is int]
                options = format_list(map(self._describe_option, dict.fromkeys([key, *sizes])))
                raise FileError(
                    f"{self._source} has {options}, which is not supported for "
                    f"{self._family.title}. {OTHER_IMPORT_HINT}"
                )

    def evaluate_expression(self, text: str, local_names: Mapping[str, Any]) -> Any:
        self._read_keys.clear()
        try:
            return evaluate_expression(text, partial(self._look_up, local_names))
        except (ArithmeticError, LookupError, TypeError, ValueError) as error:
            raise self.create_value_error(str(error)) from error

    def fill_template(self, template: Any, local_names: Mapping[str, Any]) -> Any:
        return fill_template(template, lambda text: self.evaluate_expression(text, local_names))

    def create_value_error(self, reason: str) -> FileError:
        """Return the error that names the config keys which the latest expression read."""
        keys = list(dict.fromkeys(reversed(self._read_keys)))[:_MAX_LISTED_KEYS]
        options = format_list(map(self._describe_option, reversed(keys))) or "a value"
        return FileError(f"{self._source} has {options}, which cannot be used: {reason}.")

    def _describe_option(self, key: str) -> str:
        return f"{self._spellings.get(key, key)}={format_value(self._config[key])}"

    def _look_up(self, local_names: Mapping[str, Any], name: str) -> Any:
        if name in local_names:
            return local_names[name]
        if name in self._family.values:
            lookup = partial(self._look_up, local_names)
            return fill_template(
                self._family.values[name], lambda text: evaluate_expression(text, lookup)
            )
        if name in self._config:
            self._read_keys.append(name)
            return self._config[name]
        if name not in self._names:
            raise NameError(f"The {self._family.title} family does not define {name}.")
        return self._names[name]


def format_value(value: Any) -> str:
    """Return a config value as JSON, truncated for an error message."""
    text = json.dumps(value)
    return text if len(text) <= 120 else f"{text[:120]}…"
