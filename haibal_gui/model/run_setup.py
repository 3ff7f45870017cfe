"""Updates of the saved input files and probes after nodes are renamed or moved."""

from collections.abc import Callable

from haibal_gui.core.node_paths import NodePath
from haibal_gui.model.diagram import Diagram, GraphId, Transaction
from haibal_gui.model.nodes import RunSetup, replace


def set_run_setup(transaction: Transaction, run_setup: RunSetup) -> None:
    if run_setup != transaction.diagram.metadata.run_setup:
        transaction.set_metadata(replace(transaction.diagram.metadata, run_setup=run_setup))


def map_run_paths(run_setup: RunSetup, change: Callable[[NodePath], NodePath]) -> RunSetup:
    """Return `run_setup` with `change` applied to the path of each Input and probe."""
    inputs = dict(run_setup.inputs)
    for name, input_file in run_setup.inputs.items():
        path = change((name,))
        if len(path) == 1 and path != (name,):
            del inputs[name]
            # The array in the file keeps its name.
            inputs[str(path[0])] = replace(input_file, key=input_file.key or name)
    probes = dict.fromkeys((change(path), output) for path, output in run_setup.probes)
    return RunSetup(inputs, tuple(probes))


def rename_probed_output(transaction: Transaction, old: str, new: str) -> None:
    """Rename output `old` to `new` in the probes on instances of the edited subnet."""
    diagram = transaction.diagram
    run_setup = diagram.metadata.run_setup
    probes = tuple(
        (path, new)
        if output == old and _find_node_type(diagram, path) == transaction.graph_id
        else (path, output)
        for path, output in run_setup.probes
    )
    set_run_setup(transaction, replace(run_setup, probes=probes))


def drop_deleted_nodes(diagram: Diagram) -> RunSetup:
    """Return the run setup of `diagram` without the entries of nodes that no longer exist."""
    run_setup = diagram.metadata.run_setup
    return RunSetup(
        {n: f for n, f in run_setup.inputs.items() if _find_node_type(diagram, (n,)) == "Input"},
        tuple(probe for probe in run_setup.probes if _find_node_type(diagram, probe[0])),
    )


def _find_node_type(diagram: Diagram, path: NodePath) -> str | None:
    node_type: GraphId = None
    for name in path:
        if isinstance(name, str):
            if node_type is not None and node_type not in diagram.metadata.subnets:
                return None
            if (node := diagram.get_graph(node_type).nodes.get(name)) is None:
                return None
            node_type = node.type
    return node_type
