"""The result of matching a checkpoint: per-layer states, table rows and rules to save."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice
from math import prod
from typing import Any, Literal, NamedTuple

from haibal_gui.analysis.graph_analysis import ResolvedNode
from haibal_gui.analysis.porting.export_marker import MARKER_KEY, has_marker
from haibal_gui.analysis.porting.feature_orders import FeatureOrders
from haibal_gui.analysis.porting.ported_layers import EXPORTED_KEY
from haibal_gui.analysis.weights.param_inference import infer_params_from_weights
from haibal_gui.analysis.weights.source_validation import (
    CONVERSION_HINT,
    get_weight_mapping,
    reorder_mapping,
)
from haibal_gui.core.diagnostics import Diagnostic
from haibal_gui.core.errors import DiagramError, EditError
from haibal_gui.core.layer.feature_order import UNPERMUTED
from haibal_gui.core.layer.weight_layouts import StaticShape, WeightMapping
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.sizes.traced import format_shape
from haibal_gui.core.tensors import WeightOrder
from haibal_gui.core.text_format import format_count, format_list
from haibal_gui.model.diagram import Transaction
from haibal_gui.model.matching_rules import MatchingRule, get_repeat_indices, to_path_pattern
from haibal_gui.model.nodes import replace
from haibal_gui.serialization.referenced_files import build_file_record as chosen_file
from haibal_gui.weights.matching.candidates import ArrayBinding, BindingFinder, split_key
from haibal_gui.weights.matching.key_names import iter_key_patterns

MatchState = Literal["matched", "ambiguous", "misfit", "missing", "skipped"]

_MAX_LISTED_LAYERS = 3
_NON_WEIGHT_NAMES = ("num_batches_tracked", MARKER_KEY)


@dataclass(eq=False, slots=True)
class LayerMatch:
    """The matching state of one layer."""

    path: NodePath
    layer: ResolvedNode
    tied_weights: frozenset[str]  # Weights that another layer owns.
    overridden_weights: frozenset[str] = frozenset()  # Weights that a block defines.
    state: MatchState = "missing"
    binding: ArrayBinding | None = None  # Set for a match and for a misfit.
    method: str = ""  # By rule, name, structure, shape, graph or order.
    candidates: Sequence[ArrayBinding] = ()  # When ambiguous.
    unread_keys: Sequence[str] = ()  # Arrays that belong to this layer and that nothing reads.

    @property
    def is_overridden(self) -> bool:
        return len(self.tied_weights | self.overridden_weights) == len(self.layer.result.weights)

    @property
    def is_unresolved(self) -> bool:
        return self.state not in ("matched", "skipped") and not self.is_overridden

    def get_mapping(self, order: WeightOrder = UNPERMUTED) -> WeightMapping:
        if self.binding is None:
            return get_weight_mapping(self.layer, "keras")
        return reorder_mapping(self.layer, self.binding.mapping, order)


class MatchingRow(NamedTuple):
    """One row of the matching table: an array that a layer needs, or an unused array."""

    match: LayerMatch | None
    weight: str
    shape: StaticShape
    state: str  # A State, "defined" where a block overrides it, or "unused".
    key: str = ""
    conversion: str = ""


class CheckpointMatching:
    """The match of each layer that has weights against one checkpoint file."""

    def __init__(self, finder: BindingFinder, matches: dict[NodePath, LayerMatch]) -> None:
        self.file = finder.file
        self.matches = matches
        self._finder = finder

    def list_unresolved(self) -> list[LayerMatch]:
        return [match for match in self.matches.values() if match.is_unresolved]

    def list_unused_keys(self) -> list[str]:
        if self.file.path.suffix.lower() == ".onnx":
            return []  # Its constants become parameters and sizes, which no rule names.
        bindings = (match.binding for match in self.matches.values() if match.binding)
        used = {key for binding in bindings for key in binding.keys.values()}
        return [
            k for k in self.file.find_other_keys(used) if split_key(k)[1] not in _NON_WEIGHT_NAMES
        ]

    def iter_rows(self, orders: FeatureOrders) -> Iterator[MatchingRow]:
        for match in self.matches.values():
            keys = match.binding.keys if match.binding else {}
            for name, slot in match.get_mapping(orders.get_order(match.path)).arrays.items():
                if not match.tied_weights.issuperset(slot.weights):
                    state = (
                        "defined"
                        if match.overridden_weights.issuperset(slot.weights)
                        else match.state
                    )
                    yield MatchingRow(
                        match, name, slot.shape, state, keys.get(name, ""), slot.conversion
                    )
        for key in self.list_unused_keys():
            yield MatchingRow(None, "", self.file.entries[key].shape, "unused", key)

    def diagnose_layer(self, match: LayerMatch, *, infer_params: bool = True) -> Diagnostic:
        """Return the error of an unresolved layer. Its quick fixes name the layer by its path.

        `infer_params` searches for parameter values with which the arrays would fit.
        """
        name, binding, finder = format_path(match.path), match.binding, self._finder
        if match.state == "ambiguous":
            titles = [binding.title for binding in match.candidates[:4]]
            titles += [f"{len(match.candidates) - 4:,} more"] * (len(match.candidates) > 4)
            return Diagnostic(
                "error", f"{name} is ambiguous: it could be {format_list(titles, 'or')}."
            )
        if binding is None:
            expected_weights = (
                f"{w.name} {format_shape(w.shape)}" for w in match.layer.result.weights
            )
            message = f"{name} is missing: nothing fits {format_list(expected_weights, maximum=3)}."
            element_count = max(prod(weight.sizes) for weight in match.layer.result.weights)
            if key := finder.companions.find_reparametrized(element_count):
                return Diagnostic("error", message, f"{key} is reparametrized. {CONVERSION_HINT}")
            return Diagnostic("error", message)
        reasons = finder.list_unsupported(binding)[:1]
        if match.unread_keys:
            reasons.append(f"it has no weight for {format_list(match.unread_keys, maximum=4)}")
        if reasons:
            return Diagnostic(
                "error", f"{name} does not fit: {'; '.join(reasons)}.", CONVERSION_HINT
            )
        details = [
            f"{key} is {format_shape(finder.get_shape(key, slot))}, not {format_shape(slot.shape)}"
            if (key := binding.keys.get(slot.name))
            else f"there is no {slot.name}"
            for slot in binding.mapping.arrays.values()
            if slot.name not in binding.keys
            or not slot.accepts_shape(finder.get_shape(binding.keys[slot.name], slot))
        ] + [f"it has no weight for {key}" for key in finder.find_unbound_keys(binding)]
        message = f"{name} does not fit: {'; '.join(details[:2])}."
        if not infer_params:
            return Diagnostic("error", message)
        implied, quick_fixes = infer_params_from_weights(
            match.path,
            match.layer,
            finder.list_shapes(binding.prefix),
            lambda layer: bool(
                finder.find_under_prefix(
                    finder.list_mappings(layer), binding.prefix, match.tied_weights
                )
            ),
        )
        return Diagnostic("error", message, implied, quick_fixes=tuple(quick_fixes))

    @cached_property
    def is_marked(self) -> bool:
        return has_marker(self.file)

    @cached_property
    def is_from_pytorch(self) -> bool:
        """Whether the file is from a PyTorch model that we did not export.

        One layer decides for all, since some layers have the same names in every layout.
        """
        bindings = (match.binding for match in self.matches.values() if match.state == "matched")
        return any(x and x.mapping.layout == "pytorch" for x in bindings) and not self.is_marked

    def is_ported(self, path: NodePath) -> bool | None:
        """The `CheckpointLookup` for this matching."""
        match = self.matches.get(path)
        return self.is_from_pytorch if match and match.state == "matched" else None

    def require_resolved(self) -> None:
        """Raise DiagramError, listing the unresolved layers, if there are any."""
        unresolved = self.list_unresolved()
        if not unresolved:
            return
        # Repeats usually have the same error, so only the first repeat of each layer is listed.
        first_repeats = {to_path_pattern(match.path): match for match in reversed(unresolved)}
        selected = set(first_repeats.values())
        shown = list(
            islice((match for match in unresolved if match in selected), _MAX_LISTED_LAYERS)
        )
        messages = [
            f"{(error := self.diagnose_layer(match)).message} {error.hint}".strip()
            for match in shown
        ]
        if omitted_count := len(unresolved) - len(shown):
            messages.append(f"{format_count(omitted_count, 'more layer')} cannot be matched.")
        raise DiagramError(
            f"{self.file.path.name} does not match the diagram. {' '.join(messages)} Review the "
            "matching in the editor or with haibal match, or define those weights with blocks."
        )

    def build_rules(self) -> list[dict[str, Any]]:
        """Return the rules to save as `matching`. Repeats share one rule where possible."""
        repeat_groups: dict[NodePath, list[LayerMatch]] = defaultdict(list)
        for match in self.matches.values():
            repeat_groups[to_path_pattern(match.path)].append(match)
        saved = []
        for pattern, members in repeat_groups.items():
            rules = [rule for match in members if (rule := self._build_match_rule(match))]
            general_rule = len(rules) == len(members) and _merge_rules(pattern, rules)
            saved += [general_rule] if general_rule else rules
        return [rule.to_json() for rule in saved]

    def save_checkpoint(self, transaction: Transaction) -> None:
        """Set this file and its rules as the diagram's checkpoint."""
        metadata = transaction.diagram.metadata
        reference = chosen_file(self.file.path, transaction.diagram.directory)
        checkpoint = {**(metadata.checkpoint or {}), **reference, "matching": self.build_rules()}
        checkpoint.pop(EXPORTED_KEY, None)
        checkpoint |= {EXPORTED_KEY: True} if self.is_marked else {}
        transaction.set_metadata(replace(metadata, checkpoint=checkpoint))

    def reassign_layer(
        self, path: NodePath, keys: str | ArrayBinding | None, layout: str | None = None
    ) -> list[dict[str, Any]]:
        """Return the rules, with the layer at `path` reassigned, for use in a new matching.

        `keys` is a prefix, one of the layer's candidates, or None to skip the layer. The layer's
        other repeats are reassigned too if the file numbers them in the same way.
        """
        rule = (
            self._build_binding_rule(path, keys)
            if isinstance(keys, ArrayBinding)
            else MatchingRule(path, keys, layout)
        )
        mappings = self._finder.list_mappings(self.matches[path].layer, layout)
        if isinstance(keys, str) and not any(
            self._finder.bind_keys(mapping, keys).keys for mapping in mappings
        ):
            raise EditError(
                f'Nothing under "{keys}" is named like a weight of {format_path(path)}. '
                "Choose another prefix or layout."
            )
        pattern = to_path_pattern(path)
        repeats = [other for other in self.matches if to_path_pattern(other) == pattern]
        new_rules = [rule]
        for general in _iter_generalizations(pattern, rule):
            filled = [
                layer_rule for other in repeats if (layer_rule := general.instantiate_for(other))
            ]
            if all(
                layer_rule.keys is None or self._finder.list_shapes(layer_rule.keys)
                for layer_rule in filled
            ):
                new_rules = filled
                break
        changed = {layer_rule.layer: layer_rule for layer_rule in new_rules}
        prefixes = {
            (layer_rule.keys, layer_rule.form or "")
            for layer_rule in new_rules
            if layer_rule.keys is not None
        }
        kept_rules = [
            old_rule
            for match in self.matches.values()
            if match.path not in changed
            and (old_rule := self._build_match_rule(match))
            and (old_rule.keys, old_rule.form or "") not in prefixes
        ]
        return [layer_rule.to_json() for layer_rule in (*kept_rules, *new_rules)]

    def _build_match_rule(self, match: LayerMatch) -> MatchingRule | None:
        if match.binding and (match.state == "matched" or match.method == "rule"):
            return self._build_binding_rule(match.path, match.binding)
        return MatchingRule(match.path, None) if match.state == "skipped" else None

    def _build_binding_rule(self, path: NodePath, binding: ArrayBinding) -> MatchingRule:
        return MatchingRule(
            path,
            binding.prefix,
            binding.mapping.layout,
            self._finder.get_rule_form(binding.mapping),
            binding.modules or None,
            binding.arrays,
        )


def _iter_generalizations(pattern: NodePath, rule: MatchingRule) -> Iterator[MatchingRule]:
    repeat_indexes = get_repeat_indices(rule.layer)
    if rule.keys is None:
        yield rule._replace(layer=pattern)
    for keys, replaced in iter_key_patterns(rule.keys, len(repeat_indexes)) if rule.keys else ():
        if replaced == repeat_indexes:
            yield rule._replace(layer=pattern, keys=keys)


def _merge_rules(pattern: NodePath, rules: list[MatchingRule]) -> MatchingRule | None:
    """Return one rule with counters that is equivalent to `rules`, or None."""
    options = _iter_generalizations(pattern, rules[-1])
    return next(
        (x for x in options if all(x.instantiate_for(rule.layer) == rule for rule in rules)), None
    )
