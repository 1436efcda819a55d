"""Selection frequencies of a procedure under resampling of the rows.

The samples are bootstrap samples (Sauerbrei and Schumacher, 1992) or half-samples drawn without replacement
(Meinshausen and Buhlmann, 2010).
"""

import numpy as np

from jaxsel._core.errors import InputError
from jaxsel._core.progress import track_progress
from jaxsel._runtime.arrays import Array
from jaxsel._runtime.control_flow import vmap
from jaxsel._runtime.dispatch import Stage, dispatch
from jaxsel._runtime.kernels import kernel
from jaxsel._runtime.padding import round_up_to_power_of_two, split_into_chunks
from jaxsel._runtime.trees import tree_take
from jaxsel.regression.criteria import Criterion
from jaxsel.regression.linear.factor import Factor, drop_aliased_columns
from jaxsel.regression.linear.sweep import Correlations
from jaxsel.regression.search.batched import find_best_models_batch
from jaxsel.regression.search.greedy import GreedySearch
from jaxsel.regression.search.greedy_path import is_well_conditioned
from jaxsel.regression.selection.cross_validation import CrossValidation
from jaxsel.regression.selection.fitter import Fitter, draw_rows
from jaxsel.regression.selection.linear_fitter import LinearFitter
from jaxsel.regression.selection.procedure import Procedure, TooFewRowsError

_BATCH_ELEMENT_COUNT = 2**21
_MAX_BATCH_SIZE = 1024
_MAX_GREEDY_CHUNK_SIZE = 128


def _select_on_sample(
    procedure: Procedure | CrossValidation, fitter: Fitter, distinct_row_count: int
) -> list[np.ndarray]:
    """Return the term mask selected on one sample in a list, which is empty if there are too few distinct rows."""
    if not isinstance(procedure, Procedure):
        result = procedure.run(fitter)
        return [result.terms[result.chosen]]
    if procedure.fits_full_model:
        full_rank = drop_aliased_columns(fitter.factor).columns + fitter.factor.intercept
        if full_rank >= distinct_row_count:
            return []
    try:
        result = procedure.run(fitter)
    except TooFewRowsError:
        return []
    return [result.terms[result.chosen]] if result.fits.rank[result.chosen] < distinct_row_count else []


@kernel()
def _run_greedy_searches(factors: Factor, search: GreedySearch, criterion: Criterion) -> Array:
    return vmap(lambda factor: search(Correlations.of(factor), criterion).terms)(factors)


def _search_factors(procedure: Procedure, factors: Factor, sample_count: int) -> np.ndarray:
    """Return the term mask selected for each factor. `sample_count` is the total over all batches."""
    if not isinstance(search := procedure.search, GreedySearch):
        return find_best_models_batch(
            factors, procedure.space, procedure.criterion, False, procedure.max_nodes, sample_count
        )
    count = len(factors.rows)
    chunks = split_into_chunks(np.arange(count), min(round_up_to_power_of_two(count), _MAX_GREEDY_CHUNK_SIZE))
    with dispatch(Stage.RESAMPLED_SEARCH, sample_count * factors.columns):
        models = [_run_greedy_searches(tree_take(factors, chunk), search, procedure.criterion) for chunk in chunks]
    return np.concatenate(models)[:count]


def _select_on_batch(
    procedure: Procedure, fitter: LinearFitter, row_samples: np.ndarray, sample_count: int
) -> list[np.ndarray]:
    """Search the samples together, and singly those for which a batched search may differ from `procedure.run`."""
    distinct_row_counts = np.count_nonzero(np.diff(np.sort(row_samples), prepend=-1), axis=1)
    indices = np.flatnonzero(distinct_row_counts > fitter.factor.columns + 1)
    batch_models: dict[int, np.ndarray] = {}
    if len(indices):
        factors = fitter.factorise_samples(row_samples[indices])
        models = _search_factors(procedure, factors, sample_count)
        is_valid = np.ones(len(models), bool)
        if procedure.corrects_penalty:
            is_valid = 2 * (models @ procedure.space.widths + factors.intercept) <= factors.rows
        if procedure.search is not None:
            for index in np.flatnonzero(~is_well_conditioned(factors)).tolist():
                is_valid[index] &= is_well_conditioned(drop_aliased_columns(tree_take(factors, index)))
        batch_models = dict(zip(indices[is_valid].tolist(), models[is_valid], strict=True))
    selected = []
    for index, rows in enumerate(row_samples):
        if index in batch_models:
            selected.append(batch_models[index])
        else:
            selected += _select_on_sample(procedure, fitter.select_rows(rows), distinct_row_counts[index])
    return selected


def select_on_resamples(
    procedure: Procedure | CrossValidation, fitter: Fitter, sample_count: int, seed: int, replace: bool
) -> np.ndarray:
    """Return a samples x terms mask of the models selected on the resamples that have enough rows."""
    if isinstance(procedure, CrossValidation) and replace:
        raise InputError(
            "A bootstrap sample repeats rows, so cross-validation would test on training rows. "
            "Use stability(replace=False), which draws half-samples without replacement."
        )
    row_count, column_count = fitter.cases.x.shape
    rng = np.random.default_rng(seed)
    selected: list[np.ndarray] = []
    with track_progress("Resampling", sample_count) as report:
        if (
            isinstance(fitter, LinearFitter)
            and isinstance(procedure, Procedure)
            and (procedure.search is None or isinstance(procedure.search, GreedySearch))
        ):
            max_batch_size = _BATCH_ELEMENT_COUNT // max(row_count, column_count**2) + 1
            batch_size = min(round_up_to_power_of_two(max_batch_size), _MAX_BATCH_SIZE)
            for start in range(0, sample_count, batch_size):
                stop = min(start + batch_size, sample_count)
                row_samples = np.array([draw_rows(rng, row_count, replace) for _ in range(start, stop)])
                selected += _select_on_batch(procedure, fitter, row_samples, sample_count)
                report(stop)
        else:
            for index in range(sample_count):
                selected += _select_on_sample(procedure, *fitter.draw_resample(rng, replace))
                report(index + 1)
    if 2 * len(selected) < sample_count:
        hint = "stability(replace=False)" if replace and row_count <= column_count else "fewer terms"
        raise TooFewRowsError(
            f"Too few rows. {sample_count - len(selected):,} of {sample_count:,} samples have too few distinct rows "
            "for this search. "
            f'Use {hint}, or search="forward" with max_size.'
        )
    return np.array(selected)
