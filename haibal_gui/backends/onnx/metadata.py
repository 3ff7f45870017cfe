"""The descriptive fields of an ONNX model, which a diagram keeps from import to export."""

from typing import Any

from onnx import ModelProto

from haibal_gui.backends.onnx.embedded_diagram import PROPERTY_PREFIX

METADATA_KEY = "onnx"  # In the diagram file.
_FIELD_TYPES = {"doc_string": str, "domain": str, "model_version": int}


def _is_valid(value: Any, expected_type: type) -> bool:
    if type(value) is not expected_type:
        return False
    return abs(value) < 2**63 if isinstance(value, int) else value == _repair_text(value)


def _repair_text(text: Any) -> str:
    """Return `text` with a replacement for each character that UTF-8 cannot encode."""
    content = text if isinstance(text, bytes) else str(text).encode(errors="replace")
    return content.decode(errors="replace")


def read_model_metadata(model: ModelProto) -> dict[str, Any]:
    fields = {name: getattr(model, name) for name in _FIELD_TYPES}
    fields = {name: x if isinstance(x, int) else _repair_text(x) for name, x in fields.items()}
    fields["graph_name"] = _repair_text(model.graph.name)
    fields["graph_doc_string"] = _repair_text(model.graph.doc_string)
    fields["properties"] = {
        _repair_text(x.key): _repair_text(x.value)
        for x in model.metadata_props
        if not str(x.key).startswith(PROPERTY_PREFIX)
    }
    return {name: value for name, value in fields.items() if value}


def write_model_metadata(model: ModelProto, metadata: Any) -> None:
    """Set the fields that `read_model_metadata` returned. Malformed entries are ignored."""
    fields = metadata if isinstance(metadata, dict) else {}
    for name, expected_type in _FIELD_TYPES.items():
        if _is_valid(fields.get(name), expected_type):
            setattr(model, name, fields[name])
    for name in ("name", "doc_string"):
        if _is_valid(value := fields.get(f"graph_{name}"), str):
            setattr(model.graph, name, value)
    properties = fields.get("properties")
    for key, value in properties.items() if isinstance(properties, dict) else ():
        model.metadata_props.add(key=_repair_text(key), value=_repair_text(value))
