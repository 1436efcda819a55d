"""Example data sets."""

from collections.abc import Callable, Sequence
from importlib.resources import files
from typing import NamedTuple

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError, validate_integer, validate_non_negative

__all__ = ["hald", "king_slud", "mu284", "synthetic_population"]


def _load_dataset(name: str) -> pd.DataFrame:
    with files(__name__).joinpath(f"{name}.csv").open() as file:
        return pd.read_csv(file)


def hald() -> pd.DataFrame:
    """Heat evolved (`y`, cal/g) in 13 cements, by the percentage of four ingredients.

    From Woods, Steinour and Starke (1932), as given by Hald (1952) and R's MASS package (`cement`).
    """
    return _load_dataset("hald")


def mu284() -> pd.DataFrame:
    """The 284 municipalities of Sweden, with tax revenue (`RMT85`), population, council seats and region.

    From Sarndal, Swensson and Wretman (1992), Model Assisted Survey Sampling, as given by R's sampling package.
    """
    return _load_dataset("mu284")


def synthetic_population(
    size: int,
    slopes: Sequence[float],
    *,
    intercept: float = 1.0,
    noise: float = 1.0,
    correlation: float = 0.0,
    mean: float = 0.0,
    sd: float = 1.0,
    seed: int = 0,
) -> pd.DataFrame:
    """Generate a population in which `y = intercept + x slopes + noise * N(0, 1)`, with normal columns x1, x2, ...

    Args:
        size: The number of units.
        slopes: The slope of each column.
        intercept: The mean of y where every column is 0.
        noise: The standard deviation of the errors.
        correlation: Columns i and j have the correlation `correlation ** |i - j|`.
        mean: The mean of each column.
        sd: The standard deviation of each column.
        seed: The seed of the random number generator.

    Returns:
        The population. `attrs["true_slopes"]` stores the slopes, which `jaxsel.simulate` reads.
    """
    if not -1 < correlation < 1:
        raise InputError(f"correlation must lie strictly between -1 and 1, not {correlation!r}.")
    rng = np.random.default_rng(validate_integer("seed", seed, 0))
    names = [f"x{j + 1}" for j in range(len(slopes))]
    lags = np.abs(np.subtract.outer(range(len(names)), range(len(names))))
    x = rng.standard_normal((validate_integer("size", size), len(names))) @ np.linalg.cholesky(correlation**lags).T
    x = mean + validate_non_negative("sd", sd) * x
    y = intercept + x @ np.asarray(slopes, float) + validate_non_negative("noise", noise) * rng.standard_normal(len(x))
    population = pd.DataFrame(x, columns=names).assign(y=y)
    population.attrs["true_slopes"] = {"y": dict(zip(names, map(float, slopes), strict=True))}
    return population


def king_slud() -> pd.DataFrame:
    """A synthetic population that matches the statistics reported by King and Slud, whose data are unpublished."""
    return synthetic_population(10_000, [1] * 7 + [0.1] * 5 + [-0.1] * 5 + [0] * 13, noise=1.3, mean=1, sd=1.5)


class Example(NamedTuple):
    """A data set that the command line accepts by name, and its default formula."""

    load: Callable[[], pd.DataFrame]
    formula: str


EXAMPLES = {
    "king-slud": Example(king_slud, "y ~ ."),
    "hald": Example(hald, "y ~ ."),
    "mu284": Example(mu284, "RMT85 ~ P85 + P75 + CS82 + SS82 + S82 + ME84 + REV84"),
}
