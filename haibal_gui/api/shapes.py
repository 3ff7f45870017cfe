"""The result of `resolve`: a read-only facade over an `Analysis`."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from haibal_gui.analysis import kv_cache
from haibal_gui.analysis.diagram_analysis import Analysis, Problem
from haibal_gui.analysis.explanations import find_path
from haibal_gui.analysis.provenance.tensor_entries import iter_weight_entries
from haibal_gui.api.node_refs import NodeRef, normalize_node_ref
from haibal_gui.api.notebook import format_shapes_html
from haibal_gui.backends import report
from haibal_gui.core.diagnostics import Severity
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.sizes.traced import Shape, to_json
from haibal_gui.core.text_format import format_count

JsonShape = tuple[int | str, ...]  # A symbolic size is an expression in Python's syntax.


class NodeShapes(NamedTuple):
    """The inferred output shapes, weight shapes and parameter count of one node."""

    name: str
    type: str
    outputs: list[JsonShape]  # Empty if the node or one of its ancestors has an error.
    weights: dict[str, JsonShape]
    parameters: int


class ProblemView:
    """An error, warning or note about one node."""

    def __init__(self, problem: Problem) -> None:
        self._problem = problem

    @property
    def node(self) -> str:
        """The top-level node that has or contains the problem."""
        return self._problem.node

    @property
    def path(self) -> NodePath:
        """The path to the node, through any subnet instances."""
        return self._problem.path

    @property
    def severity(self) -> Severity:
        return self._problem.severity

    @property
    def message(self) -> str:
        """The values, their upstream cause and the fix. Computed on first access."""
        return self._problem.message

    def __str__(self) -> str:
        return str(self._problem)

    def __repr__(self) -> str:
        return repr(self._problem)


class Shapes:
    """Inferred shapes by node name or path. Iteration yields top-level nodes in file order."""

    def __init__(self, analysis: Analysis) -> None:
        self._analysis = analysis

    @property
    def parameters(self) -> int:
        """The count of trainable and non-trainable parameters. Tied weights count once."""
        return self._analysis.top.costs.get_total().parameters

    @property
    def active_parameters(self) -> int:
        """The count of parameters that one token uses: all but those of unselected experts."""
        return self._analysis.top.costs.get_total().active_parameters

    def compute_kv_cache_bytes(
        self, batch: int = 1, length: int = kv_cache.DEFAULT_LENGTH, dtype: str | None = None
    ) -> int:
        """Return the bytes of cached keys and values. `dtype` defaults to that of the weights."""
        self._analysis.require_no_errors("size the KV cache")
        top = self._analysis.top
        dtype = dtype or kv_cache.get_default_cache_dtype(top)
        return kv_cache.compute_cache_bytes(
            kv_cache.count_cache_elements(top), batch, length, dtype
        )

    def __getitem__(self, node: NodeRef) -> NodeShapes:
        resolved_node = self._analysis.locate(find_path(self._analysis, normalize_node_ref(node)))
        assert resolved_node is not None
        graph_analysis, name = resolved_node.graph_analysis, resolved_node.node.name
        return NodeShapes(
            name,
            resolved_node.node.type,
            [_shape_to_json(tensor.shape) for tensor in resolved_node.result.outputs],
            {
                entry.name: _shape_to_json(entry.shape)
                for entry in iter_weight_entries(graph_analysis, name)
            },
            graph_analysis.costs.get_node_cost(name).parameters,
        )

    def __iter__(self) -> Iterator[NodeShapes]:
        return (self[node.name] for node in report.get_reported_nodes(self._analysis.top))

    def __contains__(self, name: str) -> bool:
        return name in self._analysis.top.results

    def problems(self) -> list[ProblemView]:
        """Return every problem: errors first, then in file order."""
        return [ProblemView(problem) for problem in self._analysis.list_problems()]

    def errors(self) -> list[ProblemView]:
        """Return the problems whose severity is "error"."""
        return [ProblemView(problem) for problem in self._analysis.list_errors()]

    def report(self) -> dict[str, Any]:
        """Return the data that `haibal shapes --json` prints."""
        return report.to_data(self._analysis)

    def __str__(self) -> str:
        return report.to_table(self._analysis)

    def _repr_html_(self) -> str:
        return format_shapes_html(self._analysis)

    def __repr__(self) -> str:
        errors = format_count(len(self.errors()), "error")
        return f"<Shapes: {format_count(self.parameters, 'parameter')}, {errors}>"


def _shape_to_json(shape: Shape) -> JsonShape:
    return tuple(map(to_json, shape))
