"""The `Fitter` for generalised linear models, which `select` uses for search, resampling and inference."""

from dataclasses import replace
from functools import cached_property
from typing import Self

import numpy as np

from jaxsel._core.errors import InputError
from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.precision import compute_context
from jaxsel._runtime.trees import tree_concatenate, tree_take
from jaxsel.regression.criteria import Criterion, Fit
from jaxsel.regression.glm import numpy_adapter
from jaxsel.regression.glm.batches import BatchSolver, FitBatch
from jaxsel.regression.glm.covariance import compute_covariance_roots
from jaxsel.regression.glm.design_effects import DesignEffects, estimate_design_effects
from jaxsel.regression.glm.family import Binomial, Family
from jaxsel.regression.glm.firth import compute_finite_coefficients
from jaxsel.regression.glm.observations import Observations
from jaxsel.regression.glm.sampling import SamplingDesign
from jaxsel.regression.glm.search.greedy import compute_deviance_path
from jaxsel.regression.glm.search.subsets import find_best_glms, find_small_glms
from jaxsel.regression.linear.factor import find_independent_columns, has_full_rank
from jaxsel.regression.search.aliasing import build_full_rank_subproblems
from jaxsel.regression.search.greedy import GreedySearch
from jaxsel.regression.search.greedy_path import GreedyPath
from jaxsel.regression.selection.fitter import Fitter, Inference, RegressionData, draw_rows
from jaxsel.regression.selection.linear_fitter import LinearFitter
from jaxsel.regression.space import ModelSpace


class GlmFitter(Fitter):
    """Fits the models of one family by maximum likelihood.

    Result objects call it after the entry point has returned, so each method that fits enters `compute_context`.

    Args:
        cases: The regression data.
        family: The response family.
        intercept: Whether every model has an intercept.
        counts: The number of observations in each row, such as its trials. A criterion's n is the larger of their sum
            and the number of rows.
        design: The sampling design, if the weights are sampling weights. They are then scaled to a mean of 1.
    """

    def __init__(
        self,
        cases: RegressionData,
        family: Family,
        intercept: bool,
        counts: np.ndarray | None = None,
        design: SamplingDesign | None = None,
    ) -> None:
        if design is not None and cases.weights is not None:
            cases = cases._replace(weights=cases.weights / cases.weights.mean())
        self.cases = cases
        self.family = numpy_adapter.wrap_family(family)
        self.design = design
        self._design_rows: np.ndarray | slice = slice(None)
        self._counts = counts
        with compute_context(), use_numpy():
            data = Observations.of(cases.x, cases.y, self.family, cases.weights, cases.offset, intercept=intercept)
        self.solver = BatchSolver(data, None if counts is None else max(counts.sum().round(), len(counts)))
        self.factor = replace(LinearFitter.from_data(cases, intercept).factor, rows=self.solver.observation_count)
        # Caches keyed by column mask: initial coefficients from a search, full-precision fits, and reported estimates.
        self._starts: dict[bytes, np.ndarray] = {}
        self._fits: dict[bytes, FitBatch] = {}
        self._estimates: dict[bytes, np.ndarray] = {}
        self._inferences: dict[bytes, Inference] = {}
        if design is not None:
            self.solver.design_effects = self._estimate_design_effects(design)
            self.solver.design = design

    @property
    def is_sampled(self) -> bool:
        """Whether the weights are sampling weights."""
        return self.design is not None

    @compute_context()
    def _estimate_design_effects(self, design: SamplingDesign) -> DesignEffects:
        columns = find_independent_columns(self.factor, np.arange(self.factor.columns))
        if columns.sum() + self.factor.intercept >= self.solver.row_count:
            raise InputError(
                f'Too few rows. weight_type="sampling" estimates design effects from the residuals of the full model, '
                f"which has {self.factor.columns + self.factor.intercept:,} coefficients for "
                f"{int(self.solver.row_count):,} rows. Use fewer terms."
            )
        coef = self.estimate_coefficients(columns), self.fit_max_likelihood(columns[None]).coef[0]
        return estimate_design_effects(design, self.solver.data, self.solver.to_coef_mask(columns), *coef)

    def select_rows(self, rows: np.ndarray) -> Self:
        counts = None if self._counts is None else self._counts[rows]
        return self._build_resample(self.cases.take_rows(rows), counts, rows)

    def _build_resample(self, cases: RegressionData, counts: np.ndarray | None, rows: np.ndarray) -> Self:
        """Build a fitter with the full sample's design effects. A resample may lack the units to estimate its own."""
        fitter = type(self)(cases, self.family, self.factor.intercept, counts)
        fitter.design, fitter.solver.design_effects = self.design, self.solver.design_effects
        fitter._design_rows = rows if isinstance(self._design_rows, slice) else self._design_rows[rows]
        return fitter

    def _rank_units(self, design: SamplingDesign, rng: np.random.Generator) -> np.ndarray:
        """Return the rank of each row's sampling unit, in a stratified random order."""
        return np.unique(design.draw_unit_keys(rng)[self._design_rows], return_inverse=True)[1]

    @property
    def unit_count(self) -> int:
        if self.design is None:
            return super().unit_count
        return int(self._rank_units(self.design, np.random.default_rng(0)).max()) + 1

    def assign_folds(self, rng: np.random.Generator, fold_count: int) -> np.ndarray:
        if self.design is None:
            return super().assign_folds(rng, fold_count)
        ranks = self._rank_units(self.design, rng)
        return ranks * fold_count // (ranks.max() + 1)

    def _resample_rows(self, rng: np.random.Generator, replace: bool) -> tuple[Fitter, int]:
        """Weight each drawn row by its number of repeats, which leaves a third fewer rows in a bootstrap sample."""
        rows, repeats = np.unique(draw_rows(rng, len(self.cases.y), replace), return_counts=True)
        cases = self.cases.take_rows(rows)._replace(weights=self.solver.data.weights[rows] * repeats)
        return self._build_resample(cases, repeats, rows), len(rows)

    def _resample_counts(self, rng: np.random.Generator, replace: bool) -> tuple[Fitter, int]:
        """Resample the trials of grouped rows, or the individuals of a contingency table."""
        assert self._counts is not None
        counts, y, weights = self._counts, self.cases.y, self.solver.data.weights
        is_binomial = self.family.support == Binomial.support
        cells = np.round(counts * np.stack([y, 1 - y]) if is_binomial else counts[None]).astype(int)
        total = cells.sum()
        drawn = rng.multinomial(total, cells.ravel() / total) if replace else rng.binomial(cells.ravel(), 0.5)
        events, drawn_counts = drawn[: len(y)], drawn.reshape(cells.shape).sum(0)
        if is_binomial:
            rows = np.flatnonzero(drawn_counts)
            cases = self.cases._replace(y=events / drawn_counts.clip(min=1), weights=weights * drawn_counts / counts)
        else:
            rows, cases = np.arange(len(y)), self.cases._replace(y=events / weights)
        return self._build_resample(cases.take_rows(rows), drawn_counts[rows], rows), int(drawn.sum())

    def draw_resample(self, rng: np.random.Generator, replace: bool) -> tuple[Fitter, int]:
        if self.design is None:
            return self._resample_rows(rng, replace) if self._counts is None else self._resample_counts(rng, replace)
        factors: np.ndarray = np.zeros(1)
        # A small subpopulation may have no row in the drawn units.
        while not factors.any():
            factors = self.design.draw_bootstrap_factors(rng) if replace else self.design.draw_unit_keys(rng) < 0.5
        rows = np.flatnonzero(factors)
        cases = self.cases._replace(weights=self.solver.data.weights * factors).take_rows(rows)
        return self._build_resample(cases, factors[rows], rows), len(rows)

    @compute_context()
    def fit_max_likelihood(self, columns: np.ndarray) -> FitBatch:
        """Fit each row of `columns` to full precision, which takes one step after the deviance has converged."""
        keys = [model.tobytes() for model in columns]
        if uncached := [index for index, key in enumerate(keys) if key not in self._fits]:
            starts = np.array([self._starts.get(keys[index], self.solver.data.start) for index in uncached])
            models = columns[uncached]
            initial_fits = self.solver.recheck_separation(models, self.solver.fit(models, starts)).check_convergence()
            fits = self.solver.fit(models, initial_fits.coef).check_convergence()
            fits = fits._replace(separated=initial_fits.separated)
            self._fits |= {keys[index]: tree_take(fits, slice(row, row + 1)) for row, index in enumerate(uncached)}
        return tree_concatenate([self._fits[key] for key in keys])

    @compute_context()
    def estimate_coefficients(self, columns: np.ndarray) -> np.ndarray:
        """Return one model's standardised maximum-likelihood estimate, or Firth's estimate if it is separated."""
        if (key := columns.tobytes()) not in self._estimates:
            self._estimates[key] = compute_finite_coefficients(
                self.solver, columns[None], self.fit_max_likelihood(columns[None])
            )[0]
        return self._estimates[key]

    @cached_property
    def null_deviance(self) -> float:
        """The deviance of the model without terms."""
        return float(self.fit_max_likelihood(np.zeros((1, self.factor.columns), bool)).deviance[0])

    @compute_context()
    def compute_deviance(self, slopes: np.ndarray) -> float:
        """Compute the deviance at `slopes`, given in the original units, minimised over the intercept."""
        x, _, _, offset = self.cases
        offset_data = self.cases._replace(x=x[:, :0], offset=x @ slopes + (0 if offset is None else offset))
        return float(
            GlmFitter(offset_data, self.family, self.factor.intercept).solver.fit(np.zeros((1, 0), bool)).deviance[0]
        )

    def fit_models(self, columns: np.ndarray, with_slopes: bool) -> Fit:
        fits = self.fit_max_likelihood(columns)
        return self.solver.build_criterion_input(fits.deviance, self.solver.compute_effective_sizes(columns), fits.coef)

    @compute_context()
    def coefficients(self, columns: np.ndarray) -> np.ndarray:
        coef = compute_finite_coefficients(self.solver, columns, self.solver.fit(columns).check_convergence())
        return coef @ self.solver.to_data_units.T

    def compute_inference(self, columns: np.ndarray) -> Inference:
        if (key := columns.tobytes()) not in self._inferences:
            self._inferences[key] = self._compute_inference(columns)
        return self._inferences[key]

    @compute_context()
    def _compute_inference(self, columns: np.ndarray) -> Inference:
        coef = self.estimate_coefficients(columns)[None]
        reported = np.append(np.ones(int(self.factor.intercept), bool), columns)
        is_separated = self.fit_max_likelihood(columns[None]).separated
        root = compute_covariance_roots(self.solver, columns[None], coef, is_separated)[0]
        df = np.inf if self.design is None else float(self.design.get_residual_df(reported.sum()))
        return Inference((self.solver.to_data_units @ coef[0])[reported], root[reported], 1.0, df)

    @compute_context()
    @use_numpy()
    def mean(self, linear_predictor: np.ndarray) -> np.ndarray:
        return np.array(self.family.mean(linear_predictor))

    @compute_context()
    @use_numpy()
    def unit_deviance(self, y: np.ndarray, linear_predictor: np.ndarray) -> np.ndarray:
        return np.maximum(np.asarray(self.family.unit_deviance(y, linear_predictor)), 0)

    @compute_context()
    def pearson_residuals(self, linear_predictor: np.ndarray) -> np.ndarray:
        """Compute each row's residual divided by its standard deviation under the family."""
        score, variance = self.solver.compute_working_values(linear_predictor)
        return score * np.sqrt(self.solver.data.weights / np.maximum(variance, np.finfo(float).tiny))

    def find_best_models(
        self, space: ModelSpace, criterion: Criterion, by_size: bool, n_best: int, max_nodes: int
    ) -> np.ndarray:
        options = criterion, by_size, n_best, max_nodes
        if self.factor.residual_df < 1 and space.max_size < self.factor.rows - self.factor.intercept:
            return find_small_glms(self.solver, space, *options)
        if has_full_rank(self.factor):
            return find_best_glms(self.solver, space, *options)
        results = []
        for search in build_full_rank_subproblems(self.factor, space):
            solver = self.solver.take_columns(search.columns)
            results.append(search.expand_term_masks(find_best_glms(solver, search.space, *options)))
        return np.unique(np.concatenate(results), axis=0)

    def compute_greedy_path(self, search: GreedySearch, criterion: Criterion, to_the_end: bool = False) -> GreedyPath:
        path, coef = compute_deviance_path(self.solver, self.factor, search, criterion, to_the_end)
        self._starts |= {columns.tobytes(): start for columns, start in zip(path.columns, coef, strict=True)}
        return path
