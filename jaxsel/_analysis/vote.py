"""Run an election in which posterior draws are the voters and regression models are the candidates."""

__lazy_modules__ = ["jaxsel.regression.search.branch_and_bound.first_choices"]

from collections.abc import Sequence
from itertools import groupby
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxsel._analysis.election import ElectionOutcome, LabelledTally, compute_means, run_election
from jaxsel._core.errors import InputError
from jaxsel._core.monte_carlo import compute_monte_carlo_error
from jaxsel._inputs.elections.rules import (
    Rules,
    check_candidate_limit,
    is_first_choice_only,
    qualify_rule_names,
    select_all_candidate_rules,
)
from jaxsel._inputs.problem import Problem
from jaxsel._inputs.problem_options import is_glm
from jaxsel._runtime.array_ops import prevent_fusion
from jaxsel._runtime.arrays import Array, matmul, xp
from jaxsel._runtime.devices import get_device_count
from jaxsel._runtime.dispatch import Stage, dispatch, get_execution
from jaxsel._runtime.kernels import kernel
from jaxsel._runtime.precision import compute_context
from jaxsel._runtime.random_keys import create_key
from jaxsel.regression.enumeration.layout import Layout
from jaxsel.regression.enumeration.model_candidates import ModelCandidateSet
from jaxsel.regression.linear.factor import Factor
from jaxsel.regression.posterior import Draws, compute_scaled_slopes, draw_normals, draw_posterior_on_engine
from jaxsel.regression.priors import Prior
from jaxsel.regression.search.branch_and_bound.first_choices import find_first_choices, find_min_mean_risk_models
from jaxsel.voting.counts import Z_THRESHOLD
from jaxsel.voting.streaming.top_candidates import TopCandidateTally

_TIE_TOLERANCES = {"float64": 2.0**-42, "float32": 2.0**-21}
"""The maximum relative rounding error between the risks of two models that an external draw ties."""


class VoteInputs(NamedTuple):
    """The validated inputs of a vote that do not depend on the penalty.

    Attributes:
        problem: The regression.
        posterior: The voters. `coef` is a DataFrame if `is_external`, and otherwise an array.
        is_external: Whether the user provided the draws. Such draws may be autocorrelated, and may tie two models.
        field: "all", "listed" or "contenders".
        layout: The candidate models. None for "contenders", which depend on the penalty.
        rules: The rules, by name.
        max_nodes: The node limit of the search for contenders.
        dtype: The floating-point type of the risks.
    """

    problem: Problem
    posterior: Draws
    is_external: bool
    field: str
    layout: Layout | None
    rules: Rules
    max_nodes: int
    dtype: np.dtype


class VoteOutcome(NamedTuple):
    """The result of `run_vote`.

    Attributes:
        inputs: The inputs of the vote.
        penalty: The risk that each coefficient added.
        election: The winners and statistics, with models labelled as in "x1 + x2".
        layout: The candidate models.
        tally: The tally of `election.main_count`. Its candidate indices refer to `layout`.
        inclusion: By term, the share of first choices that contain it.
        device_count: The number of devices that counted the ballots.
    """

    inputs: VoteInputs
    penalty: float
    election: ElectionOutcome
    layout: Layout
    tally: TopCandidateTally
    inclusion: np.ndarray
    device_count: int


@kernel()
def _draw_normal_approximation(coef: Array, root: Array, normals: Array) -> Draws:
    return Draws(coef[None] + matmul(normals, root.T), xp.ones(len(normals)))


def sample_posterior(problem: Problem, count: int, seed: int, prior: Prior | None) -> Draws:
    """Draw from the full model's posterior, or for a GLM from its normal approximation. Draws stay on the device."""
    column_count = problem.factor.columns
    with compute_context():
        fit = problem.fitter.compute_inference(np.ones(column_count, bool)) if is_glm(problem) else None
        with dispatch(Stage.POSTERIOR_DRAWS, count * column_count):
            if fit is None:
                return draw_posterior_on_engine(create_key(seed), problem.factor, count, prior)
            normals = draw_normals(create_key(seed), count, fit.root.shape[1])
            return _draw_normal_approximation(fit.coef, fit.root, normals)


@kernel()
def _scale_draws(factor: Factor, draws: Draws, *, dtype: str) -> tuple[Array, Array]:
    """Return the scaled slopes as draws x columns in `dtype`, and an upper bound on every model's bias."""
    slopes = compute_scaled_slopes(factor, draws).T
    return prevent_fusion(slopes.astype(dtype)), xp.abs(slopes).sum(1).max() ** 2


def _compute_voter_features(inputs: VoteInputs, penalty: float) -> Array:
    """Return the draws x columns scaled slopes, or raise `InputError` if a risk could overflow `inputs.dtype`."""
    factor = inputs.problem.factor
    coef, sigma = inputs.posterior
    with compute_context(), dispatch(Stage.POSTERIOR_DRAWS, len(sigma) * factor.columns):
        draws = Draws(coef.to_numpy() if inputs.is_external else coef, sigma)
        slopes, max_bias = _scale_draws(factor, draws, dtype=inputs.dtype.name)
    max_risk = float(max_bias) + penalty * (factor.columns + 1)
    # Sums and squares of risks must also be finite.
    if not max_risk < (limit := float(np.finfo(inputs.dtype).max) ** 0.5):
        raise InputError(
            f"A risk could reach {max_risk:.2g}, but the limit for {inputs.dtype} is {limit:.2g}. Lower penalty, "
            "or check for a draw whose sigma is negligible relative to its coefficients."
        )
    return slopes


def _compute_z_threshold(slopes: np.ndarray) -> float:
    """Scale `Z_THRESHOLD` by the largest factor by which autocorrelation inflates the error of a slope's mean."""
    if not (varying := slopes[:, np.ptp(slopes, axis=0) > 0]).size:
        return Z_THRESHOLD
    inflation = compute_monte_carlo_error(varying) / varying.std(0, ddof=1) * len(varying) ** 0.5
    return Z_THRESHOLD * max(1.0, float(inflation.max()))


def _search_first_choice_models(
    inputs: VoteInputs, slopes: np.ndarray, penalty: float, noise: np.ndarray | None
) -> tuple[Layout, np.ndarray | None]:
    """Return the models of the "contenders" field, and each draw's index into them if those are exact and unique.

    With `noise`, the search for a constant penalty only initialises a local search.
    """
    root = np.asarray(inputs.problem.factor.root, slopes.dtype)
    space = inputs.problem.space
    columns = find_first_choices(root, slopes, space, penalty, inputs.is_external, inputs.max_nodes)
    if noise is not None:
        from jaxsel.regression.glm.search.first_choices import improve_first_choices

        triangle = np.asarray(inputs.problem.factor.triangle)[:-1, :-1]
        columns = improve_first_choices(triangle, slopes, noise, space, penalty, columns[: len(slopes)])
    if not is_first_choice_only(inputs.rules):
        columns = np.concatenate([columns, find_min_mean_risk_models(root, slopes, space, penalty, inputs.max_nodes)])
    # Risks are computed in batches of increasing model size, so sorting by size here avoids a permutation there.
    keys = np.column_stack([columns.sum(1).astype(">u2")[:, None].view(np.uint8), np.packbits(columns, axis=1)])
    _, distinct, indices = np.unique(keys.view(f"V{keys.shape[1]}")[:, 0], return_index=True, return_inverse=True)
    layout = Layout.from_models(space, columns[distinct][:, space.starts])
    return layout, None if inputs.is_external or noise is not None else indices[: len(slopes)]


def _count_ballots(inputs: VoteInputs, slopes: Array, penalty: float, top: int) -> tuple[Layout, TopCandidateTally]:
    """Return the candidate models, and the tally of the `top` leading models and all winners."""
    problem, layout, first_choices = inputs.problem, inputs.layout, None
    all_candidate_rules = select_all_candidate_rules(inputs.rules)
    noise = None
    if is_glm(problem):
        from jaxsel._analysis.glm_diagnostics import compute_vote_noise

        noise = compute_vote_noise(problem)
    if layout is None:
        layout, first_choices = _search_first_choice_models(inputs, np.asarray(slopes), penalty, noise)
        check_candidate_limit(all_candidate_rules, layout.model_count)
    tolerance = _TIE_TOLERANCES[inputs.dtype.name] * inputs.is_external
    candidates = ModelCandidateSet(
        layout, problem.factor.root, slopes, penalty, problem.formula.intercept, tolerance, noise
    )
    reads = {rule.reads for rule in inputs.rules.values()}
    listed_count = layout.model_count if all_candidate_rules else top
    z_threshold = _compute_z_threshold(np.asarray(slopes)) if inputs.is_external else Z_THRESHOLD
    with candidates.use_engine():
        return layout, TopCandidateTally(candidates, reads, listed_count, first_choices, z_threshold)


def format_candidates(problem: Problem, layout: Layout, candidate_indices: np.ndarray) -> pd.Index:
    """Label the models at `candidate_indices`, as in "x1 + x2"."""
    return pd.Index(
        [problem.formula.format_model(model) for model in layout.build_term_masks(candidate_indices)], name="model"
    )


def run_vote(inputs: VoteInputs, penalty: float, top: int) -> VoteOutcome:
    """Count the ballots at `penalty`, and list the `top` leading models and all winners."""
    problem = inputs.problem
    rules = qualify_rule_names(inputs.rules) if inputs.field == "contenders" else inputs.rules
    slopes = _compute_voter_features(inputs, penalty)
    with compute_context(inputs.dtype):
        layout, tally = _count_ballots(inputs, slopes, penalty, top)
        device_count = get_device_count() if get_execution().engine == "jax" else 1
        count = LabelledTally(tally, format_candidates(problem, layout, tally.candidate_indices))
        stv_tally = tally.stv_tally
        stv_count = None
        if stv_tally is not None:
            stv_count = LabelledTally(stv_tally, format_candidates(problem, layout, stv_tally.candidate_indices))
        election = run_election(count, rules, top, stv_count, inputs.is_external)
    if inputs.is_external:
        _, errors = compute_means(
            count, lambda columns: tally.current_choice_indices[:, None] == tally.candidate_indices[columns], True
        )
        election.statistics["first_share_se"] = np.fmax(election.statistics["first_share_se"], errors)
    if len(election.winners.get("plurality", ())) > 1:
        # The tally lists a limited number of tied plurality winners.
        election.winners["plurality"] = format_candidates(problem, layout, tally.plurality_winners).tolist()
    inclusion = tally.votes @ layout.build_term_masks(tally.voted_indices) / tally.voters
    return VoteOutcome(inputs, penalty, election, layout, tally, inclusion, device_count)


def compute_penalty_path(outcome: VoteOutcome, penalties: Sequence[float]) -> pd.DataFrame:
    """Repeat a vote at the ascending `penalties`. Return a row for each rule and run of equal winners."""
    winners_by_penalty = [run_vote(outcome.inputs, penalty, top=1).election.winners for penalty in penalties]
    rows = []
    for rule in outcome.election.winners:
        labels = ("; ".join(sorted(winners[rule])) or "none" for winners in winners_by_penalty)
        for label, run in groupby(zip(penalties, labels, strict=True), lambda pair: pair[1]):
            run_penalties = [penalty for penalty, _ in run]
            rows.append((rule, run_penalties[0], run_penalties[-1], label))
    return pd.DataFrame(rows, columns=["rule", "lowest", "highest", "winner"])
