"""Express Keras's generic RNN layer and its cuDNN layers as ordinary recurrent layers."""

from typing import Any

from haibal_gui.importers.keras.normalized_model import (
    KerasTensorRef,
    LayerCall,
    NormalizedLayer,
    NormalizedModel,
    find_tensors,
)

_CELL_LAYERS = {"LSTMCell": "LSTM", "GRUCell": "GRU", "SimpleRNNCell": "SimpleRNN"}
_CUDNN_LAYERS: dict[str, tuple[str, dict[str, Any]]] = {
    "CuDNNLSTM": ("LSTM", {}),
    "CuDNNGRU": ("GRU", {"reset_after": True}),
}


def normalize_recurrent_layer(layer: NormalizedLayer) -> None:
    """Turn a cuDNN layer, or an RNN with one built-in cell, into LSTM, GRU or SimpleRNN."""
    if layer.class_name in _CUDNN_LAYERS:
        layer.class_name, implied_config = _CUDNN_LAYERS[layer.class_name]
        layer.config |= implied_config
    elif len(cells := get_cells(layer)) == 1:
        del layer.config["cell"]
        layer.class_name = _CELL_LAYERS[cells[0].class_name]
        layer.config = cells[0].config | layer.config
    if layer.class_name in ("GRU", "GRUCell"):
        layer.config.setdefault("reset_after", False)


def get_cells(layer: NormalizedLayer) -> list[NormalizedLayer]:
    """Return the cells of an RNN layer, or an empty list unless all of them are built in."""
    cell = layer.config.get("cell")
    if (
        layer.class_name != "RNN"
        or not isinstance(cell, NormalizedLayer)
        or cell.origin == "custom"
    ):
        return []
    cells = cell.config.get("cells") if cell.class_name == "StackedRNNCells" else [cell]
    if isinstance(cells, list) and all(map(_is_builtin_cell, cells)):
        return cells
    return []


def _is_builtin_cell(cell: object) -> bool:
    return (
        isinstance(cell, NormalizedLayer)
        and cell.origin != "custom"
        and cell.class_name in _CELL_LAYERS
    )


def expand_stacked_cells(layer: NormalizedLayer) -> None:
    """Make an RNN with stacked cells a nested model that has one recurrent layer for each cell.

    The layer is left unchanged if its calls cannot share one such model.
    """
    cells = get_cells(layer)
    state_names = [
        [f"{cell.name}_state_{name}" for name in ("hc" if cell.class_name == "LSTMCell" else "h")]
        for cell in cells
    ]
    tensor_lists = [
        find_tensors([call.args, call.kwargs.get("initial_state")]) for call in layer.calls
    ]
    tensor_counts = set(map(len, tensor_lists))
    has_initial_state = tensor_counts == {1 + sum(map(len, state_names))}
    has_mask = any(find_tensors(call.kwargs.get("mask")) for call in layer.calls)
    is_supported = tensor_counts == {1} or (has_initial_state and not has_mask)
    if not cells or not is_supported or len({cell.name for cell in cells}) < len(cells):
        return
    input_state_names = [names if has_initial_state else [] for names in state_names]
    input_names = ["sequence", *[name for names in input_state_names for name in names]]
    layers = [NormalizedLayer(name, "InputLayer", {}, {}, "keras") for name in input_names]
    sequence = KerasTensorRef("sequence")
    for cell, names in zip(cells, input_state_names, strict=True):
        config = _build_cell_config(layer, cell, cell is cells[0], cell is cells[-1])
        call = LayerCall(
            [sequence], {"initial_state": list(map(KerasTensorRef, names))} if names else {}
        )
        class_name = _CELL_LAYERS[cell.class_name]
        layers.append(
            NormalizedLayer(cell.name, class_name, config, cell.saved_config, "keras", [call])
        )
        sequence = KerasTensorRef(cell.name)
    outputs = [sequence]
    if layer.config.get("return_state"):
        for cell, names in zip(cells, state_names, strict=True):
            outputs += [KerasTensorRef(cell.name, 0, index) for index in range(1, len(names) + 1)]
    layer.model = NormalizedModel(layers, list(map(KerasTensorRef, input_names)), outputs)
    layer.calls = [
        LayerCall(
            [tensors], {key: value for key, value in call.kwargs.items() if key != "initial_state"}
        )
        for call, tensors in zip(layer.calls, tensor_lists, strict=True)
    ]


def _build_cell_config(
    layer: NormalizedLayer, cell: NormalizedLayer, is_first: bool, is_last: bool
) -> dict[str, Any]:
    config = {key: value for key, value in layer.config.items() if key != "cell"} | cell.config
    if not is_first:
        config["go_backwards"] = False  # The first layer outputs its steps in reading order.
    if not is_last:
        config["return_sequences"] = True
    return config
