"""Paths to nodes inside subnets: `("encoder", 3, "attention")`."""

from collections.abc import Container

# Names, with a zero-based number after each instance that repeats.
NodePath = tuple[str | int, ...]


def parse_node_path(raw: object) -> NodePath | None:
    """Parse the JSON value `raw` as a path, or return None. A string is always one name."""
    if isinstance(raw, str):
        return (raw,)
    if not isinstance(raw, list | tuple) or not raw or not isinstance(raw[0], str):
        return None
    return tuple(raw) if all(type(step) in (str, int) for step in raw) else None


def path_to_json(path: NodePath) -> str | list[str | int]:
    return str(path[0]) if len(path) == 1 else list(path)


def format_path(path: NodePath) -> str:
    return "/".join(map(str, path))


def format_path_hint(path: NodePath, names: Container[str]) -> str:
    """Return a hint if `path` is a slash-separated string in place of a list, or else ""."""
    head, *rest = str(path[0]).split("/")
    if len(path) > 1 or not rest or head not in names:
        return ""
    steps = [step if step.isdecimal() else f'"{step}"' for step in rest]
    return f' A text is one name, and a path is a list: ["{head}", {", ".join(steps)}].'
