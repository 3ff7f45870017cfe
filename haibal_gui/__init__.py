"""A desktop editor for neural networks. Importing it loads no Qt."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"
__all__ = [
    "Diagram",
    "DiagramError",
    "Diff",
    "EditError",
    "FileError",
    "HaibalError",
    "NodeShapes",
    "Shapes",
    "compare",
    "diff",
    "edit",
    "evaluate",
    "explain",
    "export",
    "from_torch",
    "list_runs",
    "load",
    "match",
    "read_weights",
    "resolve",
    "resume",
    "run",
    "save",
    "sweep",
    "train",
]

if TYPE_CHECKING:
    from haibal_gui.api import (
        Diagram,
        DiagramError,
        Diff,
        EditError,
        FileError,
        HaibalError,
        NodeShapes,
        Shapes,
        compare,
        diff,
        edit,
        evaluate,
        explain,
        export,
        from_torch,
        list_runs,
        load,
        match,
        read_weights,
        resolve,
        resume,
        run,
        save,
        sweep,
        train,
    )


def __getattr__(name: str) -> Any:
    # Loaded on first use, so that each command pays only for what it needs.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("haibal_gui.api"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
