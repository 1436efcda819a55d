"""The covariance of fitted coefficients, from the model or from a sampling design."""

import numpy as np

from jaxsel._runtime.arrays import use_numpy
from jaxsel.regression.glm.batches import BatchSolver
from jaxsel.regression.glm.information import compute_fisher_information, restrict_information
from jaxsel.regression.glm.sampling import estimate_covariance


def _factorise_information(solver: BatchSolver, coef: np.ndarray, coef_mask: np.ndarray) -> np.ndarray:
    """For each fit, compute R such that `R R'` is the inverse information of its standardised coefficients."""
    information = solver.run(compute_fisher_information, coef, coef_mask)
    with use_numpy():
        lower = np.linalg.cholesky(restrict_information(information, coef_mask))
    return np.linalg.inv(lower).mT * coef_mask[:, None]


def compute_information_root(solver: BatchSolver, columns: np.ndarray, coef: np.ndarray) -> np.ndarray:
    """For one fit, compute R such that `R R'` is the inverse information in the original units."""
    return solver.to_data_units @ _factorise_information(solver, coef[None], solver.to_coef_mask(columns[None]))[0]


def compute_covariance_roots(
    solver: BatchSolver,
    columns: np.ndarray,
    coef: np.ndarray,
    is_separated: np.ndarray,
    is_rare: np.ndarray | bool = False,
) -> np.ndarray:
    """For each fit of one batch, compute R such that `R R'` is its covariance in the original units.

    A design estimates it from the fit's own residuals, except that the fits in `is_rare` share the full model's J,
    scaled by their deviances. A separated model uses the inverse information times `dispersion`.
    """
    coef_mask = solver.to_coef_mask(columns)
    reduced_solver, indices = solver.restrict_columns(coef_mask)
    coef_mask, coef = coef_mask[:, indices], coef[:, indices]
    roots = _factorise_information(reduced_solver, coef, coef_mask)
    data, effects = reduced_solver.data, reduced_solver.design_effects
    if solver.design is None or effects is None:
        return solver.to_data_units[:, indices] @ roots * np.sqrt(solver.dispersion)
    eta = data.linear_predictor(coef)
    with use_numpy():
        scales = data.family.unit_deviance(data.y, eta) @ data.weights * (effects.mean / effects.deviance)
    covariances = roots.mT @ effects.score_covariance @ roots * scales[:, None, None]
    covariances[is_separated] = solver.dispersion * np.eye(len(indices))
    for model in np.flatnonzero(~(is_separated | is_rare) & coef_mask.any(1)):
        mask = coef_mask[model]
        table = data.design.T @ roots[model][:, mask]
        covariances[model][np.ix_(mask, mask)] = estimate_covariance(solver.design, data, table, eta[model], True)
    values, vectors = np.linalg.eigh(covariances)
    correction = vectors * np.sqrt(values.clip(min=0))[:, None] @ vectors.mT * coef_mask[:, None]
    return solver.to_data_units[:, indices] @ roots @ correction
