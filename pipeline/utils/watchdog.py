"""Terminates a worker process that stops making progress or outlives its parent."""

import math
import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager

# The process has one alarm, which is set to the earliest deadline of its threads.
_timers: dict[int, tuple[int, float]] = {}  # thread id: (timeout in seconds, deadline)
_lock = threading.Lock()
_RESOLUTION_SECONDS = 0.1


@contextmanager
def enforce_timeout(timeout_seconds: int) -> Iterator[None]:
    """Terminate the process unless this thread calls `send_heartbeat` every `timeout_seconds`.

    SIGALRM's default action takes effect even if a decoder hangs while it holds the GIL.
    """
    _set_timer(timeout_seconds)
    try:
        yield
    finally:
        _set_timer(0)


def send_heartbeat() -> None:
    timeout_seconds, deadline = _timers.get(threading.get_ident(), (0, math.inf))
    if time.monotonic() + timeout_seconds > deadline + _RESOLUTION_SECONDS:
        _set_timer(timeout_seconds)


def _set_timer(timeout_seconds: int) -> None:
    """Restart the calling thread's timer, or cancel it if `timeout_seconds` is 0."""
    with _lock:
        now = time.monotonic()
        _timers.pop(threading.get_ident(), None)
        if timeout_seconds:
            _timers[threading.get_ident()] = (timeout_seconds, now + timeout_seconds)
        delays = (max(math.ceil(deadline - now), 1) for _, deadline in _timers.values())
        signal.alarm(min(delays, default=0))


def exit_with_parent() -> None:
    """Exit when the parent process exits, for any reason. Ignore SIGINT: the parent handles it."""
    parent = multiprocessing.parent_process()
    assert parent is not None

    def wait_for_parent() -> None:
        parent.join()
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=wait_for_parent, daemon=True).start()
