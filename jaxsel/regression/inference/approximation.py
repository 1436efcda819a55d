"""The normal approximation on which inference after selection rests, for every family and sampling design.

A regression is reduced to its effects `Q'y`, which are independent with unit variance under the model, and have a
general covariance under a sampling design. A generalised linear model uses the Fisher scoring least-squares problem.
The bias of a model, its lack of fit minus that of the full model, is then a quadratic form in the effects.
"""

from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, cast

import numpy as np
from jaxtyping import Float

from jaxsel.regression.linear.factor import (
    Factor,
    drop_aliased_columns,
    find_independent_columns,
    replace_response,
    solve_upper,
)
from jaxsel.regression.selection.fitter import Fitter
from jaxsel.regression.selection.linear_fitter import LinearFitter

if TYPE_CHECKING:
    from jaxsel.regression.glm.fitter import GlmFitter


@dataclass(frozen=True)
class NormalApproximation:
    """The effects of a regression and their distribution.

    Attributes:
        fitter: The regression.
        columns: The mask of the non-aliased columns of the model at whose fit the deviance is expanded.
    """

    fitter: Fitter
    columns: np.ndarray

    @cached_property
    def glm(self) -> "GlmFitter | None":
        """`fitter` if it scores models by their deviance, and None for least squares."""
        return None if isinstance(self.fitter, LinearFitter) else cast("GlmFitter", self.fitter)

    @property
    def is_sampled(self) -> bool:
        """Whether the covariance of the effects comes from a sampling design."""
        return self.glm is not None and self.glm.is_sampled

    @cached_property
    def factor(self) -> Factor:
        """The least-squares problem."""
        if self.glm is None:
            return self.fitter.factor
        return self.glm.solver.build_quadratic_approximation(self.glm.estimate_coefficients(self.columns))

    @cached_property
    def _full_rank_factor(self) -> Factor:
        return drop_aliased_columns(self.fitter.factor)

    @property
    def has_full_model(self) -> bool:
        """Whether the model of all columns has a residual degree of freedom."""
        return bool(self._full_rank_factor.residual_df >= 1)

    @cached_property
    def sigma(self) -> float:
        """The unit of the effects. For least squares it is the full model's estimate, which selection does not bias."""
        return float(np.sqrt(self._full_rank_factor.full_variance)) if self.glm is None else 1.0

    @cached_property
    def df(self) -> float:
        """The degrees of freedom of the estimated covariance of the effects."""
        if self.glm is None:
            return float(self._full_rank_factor.residual_df)
        return self.glm.compute_inference(self.columns).df if self.is_sampled else np.inf

    @property
    def effects(self) -> Float[np.ndarray, " columns"]:
        """`Q'y` of the centred columns, in units of `sigma`."""
        return self.factor.triangle[:-1, -1] * (self.factor.scale[-1] / self.sigma)

    @cached_property
    def noise_root(self) -> Float[np.ndarray, "effects sources"]:
        """A root of the covariance of the intercept's effect, which is 0 without an intercept, and `effects`."""
        factor = self.factor
        if not self.is_sampled:
            return np.eye(factor.columns + 1)[:, 1 - factor.intercept :]
        is_fitted = find_independent_columns(self.fitter.factor, np.arange(factor.columns))
        root = self.fitter.compute_inference(is_fitted).root
        slope_root = root[int(factor.intercept) :]
        mean_root = factor.centre[:-1][is_fitted] @ slope_root + root[0] * factor.intercept
        design = (factor.triangle[:-1, :-1] * factor.scale[:-1])[:, is_fitted]
        return np.vstack([np.sqrt(factor.total_weight) * mean_root, design @ slope_root])

    def compute_loadings(
        self, columns: np.ndarray, contrasts: Float[np.ndarray, "contrasts coefficients"]
    ) -> Float[np.ndarray, "contrasts effects"]:
        """Express contrasts of the coefficients of the model `columns` as linear functions of the effects.

        The first entry multiplies the intercept's effect.
        """
        factor = self.factor
        on_intercept = contrasts[:, :1] if factor.intercept else np.zeros((len(contrasts), 1))
        on_slopes = contrasts[:, int(factor.intercept) :] - on_intercept * factor.centre[:-1][columns]
        basis, upper = np.linalg.qr(factor.triangle[:-1, :-1][:, columns])
        slope_loadings = on_slopes / factor.scale[:-1][columns] @ solve_upper(upper, basis.T)
        return self.sigma * np.hstack([on_intercept / np.sqrt(factor.total_weight), slope_loadings])

    def compute_directions(
        self, contrasts: Float[np.ndarray, "contrasts coefficients"], standard_errors: Float[np.ndarray, " contrasts"]
    ) -> Float[np.ndarray, "contrasts columns"]:
        """Compute the change in `effects` that raises each contrast of the model `columns` by its standard error.

        It leaves every linear function of the effects that is independent of the contrast unchanged.
        """
        loadings = self.compute_loadings(self.columns, contrasts)
        directions = loadings / np.maximum(np.vecdot(loadings, loadings), np.finfo(float).tiny)[:, None]
        if self.is_sampled:
            directions = self._correct_for_design(directions, loadings)
        return directions[:, 1:] * standard_errors[:, None]

    def _correct_for_design(self, directions: np.ndarray, loadings: np.ndarray) -> np.ndarray:
        """Move `directions` towards the regression of the effects on each contrast under the design's covariance.

        With few clusters that regression is mostly noise. It would move the omitted terms, which narrows the selection
        region for no gain in coverage. So the correction is shrunk as by James and Stein, at twice its variance.
        """
        sources = loadings @ self.noise_root
        variances = np.maximum(np.vecdot(sources, sources), np.finfo(float).tiny)
        regressions = sources @ self.noise_root.T / variances[:, None]
        corrections = regressions - directions
        with np.errstate(all="ignore"):
            noise = (np.sum(self.noise_root**2) / variances - np.vecdot(regressions, regressions)) / max(self.df - 1, 1)
            factors = np.fmax(1 - 2 * noise / np.vecdot(corrections, corrections), 0).clip(max=1)
        return directions + factors[:, None] * corrections

    def shift_effects(self, changes: Float[np.ndarray, "problems columns"]) -> Factor:
        """Return a batch of least-squares problems whose `effects` are greater by `changes`."""
        factor = self.factor
        effects = factor.triangle[:-1, -1] + changes * (self.sigma / factor.scale[-1])
        return replace_response(factor, effects, np.full(len(changes), factor.triangle[-1, -1]))

    def compute_bias_gram(
        self, responses: Float[np.ndarray, "responses columns"], columns: np.ndarray
    ) -> Float[np.ndarray, "responses responses"]:
        """Compute the inner products of the parts of `responses` that the model `columns` does not fit."""
        basis = np.linalg.qr(self.factor.triangle[:-1, :-1][:, columns]).Q
        residuals = responses - responses @ basis @ basis.T
        return residuals @ residuals.T

    def compute_sizes(self, columns: np.ndarray) -> np.ndarray:
        """Compute the size that a criterion penalises, without the intercept, for each row of column masks."""
        return columns.sum(1) if self.glm is None else self.glm.solver.compute_effective_sizes(columns)

    @property
    def min_column_size(self) -> float:
        """A lower bound on what one more column adds to `compute_sizes`."""
        design_effects = self.glm and self.glm.solver.design_effects
        return design_effects.min_column_size if design_effects else 1.0
