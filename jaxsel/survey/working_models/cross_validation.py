"""Selection of the ridge or lasso penalty by design-based cross-validation.

Each cluster is in one fold, each stratum is balanced across folds, and both the fits and their errors are weighted
(Wieczorek, Guerin and McMahon, 2022). The selected penalty minimises the weighted squared prediction error.

The default standard error selects the model again without each of its own folds. That repeats the cross-validation, so
the standard error accounts for the selection of the penalty.
"""

from dataclasses import replace
from typing import Any

import equinox as eqx
import numpy as np
from jaxtyping import Int

from jaxsel._runtime.arrays import Array, Parameter, dot, matmul, xp
from jaxsel._runtime.control_flow import map_sequentially, vmap
from jaxsel._runtime.segments import compute_segment_grams
from jaxsel.regression.linear.sweep import Correlations
from jaxsel.regression.penalized.lasso import lasso_path
from jaxsel.regression.penalized.ridge import compute_ridge_path
from jaxsel.survey.designs.sample import broadcast_to_rows, sum_by_psu
from jaxsel.survey.folds import Split, Training, compute_fold_moments
from jaxsel.survey.greg import Gram, Moments
from jaxsel.survey.working_models.choice import Choice, WorkingModel, normalise_choice, take_first
from jaxsel.survey.working_models.lasso import LassoModel

LASSO_GRID = np.logspace(0, -4, 33)
"""The penalties for `lasso="cv"`, in decreasing order. No column is active at 1."""

RIDGE_GRID = np.logspace(2, -4, 25)
ELASTIC_NET_RIDGE_GRID = np.array([1, 0.1, 0.01, 0])


def _assign_tuning_folds(training: Training, fold_count: int) -> Int[Array, " rows"]:
    """Assign units to folds round-robin, sorted by stratum and then by a fixed projection of their values.

    The folds therefore depend on neither the seed nor the row order.
    """
    _, table, sample, *_ = training.rows
    moments = take_first(training.moments)
    projection = (xp.sin(xp.arange(table.shape[1] - 1) + 1.0) * moments.inverse_norms).astype(table.dtype)
    sizes = sum_by_psu(sample, sample.weights)
    means = sum_by_psu(sample, sample.weights * matmul(table[:, 1:], projection)) / xp.where(sizes > 0, sizes, 1)
    strata = xp.where(sizes > 0, sample.stratum_of_psu, sample.stratum_count)
    return broadcast_to_rows(sample, xp.argsort(xp.lexsort((means, strata))) % fold_count)


class CrossValidated(WorkingModel):
    """A working model whose penalties are selected by cross-validation within each sample.

    Args:
        model: A `FixedModel`, `GreedyModel` or `LassoModel`. A search is repeated within each fold.
        lassos: The candidate penalties of a `LassoModel`. The default is `model.lasso`.
        ridges: The candidate ridges. The default is `model.ridge`. Without a lasso they must be positive.
        folds: The number of folds.
    """

    model: Any
    lassos: Parameter = None
    ridges: Parameter = None
    folds: int = eqx.field(static=True, default=5)

    def _build_grid(self) -> dict[str, Array]:
        names = ("ridge", "lasso") if isinstance(self.model, LassoModel) else ("ridge",)
        provided = {"ridge": self.ridges, "lasso": self.lassos}
        return {
            name: xp.ravel(getattr(self.model, name) if provided[name] is None else provided[name]) for name in names
        }

    def _compute_fold_errors(self, moments: Moments, held_out: Gram) -> Array:
        """Compute the weighted squared error in the fold `held_out`, at each grid point."""
        model = self.model
        table = moments.correlations
        grid = self._build_grid()
        if isinstance(model, LassoModel):
            compute_paths = vmap(lambda ridge: lasso_path(table, grid["lasso"], ridge, model.factors, model.columns))
            slopes = compute_paths(grid["ridge"])
        else:
            slopes = compute_ridge_path(table, model(table).columns, grid["ridge"])
        coefficients = moments.coefficients(slopes)
        contrast = xp.concatenate([coefficients, -xp.ones_like(coefficients[..., :1])], -1)
        return dot(matmul(contrast, held_out), contrast)

    def _select_penalties(self, training: Training, weights: Array, split: Split) -> dict[str, Array]:
        frame, table, *_ = training.rows
        grams = compute_segment_grams(table, weights, split.of_row, split.count)
        training_moments = compute_fold_moments(frame, grams, weights, split, with_full_sample=False)
        errors = vmap(self._compute_fold_errors)(training_moments, grams).sum(0)
        best = xp.unravel_index(errors.argmin(), errors.shape)
        return {
            name: xp.asarray(values)[index]
            for (name, values), index in zip(self._build_grid().items(), best, strict=True)
        }

    def penalties(self, training: Training) -> dict[str, Array]:
        """Cross-validate on the whole sample.

        Args:
            training: The sample.

        Returns:
            The selected penalties, with the key "ridge" and, for a `LassoModel`, "lasso".
        """
        split = Split(_assign_tuning_folds(training, self.folds), self.folds)
        return self._select_penalties(training, training.weights, split)

    def choose(self, training: Training) -> Choice:
        split = Split(_assign_tuning_folds(training, self.folds), self.folds)

        def choose_for_fit(item: tuple[Array, Correlations]) -> Choice:
            fit_index, table = item
            penalties = self._select_penalties(training, training.weights_of(fit_index), split)
            return normalise_choice(replace(self.model, **penalties)(table), table)

        return map_sequentially(choose_for_fit, (training.positions, training.moments.correlations))
