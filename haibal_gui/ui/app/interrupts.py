"""Deliver SIGINT (Ctrl+C) to the Qt event loop."""

import signal
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from PySide6.QtCore import QSocketNotifier


@contextmanager
def handle_interrupts(callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` from the event loop on SIGINT, unless the caller has its own handler.

    Python runs signal handlers only between bytecodes, so never while Qt is idle. The wakeup
    socket makes the signal an ordinary event, which also cannot arrive in the middle of an edit.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    if not is_main_thread or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    reader, writer = socket.socketpair()

    def read_signals() -> None:
        if signal.SIGINT in reader.recv(4096):
            callback()

    with reader, writer:
        writer.setblocking(False)
        notifier = QSocketNotifier(reader.fileno(), QSocketNotifier.Type.Read)
        notifier.activated.connect(read_signals)
        previous_descriptor = signal.set_wakeup_fd(writer.fileno())
        signal.signal(signal.SIGINT, lambda *_: None)
        try:
            yield
        finally:
            notifier.setEnabled(False)
            signal.set_wakeup_fd(previous_descriptor)
            signal.signal(signal.SIGINT, signal.default_int_handler)
