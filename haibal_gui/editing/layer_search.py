"""Fuzzy layer search, and parsing of Quick Drop queries such as `conv2d 64 3 relu`."""

import re
from collections.abc import Container, Iterable, Sequence
from difflib import SequenceMatcher
from typing import Any, NamedTuple

from haibal_gui.core.errors import EditError
from haibal_gui.core.layer.base import Layer
from haibal_gui.core.layer.params import (
    BoolParam,
    IntTupleParam,
    Param,
    SizeTupleParam,
    StringParam,
)
from haibal_gui.core.text_format import find_closest_match, format_list, from_text
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.layers.spatial import find_variant, get_input_rank
from haibal_gui.model.diagram import Diagram
from haibal_gui.model.layer_classes import REPEAT

_MAX_NAME_WORDS = 4  # In words.
_MAX_SUBSTRING_SCORE = 3  # Scores up to this mean that the letters appear together.


class PaletteEntry(NamedTuple):
    """A layer or subnet that can be added to the canvas."""

    layer_class: type[Layer]
    library: Diagram | None = None  # Defines the subnet, if the diagram does not.


class SearchMatch(NamedTuple):
    """A matching entry, with the arguments parsed from the rest of the query."""

    entry: PaletteEntry
    params: dict[str, Any] = {}  # noqa: RUF012 - never changed.
    wires: tuple[tuple[str | None, str], ...] = ()  # (port or None for the next, source node)
    name: str | None = None
    unparsed_words: tuple[str, ...] = ()


def _normalize_name(text: str) -> str:
    """Lowercase `text` and keep its letters and digits, unless it has none, as the alias `@`."""
    return re.sub(r"[\W_]+", "", text).lower() or text


def score_match(query: str, layer_class: type[Layer]) -> float | None:
    """Return the match score of `query` for `layer_class`: lower is better, None is no match."""
    query, title = _normalize_name(query), _normalize_name(layer_class.title)
    aliases = [_normalize_name(alias) for alias in layer_class.aliases]
    initials = "".join(re.findall(r"[A-Z]|\dD", layer_class.type_name)).lower()
    letters = iter(title)
    criteria = (
        query == title,
        query in aliases or (len(query) > 1 and query == initials),
        title.startswith(query),
        query in title or any(query in alias for alias in aliases),
        len(query) > 1 and initials.startswith(query),
        query[:1] == title[:1] and all(letter in letters for letter in query),
        len(query) > 3 and query in _normalize_name(layer_class.category),
    )
    if True in criteria:
        return criteria.index(True)
    matcher = SequenceMatcher(None, query, title)
    similar = len(query) > 3 and matcher.real_quick_ratio() > 0.75 and matcher.ratio() > 0.75
    return len(criteria) + 1 - matcher.ratio() if similar else None


def _rank_entries(query: str, entries: Iterable[PaletteEntry]) -> list[tuple[float, PaletteEntry]]:
    scored = [
        (match_score, entry)
        for entry in entries
        if (match_score := score_match(query, entry.layer_class)) is not None
    ]

    def get_sort_key(item: tuple[float, PaletteEntry]) -> tuple[float, int, int, bool]:
        name, priority = item[1].layer_class.type_name, item[1].layer_class.search_priority
        return item[0], -priority, len(name) if query else 0, "2D" not in name and bool(query)

    return sorted(scored, key=get_sort_key)


def _prefer_fitting_variants(
    ranked: list[tuple[float, PaletteEntry]], input_rank: int
) -> list[tuple[float, PaletteEntry]]:
    """Replace each 1D, 2D or 3D layer by its variant for `input_rank`, and list it further down."""
    preferred: dict[type[Layer], tuple[float, PaletteEntry]] = {}
    demoted = []
    for match_score, entry in ranked:
        layer_class, required_rank = entry.layer_class, get_input_rank(entry.layer_class)
        variant = (
            find_variant(layer_class, layer_class.rank + input_rank - (required_rank or input_rank))
            or layer_class
        )
        preferred.setdefault(variant, (match_score, entry._replace(layer_class=variant)))
        if variant is not layer_class:
            demoted.append((match_score, entry))
    return sorted([*preferred.values(), *demoted], key=lambda item: item[0])


def search_layers(
    line: str,
    entries: Sequence[PaletteEntry],
    nodes: Container[str] = (),
    input_rank: int | None = None,
) -> list[SearchMatch]:
    """Return the matches for the query `line`, best first. Words that name `nodes` become wires.

    Unless `line` specifies 1D, 2D or 3D, the variant for a tensor of `input_rank` comes first.
    """
    words = re.sub(r"\s*([,=*+%]|//|-(?=\s))\s*", r"\1", line[:500]).split()
    name_word_count, ranked = min(len(words), 1), _rank_entries("".join(words[:1]), entries)
    for word_count in range(2, min(len(words), _MAX_NAME_WORDS) + 1):
        if not re.fullmatch(r"[^\W\d][\w-]*|\dd", words[word_count - 1], re.IGNORECASE):
            break
        matches = _rank_entries("".join(words[:word_count]), entries)
        # `dense relu` is a Dense with an argument, but `transformer enc` is one name.
        if matches and matches[0][0] <= (_MAX_SUBSTRING_SCORE if not ranked or ranked[0][0] else 2):
            name_word_count, ranked = word_count, matches
    if input_rank and not re.search(r"\d", "".join(words[:name_word_count])):
        ranked = _prefer_fitting_variants(ranked, input_rank)
    text = "".join(line[:500].split(maxsplit=name_word_count)[name_word_count:]).strip()
    query = "".join(words[:name_word_count])
    parsed = (_parse_arguments(entry, words[name_word_count:], text, nodes) for _, entry in ranked)
    return [
        match._replace(params=get_alias_params(match.entry.layer_class, query) | match.params)
        for match in parsed
    ]


def get_alias_params(layer_class: type[Layer], name: str) -> dict[str, Any]:
    """Return the parameters that `name` implies if it is an alias, as `GELU` is of Activation."""
    for alias in layer_class.aliases:
        if _normalize_name(alias) == _normalize_name(name):
            params = {
                param.name: choice
                for param in layer_class.params.values()
                for choice in param.choices
                if param.is_main and choice and choice.lower() == alias.lower()
            }
            return layer_class.alias_params.get(alias, params)
    return {}


def resolve_alias(name: str) -> tuple[str, dict[str, Any]]:
    """Return the type and the parameters for the alias `name`, or else `name` and none.

    Lower-case aliases, such as `residual`, are search terms, and count only if they are a choice.
    """
    matches = {
        type_name: params
        for type_name, layer_class in LAYER_REGISTRY.items()
        if name in layer_class.aliases
        and ((params := get_alias_params(layer_class, name)) or name[0].isupper())
    }
    if len(matches) > 1:
        raise EditError(f'"{name}" is ambiguous. Use {format_list(matches, "or")}.')
    return next(iter(matches.items()), (name, {}))


def get_positional_params(layer_class: type[Layer]) -> list[Param[Any]]:
    """Return the parameters that positional arguments fill, in order."""
    params = (param for param in layer_class.params.values() if param.name != REPEAT)
    return [param for param in params if param.is_main or layer_class.category == "Subnets"]


def _parse_arguments(
    entry: PaletteEntry, words: list[str], text: str, nodes: Container[str]
) -> SearchMatch:
    layer_class = entry.layer_class
    declared = [p for p in layer_class.params.values() if not p.is_advanced]
    positional_params = get_positional_params(layer_class)
    if (
        positional_params
        and isinstance(positional_params[0], StringParam)
        and layer_class.category == "Annotation"
        and words
    ):
        return SearchMatch(entry, {positional_params[0].name: text})
    params: dict[str, Any] = {}
    wires: list[tuple[str | None, str]] = []
    name, unparsed, values = None, list[str](), list[str]()
    for word in words:
        key, equals, value = word.partition("=")
        if equals and key in layer_class.ports and value in nodes:
            wires.append((key, value))
        elif equals and key == "name" and key not in layer_class.params:
            name = value or None
        elif equals and (param := _find_param(key, layer_class)):
            params[param.name] = param.from_text(value)
        elif REPEAT in layer_class.params and re.fullmatch(r"[x×]\d{1,9}", word):
            params[REPEAT] = int(word[1:])
        elif param := next(
            (p for p in declared if word.lower() in p.choices and p.name not in params), None
        ):
            params[param.name] = word.lower()
        elif word in layer_class.params and isinstance(layer_class.params[word], BoolParam):
            params[word] = True
        elif word in nodes and layer_class.type_name == "DefineWeights":
            params["name"] = word
        elif word in nodes and layer_class.ports:
            wires.append((None, word))
        else:
            (unparsed if equals else values).append(word)
    if layer_class.type_name == "Input" and values:
        # As in the inspector, the typed sizes exclude the batch axis.
        parsed_shape = from_text(",".join(values))
        sizes = parsed_shape if isinstance(parsed_shape, list) else [parsed_shape]
        params["shape"], values = ["batch", *sizes[sizes[:1] == ["batch"] :]], []
    unset_params = [
        p
        for p in positional_params
        if p.name not in params and not p.choices and not isinstance(p, BoolParam)
    ]
    last_index = len(unset_params) - 1
    if unset_params and isinstance(unset_params[-1], SizeTupleParam | IntTupleParam):
        # Further numbers extend the last parameter's list, as in `reshape 7 7 64`.
        while values[last_index + 1 :] and re.fullmatch(r"-?\d+", values[last_index + 1]):
            values[last_index] += "," + values.pop(last_index + 1)
    params |= {p.name: p.from_text(value) for p, value in zip(unset_params, values, strict=False)}
    return SearchMatch(entry, params, tuple(wires), name, (*unparsed, *values[len(unset_params) :]))


def _find_param(key: str, layer_class: type[Layer]) -> Param[Any] | None:
    """Return the parameter that `key` names exactly, by substring or by similarity."""
    containing = (name for name in layer_class.params if key and key in name)
    name = (
        key
        if key in layer_class.params
        else next(containing, None) or find_closest_match(key, layer_class.params)
    )
    return layer_class.params[name] if name else None
