"""Parsing and formatting of parameter values (`3, 3`, `d_model // 2`) and message phrases."""

import ast
import json
import math
from collections.abc import Iterable
from difflib import get_close_matches
from functools import lru_cache
from itertools import islice
from typing import Any

from haibal_gui.core.sizes.algebra import SizeError
from haibal_gui.core.sizes.parsing import parse_expression

_MAX_CANDIDATE_COUNT = 10
_KEYWORD_VALUES = {"none": None, "null": None, "true": True, "false": False}


def from_text(text: str) -> Any:
    """Parse `text` as a JSON value. Unparsable text is returned for the parameter to validate."""
    text = text.strip()
    try:
        if text.startswith("{"):
            return json.loads(text, parse_constant=str)
        return _convert_tree(parse_expression(text), text)
    except (SizeError, ValueError, RecursionError):
        return text


def _convert_tree(tree: ast.expr, text: str) -> Any:
    source_text = ast.get_source_segment(text, tree) or ""
    match tree:
        case ast.Tuple(elts=items) | ast.List(elts=items):
            return [_convert_tree(item, text) for item in items]
        case ast.Constant(value=str(value)):
            return value
        case ast.Constant(value=int() | float()) | ast.UnaryOp(operand=ast.Constant()):
            number = ast.literal_eval(tree)
            if isinstance(number, int) or (isinstance(number, float) and math.isfinite(number)):
                return number
    return _KEYWORD_VALUES.get(source_text.lower(), source_text)


def to_text(value: Any, nested: bool = False) -> str:
    if isinstance(value, list | tuple):
        items = ", ".join(to_text(item, nested=True) for item in value)
        return f"[{items}]" if nested or len(value) < 2 else items
    if value is None or isinstance(value, bool):
        return str(value).lower()
    return json.dumps(value, ensure_ascii=False) if isinstance(value, dict) else str(value)


def format_list(
    items: Iterable[object],
    conjunction: str = "and",
    maximum: int = 8,
    total_count: int | None = None,
) -> str:
    """Format `items` as `a, b and c`, truncating a long list.

    With `total_count`, it is read lazily.
    """
    words = [str(item) for item in islice(items, None if total_count is None else maximum)]
    if (count := total_count or len(words)) > maximum:
        words[maximum - 1 :] = [f"{count - maximum + 1:,} more"]
    return (
        f"{', '.join(words[:-1])} {conjunction} {words[-1]}" if len(words) > 1 else "".join(words)
    )


def format_count(count: int, noun: str, plural: str = "") -> str:
    """Return `count` with the singular or plural noun, such as "3 nodes"."""
    return f"{count:,} {noun if count == 1 else plural or noun + 's'}"


def find_closest_match(word: str, choices: Iterable[str]) -> str | None:
    """Return the choice that is most similar to `word`, ignoring case, or None."""
    by_lowercase = {choice.lower(): choice for choice in choices}
    word = word.lower()[:100]
    bigrams = _get_bigrams(word)
    # difflib is slow, so it compares only the choices that differ in the fewest bigrams.
    candidates = sorted(by_lowercase, key=lambda choice: len(bigrams ^ _get_bigrams(choice[:100])))[
        :_MAX_CANDIDATE_COUNT
    ]
    matches = get_close_matches(word, candidates, n=1)
    return by_lowercase[matches[0]] if matches else None


@lru_cache(maxsize=4096)
def _get_bigrams(word: str) -> frozenset[str]:
    return frozenset(map(str.__add__, f" {word}", f"{word} "))


def format_suggestion(word: str, choices: Iterable[str]) -> str:
    """Return a "Did you mean" sentence to append to a message, or "" if nothing is similar."""
    closest = find_closest_match(word, choices)
    return f' Did you mean "{closest}"?' if closest else ""
