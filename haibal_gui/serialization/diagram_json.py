"""The diagram file, `NAME.haibal.json`. docs/file-format.md describes it."""

import json
import re
from collections.abc import Iterable
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from haibal_gui.core import limits
from haibal_gui.core.errors import FileError
from haibal_gui.core.memory import pause_garbage_collection
from haibal_gui.core.node_paths import parse_node_path, path_to_json
from haibal_gui.core.text_format import find_closest_match, format_count
from haibal_gui.layers import LAYER_REGISTRY
from haibal_gui.model.diagram import Diagram, GraphId
from haibal_gui.model.layer_classes import REPEAT, RESERVED_TYPES
from haibal_gui.model.nodes import (
    DiagramMetadata,
    InputFile,
    ListedWires,
    Node,
    RunSetup,
    Subnet,
    Wire,
)
from haibal_gui.model.original_paths import ORIGINAL_PATHS_KEY
from haibal_gui.model.run_setup import drop_deleted_nodes

FORMAT = "haibal-diagram"
VERSION = 1
DIAGRAM_EXTENSION = ".haibal.json"

_Coordinate = Annotated[float, Meta(ge=-limits.MAX_COORDINATE, le=limits.MAX_COORDINATE)]
_Name = Annotated[str, Meta(min_length=1)]


class WireRecord(msgspec.Struct, gc=False):
    """A wire from one named output of a node."""

    node: str
    output: str | None = None


class NodeRecord(msgspec.Struct, gc=False):
    """A layer, a block, a note or an instance of a subnet."""

    name: _Name
    type: str
    params: dict[str, Any] | None = None
    inputs: dict[str, str | WireRecord | list[str | WireRecord] | None] | None = None
    shares: _Name | Annotated[list[str | int], Meta(min_length=1)] | None = None
    position: tuple[_Coordinate, _Coordinate] | None = None
    lanes: tuple[int, ...] = ()


class SubnetRecord(msgspec.Struct):
    """A reusable subnet. Its Input and Output nodes are its ports."""

    nodes: list[NodeRecord] = []
    params: dict[str, Any] = {}
    description: str = ""


class ProbeRecord(msgspec.Struct, omit_defaults=True):
    """A probe on one output of the node with this name or path."""

    node: _Name | Annotated[list[str | int], Meta(min_length=1)]
    output: str | None = None


class RunSetupRecord(msgspec.Struct, omit_defaults=True):
    """The input files and probes of the editor's runs."""

    inputs: dict[str, InputFile] = {}
    probes: list[ProbeRecord] = []


class DiagramRecord(msgspec.Struct):
    """A haibal-gui diagram."""

    format: Literal["haibal-diagram"]
    version: Annotated[int, Meta(ge=1, le=VERSION)]
    nodes: list[NodeRecord] = []
    variables: dict[str, Any] = {}
    subnets: dict[_Name, SubnetRecord] = {}
    checkpoint: str | dict[str, Any] | None = None
    run_setup: RunSetupRecord | None = None


_KNOWN_KEYS = {
    record: frozenset(record.__struct_fields__)
    for record in (WireRecord, NodeRecord, SubnetRecord, DiagramRecord)
}
_EMPTY_DICT: dict[str, Any] = {}


def is_diagram(data: Any) -> bool:
    return isinstance(data, dict) and data.get("format") == FORMAT


def from_data(data: Any, source: object) -> Diagram:
    """Build a diagram from parsed JSON. `source` names it in error messages."""
    if not is_diagram(data):
        raise FileError(f'{source} is not a diagram: it lacks "format": "{FORMAT}".')
    if type(version := data.get("version")) is int and version > VERSION:
        raise FileError(
            f"{source} has format version {version}, and this haibal-gui reads up to {VERSION}. "
            "Upgrade haibal-gui to open it."
        )
    with pause_garbage_collection():
        try:
            record = msgspec.convert(data, DiagramRecord)
        except msgspec.ValidationError as error:
            raise FileError(
                f"{source}: {_add_error_location(str(error), data)}. Correct that value."
            ) from error
        if "nodes" not in data and (similar_key := find_closest_match("nodes", data)):
            raise FileError(f'{source} has "{similar_key}" but no "nodes". Rename that key.')
        node_count = len(record.nodes) + sum(
            len(subnet.nodes) for subnet in record.subnets.values()
        )
        if node_count > limits.MAX_NODE_COUNT:
            raise FileError(
                f"{source} has {format_count(node_count, 'node')}; the limit is "
                f"{limits.MAX_NODE_COUNT:,}."
            )
        graphs: dict[GraphId, list[Node]] = {None: _parse_nodes(record.nodes, data, source)}
        subnets = {}
        for name, subnet in record.subnets.items():
            raw = data["subnets"][name]
            if name in RESERVED_TYPES:
                raise FileError(f'{source}: a subnet cannot be called "{name}". Rename it.')
            if REPEAT in subnet.params:
                raise FileError(f'{source}: subnet {name} has a parameter "repeat". Rename it.')
            graphs[name] = _parse_nodes(subnet.nodes, raw, f"{source}, subnet {name}")
            subnets[name] = Subnet(
                subnet.params, subnet.description, _get_unknown_keys(raw, SubnetRecord)
            )
        checkpoint = record.checkpoint
        if isinstance(checkpoint, str):
            checkpoint = {"file": checkpoint}
        metadata = DiagramMetadata(
            record.variables,
            subnets,
            checkpoint,
            _get_unknown_keys(data, DiagramRecord),
            _parse_run_setup(record.run_setup or RunSetupRecord(), source),
        )
        return Diagram(metadata, graphs)


def _parse_run_setup(record: RunSetupRecord, source: object) -> RunSetup:
    probes = []
    for index, probe in enumerate(record.probes):
        if (path := parse_node_path(probe.node)) is None:
            raise FileError(f'{source}: "node" of probe {index} must start with a name.')
        probes.append((path, probe.output))
    return RunSetup(record.inputs, tuple(dict.fromkeys(probes)))


def _serialize_run_setup(run_setup: RunSetup) -> Any:
    probes = [ProbeRecord(path_to_json(path), output) for path, output in run_setup.probes]
    return msgspec.to_builtins(RunSetupRecord(run_setup.inputs, probes))


def _add_error_location(message: str, data: Any) -> str:
    """Append the subnet and node names to a validation `message` that has only an index."""
    graph_data, names = data, []
    if "`$.subnets[...]" in message:
        for name, graph_data in data["subnets"].items():
            try:
                msgspec.convert(graph_data, SubnetRecord)
            except msgspec.ValidationError:
                names.append(f'subnet "{name}"')
                break
    match = re.search(r"\.nodes\[(\d+)\]", message)
    node = graph_data["nodes"][int(match[1])] if match else None
    if isinstance(node, dict) and isinstance(name := node.get("name"), str) and name:
        names.append(f'node "{name}"')
    return f"{message} ({', '.join(names)})" if names else message


def _get_unknown_keys(raw: dict[str, Any], record: Any) -> dict[str, Any]:
    known = _KNOWN_KEYS[record]
    return (
        _EMPTY_DICT if known.issuperset(raw) else {k: v for k, v in raw.items() if k not in known}
    )


def _parse_nodes(
    records: list[NodeRecord], graph_data: dict[str, Any], source: object
) -> list[Node]:
    nodes: dict[str, Node] = {}
    for order, (record, raw) in enumerate(zip(records, graph_data.get("nodes", ()), strict=True)):
        if record.name in nodes:
            raise FileError(
                f"{source}: nodes {nodes[record.name].order:.0f} and {order} are both named "
                f'"{record.name}". Rename one.'
            )
        inputs: dict[str, tuple[Wire, ...]] = {}
        for port, raw_wires in (raw.get("inputs") or _EMPTY_DICT).items():
            if type(raw_wires) is list:
                inputs[port] = ListedWires(map(_parse_wire, raw_wires))
            elif raw_wires is not None:
                inputs[port] = (_parse_wire(raw_wires),)
        shares = None if record.shares is None else parse_node_path(record.shares)
        if record.shares is not None and shares is None:
            raise FileError(f'{source}: "shares" of node "{record.name}" must start with a name.')
        nodes[record.name] = Node(
            record.name,
            record.type,
            record.params or _EMPTY_DICT,
            inputs,
            record.position,
            shares,
            record.lanes,
            order,
            _get_unknown_keys(raw, NodeRecord),
        )
    return list(nodes.values())


def _parse_wire(raw: str | dict[str, Any]) -> Wire:
    if isinstance(raw, str):
        return Wire(raw)
    extra = _get_unknown_keys(raw, WireRecord)
    return Wire(raw["node"], raw.get("output"), json.dumps(extra) if extra else "")


_dumps = json.JSONEncoder(ensure_ascii=False).encode


def to_text(diagram: Diagram) -> str:
    """Serialize `diagram` with one node per line, so that editing a node changes one line."""
    metadata = diagram.metadata
    members = {"format": FORMAT, "version": VERSION, "variables": metadata.variables}
    members["run_setup"] = _serialize_run_setup(drop_deleted_nodes(diagram))
    rules = (metadata.checkpoint or {}).get("matching")
    has_rules = isinstance(rules, list) and bool(rules)
    members |= {"checkpoint": None if has_rules else metadata.checkpoint, **metadata.extra}
    original_paths = members.get(ORIGINAL_PATHS_KEY)
    if isinstance(original_paths, list):
        del members[ORIGINAL_PATHS_KEY]
    text = _format_unclosed_object(
        {key: value for key, value in members.items() if value or key in metadata.extra}
    )
    if isinstance(original_paths, list):
        text += f'"{ORIGINAL_PATHS_KEY}": {_format_list_lines(original_paths)}, '
    if metadata.checkpoint and has_rules:
        text += _format_checkpoint(metadata.checkpoint)
    if metadata.subnets:
        subnets = []
        for name, subnet in metadata.subnets.items():
            subnet_members = {"description": subnet.description, "params": subnet.params}
            subnet_members = {
                key: value for key, value in subnet_members.items() if value
            } | subnet.extra
            nodes = _format_nodes(diagram.get_graph(name).list_in_file_order(), "  ")
            subnets.append(f"  {_dumps(name)}: {_format_unclosed_object(subnet_members)}{nodes}}}")
        text += '"subnets": {\n' + ",\n".join(subnets) + "\n}, "
    text += _format_nodes(diagram.get_graph().list_in_file_order(), "") + "}\n"
    try:
        text.encode()
    except UnicodeEncodeError as error:  # A file's name may be in any encoding.
        name = text[text.rfind('"', 0, error.start) : text.find('"', error.end) + 1]
        raise FileError(
            f"A diagram cannot store {name:.200}, which is not Unicode text. "
            "Rename it, or use a UTF-8 locale."
        ) from error
    return text


def _format_checkpoint(checkpoint: dict[str, Any]) -> str:
    """Serialize `checkpoint` with one matching rule per line."""
    rest = {key: value for key, value in checkpoint.items() if key != "matching"}
    rules = _format_list_lines(checkpoint["matching"])
    return f'"checkpoint": {_format_unclosed_object(rest)}"matching": {rules}}}, '


def _format_list_lines(items: list[Any]) -> str:
    """Serialize `items` as a JSON array with one item per line."""
    return "[" + ",".join(f"\n  {_dumps(item)}" for item in items) + "\n]"


def _format_unclosed_object(members: dict[str, Any]) -> str:
    """Serialize `members` as a JSON object without its closing brace."""
    return _dumps(members)[:-1] + (", " if members else "")


def _format_nodes(nodes: Iterable[Node], indent: str) -> str:
    lines = ",".join([f"\n{indent}  {_dumps(_serialize_node(node))}" for node in nodes])
    return f'"nodes": [{lines}\n{indent}]'


def _serialize_node(node: Node) -> dict[str, Any]:
    data: dict[str, Any] = {"name": node.name, "type": node.type}
    if node.params:
        data["params"] = node.params
    if node.inputs:
        ports = LAYER_REGISTRY[node.type].ports if node.type in LAYER_REGISTRY else _EMPTY_DICT
        data["inputs"] = inputs = {}
        for name, wires in node.inputs.items():
            is_list = ports[name].is_list if name in ports else isinstance(wires, ListedWires)
            wire_data = [_serialize_wire(wire) for wire in wires]
            inputs[name] = wire_data if is_list or len(wire_data) != 1 else wire_data[0]
    if node.shares:
        data["shares"] = path_to_json(node.shares)
    if node.position:
        data["position"] = [
            int(coordinate) if coordinate == int(coordinate) else coordinate
            for coordinate in node.position
        ]
    if node.lanes:
        data["lanes"] = node.lanes
    return data | node.extra if node.extra else data


def _serialize_wire(wire: Wire) -> str | dict[str, Any]:
    if wire.output is None and not wire.extra:
        return wire.node
    named = {} if wire.output is None else {"output": wire.output}
    return {"node": wire.node, **named, **json.loads(wire.extra or "{}")}
