"""Intervals and p-values for the coefficients of a selected model, or for contrasts of them.

The target is the coefficient in the projection of the true mean on the selected model. It is the true coefficient if
the model omits no term that matters.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxsel._core.errors import InputError
from jaxsel._runtime.precision import compute_context
from jaxsel.regression.inference.approximation import NormalApproximation
from jaxsel.regression.inference.hybrid import Edges, compute_hybrid_limits, compute_hybrid_p_values
from jaxsel.regression.inference.multipliers import MaxTBound, SimulatedMaxT
from jaxsel.regression.inference.regions import WorkLimitError
from jaxsel.regression.inference.selective import Contrasts, RegionFinder
from jaxsel.regression.selection.cross_validation import CrossValidation
from jaxsel.regression.selection.fitter import Fitter, Inference
from jaxsel.regression.selection.procedure import Procedure, SearchResult
from jaxsel.regression.space import ModelSpace

METHODS = ("auto", "selective", "simultaneous", "naive")


class Intervals(NamedTuple):
    """An interval and a test of 0 for each contrast.

    Attributes:
        lower: The lower limits.
        upper: The upper limits.
        p: The two-sided p-values.
        method: The name of the method that computed them, which is never "auto".
        multiplier: The half-width in standard errors, if all intervals share it.
        variant: "path" for selective intervals that are conditional on a greedy path. "bound" for simultaneous
            intervals whose multiplier is an upper bound. Otherwise empty.
    """

    lower: np.ndarray
    upper: np.ndarray
    p: np.ndarray
    method: str
    multiplier: float | None = None
    variant: str = ""


def _compute_t(estimates: np.ndarray, standard_errors: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return estimates / standard_errors


def _build_symmetric_intervals(
    estimates: np.ndarray,
    standard_errors: np.ndarray,
    multiplier: float,
    compute_tail: Callable[[np.ndarray], np.ndarray],
    method: str,
) -> Intervals:
    margins, p = multiplier * standard_errors, compute_tail(np.abs(_compute_t(estimates, standard_errors)))
    return Intervals(estimates - margins, estimates + margins, p, method, multiplier)


@dataclass(frozen=True)
class SelectionInference:
    """Inference on one model of a regression. Each method's expensive step is cached for the coefficients.

    Attributes:
        fitter: The regression. For least squares without cross-validation, its factor is sufficient.
        space: The models among which this one was selected.
        listed: The listed models, of which `listed.chosen` is this one.
        procedure: The procedure that selected it. None for any other choice, such as a vote.
        omitted_term_count: The number of further candidate terms that `fitter` and `space` lack.
    """

    fitter: Fitter
    space: ModelSpace
    listed: SearchResult
    procedure: Procedure | CrossValidation | None = None
    omitted_term_count: int = 0

    @cached_property
    def _approximation(self) -> NormalApproximation:
        return NormalApproximation(self.fitter, self.listed.columns[self.listed.chosen])

    @cached_property
    def _fit(self) -> Inference:
        return self.fitter.compute_inference(self._approximation.columns)

    @property
    def _has_full_model(self) -> bool:
        return not self.omitted_term_count and self._approximation.has_full_model

    @property
    def has_choice(self) -> bool:
        """Whether there was more than one model to choose from."""
        space = self.space
        max_added_columns = space.max_size - space.forced_size
        return bool(self.omitted_term_count or (space.widths[space.free] <= max_added_columns).any())

    @cached_property
    def dispersion(self) -> float:
        """The error variance of selective and simultaneous intervals.

        Selection biases the model's own estimate downwards, and the full model's excludes the omitted terms.
        """
        is_estimated = self._approximation.glm is None and self._has_full_model
        return max(self._approximation.sigma**2, self._fit.dispersion) if is_estimated else self._fit.dispersion

    def _compute_standard_errors(self, contrasts: Contrasts) -> np.ndarray:
        return np.linalg.norm(contrasts @ self._fit.root, axis=1) * np.sqrt(self.dispersion / self._fit.dispersion)

    def _build_bound(self, is_per_coefficient: bool) -> MaxTBound:
        space, intercept = self.space, int(self.fitter.factor.intercept)
        size = int((self.listed.terms[self.listed.chosen] & space.free).sum())
        if not self._has_full_model:
            contrast_count = len(self._fit.coef) if is_per_coefficient else 1
            free_count = int(space.free.sum()) + self.omitted_term_count
            return MaxTBound.from_model_size(free_count, size, contrast_count, self._fit.df)
        # Scheffé's bound needs a covariance that is known up to a scale, which that of a design is not.
        dimension = None if self._approximation.is_sampled else space.full_size + intercept
        contrast_count = int(space.max_size) + intercept if is_per_coefficient else 1
        return MaxTBound.from_space(space, size, contrast_count, self._approximation.df, dimension)

    @cached_property
    def _simulated_max_t(self) -> SimulatedMaxT | None:
        from jaxsel.regression.inference.max_cosines import simulate_max_t

        return simulate_max_t(self._approximation, self.space) if self._has_full_model else None

    @cached_property
    def _region_finder(self) -> RegionFinder | None:
        if self.procedure is None or not self._has_full_model:
            return None
        return RegionFinder(self._approximation, self.procedure, self.listed)

    def _find_edges(self, contrasts: Contrasts, is_required: bool) -> Edges | None:
        if self._region_finder is None:
            return None
        try:
            with compute_context():
                region = self._region_finder.find_region(
                    contrasts, self._compute_standard_errors(contrasts), is_required
                )
        except WorkLimitError:
            return None
        return region.pad(len(contrasts))

    @cached_property
    def _default_edges(self) -> Edges | None:
        return self._find_edges(np.eye(len(self._fit.coef)), is_required=False)

    @cached_property
    def _required_edges(self) -> Edges | None:
        edges = self._default_edges
        return self._find_edges(np.eye(len(self._fit.coef)), is_required=True) if edges is None else edges

    def _compute_naive(self, contrasts: Contrasts, level: float) -> Intervals:
        from scipy.special import stdtr, stdtrit

        coef, root, _, df = self._fit
        standard_errors, multiplier = np.linalg.norm(contrasts @ root, axis=1), float(stdtrit(df, (1 + level) / 2))
        return _build_symmetric_intervals(
            contrasts @ coef, standard_errors, multiplier, lambda t: 2 * stdtr(df, -t), "naive"
        )

    def _compute_simultaneous(self, contrasts: Contrasts, level: float, is_per_coefficient: bool) -> Intervals:
        simulated = self._simulated_max_t if is_per_coefficient else None
        distribution = simulated or self._build_bound(is_per_coefficient)
        return _build_symmetric_intervals(
            contrasts @ self._fit.coef,
            self._compute_standard_errors(contrasts),
            distribution.compute_multiplier(1 - level),
            distribution.compute_tail,
            "simultaneous",
        )._replace(variant="" if simulated else "bound")

    def _compute_selective(self, contrasts: Contrasts, level: float, edges: Edges, bound: MaxTBound) -> Intervals:
        estimates, standard_errors = contrasts @ self._fit.coef, self._compute_standard_errors(contrasts)
        lower, upper = estimates + standard_errors * compute_hybrid_limits(edges, bound, level)
        p = compute_hybrid_p_values(edges, bound, _compute_t(estimates, standard_errors))
        is_path = self._region_finder is not None and self._region_finder.requires_path
        return Intervals(lower, upper, p, "selective", variant="path" if is_path else "")

    def compute_intervals(self, level: float, method: str = "auto", contrasts: Contrasts | None = None) -> Intervals:
        """Compute intervals and p-values.

        Args:
            level: The coverage.
            method: One of `METHODS`. "auto" is "naive" without a choice of models. It is "selective" for the
                coefficients of a model that `procedure` selected, within a limit on the work, and otherwise
                "simultaneous".
            contrasts: Linear functions of the coefficients, with the intercept first. By default the coefficients.
                A simultaneous interval of a contrast holds over all models, for that contrast alone.
        """
        is_per_coefficient = contrasts is None
        rows = np.eye(len(self._fit.coef)) if contrasts is None else contrasts
        if method == "naive" or not rows.size or (method != "simultaneous" and not self.has_choice):
            return self._compute_naive(rows, level)
        edges = self._default_edges if method == "auto" and is_per_coefficient else None
        if method == "selective":
            edges = self._required_edges if is_per_coefficient else self._find_edges(rows, is_required=True)
            if edges is None:
                raise InputError(
                    f'method="selective" {self._describe_missing_requirement()}. Use method="simultaneous".'
                )
        if edges is None:
            return self._compute_simultaneous(rows, level, is_per_coefficient)
        return self._compute_selective(rows, level, edges, self._build_bound(is_per_coefficient))

    def _describe_missing_requirement(self) -> str:
        if not self._has_full_model:
            return "needs more rows than the full model has coefficients"
        if self.procedure is None:
            return "needs the model that a search selected, but this model was chosen in another way"
        return "exceeds its work limit for this search, or another model has the same score"
