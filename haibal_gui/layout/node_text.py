"""The text that describes a node and its output on the canvas."""

import re
from functools import cache
from typing import Any, NamedTuple

from haibal_gui.analysis.graph_analysis import NodeResult
from haibal_gui.core.layer.config import LayerConfig
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.model.layer_classes import REPEAT, SubnetInstance
from haibal_gui.model.nodes import Node

_MAX_SUMMARY_LENGTH = 200


class NodeText(NamedTuple):
    """A node's type, its main parameters, and short marks such as `×6` and `frozen`."""

    title: str
    summary: str = ""
    badges: tuple[str, ...] = ()

    @property
    def compact_line(self) -> str:
        """The only line of a compact node."""
        return " ".join(filter(None, (self.title, self.summary)))


def build_node_text(node: Node, result: NodeResult) -> NodeText:
    config, layer_class = result.config, result.config.layer_class
    values = config.values
    badges = [text for name, text in layer_class.badge_params if values.get(name)]
    if issubclass(layer_class, SubnetInstance):
        title = layer_class.title
        badges += [f"×{values[REPEAT]}"] * (values[REPEAT] > 1)
    else:
        title = layer_class.get_short_title()
    badges += ["frozen"] * (values.get("trainable") is False) + ["tied"] * bool(node.shares)
    if result.is_subnet_port or not (config.raw_params or layer_class.summary_terms):
        summary = ""
    elif layer_class.summary_terms is None or config.errors:
        summary = layer_class.format_summary(_evaluate_params(config))
    else:
        summary = _format_terms(config, layer_class.summary_terms)
    if layer_class.is_titled_by_summary and summary:
        title, summary = summary, ""
    return NodeText(title[:_MAX_SUMMARY_LENGTH], summary[:_MAX_SUMMARY_LENGTH], tuple(badges))


def _format_terms(config: LayerConfig, templates: tuple[str, ...]) -> str:
    terms = []
    for template in templates:
        prefix, name, is_uniform, suffix = _parse_template(template)
        value = config.values.get(name)
        is_window_size = template is templates[0] and isinstance(value, tuple)  # Always shown.
        if is_window_size or value not in (None, config.layer_class.defaults.get(name)):
            sizes = value if isinstance(value, tuple) else (value,)
            sizes = sizes[:1] if is_uniform and len(set(sizes)) == 1 else sizes
            terms.append(prefix + "×".join(map(str, sizes)) + suffix)
    return " ".join(terms)


@cache
def _parse_template(template: str) -> list[str]:
    """Return the text before the field, its parameter, its `:uniform` option and the rest."""
    return re.split(r"\{(\w+)(:uniform)?\}", template)


def _evaluate_params(config: LayerConfig) -> dict[str, Any]:
    """Return the parameters of `config`, with valid expressions replaced by their values."""
    invalid_params = {diagnostic.param for diagnostic in config.errors}
    return {
        name: raw if name in invalid_params else _substitute_value(raw, config.values.get(name))
        for name, raw in config.raw_params.items()
    }


def _substitute_value(raw: Any, value: Any) -> Any:
    if isinstance(raw, list) and isinstance(value, tuple) and len(raw) == len(value):
        return list(map(_substitute_value, raw, value))
    return value if isinstance(raw, str) and isinstance(value, int | float | str) else raw


def format_tensor_label(tensor: TensorSpec) -> str:
    extras = [tensor.dtype] * (tensor.dtype != "float32") + ["masked"] * bool(tensor.mask_rank)
    return " ".join([str(tensor), *extras])


def format_short_shape(tensor: TensorSpec) -> str:
    """Return the shape of one sample, as in `56×56×64`."""
    sizes = [str(size) for size in tensor.shape[tensor.is_batched :]]
    return "×".join(f"({size})" if " " in size else size for size in sizes) or str(tensor)


def has_new_shape(result: NodeResult) -> bool:
    """Return whether the node's output shape differs from that of its first input."""
    if len(result.outputs) != 1:
        return bool(result.outputs)
    first_input = next(iter(result.inputs.values()), None)
    if isinstance(first_input, tuple):
        first_input = next(iter(first_input), None)
    return first_input is None or first_input.shape != result.outputs[0].shape
