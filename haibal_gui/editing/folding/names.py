"""Names for the subnets, instances, ports and inner nodes that folding creates."""

import re
from collections import Counter
from collections.abc import Container, Iterable, Sequence
from itertools import chain, count
from string import ascii_uppercase

from haibal_gui.editing.folding.blocks import Block
from haibal_gui.editing.folding.name_search import split_words, strip_numbers
from haibal_gui.model.naming import NodeNameGenerator, to_snake_case
from haibal_gui.model.nodes import Node

_MAX_LISTED_LAYERS = 4  # A sequence up to this length is named by its layers: ConvBnRelu.
# For the layers that are better described by a parameter than by their type.
_FUNCTION_PARAMS = {"Activation": "activation", "Arithmetic": "operation", "Math": "function"}
_ABBREVIATIONS = {
    "batch_normalization": "bn",
    "layer_normalization": "norm",
    "group_normalization": "norm",
    "rms_normalization": "norm",
    "multi_head_attention": "attention",
    "concatenate": "concat",
    "zero_padding": "pad",
    "max_pooling": "max_pool",
    "average_pooling": "avg_pool",
    "global_average_pooling": "global_pool",
}


def abbreviate_type(node: Node) -> str:
    """Return a short name for the layer: `conv` for a Conv2D, `relu` for such an Activation."""
    function = node.params.get(_FUNCTION_PARAMS.get(node.type, ""))
    if isinstance(function, str) and function.isidentifier():
        return function
    name = re.sub(r"_?\dd(?=_|$)", "", to_snake_case(node.type))
    return _ABBREVIATIONS.get(name, name)


def _has_default_name(node: Node) -> bool:
    stem = re.sub(r"[\W_]|\d+$", "", node.name.lower())
    return stem in ("", node.type.lower())


def _to_camel_case(label: str) -> str:
    return "".join(word[0].upper() + word[1:] for word in split_words(label))


def _number_duplicates(names: Sequence[str], reserved: Container[str]) -> list[str]:
    """Return unique names, in which equal `names` are numbered from 1."""
    totals, seen, generate_name = Counter(names), Counter[str](), NodeNameGenerator(reserved)
    unique_names = []
    for name in names:
        seen[name] += 1
        separator = "" if name.isalpha() else "_"
        numbered_name = f"{name}{separator}{seen[name]}"
        unique_names.append(generate_name(numbered_name if totals[name] > 1 else name))
    return unique_names


def name_inner_nodes(blocks: Sequence[Block]) -> dict[str, str]:
    """Map the node names of the first block, in file order, to their names in the subnet."""
    first = blocks[0]
    positions = {name: position for position, name in enumerate(first.node_names)}
    nodes = first.index.graph.list_in_file_order(first.node_names)
    roles = []
    for node in nodes:
        candidates = {_get_role(block, block.node_names[positions[node.name]]) for block in blocks}
        if len(candidates) > 1:
            candidates = set(map(strip_numbers, candidates))
        roles.append((len(candidates) == 1 and candidates.pop()) or abbreviate_type(node))
    names = _number_duplicates(roles, ("input", "output"))
    return {node.name: name for node, name in zip(nodes, names, strict=True)}


def _get_role(block: Block, name: str) -> str:
    """Return `name` without the label of `block`, or "" if it only states the layer's type."""
    node = block.index.nodes[name]
    words = split_words(name)
    if _has_default_name(node):
        return ""
    if block.index.is_instance(name):
        return name
    prefix_length = 0
    for label_word in split_words(block.label):
        prefix_length += words[prefix_length : prefix_length + 1] == [label_word]
    words = words[prefix_length:]
    if len(words) > 1 and words[0].isdecimal():  # Keras's `1_conv`.
        words = [*words[1:-1], words[-1] + words[0]]
    role = "_".join(words)
    return role if role[:1].isalpha() else ""


def name_ports(block: Block, inner_names: dict[str, str]) -> tuple[list[str], list[str]]:
    """Return the names of the Inputs and of the Outputs of the subnet of `block`."""
    generate_name, index = NodeNameGenerator(set(inner_names.values())), block.index
    inputs = []
    for position, wire in enumerate(block.inputs):
        ports = (
            port
            for name in block.node_names
            for port, wires in index.nodes[name].inputs.items()
            if wire in map(index.hasher.normalize_wire, wires) and not port.startswith("input")
        )
        inputs.append(generate_name(next(ports, wire.node) if position else "input"))
    outputs = [
        generate_name((wire.output or f"{inner_names[wire.node]}_out") if position else "output")
        for position, wire in enumerate(block.outputs)
    ]
    return inputs, outputs


def name_subnet(blocks: Sequence[Block], *reserved: Container[str]) -> str:
    """Return a name that states the architecture of `blocks`, or else their label."""
    first = blocks[0]
    nodes = first.index.graph.list_in_file_order(first.node_names)
    label = first.label if len(blocks) == 1 else strip_numbers(first.label)
    name = "" if label and len(blocks) == 1 else _recognize_architecture(first, nodes)
    if not name and not label and len(nodes) <= _MAX_LISTED_LAYERS:
        name = "".join(_to_camel_case(abbreviate_type(node)) for node in nodes)
    name = name or _to_camel_case(label) or "Block"
    if len(blocks) > 1 and name == _to_camel_case(label) and not name.endswith(("Block", "Layer")):
        name += "Block"
    suffixes = chain([""], ascii_uppercase[1:], map(str, count(len(ascii_uppercase) + 1)))
    names = (name + suffix for suffix in suffixes)
    return next(name for name in names if not any(name in taken for taken in reserved))


def _recognize_architecture(block: Block, nodes: list[Node]) -> str:
    """Return the usual name of a well-known kind of block, or ""."""
    counts = Counter(map(abbreviate_type, nodes))
    inputs = {wire.node for wire in block.inputs[:1]}
    bypassing = {
        abbreviate_type(node) for node in nodes if not inputs.isdisjoint(node.get_sources())
    }
    is_residual = "add" in bypassing
    if any("Attention" in node.type for node in nodes):
        return "TransformerBlock" if counts["dense"] > 1 else "AttentionBlock"
    if "concat" in bypassing and counts["conv"]:
        return "DenseLayer"
    if counts["concat"] and counts["conv"] > 2:
        return "InceptionResidual" if counts["add"] else "InceptionBlock"
    if counts["depthwise_conv"] and counts["conv"]:
        name = "MBConv" if counts["multiply"] else "InvertedBottleneck"
        return f"Residual{name}" if is_residual else f"Strided{name}" if counts["pad"] else name
    if is_residual and counts["dense"] > 1 and not counts["global_pool"]:
        is_convolutional = counts["conv"] or counts["depthwise_conv"]
        return "ConvNeXtBlock" if is_convolutional else "ResidualMLP"
    if counts["multiply"] and counts["global_pool"] and not counts["add"]:
        return "SqueezeExcite"
    if counts["add"] and (is_residual or counts["conv"] > 1 or counts["separable_conv"]):
        name = "SeparableBlock" if counts["separable_conv"] else "Block"
        name = "Bottleneck" if counts["conv"] == 4 - is_residual else name
        if not is_residual:
            return f"Projection{name}"
        return name if name == "Bottleneck" else f"Residual{name}"
    if counts["conv"] == 1 and counts["avg_pool"] and counts["bn"]:
        return "Transition"
    if counts["concat"] and counts["conv"] > 1:
        return "ParallelConv"
    if counts["conv"] > 1 and (counts["max_pool"] or counts["avg_pool"]):
        return "ConvBlock"
    return ""


def name_instances(
    chains: Iterable[tuple[str, Sequence[Block]]], reserved: Container[str]
) -> list[str]:
    """Return a unique name for each chain of blocks, which is given with its subnet's name."""
    chains = list(chains)
    stem_counts = Counter(_strip_index(block.label) for _, blocks in chains for block in blocks)
    names = []
    for subnet_name, blocks in chains:
        first, last = _get_label(blocks[0]), _get_label(blocks[-1])
        stem = _strip_index(first)
        if not first or not last:
            name = to_snake_case(subnet_name)
            names.append(name + "s" * (len(blocks) > 1 and name.endswith(("block", "layer"))))
        elif len(blocks) == 1:
            names.append(first)
        elif stem and stem == _strip_index(last) and stem_counts[stem] == len(blocks):
            names.append(stem + "s" * stem.endswith(("block", "layer")))
        else:
            names.append(f"{first}_to_{last.removeprefix(stem).lstrip('_')}")
    return _number_duplicates(names, reserved)


def _get_label(block: Block) -> str:
    """Return the label of `block`, or the given name of a final merge, as Inception's `mixed3`."""
    node = block.index.nodes[block.outputs[0].node]
    is_named = node.type == "Concatenate" and not _has_default_name(node)
    return block.label or (node.name if is_named else "")


def _strip_index(label: str) -> str:
    return re.sub(r"_?\d+$|(?<=\d)[a-z]$", "", label)
