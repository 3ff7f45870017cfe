"""Suggested parameter changes for the layer that causes a shape error, possibly far upstream."""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from haibal_gui.analysis.graph_analysis import NodeLocator, ResolvedNode
from haibal_gui.core.diagnostics import CompositeFix, QuickFix, SetParams
from haibal_gui.core.layer.config import LayerConfig, parse_config
from haibal_gui.core.layer.inference import infer_layer_shapes
from haibal_gui.core.layer.params import Param
from haibal_gui.core.node_paths import NodePath, format_path
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.core.text_format import format_list, to_text


class Suggestion(NamedTuple):
    """A candidate quick fix, with the sentences that the problem's message uses for it."""

    quick_fix: QuickFix | None
    cause: str = ""
    hint: str = ""  # Replaces the diagnostic's `fix`. Empty if the fix needs verification.


def get_wrapped_configs(config: LayerConfig) -> dict[str, LayerConfig]:
    """Return the layers that `config` wraps, by parameter name."""
    return {name: value for name, value in config.values.items() if isinstance(value, LayerConfig)}


def iter_params(config: LayerConfig) -> Iterator[tuple[Param[Any], Any]]:
    """Yield each parameter of a layer and of the layers that it wraps, with its value."""
    for name, param in config.layer_class.params.items():
        if isinstance(value := config.values[name], LayerConfig):
            yield from iter_params(value)
        else:
            yield param, value


def build_changes(config: LayerConfig, name: str, value: Any) -> dict[str, Any]:
    """Return the raw parameters that set `name` on a layer, or on every layer that it wraps."""
    if name in config.layer_class.params:
        return {name: value}
    return {
        wrapper_param: {
            "type": inner.layer_class.type_name,
            "params": {**inner.raw_params, **changes},
        }
        for wrapper_param, inner in get_wrapped_configs(config).items()
        if (changes := build_changes(inner, name, value))
    }


def infer_output(
    resolved_node: ResolvedNode, output_index: int, name: str, value: Any
) -> TensorSpec | None:
    """Return the output that a node would have with `name` set to `value`, or None on an error."""
    config = resolved_node.result.config
    changed = parse_config(
        config.layer_class,
        {**config.raw_params, **build_changes(config, name, value)},
        resolved_node.graph_analysis.scope,
    )
    if changed.errors:
        return None
    outputs = infer_layer_shapes(changed, resolved_node.result.inputs).outputs
    return dict(zip(changed.outputs, outputs, strict=False)).get(config.outputs[output_index])


def find_defining_param(root: NodeLocator, path: NodePath, name: str) -> tuple[NodePath, str]:
    """Follow parameter `name` to the enclosing instances while it only names a subnet parameter."""
    while (
        resolved_node := root.locate(path)
    ) and resolved_node.graph_analysis.graph_id is not None:
        raw = resolved_node.node.params.get(name)
        if raw not in list(
            resolved_node.graph_analysis.context.diagram.metadata.subnets[
                resolved_node.graph_analysis.graph_id
            ].params
        ):
            break
        path, name = path[: -2 if isinstance(path[-2], int) else -1], str(raw)
    return path, name


def build_quick_fix(
    root: NodeLocator, paths: Sequence[NodePath], name: str, value: Any
) -> QuickFix:
    """Return one quick fix that sets parameter `name` to `value` on each layer in `paths`."""
    targets = dict.fromkeys(find_defining_param(root, path, name) for path in paths)
    steps = [
        (path, SetParams("", build_changes(resolved_node.result.config, target_name, value), path))
        for path, target_name in targets
        if (resolved_node := root.locate(path))
    ]
    names = format_list(dict.fromkeys(target_name for _, target_name in targets))
    nodes = format_list((format_path(path) for path, _ in targets), maximum=2)
    label = f"Set {names} of {nodes} to {to_text(value)}"
    return (
        steps[0][1]._replace(label=label) if len(steps) == 1 else CompositeFix(label, tuple(steps))
    )
