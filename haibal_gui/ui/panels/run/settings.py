"""Per-document run settings. Input files and probes are in the diagram's `RunSetup`."""

from dataclasses import dataclass, field
from pathlib import Path
from weakref import WeakKeyDictionary

from haibal_gui.core.node_paths import format_path
from haibal_gui.layers.attention.base import AttentionBase
from haibal_gui.model.nodes import ProbeRef
from haibal_gui.ui.documents.controller import DocumentController
from haibal_gui.ui.documents.document import Document

SCORES_OUTPUT = "scores"  # The output name that probes an attention layer's scores.


def format_probe_ref(probe_ref: ProbeRef) -> str:
    return format_path(probe_ref[0]) + (f".{probe_ref[1]}" if probe_ref[1] else "")


@dataclass
class RunOptions:
    """The settings that last only while the document is open."""

    sizes: dict[str, int | None] = field(default_factory=dict)  # None means automatic.
    seed: int = 0
    expected_file: Path | None = None


@dataclass
class RunSettings(RunOptions):
    """All settings of one run."""

    input_files: dict[str, Path] = field(default_factory=dict)  # By Input name. Others are random.
    input_keys: dict[str, str | None] = field(default_factory=dict)  # See `InputFile.key`.
    probes: list[ProbeRef] = field(default_factory=list)


_options_by_document: WeakKeyDictionary[Document, RunOptions] = WeakKeyDictionary()


def get_run_options(document: Document) -> RunOptions:
    return _options_by_document.setdefault(document, RunOptions())


def get_run_sizes(document: Document) -> dict[str, int]:
    """Return the document's size overrides, updated with the Run panel's sizes."""
    merged = document.analysis.size_overrides | get_run_options(document).sizes
    return {name: size for name, size in merged.items() if size is not None}


def get_valid_probes(controller: DocumentController) -> list[ProbeRef]:
    """Return the probes whose tensor exists. The others stay stored, as undo may restore them."""

    def exists(path: tuple[str | int, ...], output: str | None) -> bool:
        resolved_node = controller.analysis.locate(path)
        return resolved_node is not None and (
            resolved_node.result.get_output_index(output) is not None
            or (
                output == SCORES_OUTPUT
                and issubclass(resolved_node.result.config.layer_class, AttentionBase)
            )
        )

    return [
        probe_ref
        for probe_ref in controller.diagram.metadata.run_setup.probes
        if exists(*probe_ref)
    ]
