"""Separation of a node's parameters into a template and the values that an instance can supply."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from haibal_gui.core.layer.base import Layer
from haibal_gui.core.layer.config import parse_config
from haibal_gui.core.layer.params import (
    KerasObjectParam,
    Param,
    ParamError,
    SizeTupleParam,
    StringParam,
)
from haibal_gui.core.sizes.algebra import SizeError
from haibal_gui.core.sizes.parsing import Scope, evaluate_value
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.model.canonical_params import canonicalize_value
from haibal_gui.model.nodes import Node

_MAX_VALUES_PER_PARAM = 8  # A longer list is data, not a setting.

# A parameter's name, followed by the list indexes and dictionary keys that lead to one scalar.
ValuePath = tuple[Any, ...]


class NodeTemplate(NamedTuple):
    """Nodes with equal `key` differ at most in `values`, which may become subnet parameters."""

    key: str
    params: dict[str, Any]  # The raw parameters that contain `values`, with defaults filled in.
    values: dict[ValuePath, Any]


class TemplateCache:
    """Creates the templates of the nodes of one graph, whose variables are in `scope`."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        self._templates: dict[str, NodeTemplate] = {}
        self._values: dict[tuple[str, str, str], dict[ValuePath, Any]] = {}

    def get_template(self, node: Node, *, is_instance: bool) -> NodeTemplate:
        key = repr((node.type, node.params, node.extra))
        if key not in self._templates:
            layer_class = None if is_instance else LAYER_REGISTRY.get(node.type)
            self._templates[key] = (
                self._create_template(node, layer_class)
                if layer_class
                else NodeTemplate(key, {}, {})
            )
        return self._templates[key]

    def _create_template(self, node: Node, layer_class: type[Layer]) -> NodeTemplate:
        fixed, params, values = dict(node.params), {}, dict[ValuePath, Any]()
        for name, param in layer_class.params.items():
            raw: Any = node.params.get(name, None if param.is_required else param.default)
            if _is_per_axis(param) and _is_uniform(raw, layer_class.rank):
                raw = raw[0]
            cache_key = node.type, name, repr(raw)
            if cache_key not in self._values:
                self._values[cache_key] = self._find_values(param, raw, layer_class.rank)
            if param_values := self._values[cache_key]:
                params[name] = raw
                values |= param_values
            fixed[name] = replace_values(raw, (name,), dict.fromkeys(param_values, ...))
        fixed = layer_class.strip_instance_names(fixed)
        outputs = parse_config(layer_class, node.params, self._scope).outputs
        key = repr((node.type, sorted(fixed.items()), node.extra, outputs))
        return NodeTemplate(key, params, values)

    def _find_values(self, param: Param[Any], raw: Any, rank: int) -> dict[ValuePath, Any]:
        """Return the scalars of `raw` if `param` parses variables in their place equally."""
        if raw is None or isinstance(param, StringParam | KerasObjectParam):
            return {}
        path = (param.name,)
        values = {path: raw} if _is_per_axis(param) else dict(_iter_scalars(raw, path))
        if len(values) > _MAX_VALUES_PER_PARAM:
            return {}
        names = {key: f"_value_{index}" for index, key in enumerate(values)}
        arguments = {names[key]: evaluate_value(x, self._scope) for key, x in values.items()}
        try:
            expected = param.parse_value(raw, self._scope, rank)
            actual = param.parse_value(
                replace_values(raw, path, names), {**self._scope, **arguments}, rank
            )
        except (ParamError, SizeError):
            return {}
        return values if canonicalize_value(actual) == canonicalize_value(expected) else {}


def _is_per_axis(param: Param[Any]) -> bool:
    """Whether `param` takes one size or one for each spatial axis, which count as one value."""
    return isinstance(param, SizeTupleParam) and param.length == "rank"


def _is_uniform(raw: Any, length: int) -> bool:
    return isinstance(raw, list) and len(raw) == length and all(item == raw[0] for item in raw)


def _iter_scalars(raw: Any, path: ValuePath) -> Iterator[tuple[ValuePath, Any]]:
    """Yield the scalars of `raw`. In a wrapped layer, only its own numeric parameters count."""
    if isinstance(raw, list):
        for index, item in enumerate(raw):
            yield from _iter_scalars(item, (*path, index))
    elif isinstance(raw, dict):
        params = raw.get("params")
        for name in sorted(params) if isinstance(params, dict) else ():
            if type(value := raw["params"][name]) in (int, float):
                yield (*path, "params", name), value
    elif raw is not None:
        yield path, raw


def replace_values(raw: Any, path: ValuePath, replacements: dict[ValuePath, Any]) -> Any:
    """Return `raw`, which is located at `path`, with the scalars in `replacements` replaced."""
    if not replacements or path in replacements:
        return replacements.get(path, raw)
    if isinstance(raw, list):
        return [replace_values(x, (*path, index), replacements) for index, x in enumerate(raw)]
    if isinstance(raw, dict):
        return {key: replace_values(x, (*path, key), replacements) for key, x in raw.items()}
    return raw
