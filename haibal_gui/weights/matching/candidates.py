"""Find the arrays of a file that can be a layer's weights, from names and shapes only."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from haibal_gui.analysis.graph_analysis import ResolvedNode
from haibal_gui.analysis.weights.source_validation import iter_weight_mappings
from haibal_gui.core.layer.weight_layouts import (
    LAYOUTS,
    UNTRANSPOSED,
    LayoutArray,
    StaticShape,
    WeightMapping,
)
from haibal_gui.serialization.arrays import ArrayFile
from haibal_gui.weights.companions import CompanionIndex, get_rnn_level

_OUTPUT_MODULE_NAMES = (
    "output",
    "out_proj",
    "o_proj",
    "out",
    "o",
    "out_lin",
    "dense",
    "proj",
    "wo",
    "to_out",
)
# The names that model libraries use for a layer's submodules.
_MODULE_ALIASES = {
    **{
        name: (name, f"{name}_proj", x, f"{x}_proj", f"{x}_lin", f"linear_{x}", f"w{x}", f"to_{x}")
        for name, x in (("query", "q"), ("key", "k"), ("value", "v"))
    },
    "output": (*_OUTPUT_MODULE_NAMES, "linear_out"),
    "proj": (*_OUTPUT_MODULE_NAMES, "c_proj"),
    "qkv": ("qkv", "qkv_proj", "to_qkv", "in_proj", "Wqkv", "c_attn"),
    "c_attn": ("c_attn", "qkv"),
    "c_proj": ("c_proj", *_OUTPUT_MODULE_NAMES),
    "depthwise": ("depthwise", "depthwise_conv", "conv_dw", "dw", "0"),
    "pointwise": ("pointwise", "pointwise_conv", "conv_pw", "pw", "1"),
}
# Ignoring an array with one of these names would change the layer's output.
_WEIGHT_NAME = re.compile(
    r"(\w+_)?(bias|biases|kernel)|weights?|beta|gamma|running_(mean|var)|bias_[kv]"
    r"|(weight|bias)_(ih|hh|hr)_l\d+(_reverse)?"
)


class ArrayBinding(NamedTuple):
    """An assignment of a file's arrays to the slots of one layer's weight mapping."""

    mapping: WeightMapping
    prefix: str
    keys: Mapping[str, str]  # The array key of each slot that the file has.
    modules: Mapping[str, str] = {}  # The file's names for modules inside the layer.
    arrays: Mapping[str, Any] | None = None  # The rule's array expressions, if they gave `keys`.

    @property
    def signature(self) -> object:
        """A hashable value that is equal for bindings that produce equal weights."""
        slots = self.mapping.arrays
        return frozenset((key, slots[name].views) for name, key in self.keys.items())

    @property
    def title(self) -> str:
        description = ", ".join(filter(None, (LAYOUTS[self.mapping.layout], self.mapping.form)))
        return f"{self.prefix or 'the top level'} ({description})"


def split_key(key: str) -> tuple[str, str]:
    """Split `key` into its module prefix, with the trailing separator, and its array name."""
    index = max(key.rfind("."), key.rfind("/")) + 1
    return key[:index], key[index:]


@lru_cache(maxsize=8)
def get_binding_finder(file: ArrayFile) -> BindingFinder:
    return BindingFinder(file)


class BindingFinder:
    """Indexes a file's arrays by module and element count, to find a layer's bindings."""

    def __init__(self, file: ArrayFile) -> None:
        self.file = file
        self.entries = file.entries
        self.companions = CompanionIndex(file.entries)
        self.arrays_by_module: dict[str, list[str]] = defaultdict(list)  # Each module's own arrays.
        self._prefixes_by_size: dict[tuple[str | None, int], list[str]] = defaultdict(list)
        for key, entry in file.entries.items():
            module, name = split_key(key)
            self.arrays_by_module[module].append(name)
            self._prefixes_by_size[name, math.prod(entry.shape)].append(module)
            if name == "weight" or not (_WEIGHT_NAME.fullmatch(name) or name.isdecimal()):
                self._prefixes_by_size[None, math.prod(entry.shape)].append(key)
        # The modules one or two levels below each prefix.
        self.submodules: dict[str, list[str]] = defaultdict(list)
        self._submodules_by_name: dict[tuple[str, str], list[str]] = defaultdict(list)
        for module in self.arrays_by_module:
            for ancestor in _list_ancestors(module):
                self.submodules[ancestor].append(module)
                self._submodules_by_name[ancestor, split_key(module[:-1])[1]].append(module)

    @cached_property
    def orientations(self) -> set[str]:
        """The forms of the file's matrices, inferred from the bias of each non-square one."""
        orientations = set()
        for module in self.arrays_by_module:
            matrix, bias = (self.entries.get(module + name) for name in ("weight", "bias"))
            if matrix and bias and len(set(matrix.shape)) == len(matrix.shape) == 2:
                forms: dict[StaticShape, str] = {
                    matrix.shape[:1]: "",
                    matrix.shape[1:]: UNTRANSPOSED,
                }
                orientations.add(forms.get(bias.shape, ""))
        return orientations or {""}

    def list_mappings(self, layer: ResolvedNode, layout: str | None = None) -> list[WeightMapping]:
        """Return the weight mappings of `layer`, in `layout` or any, that this file can use."""
        layouts = [layout] if layout else LAYOUTS
        return [
            mapping
            for name in layouts
            for mapping in iter_weight_mappings(layer, name)
            if self.is_orientation_allowed(mapping)
        ]

    def is_orientation_allowed(self, mapping: WeightMapping) -> bool:
        """Return whether `mapping` agrees with the orientation of the file's matrices.

        A square matrix fits both orientations, so the file's other matrices decide.
        """
        if mapping.form == UNTRANSPOSED:
            return UNTRANSPOSED in self.orientations
        return "" in self.orientations or not _is_square_linear(mapping)

    def get_rule_form(self, mapping: WeightMapping) -> str | None:
        """Return the `form` that a rule needs to select `mapping`, or None if it is inferred."""
        is_ambiguous = _is_square_linear(mapping) and UNTRANSPOSED in self.orientations
        return mapping.form if mapping.form or is_ambiguous else None

    def list_shapes(self, prefix: str) -> list[StaticShape]:
        modules = [prefix, *self.submodules.get(prefix, ())[:8]]
        keys = [
            prefix,
            *(m + name for m in modules for name in self.arrays_by_module.get(m, ())[:20]),
        ]
        return [self.entries[key].shape for key in keys if key in self.entries]

    def bind_keys(
        self,
        mapping: WeightMapping,
        prefix: str,
        tied_weights: frozenset[str] = frozenset(),
        modules: Mapping[str, str] | None = None,
    ) -> ArrayBinding:
        """Bind the slots of `mapping` to the keys under `prefix` by name, ignoring shapes."""
        if prefix in self.entries and len(mapping.arrays) == 1:
            return ArrayBinding(mapping, prefix, dict.fromkeys(mapping.arrays, prefix))
        modules = self._find_module_aliases(mapping, prefix) if modules is None else modules
        keys = {}
        for name in mapping.arrays:
            module, dot, array_name = name.rpartition(".")
            keys[name] = f"{prefix}{modules.get(module, module)}{dot}{array_name}"
        if mapping.layout == "keras" and f"{prefix}0" in self.entries:
            # Keras lists a tied weight last, or not at all.
            stores_tied_weights = self.file.has_shape(
                f"{prefix}0", next(iter(mapping.arrays.values())).shape
            )
            names = [name for name in keys if stores_tied_weights or name not in tied_weights]
            keys = {name: f"{prefix}{position}" for position, name in enumerate(names)}
        return ArrayBinding(
            mapping, prefix, {n: key for n, key in keys.items() if key in self.entries}, modules
        )

    def bind_expressions(
        self, mapping: WeightMapping, prefix: str, expressions: Mapping[str, Any]
    ) -> ArrayBinding:
        """Bind the slots of `mapping` to the array `expressions` that fit the file."""
        keys = {
            name: self.file.create_derived_key(expressions.get(name)) for name in mapping.arrays
        }
        bound_keys = {name: key for name, key in keys.items() if key}
        return ArrayBinding(mapping, prefix, bound_keys, arrays=expressions)

    def _find_module_aliases(self, mapping: WeightMapping, prefix: str) -> dict[str, str]:
        """Return the file's name for each submodule of `mapping` that it stores under an alias."""
        modules = {}
        for module in dict.fromkeys(
            name.partition(".")[0] for name in mapping.arrays if "." in name
        ):
            if f"{prefix}{module}." not in self.arrays_by_module:
                names = dict.fromkeys(_MODULE_ALIASES.get(module, ()))
                options = [
                    m
                    for name in names
                    for m in self._submodules_by_name.get((prefix, name), ())[:2]
                ]
                if len(options) == 1 and options[0].endswith("."):
                    modules[module] = options[0][len(prefix) : -1]
        return modules

    def get_shape(self, key: str, slot: LayoutArray) -> StaticShape:
        """Return the shape of `key`.

        A text table that can have the shape of `slot` gets that one.
        """
        return slot.shape if self.file.has_shape(key, slot.shape) else self.file.get_shape(key)

    def has_matching_shapes(
        self, binding: ArrayBinding, tied_weights: frozenset[str] = frozenset()
    ) -> bool:
        """Return whether each slot has an array of its shape. Tied weights may be absent."""
        return bool(binding.keys) and all(
            slot.accepts_shape(self.get_shape(binding.keys[name], slot))
            if name in binding.keys
            else tied_weights.issuperset(slot.weights)
            for name, slot in binding.mapping.arrays.items()
        )

    def find_unbound_keys(self, binding: ArrayBinding) -> list[str]:
        """Return the keys in the modules of `binding` that are named like weights and are
        unbound.
        """
        if binding.arrays:
            unbound = (x for name, x in binding.arrays.items() if name not in binding.keys)
            return [key for key in map(self.file.create_derived_key, unbound) if key]
        used = set(binding.keys.values())
        levels = {get_rnn_level(key) for key in used}
        is_positional = binding.mapping.layout == "keras" and f"{binding.prefix}0" in used
        extra_positions = {str(len(binding.mapping.arrays))}
        if binding.prefix in used and split_key(binding.prefix)[1] != "weight":
            return []
        return [
            module + name
            for module in sorted({split_key(key)[0] for key in used})
            for name in self.arrays_by_module[module][:100]
            if module + name not in used
            and (name in extra_positions if is_positional else _WEIGHT_NAME.fullmatch(name))
            and get_rnn_level(name) in levels
            and not self.companions.is_ignored(module + name)
        ]

    def list_unsupported(self, binding: ArrayBinding) -> list[str]:
        """Return a description of each array of `binding` that cannot be used as a weight."""
        if binding.arrays:
            return []
        slots, describe = binding.mapping.arrays, self.companions.describe_unsupported
        return [text for name, key in binding.keys.items() if (text := describe(key, slots[name]))]

    def find_companions(self, binding: ArrayBinding) -> list[str]:
        """Return the arrays of the layer, or of layers nested in it, that `binding` omits."""
        if binding.arrays:
            return []
        return self.companions.find_for_prefix(binding.prefix, set(binding.keys.values()))

    def find_under_prefix(
        self, mappings: list[WeightMapping], prefix: str, tied_weights: frozenset[str] = frozenset()
    ) -> list[ArrayBinding]:
        """Return the distinct bindings under `prefix` that fit and leave no weight unbound."""
        return _deduplicate_bindings(
            self._bind_exactly(mapping, prefix, tied_weights) for mapping in mappings
        )

    def find_all_bindings(
        self, mappings: list[WeightMapping], tied_weights: frozenset[str] = frozenset()
    ) -> list[ArrayBinding]:
        """Return the distinct bindings that fit, under any prefix."""
        return _deduplicate_bindings(
            self._bind_exactly(mapping, prefix, tied_weights)
            for mapping in mappings
            for prefix in dict.fromkeys(self._iter_candidate_prefixes(mapping, tied_weights))
        )

    def find_best_binding(
        self, mappings: list[WeightMapping], prefix: str, tied_weights: frozenset[str] = frozenset()
    ) -> ArrayBinding:
        """Return the binding under `prefix` that fits, or else the one with the most keys."""
        bindings = [self.bind_keys(mapping, prefix, tied_weights) for mapping in mappings]
        first_level = [b for b in bindings if not get_rnn_level(f"_{b.mapping.form}")]
        # An upper layer of a stack is read only on request, or if the first is absent.
        bindings = first_level if any(binding.keys for binding in first_level) else bindings
        return max(
            bindings,
            key=lambda binding: (
                self.has_matching_shapes(binding, tied_weights),
                len(binding.keys),
            ),
        )

    def _bind_exactly(
        self, mapping: WeightMapping, prefix: str, tied_weights: frozenset[str]
    ) -> ArrayBinding | None:
        binding = self.bind_keys(mapping, prefix, tied_weights)
        return (
            binding
            if self.has_matching_shapes(binding, tied_weights)
            and not self.find_unbound_keys(binding)
            else None
        )

    def _iter_candidate_prefixes(
        self, mapping: WeightMapping, tied_weights: frozenset[str]
    ) -> Iterator[str]:
        """Yield the prefixes that have an array with the element count of the first untied slot."""
        slot = next(
            slot for slot in mapping.arrays.values() if not tied_weights.issuperset(slot.weights)
        )
        count, (inner, name) = math.prod(slot.shape), split_key(slot.name)
        for module in self._prefixes_by_size.get((name, count), ()):
            yield from _list_ancestors(module) if inner else [module]
        if mapping.layout == "keras":
            yield from self._prefixes_by_size.get(("0", count), ())
            yield from self._prefixes_by_size.get(("1", count), ()) if tied_weights else ()
        if slot.is_table:
            yield from self._prefixes_by_size.get((None, count), ())


def _is_square_linear(mapping: WeightMapping) -> bool:
    """Return whether `mapping` reads a PyTorch `weight` whose shape fits both orientations."""
    matrices = [slot for slot in mapping.arrays.values() if len(slot.shape) == 2]
    has_square_matrix = any(slot.shape[0] == slot.shape[1] and slot.conversion for slot in matrices)
    return mapping.layout == "pytorch" and "weight" in mapping.arrays and has_square_matrix


def _list_ancestors(module: str) -> list[str]:
    """Return the prefixes one and two levels above `module`."""
    parent = split_key(module[:-1])[0]
    return [parent, split_key(parent[:-1])[0]] if parent else [""] * bool(module)


def _deduplicate_bindings(bindings: Iterator[ArrayBinding | None]) -> list[ArrayBinding]:
    by_signature: dict[object, ArrayBinding] = {}
    for binding in bindings:
        if binding:
            by_signature.setdefault(binding.signature, binding)
    return list(by_signature.values())
