"""The compiled form of `select(search="lasso")`, with its penalty chosen on held-out rows."""

from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float

from jaxsel._runtime.arrays import Array
from jaxsel.regression.penalized.path import fit_lasso_path
from jaxsel.regression.simulation.data_sets import DataSet, Simulator, compute_linear_predictor, map_replicates
from jaxsel.regression.simulation.fitters import BatchFitter, Coefficients


class LassoFitter(BatchFitter):
    """The Gaussian lasso or elastic net.

    Attributes:
        training_weights: A row of ones, then a row for each fold that is 0 on its held-out rows. Without folds, the
            validation set selects the penalty.
        penalties: As in `fit_lasso_path`.
        l1_ratio: As in `fit_lasso_path`.
        factors: As in `fit_lasso_path`.
    """

    training_weights: Float[Array, "fits rows"]
    penalties: int | Float[Array, " penalties"]
    l1_ratio: float
    factors: Float[Array, " columns"]

    def _fit_replicate(self, simulator: Simulator, incomplete_data: DataSet) -> Array:
        data = simulator.add_fixed_arrays(incomplete_data)
        y = data.y - data.offset
        options: dict[str, Any] = {"l1_ratio": self.l1_ratio, "factors": self.factors, "max_size": len(self.factors)}
        fit_path = partial(fit_lasso_path, data.x, y, intercept=simulator.intercept, **options)
        # Only the grid of this path is used, so XLA compiles the solver once.
        penalties = fit_path(penalties=self.penalties).penalties

        def fit_coefficients(weights: Array) -> Array:
            path = fit_path(weights=weights, penalties=penalties)
            return jnp.column_stack([path.intercepts, path.slopes])

        coef = map_replicates(fit_coefficients, self.training_weights)
        if len(coef) == 1:
            errors = data.validation_y - data.offset - compute_linear_predictor(data.validation_x, coef)
        else:
            errors = (y - compute_linear_predictor(data.x, coef)) * (1 - self.training_weights[:, None])
        scores = jnp.nan_to_num((errors**2).sum((0, 2)), nan=np.inf)
        return coef[0, scores.argmin(), 1 - simulator.intercept :]

    def __call__(self, simulator: Simulator, batch: DataSet) -> Coefficients:
        return map_replicates(partial(self._fit_replicate, simulator), batch)[:, None]
