"""Search for blocks by name: Keras's prefixes, and the module paths that importers supply."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace

from haibal_gui.editing.folding.blocks import Block, GraphIndex
from haibal_gui.editing.folding.segments import iter_decompositions
from haibal_gui.editing.folding.structure_search import MIN_BLOCK_SIZE

# The module path of each node: `("encoder", "layer.0")` or `"/encoder/layer.0/"`.
ScopePaths = Mapping[str, str | Sequence[str]]

_MIN_SIBLING_SIZE = 4  # Smaller numbered scopes are parts of a block: a convolution and its norm.
_MAX_SCOPE_DEPTH = 32
_RANKED_TYPE = re.compile(r"(conv|lstm|dropout|ing)[123]d$")  # The digit of `conv2d` is no index.


@dataclass
class _Scope:
    """A node of the scope tree. `node_names` includes those of `children`."""

    node_names: list[str] = field(default_factory=list)
    children: dict[str, "_Scope"] = field(default_factory=dict)

    def contains_blocks(self) -> bool:
        """Whether this scope or a descendant has numbered children, as a stage or encoder does."""
        stems = Counter(
            strip_numbers(label)
            for label, child in self.children.items()
            if len(child.node_names) >= _MIN_SIBLING_SIZE
        )
        return max(stems.values(), default=0) > 1 or any(
            child.contains_blocks() for child in self.children.values()
        )

    def iter_blocks(self) -> Iterator[tuple[str, list[str]]]:
        """Yield the label and nodes of each outermost descendant that contains no blocks."""
        for label, child in self.children.items():
            if child.contains_blocks():
                yield from child.iter_blocks()
            else:
                yield label, child.node_names


def split_words(name: str) -> list[str]:
    return re.findall(r"[^\W_]+", name)


def strip_numbers(label: str) -> str:
    """Return `label` without indexes: `conv2_block1` gives `conv_block`, `block3a` `block`."""
    return "_".join(split_words(re.sub(r"\d+[a-z]?(?![^\W_])", "", label)))


def find_named_blocks(index: GraphIndex, scope_paths: ScopePaths) -> list[Block]:
    """Return disjoint candidate blocks. Nodes that are not in `scope_paths` go by their names."""
    labels = {
        name: _list_path_labels(scope_paths[name])
        if name in scope_paths
        else _list_name_labels(name)
        for name in index.movable_names
    }
    known_labels = {label for path in labels.values() for label in path}
    root = _Scope()
    for name, path in labels.items():
        scope = root
        # `conv_dw_1` belongs with `conv_dw_1_bn`.
        is_label = name in known_labels and name not in path
        for label in [*path, *[name] * is_label][:_MAX_SCOPE_DEPTH]:
            scope = scope.children.setdefault(label, _Scope())
            scope.node_names.append(name)
    owners = {name: label for label, names in root.iter_blocks() for name in names}
    if owners:
        _align_with_segments(index, owners)
    return _create_blocks(index, owners)


def find_stage_blocks(index: GraphIndex) -> list[Block]:
    """Group subnet instances into stages: `block2a` and `block2b` into `block2`."""
    pattern = re.compile(r"(.*?\d+)(?:[a-z]|_.*\d.*)(?:_to_\w+)?")
    owners = {
        name: match[1]
        for name in index.movable_names
        if index.is_instance(name) and (match := pattern.fullmatch(name))
    }
    return _create_blocks(index, owners, min_size=2)


def _list_path_labels(path: str | Sequence[str]) -> list[str]:
    """Return the label of each prefix of `path`."""
    labels, words = [], list[str]()
    for segment in path.split("/") if isinstance(path, str) else path:
        if segment_words := split_words(segment):
            # PyTorch repeats the name of a Sequential in its children: `layer1/layer1.0`.
            is_repeated = len(segment_words) > 1 and words[-1:] == segment_words[:1]
            words += segment_words[is_repeated:]
            labels.append("_".join(words))
    return labels


def _list_name_labels(name: str) -> list[str]:
    """Return the module path in `name`, or else its proper prefixes that end in a number."""
    if "/" in name:
        return _list_path_labels(name.rpartition("/")[0])
    words = split_words(name)
    return [
        "_".join(words[:count])
        for count in range(1, len(words))
        if re.search(r"\d[a-z]?$", words[count - 1]) and not _RANKED_TYPE.search(words[count - 1])
    ]


def _align_with_segments(index: GraphIndex, owners: dict[str, str]) -> None:
    """Remove side inputs from the blocks in `owners`, and add the unnamed nodes they enclose."""
    for segments, side_names in iter_decompositions(index, index.movable_names):
        # An exporter computes a mask once, in the scope of the first block that uses it.
        shared_names: set[str] = set()
        for name in reversed(side_names):
            consumers = index.consumers[name]
            labels = {owners[other] for other in consumers if other in owners}
            is_shared = len(labels) > 1 and owners.get(name) in labels
            if is_shared or (consumers and shared_names.issuperset(consumers)):
                shared_names.add(name)
                owners.pop(name, None)
        for segment in segments:
            labels = {owners[name] for name in segment if name in owners}
            if len(labels) == 1:
                owners.update(dict.fromkeys(segment, labels.pop()))


def _create_blocks(
    index: GraphIndex, owners: Mapping[str, str], min_size: int = MIN_BLOCK_SIZE
) -> list[Block]:
    members: dict[str, list[str]] = defaultdict(list)
    for name, label in owners.items():
        members[label].append(name)
    return [
        replace(block, label=label)
        for label, names in members.items()
        if len(names) >= min_size and (block := index.get_block(names))
    ]
