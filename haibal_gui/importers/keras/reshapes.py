"""Replace an imported ReshapeTensor with Reshape where it preserves the batch axis."""

from haibal_gui.importers.builder import DiagramBuilder
from haibal_gui.model.nodes import replace


def simplify_reshapes(builder: DiagramBuilder) -> None:
    if not any(builder.list_node_names(graph_id, "ReshapeTensor") for graph_id in builder.nodes):
        return
    for graph_id, graph_analysis in builder.analyze_graphs().items():
        nodes = builder.nodes[graph_id]
        for name in builder.list_node_names(graph_id, "ReshapeTensor"):
            node, outputs = nodes[name], graph_analysis.results[name].outputs
            source = graph_analysis.get_tensor(node.inputs["input"][0])
            if source and outputs and outputs[0].rank > 1 and source[:1] == outputs[0][:1]:
                params = {"target_shape": node.params["shape"][1:]}
                nodes[name] = replace(node, type="Reshape", params=params)
