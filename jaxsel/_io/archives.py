"""Compressed files and zip archives that hold a table."""

import bz2
import gzip
import lzma
import zipfile
import zlib
from collections.abc import Callable, Collection
from pathlib import Path, PurePosixPath

from jaxsel._core.errors import InputError, quote_names

_DECOMPRESSORS: dict[str, Callable[[bytes], bytes]] = {
    ".gz": gzip.decompress,
    ".bz2": bz2.decompress,
    ".xz": lzma.decompress,
}
SUFFIXES = (".zip", *_DECOMPRESSORS)


def _select_member(archive: zipfile.ZipFile, requested: str | None, table_suffixes: Collection[str]) -> str:
    """Return the requested member, or else the only table. Documentation and macOS metadata are ignored."""
    paths = {name: PurePosixPath(name) for name in archive.namelist() if not name.endswith("/")}
    names = [name for name, path in paths.items() if not path.name.startswith(".") and "__MACOSX" not in path.parts]
    candidates = (
        [name for name in names if requested in (name, paths[name].name)]
        or [name for name in names if paths[name].suffix.lower() in table_suffixes]
        or [name for name in names if paths[name].suffix.lower() in (".txt", ".dat", ".data")]
        or names
    )
    if len(candidates) != 1:
        raise InputError(
            f"The archive holds {quote_names(candidates) or 'no file'}. "
            "Choose one with --sheet (sheet= in jaxsel.read)."
        )
    return candidates[0]


def extract_table(path: Path, member: str | None, table_suffixes: Collection[str]) -> tuple[str, bytes]:
    """Decompress the table in a file whose extension is one of `SUFFIXES`.

    Args:
        path: The file.
        member: The name of a file in a zip archive that holds several tables.
        table_suffixes: The extensions that identify a table among other files.

    Returns:
        The name of the table's file, and its content.
    """
    suffix = path.suffix.lower()
    try:
        if suffix in _DECOMPRESSORS:
            return path.stem, _DECOMPRESSORS[suffix](path.read_bytes())
        with zipfile.ZipFile(path) as archive:
            name = _select_member(archive, member, table_suffixes)
            return name, archive.read(name)
    except InputError:
        raise
    except (OSError, EOFError, ValueError, RuntimeError, zlib.error, lzma.LZMAError, zipfile.BadZipFile) as error:
        raise InputError(f"Cannot read '{path}' as a {suffix} file: {error}.") from error
