"""Parsing and validation of a node's parameters."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from haibal_gui.core.diagnostics import Diagnostic, SetParams, ShapeError
from haibal_gui.core.layer.base import Layer
from haibal_gui.core.layer.params import EnumParam, Param, ParamError, StringParam
from haibal_gui.core.sizes.algebra import SizeError
from haibal_gui.core.sizes.parsing import Scope
from haibal_gui.core.sizes.traced import SizeOrigin
from haibal_gui.core.tensors import Inputs
from haibal_gui.core.text_format import find_closest_match, format_list, format_suggestion

# Unsupported Keras arguments that cannot change an output's shape.
SHAPE_NEUTRAL_ARGUMENTS = frozenset(
    {"training", "mask", "query_mask", "value_mask", "key_mask", "weights_shared_with"}
    | {"dtype", "quantization_config", "lora_rank", "lora_alpha"}
)
CAUTION, UNSUPPORTED, DTYPE_POLICY = "caution", "unsupported", "dtype_policy"
DTYPE_POLICIES = ("float32", "mixed_float16", "mixed_bfloat16", "float16", "bfloat16", "float64")
# The parameters that any node may have. They affect neither shapes nor a run's values.
COMMON_PARAMS: dict[str, Param[Any]] = {
    CAUTION: StringParam("A warning to show on this node.", default=None),
    UNSUPPORTED: StringParam(
        "Why the result differs from the source model's. An error.", default=None
    ),
    DTYPE_POLICY: EnumParam("The layer's dtype in Keras code.", DTYPE_POLICIES, default="float32"),
}
for _name, _param in COMMON_PARAMS.items():
    _param.name = _name


@dataclass(slots=True, eq=False)
class LayerConfig:
    """A layer class with one node's raw parameters, validated values and diagnostics."""

    layer_class: type[Layer]
    raw_params: Mapping[str, Any]
    values: dict[str, Any]
    errors: tuple[Diagnostic, ...] = ()
    outputs: tuple[str, ...] = ("output",)
    non_blocking_diagnostics: tuple[Diagnostic, ...] = ()  # Diagnostics that do not affect shapes.

    def bind_inputs(self, inputs: Inputs) -> Any:
        """Return a layer instance whose attributes are the parameter values and `inputs`."""
        attributes = {**self.values, **inputs}
        if len(inputs) < len(self.layer_class.ports):
            for name, port in self.layer_class.ports.items():
                if name not in inputs:
                    attributes[name] = () if port.is_list else inputs.get(port.fallback)
        layer = self.layer_class()
        layer.__dict__ = attributes
        return layer

    def to_traced(self, wrapper_origin: SizeOrigin | None = None) -> LayerConfig:
        """Return a copy with `TracedSize` values. A wrapper passes its parameter as the origin."""
        params = self.layer_class.params
        values = {
            name: None
            if value is None
            else params[name].trace_value(value, wrapper_origin or SizeOrigin(name))
            for name, value in self.values.items()
        }
        return LayerConfig(self.layer_class, self.raw_params, values, self.errors, self.outputs)


def parse_config(
    layer_class: type[Layer], raw_params: Mapping[str, Any], scope: Scope
) -> LayerConfig:
    """Parse a node's parameters. An invalid one gives an error, and keeps a default value."""
    values = layer_class.defaults.copy()
    errors: list[Diagnostic] = []
    caveats: list[Diagnostic] = []
    for name, value in raw_params.items():
        param = layer_class.params.get(name)
        if param is None and name == CAUTION:
            dismiss = (SetParams("Dismiss", {name: None}),)
            caveats.append(Diagnostic("warning", f"{value!s:.300}", "", name, (), dismiss))
        elif param is None and name == UNSUPPORTED:
            ignore = (SetParams("Ignore the difference", {name: None}),)
            caveats.append(Diagnostic("error", f"{value!s:.300}", "", name, (), ignore))
        elif param is None and name == DTYPE_POLICY:
            if value is not None and value not in DTYPE_POLICIES:
                message = f"{name} is {value!r:.60}, which is not a Keras dtype policy."
                fix = f"Use {format_list(DTYPE_POLICIES, 'or', maximum=6)}."
                caveats.append(Diagnostic("error", message, fix, name))
        elif param is None:
            (caveats if name in SHAPE_NEUTRAL_ARGUMENTS else errors).append(
                _build_unknown_param_error(layer_class, name, raw_params)
            )
        elif value is not None:
            try:
                values[name] = param.parse_value(value, scope, layer_class.rank)
            except (ParamError, SizeError) as error:
                errors.append(Diagnostic("error", f"{name}: {error}", param=name))
            if isinstance(inner := values.get(name), LayerConfig):
                caveats += [
                    diagnostic._replace(param=name, quick_fixes=())
                    for diagnostic in inner.non_blocking_diagnostics
                ]
        elif param.null_value or None in param.choices:
            values[name] = param.null_value
    for name in layer_class.required_params:
        if name not in values:
            param = layer_class.params[name]
            values[name] = param.parse_value(param.palette_default, {}, layer_class.rank)
            if raw_params.get(name) is None:
                quick_fix = SetParams(
                    f"Set {name} to {param.to_text(param.palette_default)}",
                    {name: param.palette_default},
                )
                errors.append(
                    Diagnostic("error", f"{name} needs a value.", "", name, (), (quick_fix,))
                )
    for name, fallback_name in layer_class.param_fallbacks:
        if values[name] is None:
            values[name] = values[fallback_name]
    layer = layer_class()
    layer.__dict__ = values
    if not errors:
        try:
            layer_class.validate_params(
                layer
            )  # Through the class: a subnet's parameter may have any name.
        except ShapeError as error:
            errors.append(error.diagnostic)
    return LayerConfig(
        layer_class,
        raw_params,
        values,
        tuple(errors),
        layer_class.get_output_names(layer),
        tuple(caveats),
    )


def _build_unknown_param_error(
    layer_class: type[Layer], name: str, raw_params: Mapping[str, Any]
) -> Diagnostic:
    """Return the error for the undeclared parameter `name`."""
    quick_fixes = [SetParams(f"Remove {name}", {name: None})]
    if (
        closest_name := find_closest_match(name, layer_class.params)
    ) and closest_name not in raw_params:
        quick_fixes.insert(
            0,
            SetParams(
                f"Rename {name} to {closest_name}", {name: None, closest_name: raw_params[name]}
            ),
        )
    return Diagnostic(
        "error",
        f"{layer_class.title} has no parameter "
        f'"{name}".{format_suggestion(name, layer_class.params)}',
        param=name,
        quick_fixes=tuple(quick_fixes),
    )
