"""Valid, unique Python identifiers for generated scripts."""

import builtins
import keyword
import re
import unicodedata
from collections.abc import Container, Mapping

from haibal_gui.core.unique_names import UniqueNameGenerator

_MAX_IDENTIFIER_LENGTH = 40
# Linters reject `l`, `I` and `O` as ambiguous names.
PYTHON_RESERVED_NAMES = frozenset([*keyword.kwlist, *dir(builtins), "l", "I", "O"])


def to_identifier(text: str, fallback: str) -> str:
    """Convert `text` to an ASCII identifier.

    `fallback` is prepended unless it starts with a letter.
    """
    ascii_text = (
        unicodedata.normalize("NFKD", text[: 10 * _MAX_IDENTIFIER_LENGTH])
        .encode("ascii", "ignore")
        .decode()
    )
    name = re.sub(r"[\W_]+", "_", ascii_text).strip("_")[:_MAX_IDENTIFIER_LENGTH].rstrip("_")
    return name if name[:1].isalpha() else f"{fallback}_{name}".rstrip("_")


def to_snake_case(name: str) -> str:
    return re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", name).lower()


def to_camel_case(name: str) -> str:
    return "".join(word[:1].upper() + word[1:] for word in name.split("_"))


class IdentifierGenerator(UniqueNameGenerator):
    """Generates identifiers. A reserved name gets a trailing underscore, as PEP 8 suggests."""

    def __init__(self, reserved: Container[str] = ()) -> None:
        super().__init__(reserved, first_index=2)

    def generate_identifier(self, name: str) -> str:
        return self.generate_name(f"{name}_" if self.is_reserved(name) else name, stem=name)

    def generate_identifiers(self, preferred_names: Mapping[str, str]) -> dict[str, str]:
        """Return a unique name for each key.

        Keys that are already valid identifiers have priority.
        """
        order = sorted(preferred_names, key=lambda key: preferred_names[key] != key)
        return {key: self.generate_identifier(preferred_names[key]) for key in order}
