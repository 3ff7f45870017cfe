"""Match a checkpoint's arrays to a diagram's layers: by rules, names, shapes and data flow."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.graph_analysis import NodeResult
from haibal_gui.analysis.porting.unfolded_graph import UnfoldedGraph
from haibal_gui.analysis.weight_tables import WeightKey
from haibal_gui.analysis.weights.definitions import collect_effective_definitions
from haibal_gui.analysis.weights.source_validation import iter_weight_mappings
from haibal_gui.analysis.weights.tying import iter_owned_weights
from haibal_gui.codegen.scripts import generate_script
from haibal_gui.core.errors import DiagramError
from haibal_gui.core.layer.weight_layouts import WeightMapping
from haibal_gui.core.memory import pause_garbage_collection
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.model.matching_rules import (
    MatchingRule,
    MatchingRuleIndex,
    get_repeat_indices,
    to_path_pattern,
)
from haibal_gui.model.original_paths import read_original_paths
from haibal_gui.serialization.arrays import open_arrays
from haibal_gui.serialization.arrays.pickles import PICKLE_EXTENSIONS
from haibal_gui.serialization.referenced_files import is_same_file
from haibal_gui.weights.companions import is_wrapped_weight
from haibal_gui.weights.matching.candidates import ArrayBinding, BindingFinder, get_binding_finder
from haibal_gui.weights.matching.graph_pairing import (
    WeightedGraph,
    get_natural_order,
    pair_by_neighbors,
    pair_by_numbering,
)
from haibal_gui.weights.matching.key_names import (
    extract_numbers,
    extract_words,
    generate_export_prefixes,
    iter_key_patterns,
    normalize_name,
)
from haibal_gui.weights.matching.pairing import CandidatePool, NamedGroup, TokenIndex, pair_layers
from haibal_gui.weights.matching.results import CheckpointMatching, LayerMatch
from haibal_gui.weights.source_files import list_block_keys

_MAX_ROOT_CANDIDATES = 20
_MAX_GRAPH_LAYERS = 1000  # The cost of matching by data flow is quadratic.


def match_checkpoint(
    analysis: Analysis, file: Path, rules: Any = None, *, in_order: bool = False
) -> CheckpointMatching:
    """Match the arrays of `file` to the diagram's layers, reading only the file's header.

    `rules` are applied first. They default to the diagram's saved rules. `in_order` finally pairs
    the ambiguous layers with their candidates by position.
    """
    matching = _run_passes(analysis, file, rules, in_order, set())
    # A layer does not need the arrays that a block supplies, so try again without those.
    partly_defined = {
        match.path for match in matching.list_unresolved() if match.overridden_weights
    }
    if partly_defined:
        matching = _run_passes(analysis, file, rules, in_order, partly_defined)
    return matching


def _run_passes(
    analysis: Analysis, file: Path, rules: Any, in_order: bool, partly_defined: set[NodePath]
) -> CheckpointMatching:
    checkpoint = analysis.diagram.metadata.checkpoint or {}
    reference = checkpoint.get("file")
    is_saved_file = isinstance(reference, str) and is_same_file(
        analysis.diagram.resolve_path(reference), file
    )
    with pause_garbage_collection():
        matcher = _Matcher(analysis, get_binding_finder(open_arrays(file)))
        for path in partly_defined:
            matcher.matches[path].tied_weights |= matcher.matches[path].overridden_weights
        if rules is None:
            if not is_saved_file:
                matcher.match_by_generated_code(analysis)
            matcher.apply_rules(
                MatchingRuleIndex(checkpoint.get("matching", [])), is_mandatory=is_saved_file
            )
        else:
            matcher.apply_rules(MatchingRuleIndex(rules), is_mandatory=True)
        if is_saved_file or rules is not None:
            matcher.match_by_generated_code(analysis)
        matcher.match_by_name()
        matcher.match_by_structure()
        matcher.match_by_shape()
        matcher.match_by_graph()
        if in_order:
            matcher.match_in_order()
        matcher.reject_unread_arrays()
    for match in matcher.optional_matches:
        if match.method != "name" or match.state != "matched":
            match.state, match.binding, match.candidates = "skipped", None, ()
    return CheckpointMatching(matcher.finder, matcher.matches)


class _Matcher:
    """The state of one matching. Each pass handles the layers that are still unmatched."""

    def __init__(self, analysis: Analysis, finder: BindingFinder) -> None:
        self._analysis = analysis
        self.finder = finder
        self.matches: dict[NodePath, LayerMatch] = {}
        self.optional_matches: list[LayerMatch] = []  # Layers that a rule skips.
        self._used_keys: set[str] = set()
        self._undecided: list[LayerMatch] = []  # Several modules have the shapes of each.
        self._mappings: dict[NodeResult, list[WeightMapping]] = {}
        self._signatures: dict[tuple[NodeResult, frozenset[str]], Hashable] = {}
        self._signature_ids: dict[Hashable, int] = {}  # Interned signatures, which hash quickly.
        self._matched_names: set[tuple[Hashable, frozenset[str]]] = set()
        self._bindings_by_signature: dict[Hashable, list[ArrayBinding]] = {}
        defined = collect_effective_definitions(analysis.top)
        for path, layer, weight in iter_owned_weights(analysis.top):
            if path not in self.matches:
                names = frozenset(weight.name for weight in layer.result.weights)
                self.matches[path] = LayerMatch(path, layer, tied_weights=names)
            match = self.matches[path]
            match.tied_weights -= {weight.name}
            if WeightKey(path, weight.name) in defined:
                match.overridden_weights |= {weight.name}

    def _list_unmatched(self) -> list[LayerMatch]:
        return [match for match in self.matches.values() if match.state == "missing"]

    def _get_mappings(self, match: LayerMatch) -> list[WeightMapping]:
        result = match.layer.result
        if result not in self._mappings:
            self._mappings[result] = self.finder.list_mappings(match.layer)
        return self._mappings[result]

    def _get_signature(self, match: LayerMatch) -> Hashable:
        """Return a value that is equal for layers that the same arrays fit in the same way."""
        key = (match.layer.result, match.tied_weights)
        if key not in self._signatures:
            mappings = tuple(
                (v.layout, v.form, *v.arrays.values()) for v in self._get_mappings(match)
            )
            self._signatures[key] = self._signature_ids.setdefault(
                (mappings, match.tied_weights), len(self._signature_ids)
            )
        return self._signatures[key]

    def _assign_binding(self, match: LayerMatch, binding: ArrayBinding, how: str) -> None:
        """Assign `binding` to a layer, as a match or a misfit, and mark its keys as used."""
        finder = self.finder
        fits = finder.has_matching_shapes(binding, match.tied_weights)
        fits = fits and not (finder.find_unbound_keys(binding) or finder.list_unsupported(binding))
        match.state, match.binding, match.method = "matched" if fits else "misfit", binding, how
        self._used_keys.update(binding.keys.values())

    def reject_unread_arrays(self) -> None:
        """Mark as a misfit each layer that has an array which no layer or block reads."""
        finder, other_keys = self.finder, None
        for match in self.matches.values():
            if match.binding is None:
                continue
            keys = [
                key for key in finder.find_companions(match.binding) if key not in self._used_keys
            ]
            if keys:
                other_keys = self._collect_other_keys() if other_keys is None else other_keys
                # These are reported separately, together with the parameter that they imply.
                left_over = finder.find_unbound_keys(match.binding)
                match.unread_keys = [k for k in keys if k not in other_keys and k not in left_over]
                match.state = "misfit" if match.unread_keys else match.state

    def _collect_other_keys(self) -> set[str]:
        """Return the keys that blocks read, and those of the modules that fit unmatched layers."""
        unmatched = {self._get_signature(m): m for m in self.matches.values() if m.binding is None}
        return list_block_keys(self._analysis.top, self.finder.file.path) | {
            key
            for match in unmatched.values()
            for binding in self._list_unused_bindings(match)
            if binding.prefix not in self.finder.entries
            for key in binding.keys.values()
        }

    def apply_rules(self, rules: MatchingRuleIndex, *, is_mandatory: bool) -> None:
        """Apply `rules`. Unless they are mandatory, a rule that does not fit is ignored."""
        layer_rules = [
            (match, rule)
            for match in self._list_unmatched()
            if (rule := rules.find_rule(match.path))
        ]
        old_root, new_root = self._infer_root_change(layer_rules)
        for match, rule in layer_rules:
            if rule.keys is None:
                match.state = "skipped" if is_mandatory else match.state
                self.optional_matches.append(match)
                continue
            candidates = self._list_rule_bindings(
                match, rule, new_root + rule.keys.removeprefix(old_root)
            )
            fitting = [
                b for b in candidates if self.finder.has_matching_shapes(b, match.tied_weights)
            ]
            complete = [b for b in fitting if not self.finder.find_unbound_keys(b)]
            if len({b.signature for b in fitting}) > 1 and not rule.layout:
                match.state, match.candidates = "ambiguous", fitting
            elif complete or (is_mandatory and candidates):
                self._assign_binding(match, (complete or fitting or candidates)[0], "rule")

    def _list_rule_bindings(
        self, match: LayerMatch, rule: MatchingRule, prefix: str
    ) -> list[ArrayBinding]:
        mappings = [v for v in self._get_mappings(match) if rule.layout in (None, v.layout)]
        if rule.form == "" and rule.layout:
            # The rule states the orientation, even if the file's other matrices are untransposed.
            mappings = list(iter_weight_mappings(match.layer, rule.layout))
        if rule.arrays and mappings:
            mapping = next((x for x in mappings if x.form == (rule.form or "")), mappings[0])
            binding = self.finder.bind_expressions(mapping, prefix, rule.arrays)
            return [binding] if binding.keys else []
        if rule.form is not None and rule.layout:
            mappings = [mapping for mapping in mappings if mapping.form == rule.form]
        elif mappings and rule.layout:
            mappings = [self.finder.find_best_binding(mappings, prefix, match.tied_weights).mapping]
        bindings = [
            self.finder.bind_keys(v, prefix, match.tied_weights, rule.modules) for v in mappings
        ]
        return sorted((b for b in bindings if b.keys), key=lambda b: -len(b.keys))

    def _infer_root_change(
        self, layer_rules: list[tuple[LayerMatch, MatchingRule]]
    ) -> tuple[str, str]:
        """Return the root to remove from the rules' keys and the root to add, such as `bert.`."""
        finder = self.finder
        prefixes = [rule.keys for _, rule in layer_rules if rule.keys and not rule.arrays]

        def count_hits(change: tuple[str, str]) -> int:
            moved = (change[1] + prefix.removeprefix(change[0]) for prefix in prefixes)
            return sum(
                p in finder.arrays_by_module or p in finder.submodules or p in finder.entries
                for p in moved
            )

        if count_hits(("", "")) == len(prefixes):
            return "", ""
        rule_roots, file_roots = (
            [
                "",
                *list(dict.fromkeys(key[: key.find(".") + 1] for key in keys))[
                    :_MAX_ROOT_CANDIDATES
                ],
            ]
            for keys in (prefixes, finder.entries)
        )
        changes = {
            (old_root, new_root)
            for old_root in rule_roots[:3]
            for new_root in file_roots
            if old_root != new_root
        }
        scores = sorted(((count_hits(change), change) for change in changes), reverse=True)
        best, second = [*scores, (0, ("", "")), (0, ("", ""))][:2]
        is_decisive = best[0] > max(second[0], count_hits(("", "")), len(prefixes) // 2, 1)
        return best[1] if is_decisive else ("", "")

    def match_by_generated_code(self, analysis: Analysis) -> None:
        """Match by the key prefixes of generated code, if the file has all of them."""
        finder, unmatched = self.finder, self._list_unmatched()
        prefixes = {*finder.arrays_by_module, *finder.submodules}
        # Skip code generation if every layer's name is already a key prefix.
        is_unrenamed = (
            len(f.path) == 1 and not prefixes.isdisjoint((f"{f.path[0]}.", f"{f.path[0]}/"))
            for f in unmatched
        )
        if all(is_unrenamed) and all(str(match.path[0]).isidentifier() for match in unmatched):
            return
        target = "keras" if any("/" in prefix for prefix in prefixes) else "pytorch"
        try:
            keys = generate_script(analysis, target).get_weight_keys()
        except DiagramError:
            return
        generated = [match for match in unmatched if match.path in keys]
        if all(keys[match.path] in prefixes for match in generated):
            for match in generated:
                self._match_by_prefixes(match, [keys[match.path]])
            # Generated code omits unused layers, so its checkpoints have no arrays for them.
            if generated and self._used_keys.issuperset(self._iter_weight_keys()):
                for match in self._list_unmatched():
                    match.state = "skipped"

    def _iter_weight_keys(self) -> Iterator[str]:
        return (key for key in self.finder.entries if not key.endswith("num_batches_tracked"))

    def match_by_name(self) -> None:
        """Match by each layer's path, and then by its path before it was folded."""
        self._match_by_paths({path: path for path in self.matches})
        if original_paths := read_original_paths(self._analysis.diagram.metadata):
            self._match_by_paths({path: original_paths.get(path, path) for path in self.matches})

    def _match_by_paths(self, paths: dict[NodePath, NodePath]) -> None:
        """Match the values of `paths` to key prefixes of weight exports, then normalized names."""
        finder = self.finder
        prefixes = dict.fromkeys([*finder.arrays_by_module, *finder.submodules, *finder.entries])
        exported = generate_export_prefixes(paths.values(), tables=finder.file.path.is_dir())
        for match in self._list_unmatched():
            exact_prefixes = (exported[paths[match.path]], f"{format_path(paths[match.path])}/")
            self._match_by_prefixes(match, [p for p in exact_prefixes if p in prefixes][:1])
        diagram_names, file_names = defaultdict(list), defaultdict(list)
        for match in self._list_unmatched():
            diagram_names[normalize_name(format_path(paths[match.path]))].append(match)
        for prefix in prefixes if diagram_names else ():
            file_names[normalize_name(prefix)].append(prefix)
        for normalized_name, layers in diagram_names.items():
            if normalized_name and len(layers) == 1:
                self._match_by_prefixes(layers[0], file_names.get(normalized_name, []))

    def _match_by_prefixes(self, match: LayerMatch, prefixes: list[str]) -> None:
        finder, mappings = self.finder, self._get_mappings(match)
        fitting = [
            b
            for p in prefixes
            for b in finder.find_under_prefix(mappings, p, match.tied_weights)
            if self._is_unused(b)
        ]
        if len(fitting) > 1:
            match.state, match.candidates = "ambiguous", fitting
            return
        # Arrays with a layer's own name are that layer's even if they do not fit.
        for binding in fitting or [
            finder.find_best_binding(mappings, p, match.tied_weights) for p in prefixes[:1]
        ]:
            if (binding.keys or self._is_wrapped(binding)) and self._is_unused(binding):
                self._assign_binding(match, binding, "name")
                self._matched_names.add(
                    (self._get_signature(match), extract_words(format_path(match.path)))
                )

    def _is_wrapped(self, binding: ArrayBinding) -> bool:
        """Return whether the layer's weights are stored reparametrized or inside an adapter."""
        return any(map(is_wrapped_weight, self.finder.find_companions(binding)))

    def _is_unused(self, binding: ArrayBinding) -> bool:
        return self._used_keys.isdisjoint(binding.keys.values())

    def _list_unused_bindings(self, match: LayerMatch) -> list[ArrayBinding]:
        signature = self._get_signature(match)
        if signature not in self._bindings_by_signature:
            self._bindings_by_signature[signature] = self.finder.find_all_bindings(
                self._get_mappings(match), match.tied_weights
            )
        return [
            binding
            for binding in self._bindings_by_signature[signature]
            if self._is_unused(binding)
        ]

    def _list_required(self) -> list[LayerMatch]:
        """Return the unmatched layers, except those that blocks fully define or a rule skips."""
        optional = set(self.optional_matches)
        return [
            match
            for match in self._list_unmatched()
            if not match.is_overridden and match not in optional
        ]

    def match_by_structure(self) -> None:
        """Match all repeats of a layer to keys that differ only in their indexes."""
        repeat_groups: dict[tuple[NodePath, Hashable], list[LayerMatch]] = defaultdict(list)
        for match in self._list_required():
            if get_repeat_indices(match.path):
                repeat_groups[to_path_pattern(match.path), self._get_signature(match)].append(match)
        pools: dict[Hashable, CandidatePool] = {}
        for (pattern, signature), members in repeat_groups.items():
            repeat_indexes = tuple(get_repeat_indices(match.path) for match in members)
            if (signature, repeat_indexes) not in pools:
                pools[signature, repeat_indexes] = CandidatePool(
                    candidates=list(self._iter_series(members[0], repeat_indexes))
                )
            paths = [match.path for match in members]
            pools[signature, repeat_indexes].layers.append(NamedGroup(format_path(pattern), paths))
        for path, binding in pair_layers(list(pools.values()), self._used_keys).items():
            self._assign_binding(self.matches[path], binding, "structure")

    def _iter_series(
        self, match: LayerMatch, repeat_indexes: tuple[tuple[int, ...], ...]
    ) -> Iterator[NamedGroup[ArrayBinding]]:
        """Yield each series of bindings that is numbered like `repeat_indexes`, from 0 or 1."""
        series: dict[tuple[str, str, str], dict[tuple[int, ...], ArrayBinding]] = defaultdict(dict)
        for binding in self._list_unused_bindings(match):
            for pattern, indexes in iter_key_patterns(binding.prefix, len(repeat_indexes[0])):
                series[pattern, binding.mapping.layout, binding.mapping.form][indexes] = binding
        for (pattern, _, _), bindings in series.items():
            for start in (0, 1) if len(bindings) == len(repeat_indexes) else ():
                expected_indexes = [
                    tuple(number + start for number in index) for index in repeat_indexes
                ]
                if all(index in bindings for index in expected_indexes):
                    yield NamedGroup(pattern, [bindings[index] for index in expected_indexes])

    def match_by_shape(self) -> None:
        """Match the remaining layers by shape and shared words, or mark them as ambiguous."""
        pools: dict[Hashable, CandidatePool] = {}
        for match in self._list_required():
            signature = self._get_signature(match)
            if signature not in pools:
                pools[signature] = CandidatePool(
                    candidates=[
                        NamedGroup(b.prefix, [b]) for b in self._list_unused_bindings(match)
                    ]
                )
            pools[signature].layers.append(NamedGroup(format_path(match.path), [match.path]))
        for path, binding in pair_layers(list(pools.values()), self._used_keys).items():
            match, text = self.matches[path], format_path(path)
            # Layers dense and dense_1 against keys dense_1 and dense_2: the suffixes are offset.
            is_shifted = (self._get_signature(match), extract_words(text)) in self._matched_names
            if (
                is_shifted
                and extract_words(text) == extract_words(binding.prefix)
                and extract_numbers(text) != extract_numbers(binding.prefix)
            ):
                match.state, match.candidates = "ambiguous", [binding]
            else:
                self._assign_binding(match, binding, "shape")
        for pool in pools.values():
            index = TokenIndex(pool.candidates)
            candidates_by_tokens: dict[Hashable, list[ArrayBinding]] = {}
            for layer in pool.layers if pool.candidates else ():
                tokens = index.filter_known_tokens(layer.tokens)
                if tokens not in candidates_by_tokens:
                    best = index.find_items(tokens) or pool.candidates
                    candidates_by_tokens[tokens] = [option.members[0] for option in best]
                match = self.matches[layer.members[0]]
                match.state, match.candidates = "ambiguous", candidates_by_tokens[tokens]
                self._undecided.append(match)

    @cached_property
    def _graph(self) -> WeightedGraph:
        return WeightedGraph(UnfoldedGraph(self._analysis.top).digraph, self.matches)

    def match_by_graph(self) -> None:
        """Match the layers that shapes leave ambiguous by data flow, until nothing changes."""
        while 0 < len(self._undecided) <= _MAX_GRAPH_LAYERS:
            options = {match.path: self._index_bindings(match) for match in self._undecided}
            matched = {
                path: match.binding.prefix
                for path, match in self.matches.items()
                if match.binding and match.state == "matched"
            }
            unmatched = {path: options.get(path, {}) for path in self.matches}
            anchors = {path: [prefix] for path, prefix in matched.items()}
            pairs = pair_by_numbering(self._graph, {**unmatched, **anchors})
            pairs = [pair for pair in pairs if pair[0] in options] or pair_by_neighbors(
                self._graph, matched, unmatched
            )
            bindings = {path: options[path][prefix] for path, prefix in pairs}
            if not self._assign_undecided(bindings, "graph"):
                break

    def match_in_order(self) -> None:
        """Pair ambiguous layers, in data flow order, with as many modules in the file's order."""
        groups: dict[Hashable, list[NodePath]] = defaultdict(list)
        for match in sorted(self._undecided, key=lambda match: self._graph.bits[match.path]):
            groups[self._get_signature(match)].append(match.path)
        # Only these formats keep the order in which the modules were defined.
        is_ordered = self.finder.file.path.suffix.lower() in (".npz", *PICKLE_EXTENSIONS)
        positions = {key: index for index, key in enumerate(self.finder.entries)}

        def get_position(binding: ArrayBinding) -> Any:
            first_key = next(iter(binding.keys.values()))
            return positions[first_key] if is_ordered else get_natural_order(binding.prefix)

        bindings: dict[NodePath, ArrayBinding] = {}
        for paths in groups.values():
            candidates = self._index_bindings(self.matches[paths[0]]).values()
            if len(candidates) == len(paths):
                bindings.update(zip(paths, sorted(candidates, key=get_position), strict=True))
        self._assign_undecided(bindings, "order")

    def _index_bindings(self, match: LayerMatch) -> dict[str, ArrayBinding]:
        """Return the unused bindings by prefix, except for a prefix that fits in several ways."""
        bindings = self._list_unused_bindings(match)
        counts = Counter(binding.prefix for binding in bindings)
        return {binding.prefix: binding for binding in bindings if counts[binding.prefix] == 1}

    def _assign_undecided(self, bindings: dict[NodePath, ArrayBinding], method: str) -> bool:
        """Assign the bindings that share no key, and match by shape again. Return if any were."""
        key_counts = Counter(key for binding in bindings.values() for key in binding.keys.values())
        undecided, self._undecided = self._undecided, []
        for match in undecided:
            match.state, match.candidates = "missing", ()
            binding = bindings.get(match.path)
            if binding and all(key_counts[key] == 1 for key in binding.keys.values()):
                self._assign_binding(match, binding, method)
        self.match_by_shape()
        return len(self._undecided) < len(undecided)
