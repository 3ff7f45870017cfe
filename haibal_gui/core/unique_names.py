"""Generation of unique names: for nodes, subnets, identifiers, ONNX values and files."""

from collections.abc import Container


class UniqueNameGenerator:
    """Generates each name at most once, by appending `separator` and an index on a collision.

    The `reserved` containers are queried on every call and never copied, so they may change.
    With `ignore_case`, generated names also differ from each other after case folding.
    """

    def __init__(
        self,
        *reserved: Container[str],
        first_index: int = 1,
        separator: str = "_",
        ignore_case: bool = False,
    ) -> None:
        self._reserved = reserved
        self._first_index = first_index
        self._separator = separator
        self._normalize = str.casefold if ignore_case else str
        self._generated: set[str] = set()
        # The next index for each stem, so that n collisions on one stem cost O(n) in total.
        self._next_indexes: dict[str, int] = {}

    def __contains__(self, name: object) -> bool:
        """Whether `name` is reserved or has been generated."""
        return isinstance(name, str) and (
            self._normalize(name) in self._generated or self.is_reserved(name)
        )

    def is_reserved(self, name: str) -> bool:
        return any(name in names for names in self._reserved)

    def generate_name(self, preferred_name: str, stem: str | None = None) -> str:
        """Return `preferred_name` if it is available, or else `stem` with the next free index.

        `stem` defaults to `preferred_name`.
        """
        name, stem = preferred_name, stem or preferred_name
        while name in self:
            index = self._next_indexes.get(stem, self._first_index)
            self._next_indexes[stem] = index + 1
            name = f"{stem}{self._separator}{index}"
        self._generated.add(self._normalize(name))
        return name
