"""The `prior` and `posterior` options of `vote`."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError, quote_names, validate_choice, validate_integer
from jaxsel._inputs.elections.sampler_output import extract_draws
from jaxsel._inputs.problem import Problem
from jaxsel._inputs.problem_options import is_glm
from jaxsel.regression.posterior import Draws
from jaxsel.regression.priors import GPrior, Prior, RidgePrior

if TYPE_CHECKING:
    from jaxsel._inputs.glm_problem import GlmProblem

MAX_DRAW_COUNT = 1_000_000

_CHECKED_DRAW_COUNT = 15
_MAD_OF_NORMAL = 0.6745
_NO_SIGNAL_MESSAGE = "its coefficients explain almost none of '{}', although the terms predict it"


def parse_prior(problem: Problem, prior: Any) -> Prior | None:
    """Accept a `Prior` or a short form: "flat", "g" (g = n), "g:10", "ridge" (scale 1) or "ridge:0.5"."""
    if isinstance(prior, str):
        name, _, scale_text = prior.partition(":")
        kinds: dict[str, Any] = {"flat": (lambda _: None, 0), "g": (GPrior, problem.rows), "ridge": (RidgePrior, 1)}
        kind, default = kinds[validate_choice("prior", name, kinds)]
        try:
            prior = kind(float(scale_text or default))
        except ValueError as error:
            raise InputError(
                f'The scale of the prior must be a number, as in "{name}:10", not {scale_text!r}.'
            ) from error
    if prior is not None and not isinstance(prior, Prior):
        raise InputError(f'prior must be "g", "ridge" or a jaxsel.regression.Prior, not {type(prior).__name__}.')
    return prior and prior.for_design(problem.coefficient_names)


def is_average(posterior: Any) -> bool:
    """Return whether `posterior` is a result of `jaxsel.average`, which can generate any number of draws."""
    return hasattr(posterior, "is_exact") and hasattr(posterior, "draws")


def _compute_residuals(problem: Problem, slopes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """For each row of `slopes`, compute the centred weighted residuals and their robust standard deviation."""
    x, y, weights, offset = problem.fitter.cases
    residuals = (y if offset is None else y - offset) - slopes @ x.T
    scale = 1 if weights is None else np.sqrt(weights)
    mean = np.average(residuals, 1, weights, keepdims=True) * problem.formula.intercept
    median = np.median(residuals, 1, keepdims=True) * problem.formula.intercept
    return (residuals - mean) * scale, np.median(np.abs(residuals - median) * scale, 1) / _MAD_OF_NORMAL


def _compute_rms(values: np.ndarray) -> np.ndarray:
    return np.sqrt((values**2).mean(-1))


def _is_signal_missing(problem: Problem, slopes: np.ndarray, sigma: float) -> bool:
    """Return whether the draws are near 0 along a strong least-squares fit, yet have the spread of a flat prior."""
    factor = problem.factor
    effects = factor.triangle[:-1, -1] * factor.scale[-1] / sigma
    signal = np.linalg.norm(effects)
    if signal**2 < 36 + 2 * factor.columns:
        return False
    projections = slopes @ (factor.scale[:-1] * (effects @ factor.triangle[:-1, :-1])) / (sigma * signal)
    lower, middle, upper = np.quantile(projections, [0.25, 0.5, 0.75])
    return bool(middle < 0.15 * signal and (upper - lower) / (2 * _MAD_OF_NORMAL) > 0.7)


def _diagnose_linear_draws(problem: Problem, draws: Draws) -> str | None:
    """Return a reason why no prior or error distribution could give `draws` on these data, or None if there is none.

    Shrinkage moves the slopes from least squares towards 0, reduces their spread, and never fits worse than slopes of
    0. Sigma is near the scale of the residuals: their median size under a robust model, and their root mean square
    under a normal model. The intercept is not checked, since risks do not depend on it and data are often centred.
    """
    factor = problem.factor
    slopes = draws.coef.to_numpy()[:, int(factor.intercept) :]
    sigma = float(np.median(draws.sigma))
    fitted = factor.coefficients(factor.slopes)[int(factor.intercept) :]
    (null, central, _), (null_spread, central_spread, fitted_spread) = _compute_residuals(
        problem, np.stack([np.zeros_like(fitted), np.median(slopes, 0), fitted])
    )
    # The slack allows for sampling variation with few draws or few rows.
    slack = 1 + (2 * factor.columns + 20) / problem.rows
    if central @ central > slack * (null @ null) and central_spread > null_spread:
        ratio = _compute_rms(central) / _compute_rms(null)
        return f"its coefficients give residuals {ratio:.3g} times as large as those of the null model"
    residuals, spreads = _compute_residuals(
        problem, slopes[np.linspace(0, len(slopes) - 1, _CHECKED_DRAW_COUNT).astype(int)]
    )
    min_sigma = np.median(spreads)
    typical = np.median(_compute_rms(residuals))
    # A conjugate prior adds its shrinkage to the residual sum of squares, so sigma^2 is the mean of y * residual.
    max_sigma = max(min_sigma, typical, np.sqrt(abs(null @ central) / problem.rows))
    margin = 1.5 * np.exp(2 / np.sqrt(factor.residual_df))
    if not min_sigma / margin <= sigma <= max_sigma * margin:
        return (
            f"its sigma is about {sigma:.3g}, but its coefficients give residuals of about {typical:.3g}. "
            "Sigma must be the errors' standard deviation, not their variance or precision"
        )
    if central_spread > 1.1 * fitted_spread and _is_signal_missing(problem, slopes, sigma):
        return _NO_SIGNAL_MESSAGE.format(problem.formula.response_label)
    return None


def _diagnose_glm_draws(problem: "GlmProblem", draws: Draws) -> str | None:
    """As `_diagnose_linear_draws`, for a generalised linear model whose factor is in the Fisher metric."""
    if (draws.sigma != 1).any():
        return f"it has a sigma, and the {problem.family_name} family has none. Pass Draws(coef, None)"
    fitter = problem.fitter
    slopes = draws.coef.to_numpy()[:, int(problem.formula.intercept) :]
    deviance = fitter.compute_deviance(np.median(slopes, 0))
    if not deviance <= fitter.null_deviance * (1 + (2 * slopes.shape[1] + 20) / problem.rows):
        event = "" if problem.event is None else f", where the event is {problem.event}"
        return f"its slopes give a deviance of {deviance:.4g}, and the null model {fitter.null_deviance:.4g}{event}"
    return (
        _NO_SIGNAL_MESSAGE.format(problem.formula.response_label) if _is_signal_missing(problem, slopes, 1.0) else None
    )


def validate_external_draws(problem: Problem, posterior: Any, count: int = 10_000, seed: int = 0) -> Draws:
    """Validate the user's draws, and reorder their columns to match the design. Each chain's draws stay in order.

    Args:
        problem: The regression that the draws must fit. Its full model must be estimable.
        posterior: `Draws`, a mapping or table of sites, ArviZ data, or the result of `average`.
        count: The number of draws to sample if `posterior` is an average.
        seed: The seed of that sample.

    Returns:
        The draws, with a column for each coefficient of `problem`.
    """
    names = problem.coefficient_names
    glm = problem if is_glm(problem) else None
    family = glm.family_name if glm else "gaussian"
    if is_average(posterior) and (average_family := getattr(posterior, "family", "gaussian")) != family:
        raise InputError(
            f"The average is of the {average_family} family, but the vote has family={family!r}. They must match."
        )
    output = posterior.draws(count, seed) if is_average(posterior) else getattr(posterior, "posterior", posterior)
    # A node of an ArviZ DataTree stores its variables in a Dataset.
    output = output.to_dataset() if hasattr(output, "children") and hasattr(output, "to_dataset") else output
    if isinstance(output, Mapping | pd.DataFrame):
        output = extract_draws(output, names, problem.formula.response_label, has_sigma=glm is None)
    if not isinstance(output, Draws) or not isinstance(output.coef, pd.DataFrame):
        raise InputError(
            "posterior must be the result of average, a NumPyro dict of samples, ArviZ data, or "
            "jaxsel.Draws(coef, sigma) with coef a DataFrame of draws x design columns."
        )
    if sorted(map(str, output.coef.columns)) != sorted(names):
        raise InputError(
            f"The posterior's columns are {quote_names(output.coef.columns)}, "
            f"but the design's are {quote_names(names)}."
        )
    if glm and output.sigma is None:
        output = Draws(output.coef, np.ones(len(output.coef)))
    try:
        draws = Draws(output.coef.rename(columns=str)[names].astype(float), np.asarray(output.sigma, float))
    except (TypeError, ValueError) as error:
        raise InputError(f"The posterior's coefficients and sigma must be numbers: {error}.") from error
    if draws.sigma.shape != (validate_integer("The number of draws", len(draws.coef), 1, MAX_DRAW_COUNT),):
        raise InputError(
            f"The posterior has {len(draws.coef):,} draws of coef, but sigma has shape {draws.sigma.shape}."
        )
    if not np.isfinite(draws.coef.to_numpy()).all() or not (np.isfinite(draws.sigma) & (draws.sigma > 0)).all():
        raise InputError("The posterior's coefficients must be finite, and its sigma finite and positive.")
    if reason := _diagnose_glm_draws(glm, draws) if glm else _diagnose_linear_draws(problem, draws):
        raise InputError(
            f"The posterior does not fit the data: {reason}. Was it fitted to this table, in these units? "
            "If its columns were scaled, vote on the scaled table."
        )
    return draws
