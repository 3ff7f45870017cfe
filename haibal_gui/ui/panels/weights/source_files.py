"""Assigns a weight file to a Define Weights block or a layer."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from PySide6.QtWidgets import QWidget

from haibal_gui.analysis.graph_analysis import ResolvedNode
from haibal_gui.core.errors import EditError
from haibal_gui.core.layer.config import parse_config
from haibal_gui.core.layer.weight_layouts import LAYOUTS, LayoutError
from haibal_gui.core.node_paths import NodePath, format_path, path_to_json
from haibal_gui.core.sizes.traced import format_shape
from haibal_gui.core.text_format import format_count, format_list
from haibal_gui.editing import node_edits
from haibal_gui.editing.placement import Point
from haibal_gui.editing.wiring import connect_to_node
from haibal_gui.layers.interface import DefineWeights
from haibal_gui.model.diagram import Transaction
from haibal_gui.model.nodes import Wire
from haibal_gui.serialization import arrays, referenced_files
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.panels.weights.candidate_dialog import CandidateDialog
from haibal_gui.ui.tasks.task_runner import TaskRunner
from haibal_gui.ui.widgets import dialogs
from haibal_gui.weights.source_files import BlockFiles, validate_block_files

WEIGHT_FILE_FILTER = (
    "Weights (*.safetensors *.pt *.pth *.bin *.ckpt "
    "*.npz *.npy *.h5 *.hdf5 *.keras *.json *.csv *.tsv *.txt)"
)

BlockParams = dict[str, Any]


def ask_weight_file(parent: QWidget, controller: DocumentController, title: str) -> Path | None:
    directory = controller.diagram.directory or Path.cwd()
    return next(
        iter(dialogs.prompt_open_paths(parent.window(), title, directory, WEIGHT_FILE_FILTER)), None
    )


def get_target_layer(
    controller: DocumentController, block: str
) -> tuple[NodePath, ResolvedNode] | None:
    """Return the path and node of the layer that `block` targets, or None if unresolved."""
    definition = controller.graph_analysis.definitions.by_node.get(block)
    resolved_node = (
        definition and definition.target and controller.graph_analysis.locate(definition.target)
    )
    if definition and definition.target and resolved_node and resolved_node.result.weights:
        return definition.target, resolved_node
    return None


class WeightFileAssigner:
    """Reads `file` in the background and assigns it, asking the user if that is ambiguous."""

    def __init__(
        self, parent: QWidget, controller: DocumentController, task_runner: TaskRunner, file: Path
    ) -> None:
        self._parent, self._controller, self._task_runner, self._file = (
            parent.window(),
            controller,
            task_runner,
            file,
        )
        self._target_graph = controller.document, controller.document.subnet_path

    def assign_to_block(self, block: str, weight: str | None = None, force: bool = False) -> None:
        """Assign the file to `block`, or to its `weight`.

        With `force`, a file that does not fit is assigned without confirmation.
        """

        def apply_params(params: BlockParams) -> None:
            with self._controller.record_edit(f"Use {self._file.name}") as transaction:
                node_edits.set_params(transaction, block, params)
            self._select_block(block)

        def read() -> None:
            if (target := get_target_layer(self._controller, block)) is None:
                raise EditError(f"Choose a layer for {block} first, and then give it the file.")
            values = self._controller.graph_analysis.results[block].config.values
            self._resolve_candidates(*target, values, weight, apply_params, force)

        self._open_file(read)

    def assign_to_layer(self, path: NodePath, position: Point) -> None:
        """Add a Define Weights block at `position`, on a branch off the layer at `path`."""

        def add(transaction: Transaction, params: BlockParams) -> str:
            block = node_edits.add_node(transaction, "DefineWeights", None, position)
            node_edits.set_params(transaction, block, {"name": path_to_json(path), **params})
            connect_to_node(transaction, Wire(str(path[0])), block)
            return block

        def apply_params(params: BlockParams) -> None:
            block = ""
            with self._controller.record_edit(f"Use {self._file.name}") as transaction:
                block = add(transaction, params)
            self._select_block(block)

        def read() -> None:
            if resolved_node := self._controller.graph_analysis.locate(path):
                self._resolve_candidates(
                    path,
                    resolved_node,
                    parse_config(DefineWeights, {}, {}).values,
                    None,
                    apply_params,
                    False,
                )

        self._open_file(read)

    def _select_block(self, block: str) -> None:
        self._controller.reveal_node((*self._controller.document.subnet_path, block))

    def _open_file(self, on_open: Callable[[], None]) -> None:
        from haibal_gui.weights.matching.candidates import get_binding_finder

        def done(_: object) -> None:
            if self._target_graph != (
                self._controller.document,
                self._controller.document.subnet_path,
            ):
                self._controller.status_message.emit(
                    f"{self._file.name} was not loaded: another graph is now open."
                )
                return
            try:
                on_open()
            except (EditError, LayoutError) as error:
                dialogs.show_message(self._parent, str(error))

        file = self._file
        self._task_runner.run_task(
            f"Reading {file.name}", lambda _: get_binding_finder(arrays.open_arrays(file)), done
        )

    def _resolve_candidates(
        self,
        path: NodePath,
        layer: ResolvedNode,
        block: Any,
        weight: str | None,
        apply_params: Callable[[BlockParams], None],
        force: bool,
    ) -> None:
        from haibal_gui.weights.source_candidates import list_match_candidates

        candidates, name = list_match_candidates(self._file, layer, block, weight), self._file.name
        reference = referenced_files.build_file_record(
            self._file, self._controller.diagram.directory
        )
        if len(candidates) == 1:
            apply_params(candidates[0].params)
            self._controller.status_message.emit(f"Read {name}: {candidates[0].title}.")
        elif candidates:
            question = (
                f"{name} fits {weight or format_path(path)} in {len(candidates):,} ways, which "
                "give "
                "different values. Select one."
            )
            titles = [candidate.title for candidate in candidates]
            CandidateDialog(
                self._parent, question, titles, lambda index: apply_params(candidates[index].params)
            ).open()
        elif weight:
            apply_params({"weights": {**block["weights"], weight: reference}})
        else:
            params, message = self._diagnose_mismatch(path, layer, block, reference)
            if force or dialogs.ask_question(self._parent, message, ["Use It Anyway"]):
                apply_params(params)

    def _diagnose_mismatch(
        self, path: NodePath, layer: ResolvedNode, block: Any, reference: BlockParams
    ) -> tuple[BlockParams, str]:
        """Return the block parameters of the closest match, and a message on why it fails."""
        from haibal_gui.weights.matching.candidates import split_key

        finder = BlockFiles(self._controller.diagram).get_finder(reference["file"])
        modules = list(dict.fromkeys(split_key(key)[0] for key in finder.entries))
        prefix = modules[0] if len(modules) == 1 else block["prefix"]
        nearest = finder.find_best_binding(finder.list_mappings(layer), prefix)
        layout = nearest.mapping.layout if nearest.keys else block["layout"]
        params = {**reference, "prefix": prefix, "layout": layout}
        summary = f"{self._file.name} does not fit {format_path(path)}."
        diagnostics = validate_block_files({**block, **params}, path, layer).diagnostics
        if nearest.keys and diagnostics:
            detail = f"{diagnostics[0].message} {diagnostics[0].hint}"
            return params, f"{summary} Read in {LAYOUTS[layout]}'s layout, {detail}".strip()
        file_arrays = (
            f"{key} {format_shape(entry.shape)}" for key, entry in finder.entries.items()
        )
        required_weights = (f"{w.name} {format_shape(w.shape)}" for w in layer.result.weights)
        return params, (
            f"{summary} It has {format_count(len(finder.entries), 'array')}: "
            f"{format_list(file_arrays)}. "
            f"The layer needs {format_list(required_weights, maximum=8)}, or the same in another "
            "layout."
        )
