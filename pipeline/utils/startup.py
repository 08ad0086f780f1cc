"""Less time in imports and in the interpreter's exit, for commands that take seconds."""

import atexit
import gc
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress


@contextmanager
def freeze_imports() -> Iterator[None]:
    """Exempt the modules that the block imports from garbage collection, which never frees them."""
    if "torch" in sys.modules:  # a longer-lived process, whose other objects must stay collectable
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.unfreeze)  # or extension modules report their objects as leaks


@contextmanager
def skip_teardown() -> Iterator[None]:
    """After a SystemExit from the block, run the exit handlers but do not unload the modules."""
    status = None

    def exit_process() -> None:
        if isinstance(status, int):
            with suppress(OSError):  # a closed pipe
                sys.stderr.flush()
                sys.stdout.flush()
                os._exit(status)

    atexit.register(exit_process)  # registered first, so it runs last
    try:
        yield
    except SystemExit as error:
        status = error.code
        raise
