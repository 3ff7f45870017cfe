"""Assemble a script from imports, constants, helpers and definitions."""

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass

from haibal_gui.analysis.diagram_analysis import Analysis
from haibal_gui.analysis.weight_tables import WeightKey
from haibal_gui.analysis.weights.definitions import collect_effective_definitions
from haibal_gui.analysis.weights.tying import iter_owned_weights
from haibal_gui.codegen.keras.emitter import KerasEmitter, find_colliding_names
from haibal_gui.codegen.python.emitter import Emitter
from haibal_gui.codegen.python.helper_sources import find_required_helpers
from haibal_gui.codegen.python.program import ScriptProgram
from haibal_gui.codegen.python.statements import format_docstring, format_statement
from haibal_gui.codegen.torch.emitter import TorchEmitter
from haibal_gui.core.errors import DiagramError, EditError
from haibal_gui.core.memory import pause_garbage_collection
from haibal_gui.core.node_paths import NodePath
from haibal_gui.core.text_format import format_list
from haibal_gui.model.diagram import GraphId
from haibal_gui.model.layer_classes import find_model_outputs
from haibal_gui.model.matching_rules import MatchingRuleIndex

TARGETS: dict[str, type[Emitter]] = {"keras": KerasEmitter, "pytorch": TorchEmitter}
_MAX_MAPPED_NODES = 100  # A statement with more nodes maps only its first line to them.


@dataclass(frozen=True)
class Script:
    """A generated script, with the line numbers of each node."""

    text: str
    lines: dict[tuple[GraphId, str], list[int]]  # One-based line numbers of each node.
    notes: list[str]  # One message for each feature that the code omits.
    loads_weights: bool
    _program: ScriptProgram

    def get_weight_keys(self) -> dict[NodePath, str]:
        """Return each layer's key prefix in a checkpoint that the framework saves."""
        return self._program.get_weight_keys()


def generate_script(analysis: Analysis, target: str, *, checkpoint: bool = False) -> Script:
    """Generate the `target` script. `checkpoint` is True if the caller supplies a checkpoint."""
    if target not in TARGETS:
        raise EditError(
            f'"{target}" is not a supported framework. Choose {format_list(TARGETS, "or")}.'
        )
    emitter_class, diagram = TARGETS[target], analysis.diagram
    analysis.require_no_errors(f"write {emitter_class.title} code")
    if not find_model_outputs(analysis.top.graph):
        raise DiagramError(
            f"Cannot write {emitter_class.title} code. The diagram has no layers. Add some."
        )
    with pause_garbage_collection():
        program = ScriptProgram(analysis, emitter_class, set())
        if emitter_class is KerasEmitter and (clashing := find_colliding_names(program)):
            program = ScriptProgram(analysis, emitter_class, clashing)
        checkpoint_config = diagram.metadata.checkpoint or {}
        has_checkpoint = bool(checkpoint or checkpoint_config.get("file"))
        definitions = collect_effective_definitions(analysis.top)
        loads = has_checkpoint or bool(definitions)
        program.defines_every_weight = loads and _defines_every_weight(
            analysis, definitions, has_checkpoint
        )
        return _assemble_script(program, loads)


def _defines_every_weight(
    analysis: Analysis, definitions: Container[WeightKey], has_checkpoint: bool
) -> bool:
    """Return whether each weight is in `definitions` or the checkpoint, without reading a file.

    A checkpoint must match every layer that no rule excludes from it.
    """
    paths = (
        path
        for path, _, weight in iter_owned_weights(analysis.top)
        if WeightKey(path, weight.name) not in definitions
    )
    if not has_checkpoint:
        return next(paths, None) is None
    try:
        rules = MatchingRuleIndex((analysis.diagram.metadata.checkpoint or {}).get("matching", []))
    except DiagramError:  # Reading the weights reports it.
        return False
    return not any((rule := rules.find_rule(path)) and rule.keys is None for path in paths)


def _assemble_script(program: ScriptProgram, loads: bool) -> Script:
    emitter_class, top = program.emitter_class, program.top
    emitters = [*program.definitions.values(), top]
    used = {emitter_class.weight_loader, "Path"} if loads else set()
    used = used.union(emitter_class.required_imports, *(emitter.used_names for emitter in emitters))
    helpers = find_required_helpers(emitter_class.target, used)
    used = used.union(*(helper.referenced_names for helper in helpers))
    text: list[str] = []
    lines: dict[tuple[GraphId, str], list[int]] = {}

    def add_block(block: Iterable[str], blank_line_count: int = 1) -> None:
        if block := list(block):
            text.extend([""] * blank_line_count * bool(text) + block)

    def add_definition(graph_id: GraphId, block: Iterable[tuple[str, Sequence[str]]]) -> None:
        text.extend(["", ""])
        previous_nodes: Sequence[str] = ()
        for line, nodes in block:
            text.append(line)
            for node in () if nodes is previous_nodes and len(nodes) > _MAX_MAPPED_NODES else nodes:
                lines.setdefault((graph_id, node), []).append(len(text))
            previous_nodes = nodes

    title = program.metadata.extra.get("title")
    add_block(
        format_docstring(
            f"{title if isinstance(title, str) else 'A model'}, in {emitter_class.title}.", 0
        )
    )
    for section in emitter_class.imports:
        add_block(_merge_imports(line for name, line in section.items() if name in used))
    add_block(
        line
        for constant in program.build_constant_statements(used)
        for line in format_statement(constant, 0)
    )
    add_block(
        [f'WEIGHTS = Path(__file__).with_suffix("{emitter_class.weights_extension}")'] * loads
    )
    for helper in helpers:
        add_block(helper.lines, blank_line_count=2)
    for emitter in emitters[:-1]:
        add_definition(emitter.graph_analysis.graph_id, emitter.iter_definition_lines())
    add_definition(None, top.iter_main_lines(loads))
    notes = [f"{format_list(nodes)}: {message}" for message, nodes in program.notes.items()]
    return Script("\n".join(text) + "\n", lines, notes, loads, program)


def _merge_imports(imports: Iterable[str]) -> list[str]:
    """Merge consecutive `from` imports of the same module into one line."""
    merged: list[str] = []
    for line in imports:
        module, _, name = line.partition(" import ")
        if name and merged and merged[-1].startswith(f"{module} import "):
            merged[-1] += f", {name}"
        else:
            merged.append(line)
    return merged
