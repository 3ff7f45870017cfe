"""Time shape inference: `python -m tests.benchmarks.shape_inference NODE_COUNT`."""

import statistics
import sys

from onnx import TensorProto, helper, shape_inference

from haibal_gui.editing import node_edits
from haibal_gui.model.diagram import Transaction
from haibal_gui.serialization import diagram_json
from haibal_gui.weights.file_analysis import analyze_diagram
from tests.benchmarks import graphs, timing

_ONNX_OPERATORS = (
    ("Add", [], {}),
    ("Conv", ["kernel"], {"pads": [1, 1, 1, 1]}),
    ("BatchNormalization", ["vector"] * 4, {}),
    ("Relu", [], {}),
)


def time_full_inference(node_count):
    """Each sample uses a new diagram. Results stay referenced, so deallocation is not timed."""
    data, analyses = graphs.create_diagram_data(node_count), []
    diagrams = [diagram_json.from_data(data, "benchmark") for _ in range(9)]

    def analyse_diagram(diagram):
        analyses.append(analyze_diagram(diagram))

    return statistics.median(timing.time_call(analyse_diagram, diagram) for diagram in diagrams)


def time_local_edit(node_count):
    diagram = diagram_json.from_data(graphs.create_diagram_data(node_count), "benchmark")
    analysis, node_name = analyze_diagram(diagram), graphs.get_middle_convolution(node_count)

    def edit_kernel_size(call_number):
        transaction = Transaction(diagram)
        node_edits.set_params(transaction, node_name, {"kernel_size": 3 + call_number})
        analysis.refresh(transaction.build_edit(""))

    return timing.time_median(edit_kernel_size)


def time_onnx_inference(node_count):
    def create_value_info(name, shape):
        return helper.make_tensor_value_info(name, TensorProto.FLOAT, shape)

    nodes = []
    for index in range(1, node_count):
        operator, weights, attributes = _ONNX_OPERATORS[index % 4]
        sources = [f"n{source}" for source in graphs.get_predecessors(index)]
        nodes.append(helper.make_node(operator, sources + weights, [f"n{index}"], **attributes))
    shapes = {"n0": ["batch", 64, 56, 56], "kernel": [64, 64, 3, 3], "vector": [64]}
    inputs = [create_value_info(name, shape) for name, shape in shapes.items()]
    outputs = [create_value_info(f"n{node_count - 1}", None)]
    model = helper.make_model(helper.make_graph(nodes, "residual", inputs, outputs))
    return timing.time_median(lambda _: shape_inference.infer_shapes(model, strict_mode=True))


if __name__ == "__main__":
    timers = {"full": time_full_inference, "local": time_local_edit, "onnx": time_onnx_inference}
    timing.exit_with_result({name: timer(int(sys.argv[1])) for name, timer in timers.items()})
