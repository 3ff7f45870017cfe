"""Load the position tables that ONNX lowering shares with generated scripts."""

import runpy
from collections.abc import Callable
from functools import cache
from typing import Any

from haibal_gui.core.resources import RESOURCES


@cache
def load_table_function(name: str) -> Callable[..., Any]:
    """Return the function `name` of resources/code/shared_positions.py."""
    definitions: dict[str, Callable[..., Any]] = runpy.run_path(
        str(RESOURCES / "code" / "shared_positions.py")
    )
    return definitions[name]
