"""Each feature in new processes: a first call with an empty cache and with a full one, a warm call, and peak memory.

Usage: features.py [WORD ...] runs the cases whose names hold any of the words.
"""

import multiprocessing
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import numpy as np
import pandas as pd
from workloads import load_datafls, load_real_table, make_clustered_sample, make_risks, make_table, measure_seconds

import jaxsel
from jaxsel import regression, survey, voting

Call = Callable[[], object]


def build_synthetic_call(name: str, rows: int, columns: int, correlation: float = 0.5, **options: Any) -> Call:
    data = make_table(rows, columns, correlation)
    groups = {"strata": np.arange(rows) % 1000, "cluster": np.arange(rows) // 10, "size": np.exp(data["x1"] / 2)}
    options |= {option: groups[option] for option in groups.keys() & options.keys()}
    return build_printed_call(name, data, **options)


def build_printed_call(name: str, data: pd.DataFrame, formula: str = "y ~ .", **options: Any) -> Call:
    return lambda: str(getattr(jaxsel, name)(formula, data, **options))


def build_real_call(name: str, source: str, response: str, formula: str = "y ~ .", **options: Any) -> Call:
    return build_printed_call(name, load_real_table(*source.split("::"), response), formula, **options)


def build_study_call(rows: int = 20_000, **options: Any) -> Call:
    return build_synthetic_call("simulate", rows, 30, **{"n": 500, "replicates": 20_000, "variance": "naive"} | options)


def build_estimate_call(**options: Any) -> Call:
    sample, totals = make_clustered_sample(options.pop("rows"))
    return partial(jaxsel.estimate, "y ~ . - domain", sample, population=totals, weights="w", cluster="psu", **options)


def build_smooth_risk_call() -> Call:
    data = make_table(20_000, 30)
    frame = survey.Frame.of(data.drop(columns="y").to_numpy(), data["y"].to_numpy())
    risk = survey.SmoothRisk(frame, survey.SimpleRandom(20_000, 500), regression.ModelSpace.of(30), jax.random.key(0))

    def value(point: jax.Array) -> jax.Array:
        return risk(regression.CoefficientPenalty(regression.InformationCriterion(point[0]), point[1]), point[2:])

    compiled = jax.jit(jax.value_and_grad(value))
    return lambda: jax.block_until_ready(compiled(np.append([2.0, 1.0], np.full(30, 0.01))))


def build_election_batch_call() -> Call:
    batch, count = make_risks(100_000, 16).reshape(200, 500, 16), jax.jit(jax.vmap(voting.copeland))
    return lambda: jax.block_until_ready(count(batch))


def build_command_call(*arguments: str) -> Call:
    return lambda: subprocess.run([sys.executable, *arguments], check=True, capture_output=True)


def build_file_call(name: str, data: pd.DataFrame, *arguments: str) -> Call:
    directory = tempfile.TemporaryDirectory()
    data.to_csv(path := os.path.join(directory.name, "data.csv"), index=False, float_format="%.6g")
    run = build_command_call("-m", "jaxsel", name, path, *arguments)
    return lambda: (run(), directory)  # the directory lasts as long as the call


def build_prediction_call() -> Call:
    data = load_real_table("ISLR", "College", "Apps")
    average, new_rows = jaxsel.average("y ~ .", data), data.sample(2000, replace=True, random_state=0)
    return partial(average.predict, new_rows, interval="prediction")


def build_domain_call() -> Call:
    sample, totals = make_clustered_sample(20_000, 10, 300)
    options = {"population": totals, "weights": "w", "cluster": "psu", "by": "domain"}
    return partial(jaxsel.estimate, "y ~ . - domain", sample, **options)


def build_comparison_call() -> Call:
    data = load_real_table("MASS", "Boston", "medv").drop(columns="y")
    return build_printed_call("compare", data, coef={"rm": 0.3, "lstat": 0.02}, methods=["aic", "bic", "forward"])


CASES: dict[str, Callable[[], Call]] = {
    "command: import equinox, pandas, formulaic": partial(
        build_command_call, "-c", "import equinox, pandas, formulaic"
    ),
    "command: vote hald": partial(build_command_call, "-m", "jaxsel", "vote", "hald"),
    "command: simulate king-slud --n 200": partial(
        build_command_call, "-m", "jaxsel", "simulate", "king-slud", "--n", "200"
    ),
    "command: select, a CSV file of 200,000 rows x 20": lambda: build_file_call(
        "select", make_table(200_000, 20), "y ~ ."
    ),
    "arrays: 200 Copeland elections of 500 x 16": build_election_batch_call,
    "arrays: smooth risk and its gradient in 32 parameters": build_smooth_risk_call,
    "elect: 100,000 x 50": lambda: partial(jaxsel.elect, make_risks(100_000, 50)),
    "vote: mtcars, 10 terms": partial(build_real_call, "vote", "datasets::mtcars", "mpg"),
    "vote: UScrime, 15 terms": partial(build_real_call, "vote", "MASS::UScrime", "y"),
    "vote: Hitters, 19 terms": partial(build_real_call, "vote", "ISLR::Hitters", "Salary"),
    "vote: datafls, 41 terms": lambda: build_printed_call("vote", load_datafls()),
    "vote: logistic, Pima, 7 terms": partial(build_real_call, "vote", "MASS::Pima.tr", "type", family="binomial"),
    "vote: p = 10, 100,000 draws": partial(build_synthetic_call, "vote", 200, 10, draws=100_000),
    "vote: 256 first choices, p = 60, correlation 0.9": partial(
        build_synthetic_call, "vote", 200, 60, 0.9, draws=256, rules="plurality"
    ),
    "select: College": partial(build_real_call, "select", "ISLR::College", "Apps"),
    "select: College, by cross-validation": partial(build_real_call, "select", "ISLR::College", "Apps", criterion="cv"),
    "select: logistic, Mroz": partial(build_real_call, "select", "carData::Mroz", "lfp", family="binomial"),
    "select: diamonds, 53,940 rows": partial(build_real_call, "select", "ggplot2::diamonds", "price"),
    "select: p = 100, 1,000 rows": partial(build_synthetic_call, "select", 1000, 100),
    "select: p = 30, a million rows": partial(build_synthetic_call, "select", 1_000_000, 30),
    "average: College": partial(build_real_call, "average", "ISLR::College", "Apps"),
    "average: logistic, Mroz": partial(build_real_call, "average", "carData::Mroz", "lfp", family="binomial"),
    "average: logistic, noisy churn, 5,000 rows": partial(
        build_real_call, "average", "modeldata::mlc_churn", "churn", "y ~ . - state", family="binomial"
    ),
    "average: prediction intervals for 2,000 rows": build_prediction_call,
    "average: datafls, sampled": lambda: build_printed_call("average", load_datafls()),
    "estimate: 2,000 rows, AIC": partial(build_estimate_call, rows=2000, criterion="aic"),
    "estimate: 300 domains": build_domain_call,
    "estimate: a million rows": partial(build_estimate_call, rows=1_000_000),
    "compare: three searches, Boston's columns": build_comparison_call,
    "simulate: naive errors": build_study_call,
    "simulate: default errors": partial(build_study_call, variance="auto"),
    "simulate: PPS, 1,000 replicates": partial(build_synthetic_call, "simulate", 20_000, 30, n=500, size=True),
    "tune: p = 30, n = 200": partial(build_synthetic_call, "tune", 20_000, 30, n=200),
}


def measure_case(name: str, is_later: bool) -> tuple[float, float, float]:
    """The first call, in a later process a warm one too, and the peak memory in GiB."""
    jax.config.update("jax_enable_x64", name.startswith("arrays"))
    call = CASES[name]()
    first = measure_seconds(call)
    warm = min(measure_seconds(call) for _ in range(1 if first > 2 else 3)) if is_later else first
    peak = max(resource.getrusage(who).ru_maxrss for who in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN))
    return first, warm, peak / 2**20


def measure_in_new_process(name: str, is_later: bool) -> tuple[float, float, float]:
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(measure_case, (name, is_later))


def main() -> None:
    print("| Case | Empty cache (s) | A later process (s) | Warm (s) | Peak (GiB) |\n|---|---|---|---|---|")
    for name in CASES:
        if not sys.argv[1:] or any(word in name for word in sys.argv[1:]):
            with tempfile.TemporaryDirectory() as cache:
                os.environ["XDG_CACHE_HOME"] = cache
                empty, _, peak = measure_in_new_process(name, False)
                later, warm, _ = measure_in_new_process(name, True)
            print(f"| {name} | {empty:.2f} | {later:.2f} | {warm:.2g} | {peak:.2f} |", flush=True)


if __name__ == "__main__":
    main()
