"""A function call in a forked process, concurrent with the caller's own work."""

import multiprocessing
import os
import signal
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from pipeline.utils.watchdog import exit_with_parent


@contextmanager
def call_in_fork[T](function: Callable[[], T]) -> Iterator[Callable[[], T | None]]:
    """Yield a function that waits for the result, or returns None if the call raised or crashed.

    No other thread may hold a lock that `function` needs. The process ends with the block.
    """
    receiver, sender = multiprocessing.Pipe(duplex=False)

    def send_result() -> None:
        exit_with_parent()
        signal.signal(signal.SIGTERM, lambda *_: sys.exit())  # unwinds, which clears a progress bar
        try:
            sender.send(function())
        finally:  # prints no error, and skips the exit handlers, which SIGTERM would interrupt
            os._exit(0)

    def receive_result() -> T | None:
        with suppress(EOFError, OSError):
            return receiver.recv()
        return None

    process = multiprocessing.get_context("fork").Process(target=send_result)
    with sender, suppress(OSError):  # a failed fork gives None too
        process.start()
    try:
        yield receive_result
    finally:
        if process.pid:
            process.terminate()
            process.join(timeout=1)
            process.kill()
        receiver.close()
