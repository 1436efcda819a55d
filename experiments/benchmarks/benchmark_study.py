"""Studies of the lasso and logistic GREGs beside R loops on glmnet and glm.fit. Only jaxsel gives standard errors.

Run by itself, it measures a million replicates with 20 domains.
"""

import resource
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from workloads import Benchmark, make_table, measure_seconds, run_in_r

import jaxsel

REPLICATES = 10_000


def time_r_peer(job: str, population: pd.DataFrame) -> float:
    """The seconds that the loop would take for all the replicates, from the time of 300."""
    return REPLICATES * run_in_r(__file__, population, job)[0]


def list_benchmarks() -> Iterator[Benchmark]:
    study = partial(jaxsel.simulate, "y ~ .", n=500, replicates=REPLICATES)
    units = make_table(20_000, 30)
    yield (
        "study, lasso / glmnet loop",
        partial(time_r_peer, "lasso", units),
        partial(study, units, lasso=0.01, variance="naive"),
    )
    yield (
        "study, five lasso penalties / glmnet loop",
        partial(time_r_peer, "lasso_path", units),
        partial(study, units, lasso=[0.1, 0.03, 0.01, 0.003, 0.001], variance="naive"),
    )
    probabilities = 1 / (1 + np.exp((units["y"].mean() - units["y"]) / 2))
    shares = units.assign(y=1 * (np.random.default_rng(0).random(len(units)) < probabilities))
    yield (
        "study, logistic / glm.fit loop",
        partial(time_r_peer, "logistic", shares),
        partial(study, shares, family="binomial", criterion=None, variance="linearized"),
    )


def main() -> None:
    units = make_table(20_000, 2).assign(domain=np.arange(20_000) % 20)
    options = {"n": 100, "replicates": 10**6, "by": "domain", "criterion": None, "variance": "linearized"}
    elapsed = measure_seconds(lambda: jaxsel.simulate("y ~ . - domain", units, **options).replicates)
    print(f"{elapsed:.0f} s, peak {resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20:.2f} GiB")


if __name__ == "__main__":
    main()
