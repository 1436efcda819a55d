"""A digest of the source code that this process runs, which detects replacement of the package after its import."""

import hashlib
import os
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path


def _scan_sources(directory: str) -> Iterator[tuple[str, int, int, int]]:
    """Yield each Python file's path, size, modification time and status change time."""
    for entry in sorted(os.scandir(directory), key=lambda entry: entry.name):
        if entry.name.endswith(".py"):
            status = entry.stat()
            yield entry.path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
        elif entry.name != "__pycache__" and entry.is_dir():
            yield from _scan_sources(entry.path)


class SourceSnapshot:
    """The metadata of the Python files under `directory` at the time of construction."""

    def __init__(self, directory: str) -> None:
        self._directory = directory
        self._files = list(_scan_sources(directory)) if os.path.isdir(directory) else []

    @cached_property
    def _digest(self) -> bytes:
        return hashlib.sha256(b"".join(Path(path).read_bytes() for path, *_ in self._files)).digest()

    def compute_digest(self) -> bytes:
        """Hash the files' contents. Raise OSError if there are none, or if any has changed since the snapshot.

        Modules are imported on first use, so after a change the process may hold parts of two versions.
        """
        digest = self._digest
        if not self._files or list(_scan_sources(self._directory)) != self._files:
            raise OSError(f"the sources in {self._directory} are missing or were changed after `import jaxsel`")
        return digest


IMPORTED_SOURCES = SourceSnapshot(os.path.dirname(os.path.dirname(__file__)))
