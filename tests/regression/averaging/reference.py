"""A reference implementation of model averaging: one least-squares fit and one adaptive integral per model."""

from itertools import product
from types import SimpleNamespace

import numpy as np
from scipy.integrate import quad_vec
from scipy.special import betaln, logsumexp


def compute_hyper_g_moments(rows, size, residual, a=3.0, scale=1.0):
    """Return the log Bayes factor, and the posterior means of `s = g / (1 + g)` and of `s^2`."""

    def compute_log_density(log_g):
        g = np.exp(log_g)
        log_prior = np.log((a - 2) / (2 * scale)) - a / 2 * np.log1p(g / scale) + log_g
        return (rows - size) / 2 * np.log1p(g) - rows / 2 * np.log1p(g * residual) + log_prior

    grid = np.linspace(-40, 90, 1301)
    mode = grid[compute_log_density(grid).argmax()]

    def evaluate_integrand(log_g):
        return np.exp(compute_log_density(log_g) - compute_log_density(mode)) / (1 + np.exp(-log_g)) ** np.arange(3)

    total, mean, square = quad_vec(evaluate_integrand, -40, 90, points=[mode], epsrel=1e-8, limit=200)[0]
    return compute_log_density(mode) + np.log(total), mean / total, square / total


def _fit_model(x, y, weights, intercept, prior):
    """Return the log weight, and the mean and covariance of the coefficients."""
    rows, size = len(y) - intercept, x.shape[1]
    centre, response_mean = (np.average(values, 0, weights) * intercept for values in (x, y))
    x, y = (x - centre) * np.sqrt(weights)[:, None], (y - response_mean) * np.sqrt(weights)
    slopes = np.linalg.lstsq(x, y)[0]
    total, rss = y @ y, ((y - x @ slopes) ** 2).sum()
    kind, *values = prior
    if kind == "k":
        log_weight = -(len(y) * np.log(rss / len(y)) + values[0] * (size + intercept)) / 2
        mean = square = 1
        variance = slope_variance = rss / (rows - size)
    else:
        if kind == "g":
            (g,) = values
            log_weight = (rows - size) / 2 * np.log1p(g) - rows / 2 * np.log1p(g * rss / total)
            mean, square = g / (1 + g), (g / (1 + g)) ** 2
        else:
            log_weight, mean, square = compute_hyper_g_moments(rows, size, rss / total, *values)
        variance = (total - mean * (total - rss)) / (rows - 2)
        slope_variance = (mean * total - square * (total - rss)) / (rows - 2)
    covariance = slope_variance * np.linalg.inv(x.T @ x) + (square - mean**2) * np.outer(slopes, slopes)
    to_coef = np.vstack([-centre, np.eye(size)])
    coef, covariance = to_coef @ (mean * slopes), to_coef @ covariance @ to_coef.T
    coef[0] += response_mean
    covariance[0, 0] += variance / weights.sum()
    return log_weight, coef, covariance


def compute_reference_average(x, y, space, prior, term_probabilities=None, weights=None, intercept=True):
    """`prior` is ("g", g), ("hyper", a, scale) or ("k", k). The prior over models is beta-binomial by default."""
    weights = np.ones(len(y)) if weights is None else weights
    models = np.array(list(product([False, True], repeat=len(space.widths))))
    models = models[space.allows(models)]
    included = models[:, space.free]
    if term_probabilities is None:
        log_prior = betaln(1 + included.sum(1), 1 + (~included).sum(1))
    else:
        log_prior = np.log(np.where(models, term_probabilities, 1 - term_probabilities))[:, space.free].sum(1)
    width = x.shape[1] + 1
    log_weights, coefs, second_moments = np.zeros(len(models)), np.zeros((len(models), width)), []
    for i, model in enumerate(models):
        column_mask = np.append(True, model[space.column_terms])
        log_weights[i], coefs[i, column_mask], within = _fit_model(x[:, column_mask[1:]], y, weights, intercept, prior)
        second_moments.append(np.outer(coefs[i], coefs[i]))
        second_moments[-1][np.ix_(column_mask, column_mask)] += within
    log_total = logsumexp(log_prior + log_weights)
    probabilities = np.exp(log_prior + log_weights - log_total)
    coef = probabilities @ coefs
    covariance = np.tensordot(probabilities, second_moments, 1) - np.outer(coef, coef)
    first = int(not intercept)
    return SimpleNamespace(
        models=models,
        probabilities=probabilities,
        inclusion=probabilities @ models,
        coef=coef[first:],
        covariance=covariance[first:, first:],
        log_evidence=log_total - logsumexp(log_prior),
    )


def generate_correlated_data(seed, rows, columns):
    rng = np.random.default_rng(seed)
    x = rng.normal(size=(rows, columns)) + rng.normal(size=(rows, 1))
    y = 3 + x @ np.resize([0.7, 0, 0.25, 0], columns) + rng.normal(size=rows)
    return 2 + x * rng.uniform(0.1, 10, columns), y
