"""Export a PyTorch model to a directory: its graph, its state dict, and reference outputs.

`manifest.py` declares the files that it writes.
"""

import inspect
import json
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from onnxscript import opset20, optimizer
from torch.utils import _pytree as pytree

from .errors import ExportError, report_failure, silence_exporter
from .module_state import to_cpu_float32, use_evaluation_mode
from .recurrent import RecurrentOperatorMode

DynamicAxes = dict[str, dict[int, str]]

_WRAPPER_PREFIX = "module."
_DROPOUT_TYPES = {
    "dropout": "Dropout",
    "feature_dropout": "SpatialDropout",
    "alpha_dropout": "AlphaDropout",
}
# The attributes in which attention modules keep a rate that they use only in training mode.
_ATTENTION_DROPOUT = re.compile(r"(attn|attention)\w*_drop\w*|dropout(_p|_prob|_rate)?")


@torch.library.custom_op("haibal::mark_dropout", mutates_args=())  # type: ignore[untyped-decorator]
def _mark_dropout(x: torch.Tensor, index: int) -> torch.Tensor:
    """An identity that the exporter keeps, unlike dropout in evaluation mode."""
    return x.clone()


_mark_dropout.register_fake(lambda x, index: torch.empty_like(x))


def _translate_dropout_marker(x: Any, index: int) -> Any:
    """Emit a Dropout operator whose `seed` is its index in the manifest's `dropouts`."""
    return opset20.Dropout(x, 0.5, True, seed=index)[0]


class _FlatModule(torch.nn.Module):  # type: ignore[misc]
    """Calls `module` with the tensors of `args` and `kwargs` as inputs. Returns only tensors."""

    def __init__(self, module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        super().__init__()
        self.module = module
        leaves, self._spec = pytree.tree_flatten((args, kwargs))
        self._constants = {i: x for i, x in enumerate(leaves) if not torch.is_tensor(x)}

    def call_module(self, inputs: Sequence[Any]) -> dict[str, Any]:
        """Return the output tensors by name."""
        leaves = list(inputs)
        for index, constant in self._constants.items():
            leaves.insert(index, constant)
        args, kwargs = pytree.tree_unflatten(leaves, self._spec)
        result = self.module(*args, **kwargs)
        is_named = isinstance(result, Mapping) or hasattr(result, "_fields")
        return dict(_iter_named_tensors(result, "" if is_named else "output"))

    def forward(self, *inputs: Any) -> tuple[Any, ...]:
        with RecurrentOperatorMode():
            return tuple(self.call_module(inputs).values())


def _iter_named_tensors(value: Any, name: str) -> Iterator[tuple[str, Any]]:
    if torch.is_tensor(value):
        yield name, value
        return
    if hasattr(value, "_asdict"):
        value = value._asdict()
    elif isinstance(value, list | tuple):
        value = dict(enumerate(value))
    elif hasattr(value, "__dataclass_fields__") and not isinstance(value, Mapping):
        value = vars(value)
    for key, item in value.items() if isinstance(value, Mapping) else ():
        yield from _iter_named_tensors(item, f"{name}_{key}" if name else str(key))


def _list_input_names(module: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> list[str]:
    """Return the name in `forward` of each tensor argument."""
    bound = inspect.signature(module.forward).bind_partial(*args).arguments
    return [name for name, _ in _iter_named_tensors({**bound, **kwargs}, "")]


def _parse_dynamic_axes(
    dynamic_axes: Mapping[str, Any], inputs: dict[str, Any], output_names: Sequence[str]
) -> DynamicAxes:
    parsed: DynamicAxes = {name: {} for name in inputs}
    for name, axes in dynamic_axes.items():
        if name not in inputs and name not in output_names:
            raise ExportError(
                f'dynamic_axes has the key "{name}", but the inputs are {", ".join(inputs)}.'
            )
        for axis in axes if name in inputs else ():
            if not isinstance(axis, int) or not -inputs[name].ndim <= axis < inputs[name].ndim:
                raise ExportError(
                    f'dynamic_axes["{name}"] has axis {axis!r}, but that input has rank '
                    f"{inputs[name].ndim}."
                )
            default_symbol = f"{name}_{axis % inputs[name].ndim}" if axis else "batch"
            symbol = axes[axis] if isinstance(axes, Mapping) else default_symbol
            parsed[name][axis % inputs[name].ndim] = str(symbol)
    return parsed


def _resize_inputs(inputs: dict[str, Any], axes: DynamicAxes, compute_size: Any) -> list[Any]:
    """Repeat or truncate each dynamic axis to `compute_size(size)`."""
    resized = []
    for name, tensor in inputs.items():
        for axis in axes[name]:
            indexes = torch.arange(compute_size(tensor.shape[axis])) % tensor.shape[axis]
            tensor = tensor.index_select(axis, indexes)
        resized.append(tensor.clone())
    return resized


def _write_samples(
    directory: Path, call_model: Any, inputs: dict[str, Any], axes: DynamicAxes
) -> list[str]:
    """Save the model's outputs for the example, and for other sizes. Return the output names."""

    def write_sample(index: int, compute_size: Any) -> list[str]:
        tensors = _resize_inputs(inputs, axes, compute_size)
        with torch.no_grad():
            outputs = call_model([tensor.clone() for tensor in tensors])
        for role, values in ("inputs", tensors), ("outputs", outputs.values()):
            np.savez(directory / f"{role}{index}.npz", *[x.detach().numpy() for x in values])
        return list(outputs)

    with report_failure("The model fails on the example inputs."):
        output_names = write_sample(0, lambda size: size)
    if not output_names:
        raise ExportError("The model's forward method returns no tensor.")
    for compute_size in (lambda size: 2 * size, lambda size: (size + 1) // 2):
        with suppress(Exception):  # The model may have a maximum or a minimum size.
            if any(axes.values()) and write_sample(1, compute_size):
                break
    return output_names


def _mark_dropouts(program: Any) -> list[dict[str, Any]]:
    """Replace the dropout calls of `program` with markers, and return their types and rates."""
    dropouts = []
    for node in program.graph.nodes:
        name = getattr(node.target, "_opname", "").rstrip("_")
        if name in _DROPOUT_TYPES and node.args[1]:
            dropouts.append({"layer_type": _DROPOUT_TYPES[name], "rate": node.args[1]})
            node.target = torch.ops.haibal.mark_dropout.default
            node.args, node.kwargs = (node.args[0], len(dropouts) - 1), {}
        elif name == "batch_norm" and node.args[5] and node.args[3] is not None:
            raise ExportError(
                "Batch normalization was exported in training mode. Call eval() before exporting."
            )
    program.graph_module.recompile()
    return dropouts


def _collect_module_rates(module: Any) -> dict[str, dict[str, float]]:
    """Return, by module path, the dropout rates that evaluation mode hides from the exporter."""
    rates: dict[str, dict[str, float]] = {}
    for path, child in module.named_modules():
        for name, value in (*vars(child).items(), *child.named_children()):
            rate = value.p if isinstance(value, torch.nn.Dropout) else value
            if isinstance(rate, float) and _ATTENTION_DROPOUT.fullmatch(name):
                rates.setdefault(path, {})[name] = rate
    return rates


def _optimize_graph(model: Any, state_names: set[str]) -> None:
    """Simplify `model` with `state_names` as inputs, so that no weight is folded or merged."""
    graph, input_count = model.graph, len(model.graph.inputs)
    tensors = {x: x.const_value for name, x in graph.initializers.items() if name in state_names}
    for value in tensors:
        del graph.initializers[value.name]
        value.const_value = None
        graph.inputs.append(value)
    optimizer.optimize_ir(model)
    while len(graph.inputs) > input_count:
        graph.inputs.pop()
    for value, tensor in tensors.items():
        value.const_value = tensor
        graph.register_initializer(value)


def _write_model(
    directory: Path, program: Any, state: Mapping[str, Any], manifest: dict[str, Any]
) -> None:
    """Write the graph of `program`, `state`, and `manifest` with their descriptions added."""
    with report_failure("The model cannot be converted to ONNX."), silence_exporter():
        model = torch.onnx.export(
            program,
            (),
            dynamo=True,
            optimize=False,
            verbose=False,
            opset_version=20,
            custom_translation_table={
                torch.ops.haibal.mark_dropout.default: _translate_dropout_marker
            },
        )
        _optimize_graph(model.model, {manifest.get("key_prefix", "") + key for key in state})
        for value, axes in zip(model.model.graph.inputs, manifest["inputs"].values(), strict=True):
            value.shape = value.shape.copy()
            for axis, symbol in axes.items():
                value.shape[axis] = symbol
        model.save(directory / "model.onnx", external_data=True)
    tensors = {key: tensor for key, tensor in state.items() if torch.is_tensor(tensor)}
    if tensors:
        torch.save({key: x.detach().cpu() for key, x in tensors.items()}, directory / "state.pt")
    first_keys: dict[Any, str] = {}
    owners = {
        key: first_keys.setdefault((x.data_ptr(), x.shape, x.stride()), key)
        for key, x in tensors.items()
    }
    manifest["tied_keys"] = {key: owner for key, owner in owners.items() if key != owner}
    manifest["trainable_keys"] = [key for key, tensor in tensors.items() if tensor.requires_grad]
    (directory / "manifest.json").write_text(json.dumps(manifest), "utf-8")


def export_module(
    directory: Path,
    module: Any,
    args: Any,
    kwargs: Mapping[str, Any] | None = None,
    input_names: Sequence[str] | None = None,
    output_names: Sequence[str] | None = None,
    dynamic_axes: Mapping[str, Any] | None = None,
) -> None:
    """Export `module`, which is left unchanged. The arguments are those of `torch.onnx.export`."""
    module = getattr(module, "_orig_mod", module)  # The module inside torch.compile's wrapper.
    if not isinstance(module, torch.nn.Module) or isinstance(module, torch.jit.ScriptModule):
        raise ExportError(f"The model is a {type(module).__name__}. Give a torch.nn.Module.")
    args = tuple(args) if isinstance(args, tuple | list) else (args,)
    if kwargs is None and args and isinstance(args[-1], Mapping):
        args, kwargs = args[:-1], args[-1]
    kwargs = dict(kwargs or {})
    with report_failure("The example inputs do not fit forward."):
        default_names = _list_input_names(module, args, kwargs)
    tensors = [to_cpu_float32(x) for x in pytree.tree_leaves((args, kwargs)) if torch.is_tensor(x)]
    if not tensors:
        raise ExportError("The example inputs contain no torch.Tensor.")
    inputs = dict(zip(_apply_names("input", default_names, input_names), tensors, strict=True))
    axes = _parse_dynamic_axes(dynamic_axes or {}, inputs, output_names or ["output"])
    with report_failure("The model cannot be traced."), use_evaluation_mode(module):
        flat_module = _FlatModule(module, args, kwargs)
        with use_evaluation_mode(module):  # The forward pass may change buffers and attributes.
            default_names = _write_samples(directory, flat_module.call_module, inputs, axes)
        shapes = [dict.fromkeys(axes[name], torch.export.Dim.DYNAMIC) for name in inputs]
        with silence_exporter():
            program = torch.export.export(
                flat_module,
                # The tracer treats a size of 1 as a constant.
                tuple(_resize_inputs(inputs, axes, lambda size: max(size, 2))),
                dynamic_shapes=(tuple(shapes),),
                strict=False,
            )
        manifest = {
            "inputs": axes,
            "output_names": _apply_names("output", default_names, output_names),
            "key_prefix": _WRAPPER_PREFIX,
            "dropouts": _mark_dropouts(program),
            "module_rates": _collect_module_rates(module),
        }
        _write_model(directory, program, module.state_dict(keep_vars=True), manifest)


def _apply_names(role: str, defaults: list[str], names: Sequence[str] | None) -> list[str]:
    """Return `names`, completed from `defaults`."""
    result = [*(names or ()), *defaults[len(names or ()) :]]
    if not len(set(result)) == len(result) == len(defaults) or isinstance(names, str):
        raise ExportError(
            f"{role}_names is {names!r}. Give a list of distinct names, at most one for each "
            f"{role} tensor: {', '.join(defaults)}."
        )
    return result


def export_archive(directory: Path, path: Path) -> None:
    """Export the program that `torch.export.save` wrote to `path`. Loading it can run code."""
    with report_failure(f"{path} cannot be loaded."), silence_exporter():
        program = torch.export.load(path)
    if program.example_inputs is None:
        raise ExportError(f"{path} has no example inputs. Save it with its example inputs.")
    user_inputs = program.graph_signature.user_inputs
    nodes = [x for x in program.graph.find_nodes(op="placeholder") if x.name in user_inputs]
    nodes = [node for node in nodes if torch.is_tensor(node.meta.get("val"))]
    tensors = [x for x in pytree.tree_leaves(program.example_inputs) if torch.is_tensor(x)]
    inputs = {node.name: tensor for node, tensor in zip(nodes, tensors, strict=True)}
    symbols: dict[str, str] = {}
    axes = {
        node.name: {
            axis: symbols.setdefault(str(size), f"{node.name}_{axis}" if axis else "batch")
            for axis, size in enumerate(node.meta["val"].shape)
            if not isinstance(size, int)
        }
        for node in nodes
    }
    dropouts = _mark_dropouts(program)
    flat_module = _FlatModule(program.module(), *program.example_inputs)
    output_names = _write_samples(directory, flat_module.call_module, inputs, axes)
    manifest = {"inputs": axes, "output_names": output_names, "dropouts": dropouts}
    _write_model(directory, program, program.state_dict, manifest)
