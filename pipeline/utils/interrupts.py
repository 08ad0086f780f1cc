"""Delivery of interrupts at points where they are neither discarded nor harmful."""

import os
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_RETRY_DELAY_SECONDS = 0.05


@contextmanager
def defer_interrupts() -> Iterator[None]:
    """Run the handler of a SIGINT or SIGTERM after the block, which must be short.

    A KeyboardInterrupt inside `concurrent.futures` can leave a future's lock acquired. The thread
    that completes the future then blocks, and so does the executor's shutdown.
    """
    is_main_thread = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if is_main_thread else ()
    handlers = {n: handler for n in numbers if callable(handler := signal.getsignal(n))}
    received: list[Any] = []
    try:
        for number in handlers:
            signal.signal(number, lambda *arguments: received.append(arguments))
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for number, frame in received:
            handlers[number](number, frame)


def retry_discarded_interrupts() -> None:
    """Python ignores a KeyboardInterrupt in a finalizer, and h5py runs one for each object."""
    default_hook = sys.unraisablehook

    def handle_unraisable(details: Any) -> None:
        if details.exc_type is not KeyboardInterrupt:
            default_hook(details)
            return
        # A shell's background job ignores SIGINT, but a command may give SIGTERM its handler.
        is_aliased = signal.getsignal(signal.SIGTERM) is signal.default_int_handler
        arguments = os.getpid(), signal.SIGTERM if is_aliased else signal.SIGINT
        # Delayed, because an exception in this hook is ignored too.
        timer = threading.Timer(_RETRY_DELAY_SECONDS, os.kill, arguments)
        timer.daemon = True
        timer.start()

    sys.unraisablehook = handle_unraisable
