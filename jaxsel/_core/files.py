"""Atomic file writes."""

import os
import uuid
from pathlib import Path

from jaxsel._core.errors import InputError


def write_atomically(path: Path, content: bytes) -> None:
    """Replace `path` with `content`, preserving its mode. On failure the file is unchanged."""
    target = path.resolve()
    temporary_path = target.with_name(f".{uuid.uuid4().hex}.tmp")
    try:
        if target.exists() and not target.is_file():
            raise InputError(f"Cannot write '{path}': it is not a regular file.")
        with temporary_path.open("xb") as file:
            if target.exists():
                temporary_path.chmod(target.stat().st_mode)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(target)
    except OSError as error:
        raise InputError(f"Cannot write '{path}': {error.strerror}.") from error
    finally:
        if temporary_path.exists():
            temporary_path.unlink()
