"""The action table, from which menus, the toolbar and docs/shortcuts.md are generated."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

from haibal_gui.io import registry
from haibal_gui.ui.app.workspace import Workspace
from haibal_gui.ui.canvas.metric_colours import COST_METRICS
from haibal_gui.ui.commands import folding, hub, structure, torch_import, verification
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.panels.diff import commands as comparing
from haibal_gui.ui.panels.run import commands as running
from haibal_gui.ui.panels.training import commands as training
from haibal_gui.ui.panels.weights import commands as weights
from haibal_gui.ui.widgets import theme

ActionHandler = Callable[[Workspace], object]
EnabledPredicate = Callable[[DocumentController], object]

# macOS reserves these shortcuts. There, Qt's Ctrl is the Cmd key, and Meta is the Control key.
MACOS_SHORTCUTS = {
    "Ctrl+Space": "Ctrl+Shift+A",
    "Ctrl+H": "Ctrl+Shift+H",
    "Ctrl+Tab": "Meta+Tab",
    "Ctrl+Shift+Tab": "Meta+Shift+Tab",
}


class ActionSpec(NamedTuple):
    """The declaration of a command: its label, handler, shortcuts and enabled state."""

    name: str
    text: str
    tip: str
    handler: ActionHandler
    shortcuts: str = ""  # Several are separated by "; ". Qt turns Ctrl into Cmd on a Mac.
    icon: str = ""
    is_enabled: EnabledPredicate | None = None  # None means always enabled.
    is_checked: Callable[[Workspace], bool] | None = None
    is_view_only: bool = False  # Changes only the view, so it need not wait for pending edits.

    @property
    def title(self) -> str:
        return self.text.replace("&", "").rstrip("…")

    def list_shortcuts(self, platform: str) -> list[str]:
        """Return the key sequences for `platform`, which is a value of `sys.platform`."""
        replacements = MACOS_SHORTCUTS if platform == "darwin" else {}
        return [replacements.get(keys, keys) for keys in self.shortcuts.split("; ") if keys]


class MenuSpec(NamedTuple):
    """The declaration of a menu or submenu."""

    title: str
    items: tuple[ActionSpec | MenuSpec | None, ...]  # None is a separator.


def _has_selection(editor: DocumentController) -> object:
    return editor.selection


def _has_nodes(editor: DocumentController) -> object:
    return editor.graph_analysis.graph.nodes


def _has_multiple_selection(editor: DocumentController) -> object:
    return len(editor.selection) > 1


def _build_export_action(exporter: registry.Exporter) -> ActionSpec:
    to = exporter.name if exporter.is_selected_by_name else None
    return ActionSpec(
        f"export_{exporter.name}",
        f"{exporter.label}…",
        exporter.description,
        lambda w: w.files.prompt_and_export(exporter.label, exporter.extension, to=to),
        is_enabled=_has_nodes,
    )


def _build_export_menu() -> MenuSpec:
    groups: dict[str, list[ActionSpec]] = {}
    for exporter in registry.EXPORTERS:
        if exporter.menu_group:
            groups.setdefault(exporter.menu_group, []).append(_build_export_action(exporter))
    items = [item for actions in groups.values() for item in (None, *actions)]
    return MenuSpec("&Export", tuple(items[1:]))


def _build_align_action(name: str, axis: int, fraction: float, edge_name: str) -> ActionSpec:
    def run(window: Workspace) -> None:
        structure.align_selection(window.editor, axis, fraction)

    return ActionSpec(
        f"align_{name.lower()}",
        name,
        f"Align the selected nodes' {edge_name}",
        run,
        is_enabled=_has_multiple_selection,
    )


def _build_dock_action(
    name: str, text: str, tip: str, keys: str = "", icon: str = ""
) -> ActionSpec:
    return ActionSpec(
        name,
        text,
        tip,
        lambda w: w.toggle_dock(name),
        keys,
        icon,
        is_checked=lambda w: w.is_dock_open(name),
    )


def _build_direction_action(title: str, vertical: bool) -> ActionSpec:
    return ActionSpec(
        title.lower().replace(" ", "_"),
        f"&{title}",
        f"Lay out this graph from {title.lower()}",
        lambda w: structure.clean_up_layout(w, vertical),
        is_checked=lambda w: w.canvas.scene.is_vertical == vertical,
    )


def _build_colour_action(name: str) -> ActionSpec:
    metric = COST_METRICS.get(name)
    title = metric.title if metric else "Category"
    return ActionSpec(
        f"colour_{name}",
        f"&{title}",
        f"Colour the nodes by: {title}",
        lambda w: w.canvas.set_metric(metric),
        is_checked=lambda w: w.canvas.colour_metric is metric,
        is_view_only=True,
    )


def _build_theme_action(name: str, tip: str) -> ActionSpec:
    return ActionSpec(
        f"theme_{name}",
        f"&{name.title()}",
        tip,
        lambda w: w.set_theme(name),
        is_checked=lambda w: theme.get_preference() == name,
    )


RECENT_MENU = MenuSpec("Open &Recent", ())


# fmt: off
MENUS = (
    MenuSpec(
        "&File",
        (
            ActionSpec("new", "&New", "Start a diagram in a new tab",
                   lambda w: w.files.create_document(), "Ctrl+N", "file-plus"),
            ActionSpec("open", "&Open…", f"Open {registry.describe_importers()}",
                   lambda w: w.files.prompt_and_open(), "Ctrl+O", "folder-open"),
            ActionSpec("open_hub", "Open from &Hugging Face…", "Open a published model by name",
                   lambda w: hub.HubDialog(w, w.files).open()),
            ActionSpec("import_torch", "Import Py&Torch Model…",
                   "Run a Python file or a .pt2 archive, and open its model",
                   lambda w: torch_import.TorchImportDialog(w).open()),
            RECENT_MENU,
            ActionSpec("examples", "E&xamples…", "Browse the examples",
                   lambda w: w.show_gallery(), "Ctrl+Shift+O", "squares-four"),
            None,
            ActionSpec("save", "&Save", "Save the diagram as JSON",
                   lambda w: w.files.save_document(), "Ctrl+S", "floppy-disk"),
            ActionSpec("save_as", "Save &As…", "Save under another name",
                   lambda w: w.files.save_document_as(), "Ctrl+Shift+S"),
            _build_export_menu(),
            MenuSpec(
                "Compare &With",
                (
                    ActionSpec("compare_file", "&File…", "Show what changed from another model",
                           comparing.compare_with_file),
                    ActionSpec("compare_tab", "Another &Tab…", "Show what changed from another tab",
                           comparing.compare_with_tab, is_enabled=lambda e: len(e.documents) > 1),
                    ActionSpec("compare_saved", "&Saved Version", "Show the unsaved changes",
                           comparing.compare_with_saved_version,
                           is_enabled=lambda e: e.diagram.source),
                    ActionSpec("compare_run", "Training &Run…", "Show what changed since a run",
                           comparing.compare_with_run, is_enabled=lambda e: e.diagram.source),
                ),
            ),
            None,
            ActionSpec("close", "&Close Tab", "Close this diagram",
                lambda w: w.files.close_document(),
               "Ctrl+W"),
            ActionSpec("quit", "&Quit", "Close the window", lambda w: w.close(), "Ctrl+Q"),
        ),
    ),
    MenuSpec(
        "&Edit",
        (
            ActionSpec("undo", "&Undo", "Undo the last change",
                   lambda w: w.editor.undo(), "Ctrl+Z", "arrow-counter-clockwise",
                   lambda e: e.document.history.undo_stack),
            ActionSpec("redo", "&Redo", "Redo the last undone change",
                   lambda w: w.editor.redo(), "Ctrl+Shift+Z; Ctrl+Y", "arrow-clockwise",
                   lambda e: e.document.history.redo_stack),
            None,
            ActionSpec("cut", "Cu&t", "Move the selection to the clipboard",
                   lambda w: w.clipboard_commands.cut_selection(), "Ctrl+X",
                   is_enabled=_has_selection),
            ActionSpec("copy", "&Copy", "Copy the selection as JSON text",
                   lambda w: w.clipboard_commands.copy_selection(), "Ctrl+C",
                   is_enabled=_has_selection),
            ActionSpec("paste", "&Paste", "Add copied nodes or a snippet at the pointer",
                   lambda w: w.clipboard_commands.paste_clipboard(), "Ctrl+V"),
            ActionSpec("duplicate", "&Duplicate", "Add a copy of the selection below it",
                   lambda w: w.clipboard_commands.duplicate_selection(), "Ctrl+D",
                   is_enabled=_has_selection),
            ActionSpec("delete", "De&lete", "Remove the selected nodes or wire",
                   lambda w: structure.delete_selection(w.editor), "Del; Backspace", "trash",
                   lambda e: e.selection or e.document.selected_wire),
            ActionSpec("rejoin", "Delete and Re&join",
                   "Remove the selected nodes and reconnect their neighbours",
                   lambda w: structure.delete_selection(w.editor, rejoin=True),
                   "Ctrl+Del; Ctrl+Backspace",
                   is_enabled=_has_selection),
            None,
            ActionSpec("select_all", "Select &All", "Select every node",
                   lambda w: w.editor.set_selection(w.editor.graph_analysis.graph.nodes), "Ctrl+A",
                       is_enabled=_has_nodes),
            ActionSpec("find", "&Find…", "Find a node by name, type or parameter",
                   lambda w: w.canvas.find_popup.start_search(), "Ctrl+F", "magnifying-glass",
                   _has_nodes),
        ),
    ),
    MenuSpec(
        "&Diagram",
        (
            ActionSpec("quick_drop", "&Quick Drop…", "Add a layer by typing its name",
                   lambda w: w.canvas.open_quick_drop(), "Ctrl+Space", "plus-circle"),
            ActionSpec("replace", "Re&place With…", "Change the layer's type, keeping its wires",
                   lambda w: w.canvas.quick_drop_popup.open_to_replace(list(w.editor.selection)),
                   "Ctrl+P",
                   is_enabled=_has_selection),
            ActionSpec("rename", "Re&name", "Edit the node's name in place",
                   lambda w: w.canvas.inline_editor.edit_node(next(iter(w.editor.selection))), "F2",
                   is_enabled=lambda e: e.selected_node),
            ActionSpec("parameters", "Edit Para&meters", "Focus the first field of the inspector",
                   lambda w: w.edit_parameters(), "Ctrl+E"),
            ActionSpec("note", "Add N&ote", "Add a text note at the pointer",
                   lambda w: structure.add_annotation(w, "Note"), "Ctrl+Shift+N", "note"),
            ActionSpec("frame", "Add &Frame", "Put a titled frame around the selection",
                   lambda w: structure.add_annotation(w, "Frame"), "Ctrl+Shift+F", "frame-corners"),
            None,
            ActionSpec("subnet", "Create &Subnet…", "Extract the selection into a reusable subnet",
                   structure.create_subnet, "Ctrl+G", "stack", _has_selection),
            ActionSpec("enter", "Open Su&bnet", "Open the graph of the selected subnet",
                   lambda w: w.canvas.open_node(next(iter(w.editor.selection))), "Ctrl+Down",
                   is_enabled=structure.is_instance_selected),
            ActionSpec("leave", "&Leave Subnet", "Return to the parent graph",
                   lambda w: w.editor.leave_subnet(), "Ctrl+Up",
                   is_enabled=lambda e: e.document.subnet_path),
            ActionSpec("expand", "E&xpand Subnet in Place",
                   "Show the subnet's nodes inside it, or hide them again",
                   structure.toggle_expansion, "Ctrl+Shift+E",
                   is_enabled=structure.is_instance_selected,
                   is_checked=lambda w: structure.is_instance_expanded(w.editor)),
            ActionSpec("unpack", "Unpac&k Subnet", "Replace the subnet by the nodes inside it",
                   lambda w: structure.inline_selected_subnet(w.editor), "Ctrl+Shift+G",
                   is_enabled=structure.is_instance_selected),
            ActionSpec("fold", "Fol&d Repeated Blocks",
                   "Replace equal blocks by instances of one subnet",
                   folding.fold_blocks, "Ctrl+Alt+G", is_enabled=lambda e: e.diagram.nodes),
            ActionSpec("snippet", "Create Sn&ippet…",
                   "Embed the selection or the whole diagram in a PNG",
                   lambda w: w.clipboard_commands.create_snippet(), "Ctrl+Shift+C", "image",
                   _has_nodes),
            None,
            ActionSpec("clean_up", "Clean &Up Diagram", "Lay out the selection, or everything",
                   structure.clean_up_layout, "Ctrl+U", "magic-wand", _has_nodes),
            MenuSpec(
                "D&irection",
                (
                    _build_direction_action("Left to Right", vertical=False),
                    _build_direction_action("Top to Bottom", vertical=True),
                ),
            ),
            MenuSpec(
                "&Align",
                (
                    _build_align_action("Left", 0, 0, "left edges"),
                    _build_align_action("Centre", 0, 0.5, "centres"),
                    _build_align_action("Right", 0, 1, "right edges"),
                    None,
                    _build_align_action("Top", 1, 0, "tops"),
                    _build_align_action("Middle", 1, 0.5, "middles"),
                    _build_align_action("Bottom", 1, 1, "bottoms"),
                    None,
                    ActionSpec("spread_across", "Distribute Across",
                           "Make the gaps from left to right equal",
                           lambda w: structure.distribute_selection(w.editor, 0),
                           is_enabled=_has_multiple_selection),
                    ActionSpec("spread_down", "Distribute Down",
                           "Make the gaps from top to bottom equal",
                           lambda w: structure.distribute_selection(w.editor, 1),
                           is_enabled=_has_multiple_selection),
                ),
            ),
            ActionSpec("broken_wires", "Remove Broken &Wires",
                   "Remove wires that are dangling or form a cycle",
                   lambda w: structure.remove_broken_wires(w.editor), "Ctrl+B",
                   is_enabled=_has_nodes),
        ),
    ),
    MenuSpec(
        "&Model",
        (
            ActionSpec("run", "&Run", "Compute the outputs and the probes",
                   running.run_model, "Ctrl+R", "play", lambda e: e.diagram.nodes),
            ActionSpec("profile", "Pro&file", "Measure the time of each layer",
                   running.profile_layers, is_enabled=lambda e: e.diagram.nodes),
            ActionSpec("compare", "&Compare with Expected…",
                   "Find the first layer that differs from reference arrays",
                   lambda w: running.show_run_panel(w).choose_expected_file(),
                   is_enabled=lambda e: e.diagram.nodes),
            ActionSpec("verify", "Veri&fy Against Source",
                   "Compare the diagram with the ONNX file that it came from",
                   verification.verify_model, is_enabled=verification.has_onnx_source),
            None,
            ActionSpec("probe", "&Probe", "Run, and show the tensor of the selected wire or node",
                   lambda w: running.show_run_panel(w).add_probe(
                       running.get_selected_output(w.editor)),
                   "Ctrl+Shift+R", is_enabled=running.get_selected_output),
            ActionSpec("probe_scores", "Probe Attention &Scores",
                "Run, and show a map for each head",
                   lambda w: running.show_run_panel(w).add_probe(
                       running.get_selected_scores(w.editor)),
                   is_enabled=running.get_selected_scores),
            ActionSpec("remove_probe", "Rem&ove Probe", "Stop watching the selected wire or node",
                   lambda w: running.show_run_panel(w).remove_probes(
                       running.get_selected_probes(w.editor)),
                   is_enabled=running.get_selected_probes),
            None,
            _build_dock_action("run_dock", "Run Pa&nel", "Choose inputs, and see the results"),
            _build_dock_action("code_dock", "Co&de", "Show the Keras or PyTorch code", "Ctrl+K",
                "code"),
            None,
            ActionSpec("load_checkpoint", "&Load Checkpoint…",
                   "Match a file of trained weights to the layers",
                   weights.load_checkpoint, is_enabled=_has_nodes),
            ActionSpec("download_weights", "Download Wei&ghts",
                   "Fetch the weights of a model that was opened from Hugging Face",
                   hub.download_weights, is_enabled=hub.can_download_weights),
            ActionSpec("review_matching", "Review &Matching…",
                   "See and correct which array each weight reads",
                   weights.review_matching, is_enabled=weights.get_checkpoint_reference),
            ActionSpec("remove_checkpoint", "Remo&ve Checkpoint",
                   "Remove the checkpoint reference and its matching",
                   weights.remove_checkpoint, is_enabled=lambda e: e.diagram.metadata.checkpoint),
            None,
            _build_dock_action("values_dock", "&Weight Values", "See the selected layer's values",
                  "Ctrl+Shift+V", "chart-bar"),
            ActionSpec("export_weights", "&Export Weights…", "Write weights in any layout",
                   weights.export_weights, is_enabled=_has_nodes),
            ActionSpec("export_labview", "Export for La&bVIEW…", "Write a table for each weight",
                   lambda w: weights.export_weights(w, labview=True), is_enabled=_has_nodes),
        ),
    ),
    MenuSpec(
        "&Train",
        (
            ActionSpec("train", "&Train", "Start a run on the diagram's data and settings",
                   lambda w: training.show_train_panel(w).start_training(), "Ctrl+T",
                   is_enabled=lambda e: e.diagram.nodes),
            _build_dock_action("train_dock", "Train &Panel",
                   "Choose data and settings, evaluate, and compare runs", "Ctrl+Shift+T",
                   "chart-line-up"),
            None,
            ActionSpec("freeze", "&Freeze", "Exclude the selected nodes from training",
                   lambda w: training.set_selection_trainable(w.editor, False),
                   is_enabled=_has_selection),
            ActionSpec("freeze_upstream", "Freeze Up&stream",
                   "Freeze the selected nodes and everything before them",
                   lambda w: training.set_selection_trainable(w.editor, False, upstream=True),
                   is_enabled=_has_selection),
            ActionSpec("unfreeze", "&Unfreeze", "Train the selected nodes again",
                   lambda w: training.set_selection_trainable(w.editor, True),
                   is_enabled=_has_selection),
            ActionSpec("unfreeze_upstream", "Unfreeze Upstrea&m",
                   "Unfreeze the selected nodes and everything before them",
                   lambda w: training.set_selection_trainable(w.editor, True, upstream=True),
                   is_enabled=_has_selection),
        ),
    ),
    MenuSpec(
        "&View",
        (
            ActionSpec("zoom_in", "Zoom &In", "Increase the zoom",
                   lambda w: w.canvas.zoom_by(1.25), "Ctrl++; Ctrl+=", "magnifying-glass-plus",
                   is_view_only=True),
            ActionSpec("zoom_out", "Zoom &Out", "Decrease the zoom",
                   lambda w: w.canvas.zoom_by(0.8), "Ctrl+-", "magnifying-glass-minus",
                   is_view_only=True),
            ActionSpec("fit", "&Fit", "Show the whole diagram",
                   lambda w: w.canvas.fit_view(), "Ctrl+0", "corners-out",
                   is_view_only=True),
            ActionSpec("actual_size", "&Actual Size", "Zoom to 100%",
                   lambda w: w.canvas.zoom_by(1 / w.canvas.view.zoom), "Ctrl+1", is_view_only=True),
            ActionSpec("fit_selection", "Fit Se&lection", "Show the selected nodes",
                   lambda w: w.canvas.fit_view(w.editor.selection), "Ctrl+2",
                   is_enabled=_has_selection, is_view_only=True),
            None,
            _build_dock_action("palette_dock", "&Palette", "Show the layers that can be dragged"),
            _build_dock_action("inspector_dock", "I&nspector", "Show the selection's parameters"),
            _build_dock_action("shapes_dock", "&Shapes", "Show every tensor and cost"),
            _build_dock_action(
                "problems_dock",
                "P&roblems",
                "List the problems, with their fixes",
                "Ctrl+L",
                "warning-circle",
            ),
            ActionSpec("minimap", "&Minimap", "Show the whole diagram in a corner",
                   lambda w: w.toggle_minimap(), is_checked=lambda w: w.canvas.minimap.is_enabled),
            ActionSpec("snap", "Snap to &Grid", "Keep dragged nodes on the grid",
                   lambda w: w.toggle_snapping(), is_checked=lambda w: w.canvas.snap_to_grid),
            MenuSpec("Colo&ur By", tuple(map(_build_colour_action, ("category", *COST_METRICS)))),
            MenuSpec(
                "&Theme",
                (
                    _build_theme_action("system", "Follow the system"),
                    _build_theme_action("light", "Dark on light"),
                    _build_theme_action("dark", "Light on dark"),
                ),
            ),
            None,
            ActionSpec("next_tab", "Ne&xt Tab", "Go to the next diagram",
                   lambda w: w.tabs.cycle_tab(1), "Ctrl+Tab; Ctrl+PgDown"),
            ActionSpec("previous_tab", "Pre&vious Tab", "Go to the previous diagram",
                   lambda w: w.tabs.cycle_tab(-1), "Ctrl+Shift+Tab; Ctrl+PgUp"),
        ),
    ),
    MenuSpec(
        "&Help",
        (
            _build_dock_action(
                "help_dock",
                "&Layer Help",
                "Read about the selected layer",
                "Ctrl+H; F1",
                "question",
            ),
            ActionSpec("shortcuts", "&Shortcuts", "List the keys and gestures",
                   lambda w: w.shortcuts_requested.emit(), "Ctrl+/"),
            ActionSpec("about", "&About", "Show the version", lambda w: w.show_about()),
        ),
    ),
)

TOOLBAR = (
    "new", "open", "save", "examples", None,
    "undo", "redo", None,
    "quick_drop", "note", "frame", "subnet", "snippet", "clean_up", None,
    "find", "zoom_out", "zoom_in", "fit", None,
    "run", "train_dock", "code_dock", None,
    "problems_dock", "values_dock", "help_dock",
)
NODE_MENU = (
    "enter", "expand", "rename", "replace", "quick_drop", None,
    "probe", "probe_scores", "remove_probe", None,
    "freeze", "freeze_upstream", "unfreeze", None,
    "cut", "copy", "duplicate", "delete", "rejoin", None,
    "subnet", "unpack", "frame", "snippet", "clean_up", "&Align", None,
    "values_dock", "help_dock",
)
WIRE_MENU = ("probe", "probe_scores", "remove_probe", None, "quick_drop", "delete")
CANVAS_MENU = (
    "quick_drop", "paste", "note", "frame", None,
    "select_all", "clean_up", "broken_wires", "snippet", None,
    "fit", "leave",
)
# fmt: on


def list_actions(menu: MenuSpec) -> list[ActionSpec]:
    """Return the actions of `menu` and its submenus."""
    return [
        action
        for item in menu.items
        if item is not None
        for action in (list_actions(item) if isinstance(item, MenuSpec) else [item])
    ]
