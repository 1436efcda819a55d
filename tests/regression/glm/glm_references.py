"""Reference implementations and test data for generalised linear models."""

from typing import ClassVar, NamedTuple

import jax.scipy.special as jax_special
import numpy as np
from scipy.optimize import linprog
from scipy.special import expit, xlogy

from jaxsel.regression import Binomial, Family, Poisson

FAMILIES = {"binomial": Binomial(), "poisson": Poisson()}


class Probit(Family):
    support: ClassVar = (0.0, 1.0)

    def mean(self, eta):
        return jax_special.ndtr(eta)

    def link(self, mean):
        return jax_special.ndtri(mean)

    def unit_deviance(self, y, eta):
        return -2 * (y * jax_special.log_ndtr(eta) + (1 - y) * jax_special.log_ndtr(-eta))


class ReferenceFit(NamedTuple):
    coef: np.ndarray
    covariance: np.ndarray
    deviance: float
    mean: np.ndarray


def fit_irls(x, y, family, weights=None, offset=None, intercept=True):
    """Fit by iteratively reweighted least squares, initialised from the responses."""
    design = np.c_[np.ones((len(y), int(intercept))), x]
    weights = np.ones(len(y)) if weights is None else weights
    offset = 0 if offset is None else offset
    is_binomial = family == "binomial"
    mean = (y + 0.5) / 2 if is_binomial else y + 0.5
    eta = np.log(mean / (1 - mean) if is_binomial else mean)
    previous_deviance = np.inf
    for _ in range(60):
        variance = mean * (1 - mean) if is_binomial else mean
        root = np.sqrt(weights * variance)
        coef = np.linalg.lstsq(design * root[:, None], root * (eta - offset + (y - mean) / variance))[0]
        eta = design @ coef + offset
        mean = np.clip(expit(eta), 1e-15, 1 - 1e-15) if is_binomial else np.maximum(np.exp(eta), 1e-15)
        second_term = xlogy(1 - y, (1 - y) / (1 - mean)) if is_binomial else mean - y
        deviance = 2 * weights @ (xlogy(y, y / mean) + second_term)
        if abs(previous_deviance - deviance) < 1e-13 * (deviance + 1):
            break
        previous_deviance = deviance
    variance = mean * (1 - mean) if is_binomial else mean
    return ReferenceFit(coef, np.linalg.pinv(design.T * (weights * variance) @ design), deviance, mean)


def is_separated(x, y, family):
    """Test by linear programming for a direction that moves each eta only towards its response's limit."""
    design = np.c_[np.ones(len(y)), x]
    signs = np.where(y == 0, -1, (y == 1) & (family == "binomial"))
    signed = (design * signs[:, None])[signs != 0]
    inside = design[signs == 0]
    solution = linprog(-signed.sum(0), -signed, np.zeros(len(signed)), inside, np.zeros(len(inside)), bounds=(-1, 1))
    return -solution.fun > 1e-7


def generate_table(seed, family, row_count, column_count):
    """Return correlated columns of varied scale, a response on about 60% of them, weights and an offset."""
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(row_count, column_count)) + 0.7 * rng.normal(size=(row_count, 1))
    offset = 0.3 * rng.normal(size=row_count)
    eta = x @ (rng.normal(size=column_count) * (rng.random(column_count) < 0.6)) / np.sqrt(column_count) + offset
    y = rng.binomial(1, expit(eta)) if family == "binomial" else rng.poisson(np.exp(eta / 2))
    return (x + 2) * 10.0 ** rng.integers(-1, 2, column_count), y.astype(float), rng.uniform(0.5, 2, row_count), offset
