"""Initial coefficients for a model, from the second-order expansion at the fit of a similar model."""

import numpy as np

from jaxsel._runtime.arrays import Array
from jaxsel._runtime.kernels import kernel
from jaxsel._runtime.trees import tree_take
from jaxsel.regression.glm.batches import BatchSolver
from jaxsel.regression.glm.newton import DAMPING, Expansion, solve_step
from jaxsel.regression.glm.observations import Observations


@kernel()
def _minimise_expansion(_data: Observations, expansion: Expansion, coef_mask: Array) -> Array:
    return expansion.coef + solve_step(expansion, coef_mask, DAMPING)


def compute_initial_coef(
    solver: BatchSolver, coef: np.ndarray, columns: np.ndarray, parents: np.ndarray | None = None
) -> np.ndarray:
    """Minimise the expansion at `coef` within each model of `columns`.

    With `parents`, `coef` has several rows, and `parents` is the ascending index of each model's row.
    """
    coef, coef_mask = np.atleast_2d(coef), solver.to_coef_mask(columns)
    parent_indices = np.zeros(len(columns), int) if parents is None else parents
    initial_coef = np.zeros(coef_mask.shape, coef.dtype)

    def expand_parents(batch: slice) -> None:
        children = np.arange(*parent_indices.searchsorted([batch.start, batch.stop]))
        reduced_solver, indices = solver.restrict_columns((coef[batch] != 0) | coef_mask[children].any(0))
        expansion = reduced_solver.compute_expansion(coef[batch, indices])
        # A step needs no values by row, which would be copied for each child.
        expansion = expansion._replace(score=expansion.score[:, :0], curvature=expansion.curvature[:, :0])

        def minimise_batch(part: slice) -> None:
            entries, rows = np.ix_(children[part], indices), parent_indices[children[part]] - batch.start
            initial_coef[entries] = reduced_solver.run(
                _minimise_expansion, tree_take(expansion, rows), coef_mask[entries]
            )

        list(reduced_solver.map(minimise_batch, len(children), None))

    list(solver.map(expand_parents, len(coef), None))
    return initial_coef
