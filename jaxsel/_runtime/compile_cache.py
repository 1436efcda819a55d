"""The on-disk cache of compiled programs, with which a later process neither traces nor compiles them.

JAX's persistent cache applies to the entire process, and still traces every function. This one holds only kernels.
"""

import hashlib
import io
import logging
import os
import pickle
import uuid
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from types import FunctionType
from typing import Any

import equinox
import jax
import jaxlib
import numpy as np

from jaxsel._core.sources import IMPORTED_SOURCES
from jaxsel._runtime import compat
from jaxsel._runtime.devices import get_devices

MAX_CACHE_BYTES = 2**28

_CACHEABLE_PACKAGES = {"builtins", "copyreg", "equinox", "functools", "jax", "jaxlib", "jaxsel", "numpy"}
_DIGEST_BYTES = 32

_logger = logging.getLogger("jaxsel.cache")
_logged_failures: set[tuple[str, type]] = set()


class _UserCodeError(pickle.PicklingError):
    """A key refers to a user's class or function, whose code may change while its name does not."""


class _KeyPickler(pickle.Pickler):
    """Serializes a cache key, or raises `_UserCodeError`."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, jax.Device | jax.sharding.Sharding):
            return str, (repr(value),)
        if not isinstance(value, type | FunctionType):
            return NotImplemented
        name = f"{value.__module__}.{value.__qualname__}"
        if name.partition(".")[0] not in _CACHEABLE_PACKAGES or "<" in name:
            raise _UserCodeError(name)
        # A kernel's qualified name resolves to its wrapper, so pickle would reject the undecorated function.
        return (str, (name,)) if isinstance(value, FunctionType) and name.startswith("jaxsel.") else NotImplemented


class _ProgramPickler(pickle.Pickler):
    """Serializes a program. Equinox's sentinel is restored by unflattening, which preserves its identity."""

    def reducer_override(self, value: Any) -> Any:
        if compat.is_equinox_sentinel(value):
            return jax.tree.unflatten, (jax.tree.structure(value), ())
        return NotImplemented


@contextmanager
def _log_failure(operation: str) -> Iterator[None]:
    """Log an exception instead of raising it: as a warning the first time for its operation and type, then at DEBUG."""
    try:
        yield
    except _UserCodeError as error:
        _logger.debug("A program that depends on %s is not cached.", error)
    except Exception as error:
        failure = operation, type(error)
        level = logging.DEBUG if failure in _logged_failures else logging.WARNING
        _logged_failures.add(failure)
        _logger.log(level, "jaxsel could not %s its compile cache: %s: %s", operation, type(error).__name__, error)


@cache
def _describe_target(devices: tuple[Any, ...]) -> str:
    """Describe the devices, library versions and XLA flags that programs are compiled for."""
    versions = [library.__version__ for library in (jax, jaxlib, equinox, np)]
    return repr((compat.describe_backend(devices[0]), devices, versions, os.environ.get("XLA_FLAGS")))


def _is_cache_enabled() -> bool:
    # Configuring or disabling JAX's cache disables this one. A program loaded from JAX's cannot be serialized again.
    is_default = jax.config.jax_enable_compilation_cache and jax.config.jax_compilation_cache_dir is None
    return is_default and jax.process_count() == 1


def _create_cache_directory() -> Path:
    """Create the directory, and raise PermissionError unless only this user can access it, because it holds code."""
    directory = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "jaxsel"
    directory.mkdir(0o700, parents=True, exist_ok=True)
    status = directory.stat()
    if hasattr(os, "getuid") and (status.st_uid != os.getuid() or status.st_mode & 0o077):
        raise PermissionError(f"{directory} must belong to this user and have mode 700")
    return directory


def _get_program_path(key: Hashable) -> Path:
    pickler = _KeyPickler(buffer := io.BytesIO())
    pickler.fast = True  # Without the memo, equal keys give equal bytes regardless of object identity.
    target = _describe_target(tuple(get_devices()))
    pickler.dump((key, IMPORTED_SOURCES.compute_digest(), target, compat.get_jax_settings()))
    return _create_cache_directory() / f"{hashlib.sha256(buffer.getvalue()).hexdigest()}.program"


def _load_program(path: Path) -> Any:
    content = path.read_bytes()
    if hashlib.sha256(content[_DIGEST_BYTES:]).digest() != content[:_DIGEST_BYTES]:
        raise ValueError(f"{path} does not match its checksum")
    if b"lapack_" in content:
        # JAX links LAPACK when it first lowers a call to it. A loaded program that called it earlier would crash.
        jax.jit(jax.lax.linalg.cholesky).trace(np.eye(2)).lower(lowering_platforms=("cpu",))
    # The modification time only orders evictions, so a read-only cache is still usable.
    with suppress(OSError):
        os.utime(path)
    return compat.deserialize_program(pickle.loads(content[_DIGEST_BYTES:]), get_devices()[0])


def _store_program(path: Path, program: Any) -> None:
    _ProgramPickler(buffer := io.BytesIO()).dump(compat.serialize_program(program))
    content = buffer.getvalue()
    temporary_path = path.with_stem(uuid.uuid4().hex)
    temporary_path.write_bytes(hashlib.sha256(content).digest() + content)
    temporary_path.replace(path)


def _evict_programs(directory: Path) -> None:
    """Delete the least recently used programs beyond `MAX_CACHE_BYTES`. Other processes may move files concurrently."""
    entries = []
    for path in directory.glob("*.program"):
        with suppress(FileNotFoundError):
            status = path.stat()
            entries.append((status.st_mtime, status.st_size, path))
    total_bytes = 0
    for _, size, path in sorted(entries, reverse=True):
        total_bytes += size
        if total_bytes > MAX_CACHE_BYTES:
            path.unlink(missing_ok=True)


def load_or_compile(key: Hashable, compile_program: Callable[[], Any]) -> Any:
    """Return the stored program for `key`, or else compile and store it. A cache failure is logged and not raised."""
    path = None
    if _is_cache_enabled():
        with _log_failure("read"):
            path = _get_program_path(key)
            if path.exists():
                return _load_program(path)
    program = compile_program()
    if path:
        with _log_failure("write"):
            # Tracing may have imported modules, so the sources are checked again.
            IMPORTED_SOURCES.compute_digest()
            _store_program(path, program)
            _evict_programs(path.parent)
    return program
