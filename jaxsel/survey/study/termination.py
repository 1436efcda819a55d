"""Clean termination on SIGTERM, and on an input error in any process of a distributed run."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import jax
import numpy as np

from jaxsel._core.errors import InputError

_MAX_MESSAGE_BYTES = 4096


@contextmanager
def save_on_sigterm(save: Callable[[], None]) -> Iterator[None]:
    """On SIGTERM, call `save`, restore the previous handler and raise the signal again.

    Unwinding the stack instead would wait for device computations, which never finish once another host has exited.
    """
    previous_handler = signal.getsignal(signal.SIGTERM)
    if threading.current_thread() is not threading.main_thread() or previous_handler in (None, signal.SIG_IGN):
        yield
        return

    def handle_signal(signal_number: int, _frame: object) -> None:
        try:
            save()
        finally:
            signal.signal(signal_number, previous_handler)
            signal.raise_signal(signal_number)

    signal.signal(signal.SIGTERM, handle_signal)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, previous_handler)


@contextmanager
def synchronize_input_errors() -> Iterator[None]:
    """Synchronise all processes at the end of the block. If one raises `InputError` in it, all raise that error."""
    if jax.process_count() == 1:
        yield
        return
    from jax.experimental.multihost_utils import process_allgather

    message = b""
    try:
        yield
    except InputError as error:
        message = str(error).encode()[:_MAX_MESSAGE_BYTES]
    for row in process_allgather(np.frombuffer(message.ljust(_MAX_MESSAGE_BYTES, b"\0"), np.uint8)):
        if row.any():
            raise InputError(row.tobytes().rstrip(b"\0").decode(errors="ignore"))
