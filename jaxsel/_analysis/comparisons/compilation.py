"""Select the methods of a comparison that have a compiled form, and build it from their validated options."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from jaxsel._core.errors import InputError, validate_integer, validate_non_negative
from jaxsel._inputs.averaging_options import build_averaging_options
from jaxsel._inputs.comparisons.methods import MethodCall
from jaxsel._inputs.elections.draws import MAX_DRAW_COUNT, parse_prior
from jaxsel._inputs.elections.rules import MAX_ALL_PAIRS_CANDIDATES
from jaxsel._inputs.problem import Problem
from jaxsel._inputs.selection_options import SelectionOptions, build_procedure
from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.devices import ByDevice
from jaxsel._runtime.random_keys import create_key
from jaxsel.regression.averaging.branches import Branches
from jaxsel.regression.enumeration.layout import Layout
from jaxsel.regression.posterior import draw_voter_normals
from jaxsel.regression.search.greedy import GreedySearch
from jaxsel.regression.selection.cross_validation import CrossValidation
from jaxsel.regression.selection.lasso_search import DEFAULT_PENALTY_COUNT, LassoSearch
from jaxsel.regression.selection.procedure import Procedure
from jaxsel.regression.simulation.fitters import (
    MAX_ENUMERATED_TERMS,
    AverageFitter,
    BatchFitter,
    FixedFitter,
    SearchFitter,
    StaticSpace,
    VoteFitter,
)
from jaxsel.regression.simulation.lasso_fitter import LassoFitter
from jaxsel.voting.rules import DEFAULT_RULES

# Above these sizes, the entry points skip enough of the work to be faster.
_MAX_COLUMNS = 128
_MAX_EXACT_SEARCH_TERMS = 32
_MAX_AVERAGED_SUBSETS = ByDevice(2**20, 2**24)
_MAX_VOTE_CANDIDATES = ByDevice(2**13, 2**16)
_MAX_STORED_RISKS = 2**24

_MAX_CONDITION = 1e4
"""The compiled methods sweep a correlation matrix, whose rounding error grows with the square of this number."""
_QUADRATURE_ELEMENTS = 160
_SEQUENTIAL_DISCOUNT = ByDevice(16, 1)
"""A CPU runs the averages and votes of a batch in sequence, so they can have larger batches."""

_COMPILED_KEYWORDS = {
    "full": (),
    "select": ("search", "criterion", "coef_penalty", "start", "validation", "folds", "seed", "penalties", "l1_ratio"),
    "average": ("prior", "criterion", "model_prior", "method", "seed"),
    "vote": ("draws", "seed", "penalty", "prior"),
}

type EntryPoints = Mapping[str, Callable[..., Any]]
"""The functions `select`, `average` and `vote`, by name."""


class CompiledCall(NamedTuple):
    """A fitter, and its costs for one replicate.

    Attributes:
        fitter: The fitter.
        element_count: The approximate number of array elements that it needs.
        numpy_size: Its size in the units of `Stage.RESAMPLED_SEARCH`, or infinity if it cannot run in NumPy.
        uses_numpy: Whether it runs in NumPy, on data sets from the compiled program.
    """

    fitter: BatchFitter
    element_count: int
    numpy_size: float = np.inf
    uses_numpy: bool = False


def _compile_full_model(problem: Problem, _outputs: list[Any]) -> CompiledCall:
    problem.require_full_model()
    space = problem.space
    return CompiledCall(FixedFitter(~space.forced_out[space.column_terms]), problem.column_count**2, 0.3)


def _compile_lasso(problem: Problem, search: LassoSearch, fold_count: int, seed: int) -> CompiledCall | None:
    """With a `fold_count` of 0, the validation set selects the penalty."""
    space = problem.space
    if search.relax or space.max_size < space.widths[~space.forced_out].sum() or fold_count > problem.rows:
        return None
    row_to_fold = problem.fitter.assign_folds(np.random.default_rng(seed), max(fold_count, 1))
    training_weights = (row_to_fold != np.arange(-1, fold_count)[:, None]).astype(float)
    factors = np.where(space.forced_out, np.inf, ~space.forced_in)[space.column_terms]
    fitter = LassoFitter(training_weights, search.penalties, search.l1_ratio, factors)
    element_count = training_weights.size * (DEFAULT_PENALTY_COUNT + 4 * problem.column_count)
    return CompiledCall(fitter, element_count)


def _compile_search(problem: Problem, _outputs: list[Any], validation: Any, **options: Any) -> CompiledCall | None:
    problem.require_searchable()
    procedure = build_procedure(problem, **options)
    if isinstance(procedure, CrossValidation) and isinstance(procedure.search, LassoSearch):
        if validation is None:
            return _compile_lasso(problem, procedure.search, procedure.folds, procedure.seed)
        has_default_tuning = not SelectionOptions(**options).list_non_default("criterion", "folds", "seed")
        return _compile_lasso(problem, procedure.search, 0, 0) if validation is True and has_default_tuning else None
    if validation is not None or not isinstance(procedure, Procedure):
        return None
    procedure.check_row_count(problem.fitter)
    max_rank = problem.rows // 2 if procedure.corrects_penalty else problem.rows - 1
    max_size = np.array(max_rank - problem.formula.intercept)
    if isinstance(procedure.search, GreedySearch):
        fitter = SearchFitter(procedure.search, procedure.criterion, max_size)
        return CompiledCall(fitter, problem.column_count**2, 1 + problem.column_count / 16)
    max_term_count = _MAX_EXACT_SEARCH_TERMS if procedure.criterion.is_monotone else MAX_ENUMERATED_TERMS
    if procedure.search is not None or len(problem.space.widths) > max_term_count:
        return None
    problem.require_full_model()
    fitter = SearchFitter(StaticSpace.from_space(problem.space), procedure.criterion, max_size)
    return CompiledCall(fitter, problem.column_count**2, 1 + 2 ** min(problem.column_count / 2.4, 20) / 100)


def _compile_average(problem: Problem, outputs: list[str], **keywords: Any) -> CompiledCall | None:
    problem.require_full_model()
    options = build_averaging_options(problem, **keywords)
    branches = Branches.from_space(options.space, max_count=_MAX_AVERAGED_SUBSETS.value >> 12)
    if options.method == "sample" or branches is None:
        return None
    fitter = AverageFitter(
        StaticSpace.from_space(options.space), options.weighting, options.model_prior, tuple(outputs)
    )
    element_count = len(branches.outer_masks) * branches.element_count + (_QUADRATURE_ELEMENTS << len(branches.inner))
    return CompiledCall(fitter, element_count // _SEQUENTIAL_DISCOUNT.value)


def _compile_vote(
    problem: Problem, rules: list[Any], *, draws: int, seed: int, penalty: float, prior: Any
) -> CompiledCall | None:
    problem.require_full_model()
    space = problem.space
    has_default_rules = all(rule in DEFAULT_RULES for rule in rules)
    layout = Layout.from_space(space, _MAX_VOTE_CANDIDATES.value if has_default_rules else MAX_ALL_PAIRS_CANDIDATES)
    if layout is None:
        return None
    draws = validate_integer("draws", draws, 1, MAX_DRAW_COUNT)
    has_all_subsets = layout.model_count == 2 ** len(space.widths)
    if draws * layout.model_count > _MAX_STORED_RISKS and not (has_all_subsets and has_default_rules):
        return None
    with use_numpy():
        normals = draw_voter_normals(create_key(seed), draws, problem.column_count)
    fitter = VoteFitter(
        normals,
        parse_prior(problem, prior),
        np.array(validate_non_negative("penalty", penalty)),
        space.term_widths,
        None if has_all_subsets else layout.build_term_masks()[:, space.column_terms],
        tuple(rules),
    )
    return CompiledCall(fitter, draws * (layout.model_count + normals.shape[1]) // _SEQUENTIAL_DISCOUNT.value)


_COMPILERS: dict[str, Callable[..., CompiledCall | None]] = {
    "full": _compile_full_model,
    "select": _compile_search,
    "average": _compile_average,
    "vote": _compile_vote,
}


def can_compile_design(problem: Problem, root: np.ndarray | None) -> bool:
    """Return whether the design is narrow and well conditioned. `root` is as in `Predictors`."""
    if not 0 < problem.column_count <= _MAX_COLUMNS:
        return False
    return bool(np.linalg.cond(problem.factor.triangle[:-1, :-1] if root is None else root) < _MAX_CONDITION)


def compile_calls(problem: Problem, calls: list[MethodCall], entry_points: EntryPoints) -> CompiledCall | None:
    """Compile least-squares methods that share one call. Returns None if the entry point must run or reject it."""
    kind, options, _ = calls[0]
    if kind not in _COMPILERS or not set(options) <= set(_COMPILED_KEYWORDS[kind]):
        return None
    defaults = {
        name: inspect.signature(entry_points[kind]).parameters[name].default for name in _COMPILED_KEYWORDS[kind]
    }
    try:
        return _COMPILERS[kind](problem, [call.output for call in calls], **defaults | options)
    except InputError:
        return None
