"""Translation of single operators to layers. An operator that declines becomes an OnnxOp."""

from collections.abc import Callable

from haibal_gui.importers.onnx.graph import Operator, OperatorGraph, Value
from haibal_gui.importers.onnx.rewriting import Rewrite, try_rewrite
from haibal_gui.importers.onnx.translations import elementwise, spatial, tensors, weighted

# Each returns the first output of the layer that computes the operator's outputs.
TRANSLATIONS: dict[str, Callable[[Rewrite, Operator], Value]] = {
    **elementwise.TRANSLATIONS,
    **spatial.TRANSLATIONS,
    **tensors.TRANSLATIONS,
    **weighted.TRANSLATIONS,
}


def translate_operator(rewrite: Rewrite, operator: Operator) -> None:
    first = TRANSLATIONS[operator.op_type](rewrite, operator)
    outputs = first.producer.outputs if first.producer else [first]
    rewrite.commit(dict(zip(operator.outputs, outputs, strict=False)), [operator])


def translate_operators(graph: OperatorGraph) -> None:
    for operator in graph.iter_operators():
        if not operator.spec.domain and operator.op_type in TRANSLATIONS:
            try_rewrite(graph, operator, translate_operator)
