"""Export a model from a Python file or a .pt2 archive, in a child process."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

import msgspec

from haibal_gui.core.child_processes import run_child_process
from haibal_gui.core.errors import EditError, FileError
from haibal_gui.core.progress import ProgressCallback
from haibal_gui.core.sizes.parsing import is_symbol_name
from haibal_gui.core.tensors import DTYPE_BYTES
from haibal_gui.importers.torch import child

INSTALL_COMMAND = 'pip install "haibal-gui[torch]"'
ARCHIVE_EXTENSION = ".pt2"
_EXAMPLE_BATCH_SIZE, _EXAMPLE_SIZE = 2, 32
_AXIS = re.compile(r"(?:(?P<symbol>[^\W\d]\w*)(?:=|$))?(?P<size>[1-9][0-9]{0,8})?")


class InputSpec(msgspec.Struct, frozen=True):
    name: str
    shape: list[int]  # Of the example tensor.
    symbols: dict[int, str]  # By dynamic axis.
    dtype: str


class ModelSource(msgspec.Struct, frozen=True):
    path: str
    function: str | None  # None for an archive.
    inputs: list[InputSpec]


def parse_input_spec(text: str) -> InputSpec:
    """Parse `NAME=SHAPE[:DTYPE]`. An axis is a size, a symbol, or `SYMBOL=EXAMPLE_SIZE`."""
    name, _, rest = (part.strip() for part in text.partition("="))
    shape_text, _, dtype = rest.replace(" ", "").partition(":")
    axes = [_AXIS.fullmatch(axis) if axis else None for axis in shape_text.strip("[]()").split(",")]
    matches = [axis for axis in axes if axis and is_symbol_name(axis["symbol"] or "x")]
    if not name or len(matches) < len(axes) or (dtype or "float32") not in DTYPE_BYTES:
        raise EditError(
            f'The input "{text}" is not NAME=SHAPE[:DTYPE], as in image=batch,3,224,224 or '
            "input_ids=batch,length:int64."
        )
    shape = [
        int(axis["size"] or (_EXAMPLE_SIZE if index else _EXAMPLE_BATCH_SIZE))
        for index, axis in enumerate(matches)
    ]
    symbols = {index: axis["symbol"] for index, axis in enumerate(matches) if axis["symbol"]}
    return InputSpec(name, shape, symbols, dtype or "float32")


def parse_model_source(source: str, inputs: Sequence[str]) -> ModelSource:
    """Parse `FILE.py:FUNCTION` or `FILE.pt2`, and the `inputs` of the former."""
    file, _, function = source.rpartition(":")
    is_archive = source.lower().endswith(ARCHIVE_EXTENSION)
    if not is_archive and not (file.lower().endswith(".py") and function.isidentifier()):
        raise EditError(f'"{source}" is neither FILE.py:FUNCTION nor a {ARCHIVE_EXTENSION} file.')
    if is_archive and inputs:
        raise EditError(f"{source} has its own example inputs. Give no others.")
    path = Path(source if is_archive else file)
    if not os.path.isfile(path):  # noqa: PTH113 - it never raises.
        raise FileError(f"{path} does not exist.")
    specs = list(map(parse_input_spec, inputs))
    if len({spec.name for spec in specs}) < len(specs):
        raise EditError("Two inputs have the same name. Give each input once.")
    return ModelSource(str(path.absolute()), None if is_archive else function, specs)


def find_interpreter(python: str | None) -> str:
    """Return the executable for `python`: a command, a path or an environment's directory."""
    if not python:
        return sys.executable
    python = os.path.expanduser(python)  # noqa: PTH111 - a Path would drop a leading "./".
    in_environment = (Path(python, x) for x in ("bin/python", "Scripts/python.exe", "python.exe"))
    for candidate in (python, *map(str, in_environment)):
        if executable := shutil.which(candidate):
            return executable
    raise FileError(f"{python} is neither a Python interpreter nor a Python environment.")


def export_in_child_process(
    directory: Path, source: ModelSource, python: str | None, progress: ProgressCallback
) -> None:
    """Run the code of `source` with the interpreter `python`, and export to `directory`."""
    executable, name = find_interpreter(python), Path(source.path).name
    (directory / "request.json").write_bytes(msgspec.json.encode(source))
    status, last_line = run_child_process(
        [executable, "-B", child.__file__, str(directory)], lambda: progress(0, f"Tracing {name}")
    )
    if (directory / "manifest.json").exists():
        return
    if not (error_path := directory / "error.txt").exists():
        raise FileError(f"{name} was not imported: Python exited with status {status}. {last_line}")
    message = error_path.read_text("utf-8")
    if status == child.MISSING_PACKAGES_STATUS:
        command = f"{executable} -m pip install {' '.join(child.REQUIRED_PACKAGES)}"
        message = (
            f"{executable} lacks {message}. Choose another Python environment, or run: "
            f"{command if python else INSTALL_COMMAND}"
        )
    raise FileError(message)
