"""A layer's help, in Markdown, generated from its declaration."""

import inspect
import re
from itertools import product
from typing import Any

from haibal_gui.core.layer.base import Layer, MaskPolicy
from haibal_gui.core.layer.config import parse_config
from haibal_gui.core.layer.inference import InferenceContext, explain_layer
from haibal_gui.core.layer.params import Param
from haibal_gui.core.sizes.algebra import create_symbol
from haibal_gui.core.sizes.traced import Shape, format_shape, get_formula
from haibal_gui.core.tensors import TensorSpec
from haibal_gui.core.text_format import format_list, to_text
from haibal_gui.layers import CATEGORIES, LAYER_REGISTRY
from haibal_gui.model.layer_classes import SubnetInstance, UnknownLayer

# Candidate input shapes for the worked example, without the batch axis. No size equals a palette
# default, so that the origin of each number is unambiguous.
_EXAMPLE_SHAPES = (
    (20, 64),
    (28, 20, 64),
    (10, 28, 20, 64),
    (6, 10, 28, 20, 64),
    (64,),
    (64, 64),
    (20, 1),
)
_MAX_LISTED_CHOICES = 16


def escape_markdown(text: str) -> str:
    """Escape `text` for Markdown and collapse its whitespace."""
    return re.sub(r"([!-/:-@\[-`{-~])", r"\\\1", " ".join(text.split()))


def get_layer_summary(layer_class: type[Layer]) -> str:
    """Return the first paragraph of the layer's docstring as one line."""
    return " ".join((inspect.getdoc(layer_class) or "").split("\n\n")[0].split())


def format_layer_help(layer_class: type[Layer], level: int = 2) -> str:
    """Return the Markdown help of `layer_class`, under a heading of depth `level`."""
    is_user_defined = issubclass(layer_class, SubnetInstance | UnknownLayer)

    def format_text(text: str, code: bool = True) -> str:
        return escape_markdown(text) if is_user_defined else f"`{text}`" if code else text

    description = (
        get_layer_summary(layer_class) if is_user_defined else inspect.getdoc(layer_class) or ""
    )
    lines = [
        f"{'#' * level} {format_text(layer_class.title, False)}",
        "",
        format_text(description, False),
        "",
    ]
    if not is_user_defined and layer_class.title != layer_class.type_name:
        lines += [f"In files and in Python, its type is `{layer_class.type_name}`.", ""]
    if layer_class.aliases:
        lines += [f"Aliases: {format_list(layer_class.aliases, 'or', 20)}.", ""]
    if list(layer_class.ports) == ["input"] and not layer_class.ports["input"].doc:
        lines += ["It has one port, `input`.", ""]
    elif layer_class.ports:
        lines += ["| Port | Wires | Meaning |", "|---|---|---|"]
        for port in layer_class.ports.values():
            wires = f"{port.minimum} or more" if port.maximum > 2 else str(port.maximum)
            wires = wires if port.minimum or port.is_list else "optional"
            lines.append(f"| {format_text(port.name)} | {wires} | {port.doc} |")
        lines.append("")
    if basic_params := [param for param in layer_class.params.values() if not param.is_advanced]:
        lines += ["| Parameter | Default | Meaning |", "|---|---|---|"]
        for param in basic_params:
            default = (
                "required"
                if param.is_required
                else format_text(param.fallback or to_text(param.default, True) or '""')
            )
            param_description = format_text(param.doc, False) + _format_choices(layer_class, param)
            lines.append(f"| {format_text(param.name)} | {default} | {param_description} |")
        lines.append("")
    if advanced := [
        f"`{param.name}`" for param in layer_class.params.values() if param.is_advanced
    ]:
        lines += [f"Advanced: {format_list(advanced, maximum=30)}.", ""]
    if not is_user_defined and layer_class.is_computational:
        lines += _format_formulas(layer_class)
    return "\n".join(lines)


def _format_choices(layer_class: type[Layer], param: Param[Any]) -> str:
    """Return the sentence that lists the choices of `param`, or refers to the layer that does."""
    if len(param.choices) > _MAX_LISTED_CHOICES:
        for other in LAYER_REGISTRY.values():
            same = other.params.get(param.name)
            if (
                other is not layer_class
                and same
                and same.is_required
                and same.choices == param.choices
            ):
                return f" One of those under {other.title}."
    choices = format_list((f"`{to_text(c)}`" for c in param.choices), "or", len(param.choices))
    return f" One of {choices}." if choices else ""


def _infer_example(layer_class: type[Layer]) -> InferenceContext | None:
    """Infer the layer on the first example shape that it accepts, with the fewest wires."""
    config = parse_config(layer_class, layer_class.get_initial_params(), {})
    candidates = product((0, 1), (0, 1), _EXAMPLE_SHAPES)
    for extra_wire_count, connect_optional, sizes in () if config.errors else candidates:
        tensor = TensorSpec((create_symbol("batch"), *sizes))
        if layer_class.is_lookup:
            tensor = TensorSpec(tensor.shape[:2], "int32")
        ports = [
            port
            for port in layer_class.ports.values()
            if port.minimum or (extra_wire_count if port.is_list else connect_optional)
        ]
        inputs = {
            port.name: (tensor,) * (port.minimum + extra_wire_count) if port.is_list else tensor
            for port in ports
        }
        if (result := explain_layer(config, inputs)).outputs:
            return result
    return None


def _format_formulas(layer_class: type[Layer]) -> list[str]:
    result = _infer_example(layer_class)
    if result is None:
        return []
    assignments = [
        f"`{name} = {to_text(raw, True)}`" for name, raw in result.config.raw_params.items()
    ]
    for name, port_input in result.inputs.items():
        if isinstance(port_input, tuple):
            assignments += [
                f"`{name}[{slot}] = {tensor}`" for slot, tensor in enumerate(port_input)
            ]
        elif port_input is not None and not layer_class.ports[name].fallback:
            assignments.append(f"`{name} = {port_input}`")
    shapes: list[tuple[str, Shape]] = [(w.name, w.shape) for w in result.weights]
    shapes += [
        (name, t.shape) for name, t in zip(result.config.outputs, result.outputs, strict=True)
    ]
    lines = [f"With {format_list(assignments)}:", "", "```text"]
    lines += [
        f"{name} = {format_shape(map(get_formula, s))} = {format_shape(s)}" for name, s in shapes
    ]
    lines += ["```", ""]
    if layer_class.ports and layer_class.mask_policy is not MaskPolicy.OWN:
        lines += [f"Given a padding mask, it {layer_class.mask_policy.value}.", ""]
    return lines


def generate_layers_page() -> str:
    """Return the content of docs/layers.md."""
    lines = [
        "# Layers",
        "",
        "Generated from the layers' declarations by `python -m tests.write_generated`.",
        "In the editor, Ctrl+H shows the same. Shapes include the batch axis.",
        "A formula is that of its example: other strides or padding add terms, which the shape",
        "panel shows. Advanced parameters matter for training, or for initial values.",
        "",
        "| Category | Layers |",
        "|---|---|",
    ]
    categories = {
        name: [k for k in LAYER_REGISTRY.values() if k.category == name] for name in CATEGORIES
    }
    categories = {
        name: layer_classes for name, layer_classes in categories.items() if layer_classes
    }
    for category, layer_classes in categories.items():
        links = (
            f"[{layer_class.title}](#{layer_class.title.lower().replace(' ', '-')})"
            for layer_class in layer_classes
        )
        lines.append(f"| {category} | {', '.join(links)} |")
    lines.append("")
    for category, layer_classes in categories.items():
        lines += [
            f"## {category}",
            "",
            *(format_layer_help(layer_class, 3) for layer_class in layer_classes),
        ]
    return "\n".join(lines)
