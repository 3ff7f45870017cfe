"""Compare layer paths with array keys, and generate the key prefixes of weight exports."""

import re
from collections.abc import Iterable, Iterator
from itertools import combinations, groupby
from pathlib import Path

from haibal_gui.core.node_paths import NodePath
from haibal_gui.model.matching_rules import REPEAT_PLACEHOLDERS
from haibal_gui.serialization.arrays import get_table_paths

_MAX_STEM_BYTES = 80  # Leaves room in a file's name for the longest name of a weight.
_MAX_NUMBERS_PER_PREFIX = 6
_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[^\W\d_A-Z]+")
_ABBREVIATIONS = {
    "ln": "norm",
    "bn": "norm",
    "layernorm": "norm",
    "batchnorm": "norm",
    "normalization": "norm",
    "attn": "attention",
    "att": "attention",
    "mha": "attention",
    "emb": "embedding",
    "embed": "embedding",
    "embeddings": "embedding",
    "pos": "position",
    "cls": "class",
    "convolution": "conv",
}
_STOP_WORDS = {"layer", "layers", "model", "module", "weight"}
_LAYER_TYPE_WORDS = {"dense", "linear", "fc", "proj", "conv", "d", "norm", "batch"}


def generate_export_prefixes(
    paths: Iterable[NodePath], *, tables: bool = False
) -> dict[NodePath, str]:
    """Return a unique key prefix for each of `paths`. With `tables`, each is a valid file name."""
    prefixes, used_names = {}, set[str]()
    normalize_case = str.casefold if tables else str
    for path in paths:
        stem = ".".join(map(str, path))
        if tables:
            stem = stem.encode(errors="replace")[:_MAX_STEM_BYTES].decode(errors="ignore")
            stem = get_table_paths(Path(), [stem])[stem].stem
        name, number = stem, 1
        while normalize_case(name) in used_names:
            number = max(number + 1, len(used_names) * (number > 8))
            name = f"{stem}_{number}"
        used_names.add(normalize_case(name))
        prefixes[path] = f"{name}."
    return prefixes


def normalize_name(text: str) -> tuple[str, ...]:
    """Return the alphanumeric runs of `text`, which survive its conversion to an identifier."""
    return tuple(re.findall(r"[^\W_]+", text.casefold()))


def extract_words(text: str) -> frozenset[str]:
    """Return the words of `text`, with abbreviations expanded and stop words removed."""
    tokens = (word.casefold() for word in _WORD.findall(re.sub(r"\{\w\}", ".", text)))
    return frozenset(_ABBREVIATIONS.get(word, word) for word in tokens) - _STOP_WORDS


def contains_name(key: str, layer_path: str) -> bool:
    """Return whether adjacent segments of `key` have exactly the words of the layer's name.

    A name that only states the layer's type, such as `dense`, must agree with the whole key.
    """
    name_words = extract_words(layer_path.rpartition("/")[2])
    if name_words <= _LAYER_TYPE_WORDS:
        return extract_words(key) == extract_words(layer_path)
    runs = groupby(map(extract_words, re.split(r"[./]", key)), name_words.issuperset)
    return any(is_subset and name_words == frozenset().union(*run) for is_subset, run in runs)


def extract_numbers(text: str) -> tuple[str, ...]:
    return tuple(re.findall(r"[0-9]+", text))


def iter_key_patterns(prefix: str, count: int) -> Iterator[tuple[str, tuple[int, ...]]]:
    """Yield each way to replace `count` numbers of `prefix` by counters, and those numbers."""
    number_matches = list(re.finditer(r"(?<![0-9])(0|[1-9][0-9]{0,8})(?![0-9])", prefix))[
        :_MAX_NUMBERS_PER_PREFIX
    ]
    for selected in (
        combinations(number_matches, count) if count <= len(REPEAT_PLACEHOLDERS) else ()
    ):
        pattern = prefix
        for counter, number in reversed(list(zip(REPEAT_PLACEHOLDERS, selected, strict=False))):
            pattern = pattern[: number.start()] + counter + pattern[number.end() :]
        yield pattern, tuple(int(number[0]) for number in selected)
