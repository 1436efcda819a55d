"""A one-line progress display for terminals and notebooks."""

import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

DISPLAY_DELAY_SECONDS = 1.0
_REFRESH_SECONDS = 0.25


@dataclass(eq=False)
class _ProgressTask:
    description: str
    total: float | None
    completed: float = 0
    start_time: float = field(default_factory=time.monotonic)

    def update(self, completed: float) -> None:
        self.completed = completed

    def __str__(self) -> str:
        if self.total and self.completed:
            remaining_seconds = (time.monotonic() - self.start_time) * (self.total / self.completed - 1)
            remaining_time = (
                f"{remaining_seconds / 60:.0f} min" if remaining_seconds > 120 else f"{remaining_seconds:.0f} s"
            )
            return f"{self.description}: {self.completed / self.total:.0%}, about {remaining_time} left"
        return f"{self.description}: {self.completed:,.0f}" if self.completed else self.description


_active_tasks: list[_ProgressTask] = []
_display_lock = threading.Lock()


def _run_display_loop(finished: threading.Event) -> None:
    """Redraw the innermost task until `finished` is set, and then erase the line.

    This runs on its own thread, so the line also updates while the main thread is blocked in XLA.
    """
    start_time = time.monotonic()
    width = 0
    while not finished.wait(_REFRESH_SECONDS if width else DISPLAY_DELAY_SECONDS):
        line = f"{''.join(map(str, _active_tasks[-1:]))} ({time.monotonic() - start_time:.0f} s)".ljust(width)
        width = len(line)
        print(f"\r{line}", end="", file=sys.stderr, flush=True)
    if width:
        print(f"\r{' ' * width}\r", end="", file=sys.stderr, flush=True)


@contextmanager
def _start_display() -> Iterator[None]:
    """Start the display thread, unless one is running or the session is not interactive."""
    is_interactive = "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())
    if not is_interactive or not _display_lock.acquire(blocking=False):
        yield
        return
    finished = threading.Event()
    display_thread = threading.Thread(target=_run_display_loop, args=(finished,), daemon=True)
    try:
        display_thread.start()
        yield
    finally:
        finished.set()
        _display_lock.release()
        display_thread.join()


@contextmanager
def track_progress(description: str | None, total: float | None = None) -> Iterator[Callable[[float], None]]:
    """Display a task, and yield a function that sets the completed amount out of `total`.

    A task without a `description` is not displayed.
    """
    task = _ProgressTask(description or "", total)
    if not description:
        yield task.update
        return
    _active_tasks.append(task)
    try:
        with _start_display():
            yield task.update
    finally:
        _active_tasks.remove(task)
