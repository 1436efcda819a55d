"""Logistic and Poisson searches and averages, beside R's BranchGLM, BAS and step."""

from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from workloads import Benchmark, run_in_r

import jaxsel


def make_glm_table(family: str, rows: int, columns: int) -> pd.DataFrame:
    """Correlated predictors, of which a quarter are strong, a quarter weak and half zero."""
    rng = np.random.default_rng(0)
    lags = np.abs(np.subtract.outer(range(columns), range(columns)))
    x = rng.standard_normal((rows, columns)) @ np.linalg.cholesky(0.5**lags).T
    signal = x @ rng.permutation(np.resize([1, 0.3, 0, 0], columns))
    y = rng.binomial(1, 1 / (1 + np.exp(-signal / 2))) if family == "binomial" else rng.poisson(np.exp(signal / 6))
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def time_r_peer(task: str, family: str, data: pd.DataFrame) -> float:
    return run_in_r(__file__, data, task, family)[0]


def list_benchmarks() -> Iterator[Benchmark]:
    for family, shapes in (("binomial", [(1000, 30), (1000, 40), (100_000, 30)]), ("poisson", [(1000, 30)])):
        for rows, columns in shapes:
            data = make_glm_table(family, rows, columns)
            task = "BranchGLM" if rows * columns <= 30_000 else "BranchGLM_two_threads"
            yield (
                f"{family}, best by BIC, n = {rows:,}, p = {columns} / BranchGLM",
                partial(time_r_peer, task, family, data),
                partial(jaxsel.select, "y ~ .", data, family=family),
            )
    data = make_glm_table("binomial", 1000, 30)
    yield (
        "binomial, backward, n = 1,000, p = 30 / step",
        partial(time_r_peer, "step", "binomial", data),
        partial(jaxsel.select, "y ~ .", data, family="binomial", search="backward"),
    )
    data = make_glm_table("binomial", 1000, 15)
    yield (
        "binomial, average of 2^15, n = 1,000 / bas.glm",
        partial(time_r_peer, "bas.glm", "binomial", data),
        lambda data=data: jaxsel.average("y ~ .", data, family="binomial").se,
    )
