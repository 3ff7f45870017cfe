"""Tooltips for ports, nodes and wires."""

from itertools import islice

from PySide6.QtCore import QPointF

from haibal_gui.analysis.provenance.tensor_entries import iter_weight_entries
from haibal_gui.editing.layer_reference import get_layer_summary
from haibal_gui.layout.node_text import format_tensor_label
from haibal_gui.model.layer_classes import SubnetInstance
from haibal_gui.ui.canvas.render_data import list_node_problems
from haibal_gui.ui.canvas.viewport import Viewport


def build_tooltip(canvas: Viewport, point: QPointF) -> str:
    graph_analysis, document = canvas.scene.graph_analysis, canvas.editor.document
    if hit := canvas.find_port_at(point):
        port = (
            None
            if hit.is_output
            else graph_analysis.results[hit.node].config.layer_class.ports.get(hit.geometry.port)
        )
        return f"{hit.geometry.port}. {port.doc + ' ' if port and port.doc else ''}Drag to wire it."
    if name := canvas.scene.find_node_at(*canvas.view.to_scene(point)):
        layer_class = graph_analysis.results[name].config.layer_class
        lines = [f"{name} ({layer_class.title})", get_layer_summary(layer_class)]
        if issubclass(layer_class, SubnetInstance):
            lines.append("Double-click to open it.")
        else:
            lines += map(str, islice(iter_weight_entries(graph_analysis, name), 12))
        problems = list_node_problems(
            graph_analysis, name, document.analysis.top, document.subnet_path
        )
        return "\n".join([*lines, *(f"{p.severity}: {p.message}" for p in problems[:3])])
    if input_ref := canvas.find_wire_at(point):
        wire = graph_analysis.graph.nodes[input_ref.node].get_wire(input_ref.port, input_ref.slot)
        if wire:
            tensor = graph_analysis.get_tensor(wire)
            tensor_text = format_tensor_label(tensor) if tensor else "No tensor reaches this wire."
            return f"{wire.node} to {input_ref.port} of {input_ref.node}\n{tensor_text}"
    return ""
