"""On-disk storage of completed replicates, so that an interrupted study resumes. docs/studies.md gives the format."""

import io
import json
import re
import time
import warnings
import zipfile
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

import jax
import numpy as np

from jaxsel._core.errors import InputError, quote_names
from jaxsel._core.files import write_atomically
from jaxsel._runtime.trees import tree_concatenate, tree_take
from jaxsel.survey.study import migrations
from jaxsel.survey.study.migrations import FORMAT, Conventions, ReplicateFunction
from jaxsel.survey.study.outcomes import Outcome, Replicate, count_replicates
from jaxsel.survey.study.study import Study
from jaxsel.survey.study.termination import synchronize_input_errors

_MANIFEST_NAME = "study.json"
_MANIFEST_TIMEOUT_SECONDS = 2.0
_POLL_INTERVAL_SECONDS = 0.05
_SAVE_INTERVAL_SECONDS = 2.0

# The stored names of the fields of `Replicate` and of `Outcome`, in order.
_PART_TAGS = ("strategies", "baselines")
_FIELD_TAGS = (
    *("estimate", "se", "size", "terms", "slope_error", "df", "is_calibrated"),
    *("rows", "even_rows", "lower", "upper", "skewness", "design_df"),
)


def _write_manifest(directory: Path, settings: dict[str, Any]) -> None:
    text = json.dumps({"format": FORMAT, "settings": settings}, indent=2)
    write_atomically(directory / _MANIFEST_NAME, text.encode())


def _is_abandoned(manifest: Path) -> bool:
    """Whether `manifest` is still empty after a timeout, which means that the process that created it has exited."""
    deadline = time.monotonic() + _MANIFEST_TIMEOUT_SECONDS
    while not manifest.stat().st_size and time.monotonic() < deadline:
        time.sleep(_POLL_INTERVAL_SECONDS)
    return not manifest.stat().st_size


def _create_manifest(directory: Path, settings: dict[str, Any]) -> None:
    """Write the manifest if none exists. Exclusive file creation selects one writer among concurrent studies."""
    directory.mkdir(parents=True, exist_ok=True)
    manifest = directory / _MANIFEST_NAME
    names = {file.name for file in directory.iterdir() if not file.name.startswith(".")}
    if names and _MANIFEST_NAME not in names:
        raise InputError(f"'{directory}' holds other files and no checkpoint. Use a new or empty directory.")
    try:
        manifest.touch(exist_ok=False)
    except FileExistsError:
        if len(names) > 1 or not _is_abandoned(manifest):
            return
    try:
        _write_manifest(directory, settings)
    except BaseException:
        manifest.unlink(missing_ok=True)
        raise


def _read_manifest(directory: Path) -> tuple[Any, dict[str, Any]]:
    """Return the stored format version and settings."""
    try:
        manifest = json.loads((directory / _MANIFEST_NAME).read_bytes())
        return manifest["format"], dict(manifest["settings"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise _create_unusable_error(directory, error) from error


def _create_unusable_error(directory: Path, cause: Exception) -> InputError:
    return InputError(f"'{directory}' cannot be used as a checkpoint ({cause}). Use another directory.")


def read_conventions(directory: Path | None) -> Conventions:
    """Return the conventions of the study in `directory`, or the current ones if it has no readable manifest."""
    with suppress(InputError):
        return Conventions() if directory is None else Conventions.from_settings(_read_manifest(directory)[1])
    return Conventions()


def open_checkpoint(directory: Path, settings: dict[str, Any]) -> None:
    """Create a checkpoint in a new or empty `directory`, or check that the existing one matches `settings`."""
    with synchronize_input_errors():
        if jax.process_index() == 0:
            try:
                _create_manifest(directory, settings)
            except OSError as error:
                raise _create_unusable_error(directory, error) from error
    with synchronize_input_errors():
        _check_manifest(directory, settings)


def _check_manifest(directory: Path, settings: dict[str, Any]) -> None:
    version, stored = _read_manifest(directory)
    if version not in range(1, FORMAT + 1):
        raise InputError(
            f"The checkpoint in '{directory}' has format {version}; this jaxsel reads up to {FORMAT}. Upgrade jaxsel."
        )
    requested = Conventions.from_settings(stored).filter_settings(json.loads(json.dumps(settings)))
    if differing_names := sorted(name for name in requested | stored if requested.get(name) != stored.get(name)):
        hint = " 'code' covers your functions and modules, the values that they read, and Python's version."
        raise InputError(
            f"The checkpoint in '{directory}' belongs to another study: it differs in {quote_names(differing_names)}."
            f"{hint * ('code' in differing_names)} It was not modified. Restore those settings, or use another "
            "directory."
        )


class Checkpoint[Batch]:
    """The stored replicates of one design. Each file name contains its range of replicate indices.

    Args:
        directory: A directory that `open_checkpoint` has validated.
        design_index: The index of the design within the study.
        batch_type: A named tuple of arrays, whose fields are stored by name.
    """

    def __init__(self, directory: Path, design_index: int, batch_type: type[Batch]) -> None:
        self._directory = directory
        self._prefix = f"design{design_index}"
        self._batch_type: Any = batch_type
        self._unsaved: list[tuple[int, Batch]] = []
        self._last_save_time = -np.inf
        self._has_warned = False

    def _to_arrays(self, replicates: Batch) -> dict[str, Any]:
        return {name: getattr(replicates, name) for name in self._batch_type._fields}

    def _from_arrays(self, arrays: dict[str, Any]) -> Batch:
        return self._batch_type._make(arrays[name] for name in self._batch_type._fields)

    def _migrate(
        self,
        replicates: Batch,
        arrays: dict[str, Any],
        start: int,
        is_extended: bool,
        compute: Callable[[range], Batch],
    ) -> Batch:
        """Convert the `replicates` of the file at index `start` to the current format."""
        return replicates

    def _load_file(self, file: Path) -> tuple[Batch, dict[str, Any]]:
        """Return the replicates in `file`, and all of its arrays by name."""
        try:
            with np.load(file, allow_pickle=False) as archive:
                arrays = dict(archive)
            return self._from_arrays(arrays), arrays
        except (OSError, ValueError, KeyError, TypeError, EOFError, zipfile.BadZipFile) as error:
            raise InputError(f"'{file}' is damaged ({error}). Delete it to recompute its replicates.") from error

    def _list_files(self, requested_count: int) -> list[tuple[Path, range]]:
        """List the files and their index ranges, from replicate 0 up to the first gap or `requested_count`."""
        files = []
        next_index = 0
        for file in sorted(self._directory.glob(f"{self._prefix}-*.npz")):
            match = re.fullmatch(r"design\d+-(\d+)-(\d+)\.npz", file.name)
            if match and int(match[1]) <= next_index < min(int(match[2]), requested_count):
                next_index = int(match[2])
                files.append((file, range(int(match[1]), next_index)))
        return files

    def load(self, requested_count: int, compute: Callable[[range], Batch]) -> Iterator[Batch]:
        """Yield the stored replicates in order. Files of an outdated format are migrated and written back."""
        files = self._list_files(requested_count)
        next_index = 0
        for file, indices in files:
            is_extended = files[-1][1].stop < requested_count
            replicates = self._migrate(*self._load_file(file), indices.start, is_extended, compute)
            yield tree_take(replicates, slice(next_index - indices.start, requested_count - indices.start))
            next_index = indices.stop

    def _write_file(self, start: int, replicates: Batch, **other_arrays: Any) -> None:
        if jax.process_index() > 0:
            return
        # Update the manifest's format first, so that an older jaxsel cannot append replicates in an outdated format.
        version, settings = _read_manifest(self._directory)
        if version < FORMAT:
            _write_manifest(self._directory, settings)
        arrays: dict[str, Any] = other_arrays | self._to_arrays(replicates) | {"format": FORMAT}
        np.savez(buffer := io.BytesIO(), **arrays)
        stop = start + count_replicates(replicates)
        write_atomically(self._directory / f"{self._prefix}-{start:09d}-{stop:09d}.npz", buffer.getvalue())

    def add(self, start: int, replicates: Batch) -> None:
        """Buffer a batch of replicates whose first index is `start`, and save if the save interval has elapsed."""
        self._unsaved.append((start, replicates))
        if time.monotonic() - self._last_save_time > _SAVE_INTERVAL_SECONDS:
            self.save()

    def save(self) -> None:
        """Write the buffered replicates. If the write fails, they remain buffered for the next call."""
        if not (unsaved := self._unsaved):
            return
        try:
            self._write_file(unsaved[0][0], tree_concatenate([replicates for _, replicates in unsaved]))
            self._unsaved = []
        except InputError as error:
            if not self._has_warned:
                self._has_warned = True
                message = f"{error} The study continues, but its checkpoint may lack replicates from {unsaved[0][0]:,}."
                warnings.warn(message, RuntimeWarning, stacklevel=2)
        self._last_save_time = time.monotonic()


class SurveyCheckpoint(Checkpoint[Replicate]):
    """The stored replicates of one (design, sample size) pair of `simulate`, in any format.

    Args:
        directory: As in `Checkpoint`.
        design_index: As in `Checkpoint`.
        study: The study whose replicates are stored.
        has_user_code: Whether the study uses a user-defined function or module.
    """

    def __init__(self, directory: Path, design_index: int, study: Study, has_user_code: bool) -> None:
        super().__init__(directory, design_index, Replicate)
        self._study = study
        self._has_user_code = has_user_code

    def _to_arrays(self, replicates: Replicate) -> dict[str, Any]:
        return {
            f"{part}_{tag}": values
            for part, outcome in zip(_PART_TAGS, replicates, strict=True)
            for tag, values in zip(_FIELD_TAGS, outcome, strict=True)
            if values is not None
        }

    def _from_arrays(self, arrays: dict[str, Any]) -> Replicate:
        stored = {tag for tag in _FIELD_TAGS for part in _PART_TAGS if f"{part}_{tag}" in arrays}
        stored |= set(_FIELD_TAGS[: -len(Outcome._field_defaults)])
        parts = ([arrays[f"{part}_{tag}"] if tag in stored else None for tag in _FIELD_TAGS] for part in _PART_TAGS)
        return Replicate(*map(Outcome._make, parts))

    def _migrate(
        self, replicates: Replicate, arrays: dict[str, Any], start: int, is_extended: bool, compute: ReplicateFunction
    ) -> Replicate:
        file_format = migrations.infer_file_format(arrays)
        is_outdated = file_format < migrations.get_min_current_format(self._study)
        requires_verification = is_outdated or self._has_user_code or is_extended
        if not start and requires_verification and read_conventions(self._directory).precedes_format_5:
            migrations.verify_replicates(replicates, compute, self._has_user_code)
        if is_outdated:
            former_errors = {f"{part}_former_se": arrays[f"{part}_se"] for part in _PART_TAGS}
            replicates = migrations.migrate_replicates(self._study, replicates, file_format, start, compute)
            # A read-only directory is left unchanged.
            with suppress(InputError):
                self._write_file(start, replicates, **former_errors | arrays)
        return replicates
