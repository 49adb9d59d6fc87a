"""End the command at once on Ctrl-C. The library itself leaves signals alone.

A KeyboardInterrupt would not do: XLA goes on compiling in its threads while Python shuts down, and crashes.
Imports and the collector's callbacks can also swallow one, or turn it into another error.
"""

import contextlib
import os
import signal
import threading
from collections.abc import Callable, Iterator

STATUS = 128 + signal.SIGINT
CLEAR_PROGRESS = b"\r\x1b[2K\x1b[?25h"  # erase the line and show the cursor

_cleanups: list[Callable[[], object]] = []


@contextlib.contextmanager
def cleaning_up(cleanup: Callable[[], object]) -> Iterator[None]:
    """Call `cleanup` after the block, as `finally` would, and also if Ctrl-C ends the process inside it."""
    _cleanups.append(cleanup)
    try:
        yield
    finally:
        try:
            cleanup()
        finally:
            _cleanups.remove(cleanup)


def exit_on_interrupt() -> None:
    """Take over Ctrl-C, unless it is ignored, as in a background job, or has another handler."""
    is_default = signal.getsignal(signal.SIGINT) is signal.default_int_handler
    if is_default and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGINT, _exit)


def _exit(*_: object) -> None:
    try:
        # Each is taken off the list first, so a second Ctrl-C skips one that hangs and does the rest.
        while _cleanups:
            with contextlib.suppress(Exception):
                _cleanups.pop()()
        signal.signal(signal.SIGINT, lambda *_: None)
        os.write(2, CLEAR_PROGRESS * os.isatty(2) + b"npalp: interrupted\n")
    finally:
        os._exit(STATUS)
