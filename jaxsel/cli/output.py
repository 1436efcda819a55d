"""Write a command's outputs, so that the failure of one does not prevent the others."""

import os
import sys
import tempfile
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path

from jaxsel._core.errors import InputError, quote_names
from jaxsel._core.files import write_atomically
from jaxsel._io.write import require_writer

_TABLE_FORMATS = (".csv", ".tsv", ".xlsx", ".parquet", ".json")
_FORMATS_BY_OPTION = {"plot": (".png", ".pdf", ".svg"), "report": (".html", ".htm")}


def _is_same_file(first: Path, second: Path) -> bool:
    return first.resolve() == second.resolve() or (first.exists() and second.exists() and first.samefile(second))


def validate_output_paths(output_paths: Mapping[str, Path], input_files: Iterable[str]) -> None:
    """Raise InputError for an output that is not writable, or that would overwrite an input or another output.

    Args:
        output_paths: The path of each output option.
        input_files: The files that the command reads.
    """
    used_paths = [Path(file).expanduser() for file in input_files]
    for option, path in output_paths.items():
        formats = _FORMATS_BY_OPTION.get(option, _TABLE_FORMATS)
        if path.suffix.lower() not in formats:
            raise InputError(f"Unknown --{option} format '{path.suffix}'. Choose from {quote_names(formats)}.")
        require_writer(path.suffix.lower())
        try:
            if any(_is_same_file(path, used_path) for used_path in used_paths):
                raise InputError(f"--{option} would overwrite '{path}', which this run also uses. Choose another name.")
            if not path.resolve().parent.is_dir():
                raise InputError(f"Cannot write '{path}': its directory does not exist.")
            if path.exists() and not (path.is_file() and os.access(path, os.W_OK)):
                raise InputError(f"Cannot write '{path}': it is read-only, or not a regular file.")
            tempfile.TemporaryFile(dir=path.resolve().parent).close()
        except OSError as error:
            raise InputError(f"Cannot write '{path}': {error.strerror}.") from error
        used_paths.append(path)


def _write_stdout(text: str) -> None:
    if sys.stdout is None:
        return
    encoding = sys.stdout.encoding or "utf-8"
    try:
        print(text.encode(encoding, "backslashreplace").decode(encoding), flush=True)
    except OSError as error:
        # Python flushes stdout again at exit, which would raise the same error.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if not isinstance(error, BrokenPipeError):
            raise InputError(f"Cannot print the result: {error.strerror}.") from error


def write_outputs(text: str, files: Mapping[Path, Callable[[], bytes]], is_primary_process: bool) -> None:
    """Write each file, and then print `text`. Errors are collected, and raised after all outputs were attempted.

    Args:
        text: The standard output. It is written last, because a pager such as `less` can block it.
        files: For each path, a function that returns its content.
        is_primary_process: Only process 0 writes. Every process computes the content, because lazy attributes of a
            result run collective operations on all devices.
    """
    error_messages = []
    for path, serialize in files.items():
        try:
            content = serialize()
            if is_primary_process:
                write_atomically(path, content)
        except Exception as error:  # Each writer library has its own exception types.
            error_messages.append(str(error) if str(path) in str(error) else f"Cannot write '{path}': {error}")
    if is_primary_process:
        _write_stdout(text)
    if error_messages:
        raise InputError(" ".join(error_messages))
