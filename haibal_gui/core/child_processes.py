"""Run a child process that the caller can cancel."""

import subprocess
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from tempfile import TemporaryFile

from haibal_gui.core.errors import FileError

_POLL_INTERVAL_SECONDS = 0.1
_MAX_LINE_LENGTH = 300


def run_child_process(
    command: Sequence[str], poll: Callable[[], None], environment: Mapping[str, str] | None = None
) -> tuple[int, str]:
    """Return the exit status of `command` and its last line of output.

    `poll` is called periodically. If it raises, the process is killed.
    """
    with TemporaryFile() as log:
        try:
            process = subprocess.Popen(
                command, stdin=subprocess.DEVNULL, stdout=log, stderr=log, env=environment
            )
        except OSError as error:
            raise FileError(f"{command[0]} could not be started: {error.strerror}.") from error
        try:
            while process.returncode is None:
                poll()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(_POLL_INTERVAL_SECONDS)
        finally:
            process.kill()
            process.wait()
        log.seek(0)
        last_line = log.read().decode(errors="replace").strip().rpartition("\n")[2]
    return process.returncode, last_line[:_MAX_LINE_LENGTH]
