"""Execution of a survey study's replicates: the choice of engine and batch size. `chunks.py` schedules them."""

import math
from collections.abc import Iterator
from concurrent.futures import FIRST_COMPLETED, wait
from dataclasses import replace
from functools import partial
from importlib import import_module
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial
from jaxtyping import Int, PRNGKeyArray

from jaxsel._core.errors import InputError
from jaxsel._runtime.arrays import Array, use_numpy, xp
from jaxsel._runtime.control_flow import map_prefix
from jaxsel._runtime.devices import get_device_count, is_on_cpu
from jaxsel._runtime.dispatch import Stage, get_max_numpy_size, should_compile, use_jax_for_sampling
from jaxsel._runtime.kernels import kernel, use_low_optimization
from jaxsel._runtime.parallel import map_parallel, submit_task
from jaxsel._runtime.precision import get_float64_hint
from jaxsel._runtime.sharding import copy_to_device
from jaxsel._runtime.trees import tree_take
from jaxsel.survey.designs.base import Design, get_sample_shape
from jaxsel.survey.designs.sample import Sample
from jaxsel.survey.products import UNROLLED_WIDTHS
from jaxsel.survey.statistics import Statistic
from jaxsel.survey.study.checkpoint import SurveyCheckpoint
from jaxsel.survey.study.chunks import compute_batch_size, resume_replicates, run_compiled_chunks, run_host_chunks
from jaxsel.survey.study.model_selector import add_batch_axis
from jaxsel.survey.study.outcomes import Replicate
from jaxsel.survey.study.study import Study
from jaxsel.survey.working_models.logistic import LogisticModel

_MAX_LOW_OPTIMIZATION_ELEMENTS = 2e7
_MAX_TWO_PHASE_BATCH_SIZE = 128


@kernel()
def _draw_sample(design: Design, key: PRNGKeyArray, index: Array) -> Sample:
    return design.draw(jax.random.fold_in(key, index))


def draw_replicate_sample(design: Design, key: PRNGKeyArray, index: int) -> Sample:
    """Draw the sample of replicate `index` and transfer it to the host. It may contain padding."""
    with use_jax_for_sampling(), use_low_optimization():
        return jax.device_get(_draw_sample(design, key, np.uint32(index)))


def _count_settings(study: Study) -> int:
    """Count the grid's settings plus the full model."""
    return math.prod(study.shape) + 1


def _count_fits(study: Study) -> int:
    """Count how many times each setting's model is selected in one replicate."""
    return 1 + study.folds.count * study.uses_folds


def _count_elements(study: Study) -> int:
    """Estimate the number of array elements that one replicate processes."""
    population_size, width = study.frame.table.shape
    row_count = get_sample_shape(study.design).rows
    domain_count = sum(estimand.domains.count for estimand in study.targets.estimands) if study.targets else 0
    is_logistic = any(isinstance(strategy, LogisticModel) for strategy in study.criteria)
    fit_size = 4 * width**2 + is_logistic * (row_count * width + population_size)
    return row_count * (width + domain_count) + _count_fits(study) * fit_size


def get_batch_size(study: Study) -> int:
    """Return the number of replicates in one vectorised batch, over all devices."""
    element_count = _count_elements(study) + _count_settings(study) * study.frame.table.shape[1] ** 2
    return compute_batch_size(element_count)


def _pack_terms(replicates: Replicate) -> Replicate:
    return Replicate(*(part._replace(terms=xp.packbits(part.terms, axis=-1)) for part in replicates))


def _run_batch(study: Study, key: PRNGKeyArray, is_sequential: bool, indices: Int[Array, " batch"]) -> Replicate:
    if is_sequential:
        return _pack_terms(jax.lax.map(lambda index: study.replicate(jax.random.fold_in(key, index)), indices))
    return _pack_terms(study.run(key, indices))


@kernel()
def _draw_and_choose(study: Study, key: PRNGKeyArray, index: Array) -> Any:
    sample = study.design.draw(jax.random.fold_in(key, index))
    return sample, study.choose(sample)


@kernel()
def _create_zero_selections(study: Study, key: PRNGKeyArray, indices: Array) -> Any:
    """Return zeros shaped like the output of `_run_selection_phase`. As a cached kernel, it is traced only once."""
    shapes = jax.eval_shape(lambda: _draw_and_choose(study, key, indices[0]))
    return jax.tree.map(lambda leaf: jnp.zeros((len(indices), *leaf.shape), leaf.dtype), shapes)


@kernel(one_thread=True)
def _run_selection_phase(study: Study, key: PRNGKeyArray, indices: Array, count: Array) -> Any:
    return map_prefix(partial(_draw_and_choose, study, key), indices, count)


@kernel(one_thread=True)
def _run_estimation_phase(study: Study, selections: Any, count: Array) -> Replicate:
    return map_prefix(jax.jit(lambda selection: _pack_terms(study.estimate(*selection))), selections, count)


def _run_in_two_phases(study: Study, key: PRNGKeyArray, indices: range) -> Iterator[Replicate]:
    """Run selection and estimation as two programs that compile in parallel.

    Compilation is single-threaded, and dominates the time of a short study.
    """
    batch_indices = np.arange(min(get_batch_size(study), _MAX_TWO_PHASE_BATCH_SIZE))

    def run_chunk(chunk: range) -> Replicate:
        count = np.int32(len(chunk))
        with use_low_optimization():
            selections = _run_selection_phase(study, key, chunk.start + batch_indices, count)
            return _run_estimation_phase(study, selections, count)

    with use_low_optimization():
        zero_selections = _create_zero_selections(study, key, batch_indices)
        compilations = [submit_task(lambda: _run_estimation_phase(study, zero_selections, np.int32(0)))]
        compilations += [submit_task(lambda: _run_selection_phase(study, key, batch_indices, np.int32(0)))]
        wait(compilations, return_when=FIRST_COMPLETED)
        # The intervals require this module. Importing it here overlaps with compilation.
        import_module("scipy.special")
    chunks = [indices[first : first + len(batch_indices)] for first in range(0, len(indices), len(batch_indices))]
    for chunk, outcomes in zip(chunks, map_parallel(run_chunk, chunks, "Replicates"), strict=True):
        yield tree_take(outcomes, slice(len(chunk)))


def _run_compiled(study: Study, key: PRNGKeyArray, indices: range) -> Iterator[Replicate]:
    # On a CPU the folds are a sufficient batch, and a second vmap around their searches doubles the tracing time.
    is_sequential = study.uses_folds and is_on_cpu()
    is_short = len(indices) * _count_settings(study) * _count_elements(study) < _MAX_LOW_OPTIMIZATION_ELEMENTS
    if is_on_cpu() and not is_short and study.frame.table.shape[1] in UNROLLED_WIDTHS:
        study = replace(study, frame=replace(study.frame, unrolls_products=True))
    study = copy_to_device(study)
    if is_sequential and is_short and indices and get_device_count() == 1:
        return _run_in_two_phases(study, key, indices)
    run_batch = Partial(_run_batch, study, key, is_sequential)
    return run_compiled_chunks(run_batch, indices, get_batch_size(study), low_optimization=is_short)


@kernel()
def _choose_models(study: Study, sample: Sample) -> Any:
    return study.choose(sample)


def _run_on_host(study: Study, key: PRNGKeyArray, indices: range, compiles_choices: bool) -> Iterator[Replicate]:
    """Estimate in NumPy. If `compiles_choices`, a compiled kernel selects the models."""
    design = copy_to_device(study.design)
    dtype = jax.dtypes.canonicalize_dtype(float)

    def run_replicate(index: int) -> Replicate:
        sample = draw_replicate_sample(design, key, index)
        with use_low_optimization():
            chosen = jax.device_get(_choose_models(study, sample)) if compiles_choices else None
        with use_numpy():
            outcome = add_batch_axis(_pack_terms(study.estimate(sample, chosen)))
        return jax.tree.map(lambda leaf: leaf.astype(dtype) if leaf.dtype.kind == "f" else leaf, outcome)

    return run_host_chunks(run_replicate, indices)


def _requires_host(study: Study, searches_on_host: bool) -> bool:
    return searches_on_host or bool(study.targets and study.targets.quantiles)


def _check_engine(study: Study, searches_on_host: bool) -> None:
    """Raise if the requested engine or dtype cannot run the study."""
    if _requires_host(study, searches_on_host) and not jax.config.jax_enable_x64:
        raise InputError(f"Quantiles and exact searches run on the host and require float64. {get_float64_hint()}.")
    statistics = [estimand.statistic for estimand in study.targets.estimands] if study.targets else []
    if any(type(statistic).influence is Statistic.influence for statistic in statistics):
        require_gradients("The standard error of a custom statistic")


def require_gradients(subject: str) -> None:
    """Raise `InputError` if engine="numpy" was requested, because only JAX computes gradients."""
    if get_max_numpy_size(Stage.STUDY) == math.inf:
        raise InputError(f'{subject} needs gradients, which engine="numpy" cannot compute. Use "auto" or "jax".')


def run_study(
    study: Study,
    key: PRNGKeyArray,
    replicates: int,
    checkpoint: SurveyCheckpoint | None = None,
    searches_on_host: bool = False,
) -> Iterator[Replicate]:
    """Yield batches of replicates in index order, as NumPy arrays. Term masks are bit-packed along their last axis."""

    def run_range(indices: range) -> Iterator[Replicate]:
        if _requires_host(study, searches_on_host):
            # With size 0, `should_compile` is true only for engine="jax".
            return _run_on_host(study, key, indices, should_compile(Stage.STUDY, 0) and not searches_on_host)
        if should_compile(Stage.STUDY, len(indices) * _count_settings(study) * _count_fits(study)):
            return _run_compiled(study, key, indices)
        return _run_on_host(study, key, indices, compiles_choices=False)

    _check_engine(study, searches_on_host)
    return resume_replicates(run_range, replicates, checkpoint)
