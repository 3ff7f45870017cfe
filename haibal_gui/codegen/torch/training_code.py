"""The statements of a model that apply its initializers, regularizers and constraints.

Keras defines them on its own weight layout, so each works on a view of the PyTorch parameters.
"""

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from haibal_gui.analysis.graph_analysis import NodeResult
from haibal_gui.analysis.weights.tying import iter_owned_weights
from haibal_gui.codegen.python.emitter import SourceLine
from haibal_gui.codegen.python.program import ScriptProgram
from haibal_gui.codegen.python.statements import Statement, format_docstring, format_statement
from haibal_gui.codegen.torch.keras_objects import (
    UnsupportedObjectError,
    build_initial_values,
    translate_object,
)
from haibal_gui.codegen.torch.parameters import get_state_dict_mapping
from haibal_gui.core.layer import weight_layouts as layouts
from haibal_gui.core.layer.config import LayerConfig
from haibal_gui.core.lowering.source_expr import (
    OMITTED,
    LambdaExpr,
    Name,
    SourceExpr,
    build_call,
    build_infix,
    to_expr,
)
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.tensors import WeightSpec

_SELF, _WEIGHT = Name("self"), Name("w")


@dataclass
class TrainingCode:
    """Statements for the top-level module."""

    initializers: list[Statement] = field(default_factory=list)  # They end `__init__`.
    penalties: list[Statement] = field(default_factory=list)  # Their values are summed.
    constraints: list[Statement] = field(default_factory=list)

    def iter_method_lines(self) -> Iterator[SourceLine]:
        """Yield the methods that a training loop must call, if the model needs them."""
        if self.penalties:
            terms = Name("terms")
            body = [
                Statement([terms], to_expr([statement.value for statement in self.penalties])),
                Statement([], build_call("sum", terms), is_return=True),
            ]
            docstring = "Return the regularizers' penalty. Add it to the loss."
            yield from _iter_method_lines("compute_penalty", docstring, body)
        if self.constraints:
            docstring = "Constrain the weights. Call it after each optimizer step."
            yield from _iter_method_lines("apply_constraints", docstring, self.constraints)


def _iter_method_lines(name: str, docstring: str, body: list[Statement]) -> Iterator[SourceLine]:
    header = ["", f"    def {name}(self):", *format_docstring(docstring, 2)]
    yield from ((line, ()) for line in header)
    for statement in body:
        yield from ((line, statement.nodes) for line in format_statement(statement, 2))


def iter_configs(config: LayerConfig) -> Iterator[LayerConfig]:
    """Yield `config`, and those of the layers that it wraps."""
    yield config
    for value in config.values.values():
        if isinstance(value, LayerConfig):
            yield from iter_configs(value)


def build_training_code(program: ScriptProgram) -> TrainingCode:
    """Return the statements for the layers that set any of these parameters."""
    code, keys = TrainingCode(), None
    for path, layer, weight in iter_owned_weights(program.analysis.top):
        if not _list_changed_params(layer.result.config):
            continue
        keys = keys or program.get_weight_keys()
        if path in keys:  # Otherwise the layer leads to no output.
            order = program.get_weight_order_at(path)
            mapping = get_state_dict_mapping(layer.result, order)
            for kind in ("initializer", "regularizer", "constraint"):
                try:
                    _add_statement(code, kind, path, keys[path], layer.result, weight, mapping)
                except UnsupportedObjectError as error:
                    program.notes.setdefault(str(error), {})[layer.node.name] = None
    return code


def _list_changed_params(config: LayerConfig) -> list[str]:
    return [
        name
        for inner in iter_configs(config)
        for name in inner.raw_params
        if name.endswith(("initializer", "_regularizer", "_constraint"))
        and name in inner.layer_class.defaults
        and to_expr(inner.values[name]) != to_expr(inner.layer_class.defaults[name])
    ]


def _add_statement(
    code: TrainingCode,
    kind: str,
    path: NodePath,
    key_prefix: str,
    result: NodeResult,
    weight: WeightSpec,
    mapping: layouts.WeightMapping,
) -> None:
    slots = [slot for slot in mapping.arrays.values() if weight.name in slot.weights]
    tensors = [_build_tensor_reference(key_prefix + slot.name) for slot in slots]
    nodes = [str(path[0])]

    def build_update(values: SourceExpr) -> Statement:
        names = [Name(f"w{index or ''}") for index in range(len(slots))]
        view = _build_keras_view(weight.name, slots, names)
        function = LambdaExpr(", ".join(name.text for name in names), view)
        options = {"view": OMITTED if view == _WEIGHT else function}
        call = build_call("update_weight", LambdaExpr("w", values), *tensors, **options)
        return Statement([], call, nodes)

    if kind == "initializer":
        if any(name.endswith(kind) for name in _list_changed_params(result.config)):
            input_axes = result.config.bind_inputs(result.inputs).get_fan_in_axes(weight.name)
            part_axis = weight.parts.axis if weight.parts else 0
            values = build_initial_values(weight.initializer, _WEIGHT, part_axis, input_axes)
            code.initializers.append(build_update(values))
    elif weight.trainable and (value := _find_weight_param(result.config, weight.name, kind)):
        helper = translate_object(kind, value)
        if kind == "constraint":
            code.constraints.append(build_update(helper.apply_to(_WEIGHT)))
        else:
            view = _build_keras_view(weight.name, slots, tensors)
            code.penalties.append(Statement([], helper.apply_to(view), nodes))


def _find_weight_param(config: LayerConfig, weight: str, kind: str) -> Any:
    """Return the regularizer or the constraint of `weight`, by Keras's naming, or None."""
    configs = list(iter_configs(config))
    values = configs[-1 if weight.startswith("backward") else min(len(configs) - 1, 1)].values
    # A weight's name ends with the stem of its parameter: query/kernel, recurrent_kernel.
    stems = re.split(r"[/._]", weight)[-2:]
    names = [f"{stem}_{kind}" for stem in (*stems, *["depthwise"] * (weight == "kernel"))]
    return next((values[name] for name in names if name in values), None)


def _build_tensor_reference(key: str) -> SourceExpr:
    reference: SourceExpr = _SELF
    for step in key.split("."):
        if step.isidentifier():
            reference = reference.get_attribute(step)
        else:
            reference = reference.get_item(int(step) if step.isdecimal() else step)
    return reference


def _build_keras_view(
    weight: str, slots: Sequence[layouts.LayoutArray], tensors: Sequence[SourceExpr]
) -> SourceExpr:
    """Return the expression that computes the Keras `weight` from the `tensors` of `slots`."""
    rows: dict[int | None, list[SourceExpr]] = {}
    for slot, tensor in zip(slots, tensors, strict=True):
        index = slot.weights.index(weight)
        if len(slot.views) > 1:
            sizes = [view.shape[slot.axis] for view in slot.views]
            tensor = tensor.call_method("narrow", slot.axis, sum(sizes[:index]), sizes[index])
        for transform in reversed(slot.views[index].transforms):
            tensor = _invert_transform(transform, tensor)
        rows.setdefault(slot.views[index].row, []).append(tensor)
    sums = {row: build_infix("+", x) if len(x) > 1 else x[0] for row, x in rows.items()}
    if None in sums:
        return sums[None]
    return build_call("torch.stack", [sums[row] for row in range(len(sums))])


def _invert_transform(transform: layouts.WeightTransform, tensor: SourceExpr) -> SourceExpr:
    match transform:
        case layouts.TransposeTransform(axes=(1, 0)):
            return tensor.get_attribute("T")
        case layouts.TransposeTransform(axes=axes):
            return tensor.call_method("permute", *map(axes.index, range(len(axes))))
        case layouts.ReshapeTransform(input_shape=shape):
            return tensor.call_method("reshape", shape)
        case layouts.GateOrderTransform(order=order):
            inverse = list(map(order.index, range(len(order))))
            return build_call("reorder_gate_blocks", tensor, inverse)
        case layouts.ChannelsFirstTransform(permutation=runs, axis=axis):
            moved = tensor.call_method("movedim", axis, -1)
            swapped = build_call("swap_features", moved, *[run[::-1] for run in runs])
            return swapped.call_method("movedim", -1, axis)
    raise UnsupportedObjectError(f"The PyTorch code cannot invert {transform.description} weights.")
