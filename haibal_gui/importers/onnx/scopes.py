"""The module path of an operator, from the names that exporters write."""

import re

from onnx import NodeProto

_DYNAMO_SCOPES_KEY = "pkg.torch.onnx.name_scopes"


def parse_scope(node: NodeProto) -> tuple[str, ...]:
    """Return the path of the module that computes `node`, such as ("layers", "0", "mlp")."""
    for entry in node.metadata_props:
        if entry.key == _DYNAMO_SCOPES_KEY:
            # A Python list of the qualified names of the enclosing modules, and then the operator.
            names = re.findall(r"'([^']*)'", str(entry.value))
            return tuple(filter(None, names[-2].split("."))) if len(names) > 1 else ()
    scope: list[str] = []
    previous: list[str] = []
    # TensorFlow Lite joins the names of fused operators with semicolons.
    for component in filter(None, str(node.name).partition(";")[0].split("/")[:-1]):
        # TorchScript names an element of a container after it: "/blocks/blocks.0/conv/Conv".
        parts = component.split(".")
        is_element = len(parts) > len(previous) and parts[: len(previous)] == previous
        scope += parts[len(previous) :] if is_element else parts
        previous = parts
    return tuple(scope)
