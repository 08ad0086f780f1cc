"""An object in a dedicated server process, whose methods other processes call over a local socket.

Each calling thread has a separate connection and a separate server thread. A GPU is used through
such a process, so that its callers need no CUDA context and survive its crash.
"""

import multiprocessing
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from multiprocessing.managers import BaseManager
from typing import Any

from pipeline.utils.watchdog import exit_with_parent


class _Server(BaseManager):
    create_object: Callable[..., Any]


def _create_object(factory: Callable[..., Any], *arguments: Any) -> Any:
    return factory(*arguments)


_Server.register("create_object", _create_object)


@contextmanager
def start_server(factory: Callable[..., Any], *arguments: Any) -> Iterator[Any]:
    """Call `factory` in a new process, and yield a picklable proxy of its result."""
    server = _Server(ctx=multiprocessing.get_context("spawn"))
    server.start(exit_with_parent)
    with server:
        yield server.create_object(factory, *arguments)
