"""Reduce the failures of a model or of the exporter to a cause and a source line."""

import io
import logging
import re
import sysconfig
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, redirect_stderr
from pathlib import Path

import torch

_FIXED_SIZE = re.compile(r"\[(\d+)\]\.size\(\)\[(\d+)\] as dynamic but .*? constant \((\d+)\)")


class ExportError(Exception):
    """The model cannot be exported. The message is one line for the user."""


def describe_exception(error: BaseException) -> str:
    """Return the cause of `error`, and the innermost line of the model's code that led to it."""
    frames = traceback.extract_tb(error.__traceback__)
    own_directories = (str(Path(torch.__file__).parent), str(Path(__file__).parents[1]), "<")
    frames[:] = [frame for frame in frames if not frame.filename.startswith(own_directories)]
    library_directories = (sysconfig.get_path("stdlib"), sysconfig.get_path("purelib"))
    candidates = [x for x in frames if not x.filename.startswith(library_directories)]
    candidates = candidates or [x for x in frames if x.name == "forward"]
    location = (
        f" At {candidates[-1].filename}, line {candidates[-1].lineno}: {candidates[-1].line}"
        if candidates
        else ""
    )
    if "DataDependent" in type(error).__name__:
        return f"A branch or a size depends on the values of a tensor.{location}"
    text = re.sub(r"\x1b\[\d+m", "", str(error)).strip()
    if fixed := _FIXED_SIZE.search(text):
        return (
            f"Axis {fixed[2]} of input {fixed[1]} is declared dynamic, but the model requires the "
            f"size {fixed[3]}."
        )
    summary = text.partition("\n")[0][:400].rstrip(".")
    return f"{type(error).__name__}: {summary}.{location}"


@contextmanager
def report_failure(action: str) -> Iterator[None]:
    """Convert an exception of the model's code or of the exporter to ExportError."""
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        cause: BaseException = error
        while type(cause).__module__.startswith("torch.onnx") and cause.__cause__:
            cause = cause.__cause__
        raise ExportError(f"{action} {describe_exception(cause)}") from error


@contextmanager
def silence_exporter() -> Iterator[None]:
    disabled_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(), redirect_stderr(io.StringIO()):
            warnings.simplefilter("ignore")
            yield
    finally:
        logging.disable(disabled_level)
