"""Saved checkpoint rules, which map each layer to the keys of its arrays."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

from haibal_gui.core.errors import DiagramError
from haibal_gui.core.layer.weight_layouts import LAYOUTS
from haibal_gui.core.node_paths import NodePath, parse_node_path, path_to_json

# Placeholders for repeat indices, outermost first.
REPEAT_PLACEHOLDERS = ("{i}", "{j}", "{k}", "{l}")
# In the checkpoint of an imported module: the first key of the same tensor, for each later key.
TIED_KEYS = "tied_keys"


class MatchingRule(NamedTuple):
    """The location and layout of one layer's arrays in a checkpoint."""

    layer: NodePath  # A placeholder may replace a repeat index.
    keys: str | None  # The prefix of its keys. None excludes the layer from the checkpoint.
    layout: str | None = None
    form: str | None = None
    modules: Mapping[str, str] | None = None  # The file's names for modules inside the layer.
    # An array expression for each array of the layout. It replaces the lookup under `keys`.
    arrays: Mapping[str, Any] | None = None

    def to_json(self) -> dict[str, Any]:
        rest = {"layout": self.layout, "form": self.form, "modules": self.modules}
        rest["arrays"] = self.arrays
        return {"layer": path_to_json(self.layer), "keys": self.keys} | {
            name: value for name, value in rest.items() if value or (name == "form" and value == "")
        }

    def instantiate_for(self, path: NodePath) -> MatchingRule | None:
        """Return this rule instantiated for `path`, or None. A missing repeat index is 0."""
        rest, keys = list(path), self.keys
        for index, step in enumerate(self.layer):
            if isinstance(step, int) or (index and step in REPEAT_PLACEHOLDERS):
                number = rest.pop(0) if rest and isinstance(rest[0], int) else 0
                if isinstance(step, int) and step != number:
                    return None
                if keys and isinstance(step, str):
                    keys = keys.replace(step, str(number))
            elif not rest or rest.pop(0) != step:
                return None
        return None if rest else self._replace(layer=path, keys=keys)


class MatchingRuleIndex:
    """A checkpoint's rules by layer path. An exact rule takes precedence over a pattern."""

    def __init__(self, saved: Any) -> None:
        if not isinstance(saved, list):
            raise DiagramError("The checkpoint's matching must be a list of rules. Remove it.")
        self._by_names: dict[NodePath, list[MatchingRule]] = defaultdict(list)
        self._exact: dict[NodePath, MatchingRule] = {}
        for number, raw in enumerate(saved):
            rule = _parse_rule(raw, number)
            if set(rule.layer[1:]).isdisjoint(REPEAT_PLACEHOLDERS):
                self._exact[rule.layer] = rule
            else:
                self._by_names[_strip_indices(rule.layer)].append(rule)

    def find_rule(self, path: NodePath) -> MatchingRule | None:
        patterns = (
            rule.instantiate_for(path) for rule in self._by_names.get(_strip_indices(path), ())
        )
        return self._exact.get(path) or next(filter(None, patterns), None)


def _parse_rule(raw: Any, number: int) -> MatchingRule:
    fields = raw if isinstance(raw, dict) else {}
    layer, modules = parse_node_path(fields.get("layer")), fields.get("modules")
    if (
        layer is None
        or not isinstance(fields.get("keys", 0), str | None)
        or fields.get("layout") not in (None, *LAYOUTS)
        or not isinstance(fields.get("form"), str | None)
        or not isinstance(modules, dict | None)
        or not isinstance(fields.get("arrays"), dict | None)
        or not all(isinstance(name, str) for name in (modules or {}).values())
    ):
        raise DiagramError(
            f"Rule {number} of the checkpoint's matching cannot be read. Write it as "
            '{"layer": "head", "keys": "fc.", "layout": "pytorch"}, or remove it.'
        )
    layout, form, arrays = map(fields.get, ("layout", "form", "arrays"))
    return MatchingRule(layer, fields["keys"], layout, form, modules, arrays)


def _strip_indices(path: NodePath) -> NodePath:
    return (path[0], *[s for s in path[1:] if isinstance(s, str) and s not in REPEAT_PLACEHOLDERS])


def get_tied_keys(checkpoint: Mapping[str, Any] | None) -> Mapping[str, Any] | None:
    """Return the checkpoint's `TIED_KEYS`, or None unless it is from an imported module."""
    tied_keys = (checkpoint or {}).get(TIED_KEYS)
    return tied_keys if isinstance(tied_keys, dict) else None


def get_repeat_indices(path: NodePath) -> tuple[int, ...]:
    return tuple(step for step in path if isinstance(step, int))


def to_path_pattern(path: NodePath) -> NodePath:
    """Return `path` with its outermost repeat indices replaced by placeholders."""
    counters = iter(REPEAT_PLACEHOLDERS)
    return tuple(next(counters, step) if isinstance(step, int) else step for step in path)


def map_rule_paths(checkpoint: Any, change: Callable[[NodePath], NodePath]) -> Any:
    """Return `checkpoint` with `change` applied to the layer path of each rule."""
    if not isinstance(checkpoint, dict) or not isinstance(checkpoint.get("matching"), list):
        return checkpoint
    matching = list(_iter_mapped_rules(checkpoint["matching"], change))
    return checkpoint if matching == checkpoint["matching"] else checkpoint | {"matching": matching}


def _iter_mapped_rules(rules: list[Any], change: Callable[[NodePath], NodePath]) -> Iterable[Any]:
    # `change` treats strings as node names, so placeholders are encoded as negative indices.
    encoded: dict[str | int, str | int] = {
        c: -1 - index for index, c in enumerate(REPEAT_PLACEHOLDERS)
    }
    decoded = {number: counter for counter, number in encoded.items()}
    for rule in rules:
        path = parse_node_path(rule.get("layer")) if isinstance(rule, dict) else None
        if path:
            before = (path[0], *[encoded.get(step, step) for step in path[1:]])
            if (after := change(before)) != before:
                rule = rule | {
                    "layer": path_to_json(tuple(decoded.get(step, step) for step in after))
                }
        yield rule
