"""Numeric tensors that replace a classifier's map and string outputs, which no wire can carry."""

from typing import NamedTuple

from onnx import GraphProto, TensorProto

_ML_DOMAIN = "ai.onnx.ml"


class OutputSubstitute(NamedTuple):
    value_name: str
    caution: str


def find_output_substitutes(graph: GraphProto) -> dict[str, OutputSubstitute]:
    """Return the substitute of each output of `graph` that has one, by output name."""
    producers = {name: node for node in graph.node for name in node.output}
    substitutes = {}
    for output in graph.output:
        node = producers.get(output.name)
        if node is None or node.domain != _ML_DOMAIN or not node.input:
            continue
        is_string = output.type.tensor_type.elem_type == TensorProto.STRING
        if node.op_type == "ZipMap":
            caution = "The file outputs a map by class label. This is its values."
            substitutes[output.name] = OutputSubstitute(node.input[0], caution)
        elif node.op_type == "ArrayFeatureExtractor" and is_string:
            caution = "The file outputs a class label as a string. This is its index."
            substitutes[output.name] = OutputSubstitute(node.input[-1], caution)
    return substitutes
