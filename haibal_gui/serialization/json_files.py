"""JSON parsing with size and depth limits, and errors that report the location."""

import json
import stat
from functools import partial
from pathlib import Path
from typing import Any

import msgspec

from haibal_gui.core import limits
from haibal_gui.core.errors import FileError
from haibal_gui.core.memory import pause_garbage_collection


def read_bytes(path: Path, count: int = limits.MAX_JSON_BYTES + 1) -> bytes:
    """Return at most the first `count` bytes of the regular file `path`."""
    try:
        status = path.stat()
        if not stat.S_ISREG(status.st_mode):  # A pipe could be read only once, or never end.
            file_type = "a directory" if stat.S_ISDIR(status.st_mode) else "a pipe or a device"
            raise FileError(f"{path} could not be read: it is {file_type}. Choose a file.")
        with path.open("rb") as file:
            return file.read(min(count, status.st_size or count))
    except (OSError, ValueError) as error:
        reason = getattr(error, "strerror", None) or error
        raise FileError(
            f"{path} could not be read: {reason}. Check the name and its permissions."
        ) from error


def parse_json(content: bytes | str, source: object) -> Any:
    """Parse `content`, or raise FileError. `source` names it in error messages."""
    if len(content) > limits.MAX_JSON_BYTES:
        raise FileError(f"{source} exceeds the limit of {limits.MAX_JSON_BYTES >> 20} MB of JSON.")
    if not content.strip():
        raise FileError(f"{source} is empty. Restore it from a copy, or start a new diagram.")
    try:
        with pause_garbage_collection():
            data = json.loads(content, object_pairs_hook=partial(_build_object, source))
            _check_depth(data)
        # json.loads accepts unpaired surrogates, which can be neither displayed nor saved.
        msgspec.json.encode(data)
    except UnicodeEncodeError as error:
        raise FileError(
            f"{source} contains an unpaired UTF-16 surrogate escape. Remove it."
        ) from error
    except json.JSONDecodeError as error:
        is_truncated = error.pos >= len(error.doc.rstrip()) or error.msg.startswith("Unterminated")
        hint = (
            "It seems truncated: restore it from a copy"
            if is_truncated
            else "Correct it in a text editor"
        )
        raise FileError(
            f"{source} is not valid JSON at line {error.lineno}, column {error.colno}: "
            f"{error.msg}. {hint}."
        ) from error
    except UnicodeDecodeError as error:
        raise FileError(
            f"{source} is not UTF-8 text at byte {error.start}. Save it as UTF-8."
        ) from error
    except RecursionError as error:
        raise FileError(f"{source} nests more than {limits.MAX_JSON_DEPTH} levels deep.") from error
    except ValueError as error:
        raise FileError(
            f"{source} contains an integer with thousands of digits. Remove it."
        ) from error
    return data


def _build_object(source: object, pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    """Build a JSON object, and reject a repeated key if keeping the last value would drop data."""
    members = dict(pairs)
    if len(members) < len(pairs):
        for key, value in pairs:
            if value != members[key]:
                name = members.get("name")
                location = f" in the object named {name[:80]!r}" if isinstance(name, str) else ""
                raise FileError(
                    f"{source} has the duplicate key {key[:80]!r}{location}, with different "
                    "values. Merge them, or remove one."
                )
    return members


def _check_depth(data: Any) -> None:
    level: list[Any] = [[data]]
    for _ in range(limits.MAX_JSON_DEPTH + 1):
        level = [
            item
            for container in level
            for item in (container.values() if isinstance(container, dict) else container)
            if type(item) is dict or type(item) is list
        ]
        if not level:
            return
    raise RecursionError
