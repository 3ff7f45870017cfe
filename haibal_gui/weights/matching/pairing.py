"""Pair layers with arrays of their shape, where the names are unambiguous.

A layer and a candidate are paired only if each is the other's unique best choice by shared words.
Without competitors, no shared word is needed.

Shared words alone can mislead: `attention_norm` is not `post_attention_layernorm`. So unless the
key contains the layer's name, the two must also agree in every word that distinguishes them from
their competitors, and the competitors must be accounted for too.
"""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Generic, NamedTuple, TypeVar

from haibal_gui.core.node_paths import NodePath
from haibal_gui.weights.matching.candidates import ArrayBinding
from haibal_gui.weights.matching.key_names import contains_name, extract_numbers, extract_words

_MAX_ROUNDS = 12

T = TypeVar("T")


@dataclass(eq=False)
class NamedGroup(Generic[T]):
    """A layer or a binding, or one for each repeat, with the tokens of its name."""

    text: str
    members: Sequence[T]
    tokens: frozenset[Hashable] = frozenset()


@dataclass(eq=False)
class CandidatePool:
    """Layers with equal weight shapes, and the bindings that fit them."""

    layers: list[NamedGroup[NodePath]] = field(default_factory=list)
    candidates: list[NamedGroup[ArrayBinding]] = field(default_factory=list)


class TokenIndex(Generic[T]):
    """An inverted index from name tokens to items."""

    def __init__(self, items: list[NamedGroup[T]]) -> None:
        self._items = items
        self.items_by_token: dict[Hashable, list[NamedGroup[T]]] = defaultdict(list)
        self._query_cache: dict[frozenset[Hashable], list[NamedGroup[T]]] = {}
        for item in items:
            for token in item.tokens:
                self.items_by_token[token].append(item)

    def filter_known_tokens(self, tokens: Iterable[Hashable]) -> frozenset[Hashable]:
        """Return those of `tokens` that at least one item has."""
        return frozenset(token for token in tokens if token in self.items_by_token)

    def find_items(self, tokens: frozenset[Hashable]) -> list[NamedGroup[T]]:
        """Return the items that have all of `tokens`."""
        if tokens not in self._query_cache:
            smallest_bucket = min(
                (self.items_by_token.get(token, []) for token in tokens),
                key=len,
                default=self._items,
            )
            self._query_cache[tokens] = [item for item in smallest_bucket if tokens <= item.tokens]
        return self._query_cache[tokens]


def list_keys(candidate: NamedGroup[ArrayBinding]) -> list[str]:
    return [key for binding in candidate.members for key in binding.keys.values()]


def pair_layers(pools: list[CandidatePool], used: set[str]) -> dict[NodePath, ArrayBinding]:
    """Remove each unambiguous pair from its pool, add its keys to `used`, and return the pairs."""
    paired: dict[NodePath, ArrayBinding] = {}
    for pool in pools:
        _assign_tokens(pool)
    for _ in range(_MAX_ROUNDS):
        for pool in pools:
            pool.candidates = [
                candidate for candidate in pool.candidates if used.isdisjoint(list_keys(candidate))
            ]
        pairs = list(_select_pairs([pool for pool in pools if pool.layers]))
        for layer, candidate in pairs:
            paired |= zip(layer.members, candidate.members, strict=True)
            used.update(list_keys(candidate))
        if not pairs:
            break
        for pool in pools:
            pool.layers = [layer for layer in pool.layers if layer.members[0] not in paired]
    return paired


def _assign_tokens(pool: CandidatePool) -> None:
    """Set the tokens of each item of `pool`.

    Numbers count only if both sides number alike: `dense_1` is a second layer, and `fc1` a first.
    """
    candidate_numbers = {extract_numbers(candidate.text) for candidate in pool.candidates}
    same_numbering = all(extract_numbers(layer.text) in candidate_numbers for layer in pool.layers)
    items: list[NamedGroup[Any]] = [*pool.layers, *pool.candidates]
    for item in items:
        number_tokens = (
            [extract_numbers(item.text)] if same_numbering and extract_numbers(item.text) else []
        )
        item.tokens = frozenset([*extract_words(item.text), *number_tokens])


class _Proposal(NamedTuple):
    """A layer and a candidate that are each other's unique best choice by shared words."""

    layer: NamedGroup[NodePath]
    candidate: NamedGroup[ArrayBinding]
    pool: CandidatePool
    competing_pools: set[
        CandidatePool
    ]  # The pools with a candidate that uses one of the same keys.


def _select_pairs(
    pools: list[CandidatePool],
) -> Iterator[tuple[NamedGroup[NodePath], NamedGroup[ArrayBinding]]]:
    """Yield the proposals that the layer's name, or all of the distinguishing words, confirm."""
    proposals = list(_propose_pairs(pools))
    layer_words = {pool: _find_distinguishing_words(pool.layers) for pool in pools}
    candidate_words = {pool: _find_distinguishing_words(pool.candidates) for pool in pools}
    named = {p.layer for p in proposals if contains_name(p.candidate.text, p.layer.text)}
    agreeing = named | {
        layer
        for layer, candidate, pool, _ in proposals
        if (layer.tokens ^ candidate.tokens).isdisjoint(layer_words[pool] | candidate_words[pool])
    }
    # In any other pool, a guess would leave a layer to be paired by elimination with a
    # candidate whose name contradicts it.
    explained_pools = {
        pool
        for pool in pools
        if agreeing.issuperset(pool.layers)
        or candidate_words[pool] <= {token for layer in pool.layers for token in layer.tokens}
    }
    for layer, candidate, _, competing_pools in proposals:
        if layer in named or (layer in agreeing and competing_pools <= explained_pools):
            yield layer, candidate


def _find_distinguishing_words(items: Sequence[NamedGroup[Any]]) -> set[str]:
    """Return the words that some of `items` have and others lack."""
    counts = Counter(token for item in items for token in item.tokens)
    return {
        token for token, count in counts.items() if isinstance(token, str) and count < len(items)
    }


def _propose_pairs(pools: list[CandidatePool]) -> Iterator[_Proposal]:
    layers = {pool: TokenIndex(pool.layers) for pool in pools}
    pools_by_key: dict[str, set[CandidatePool]] = defaultdict(set)
    for pool in pools:
        for candidate in pool.candidates:
            for key in list_keys(candidate):
                pools_by_key[key].add(pool)
    for pool in pools:
        candidates = TokenIndex(pool.candidates)
        for layer in pool.layers:
            best = candidates.find_items(candidates.filter_known_tokens(layer.tokens))
            if len(best) != 1:
                continue
            competing_pools = {other for key in list_keys(best[0]) for other in pools_by_key[key]}
            competitors = [layers[other] for other in competing_pools]
            tokens = frozenset(
                token
                for competitor in competitors
                for token in competitor.filter_known_tokens(best[0].tokens)
            )
            if (
                tokens <= layer.tokens
                and sum(len(competitor.find_items(tokens)) for competitor in competitors) == 1
            ):
                yield _Proposal(layer, best[0], pool, competing_pools)
