"""User-facing exceptions. Each message is one line that can be displayed unchanged."""


class HaibalError(Exception):
    """The base class of haibal-gui's exceptions."""


class FileError(HaibalError):
    """A file cannot be read or written. The command exits with status 2."""


class DiagramError(HaibalError):
    """The diagram's errors prevent the operation. The command exits with status 1."""


class EditError(HaibalError):
    """An edit or a request was rejected, and the diagram is unchanged."""


class CancelledError(HaibalError):
    """The user cancelled a long-running task."""
