"""Builders of small test diagrams, in the file format."""

from haibal_gui.editing.placement import get_node_box
from haibal_gui.model.diagram import Transaction
from haibal_gui.serialization import diagram_json
from haibal_gui.weights.file_analysis import analyze_diagram


def make_node(name, type_name, sources=None, /, shares=None, **params):
    """Return a node record. `sources` is one source, a list for a merge, or a dict by port."""
    if isinstance(sources, list):
        sources = {"inputs": sources}
    elif isinstance(sources, str):
        sources = {"model" if type_name == "DefineWeights" else "input": sources}
    data = {"name": name, "type": type_name, "params": params, "inputs": sources, "shares": shares}
    return {key: value for key, value in data.items() if value}


def make_input(name, *sizes, **params):
    return make_node(name, "Input", shape=["batch", *sizes], **params)


def make_document(*nodes, **metadata):
    return {"format": "haibal-diagram", "version": 1, **metadata, "nodes": list(nodes)}


def make_diagram(*nodes, **metadata):
    return diagram_json.from_data(make_document(*nodes, **metadata), "test")


def analyze_nodes(*nodes, **metadata):
    return analyze_diagram(make_diagram(*nodes, **metadata))


def apply_test_edit(analysis, change, *arguments, graph_id=None):
    """Apply one edit as the editor does, and return it."""
    with Transaction(analysis.diagram, graph_id) as transaction:
        change(transaction, *arguments)
    edit = transaction.build_edit("")
    analysis.refresh(edit)
    return edit


def list_messages(analysis):
    return [str(problem) for problem in analysis.list_problems()]


def get_output_shape(analysis, *path):
    return str(analysis.locate(path).result.outputs[0])


def get_node_boxes(graph_analysis, names):
    return {name: get_node_box(graph_analysis, graph_analysis.graph.nodes[name]) for name in names}
