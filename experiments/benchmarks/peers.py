"""jaxsel beside its peers, on the same work in one run. A peer that is not installed is skipped.

Usage: peers.py [WORD ...] runs the benchmarks whose names hold any of the words.
Peers: R with lmSubsets, leaps, survey, glmnet, BAS, BMS and BranchGLM; svy, pref_voting and abess from PyPI; NumPy.
abess needs an older Python, whose interpreter the variable ABESS_PYTHON names.
"""

import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import benchmark_average
import benchmark_glm
import benchmark_select
import benchmark_study
import benchmark_survey
import benchmark_survey_regression
import jax
import numpy as np
import pandas as pd
from workloads import (
    Benchmark,
    load_datafls,
    load_real_table,
    make_risks,
    make_table,
    make_wide_table,
    measure_first_and_warm,
    measure_seconds,
    run_in_r,
)

import jaxsel


def time_r_peer(task: str, data: pd.DataFrame, times: int = 1) -> float:
    return times * run_in_r(__file__, data, task)[0]


def time_numpy_election(data: pd.DataFrame, draws: int, block_size: int = 4) -> float:
    """Plurality and Borda alone: the lattice recursion and one argsort a draw, on two threads."""
    factor = jaxsel.regression.factorise(data.drop(columns="y").to_numpy(), data["y"].to_numpy())
    noise = np.random.default_rng(0).standard_normal((draws, factor.columns)) @ factor.root.T
    signals = factor.slopes * factor.residual_df**0.5 / factor.triangle[-1, -1] + noise
    covariance, steps = (factor.root @ factor.root.T)[:, :, None], []
    while len(covariance):
        variance, rest = covariance[0, 0], covariance[1:, 1:]
        steps.append((1 / variance, covariance[1:, 0] / variance))
        covariance = np.dstack([rest - steps[-1][1][:, None] * covariance[0, 1:], rest])

    def count(voters: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        b, risk = voters[:, :, None], np.zeros((len(voters), 1))
        for precision, ratio in steps:
            risk = np.hstack([risk + precision * b[:, 0] ** 2, risk + 1])
            b = np.dstack([b[:, 1:] - ratio * b[:, :1], b[:, 1:]])
        order = np.argsort(risk)
        return order[:, 0].copy(), np.bincount(order.ravel(), np.resize(np.arange(order.shape[1]), order.size))

    with ThreadPoolExecutor(2) as pool:
        return measure_seconds(
            lambda: sum(points for _, points in pool.map(count, np.split(signals, draws // block_size)))
        )


def time_pref_voting(ballots: np.ndarray) -> float:
    from pref_voting import voting_methods
    from pref_voting.profiles import Profile

    def count(ballots: np.ndarray) -> None:
        profile = Profile(np.argsort(ballots))
        for rule in ("plurality", "borda", "copeland", "instant_runoff"):
            getattr(voting_methods, rule)(profile)

    count(ballots[:9, :3])
    return measure_seconds(lambda: count(ballots))


_ABESS_SCRIPT = """
import sys, timeit, abess, numpy
arrays = numpy.load(sys.argv[1])
x, y = numpy.ascontiguousarray(arrays["x"]), arrays["y"]
model = abess.LinearRegression(support_size=range(31), path_type="gs")
print(min(timeit.repeat(lambda: model.fit(x, y), number=1, repeat=3)))
"""


def time_abess(data: pd.DataFrame) -> float:
    """A golden-section search over the sizes up to 30, which is faster than abess's default path."""
    with tempfile.NamedTemporaryFile(suffix=".npz") as file:
        np.savez(file.name, x=data.drop(columns="y").to_numpy(), y=data["y"].to_numpy())
        command = [os.environ.get("ABESS_PYTHON", sys.executable), "-c", _ABESS_SCRIPT, file.name]
        return float(subprocess.run(command, check=True, capture_output=True).stdout)


def list_benchmarks() -> Iterator[Benchmark]:
    vote, select = partial(jaxsel.vote, "y ~ ."), partial(jaxsel.select, "y ~ .")
    crime, growth = load_real_table("MASS", "UScrime", "y"), load_datafls()
    hitters = pd.get_dummies(load_real_table("ISLR", "Hitters", "Salary"), drop_first=True, dtype=float)
    for name, data in (("UScrime", crime), ("clear signal", make_table(200, 15))):
        yield (
            f"vote, 2^15 x 5,000, {name} / NumPy",
            partial(time_numpy_election, data, 5000),
            partial(vote, data, draws=5000),
        )
    noisy = make_table(50, 18)
    noisy["y"] = 0.3 * noisy.y + np.random.default_rng(0).standard_normal(50)
    yield (
        "vote, 2^18 x 5,000, noisy / NumPy",
        lambda: 10 * time_numpy_election(noisy, 500, 1),
        partial(vote, noisy, draws=5000),
    )
    ballots = make_risks(5000, 128)
    yield "elect, 5,000 x 128 / pref_voting", partial(time_pref_voting, ballots), partial(jaxsel.elect, ballots)
    for name, data in (("datafls", growth), ("Hitters", hitters), ("p = 30", make_table(200, 30))):
        jaxsel_call = partial(vote, data, draws=2000, rules="plurality")
        yield (
            f"2,000 first choices, {name} / lmSubsets",
            partial(time_r_peer, "lmSubsets_draw", data, 2000),
            jaxsel_call,
        )
    synthetic = {f"n = {n:,}, p = {p}": make_table(n, p) for n, p in ((200, 20), (200, 45), (200, 55), (100_000, 30))}
    for name, data in {"datafls": growth, "Hitters": hitters, **synthetic}.items():
        by_size = partial(select, data, by_size=True)
        yield f"by size, {name} / lmSubsets", partial(time_r_peer, "lmSubsets_by_size", data), by_size
        by_bic = partial(select, data, criterion="bic")
        yield f"best by BIC, {name} / lmSubsets", partial(time_r_peer, "lmSubsets_bic", data), by_bic
    data = make_table(200, 35)
    yield "by size, p = 35 / leaps", partial(time_r_peer, "leaps_by_size", data), partial(select, data, by_size=True)
    yield (
        "stepwise, p = 35 / step",
        partial(time_r_peer, "step_both", data),
        partial(select, data, search="stepwise", criterion="aic"),
    )
    data = make_table(2000, 500)
    yield (
        "forward, p = 500 / leaps",
        partial(time_r_peer, "leaps_forward", data),
        partial(select, data, search="forward"),
    )
    yield (
        "backward, p = 500 / leaps",
        partial(time_r_peer, "leaps_backward", data),
        partial(select, data, search="backward"),
    )
    data = make_wide_table(500, 20_000)
    yield "splicing, 500 x 20,000, ten clear terms / abess", partial(time_abess, data), partial(select, data)
    data = make_table(100, 20)
    options = {"coef": {"x1": 1.0, "x3": 0.3}, "methods": ["bic"], "replicates": 20_000}
    yield (
        "compare, 20,000 searches by BIC, p = 20 / lmSubsets loop",
        partial(time_r_peer, "lmSubsets_fit", data, 20_000),
        partial(jaxsel.compare, "y ~ .", data.drop(columns="y"), **options),
    )
    data = make_table(20_000, 30)
    study = partial(jaxsel.simulate, "y ~ .", data, n=500, replicates=20_000, variance="naive")
    yield "study, 20,000 replicates / leaps loop", partial(time_r_peer, "leaps_replicate", data, 20_000), study
    for module in (
        benchmark_select,
        benchmark_average,
        benchmark_glm,
        benchmark_survey,
        benchmark_survey_regression,
        benchmark_study,
    ):
        yield from module.list_benchmarks()


def main() -> None:
    # No first call may find its programs on disk.
    jax.config.update("jax_compilation_cache_dir", "")
    print("| Benchmark / peer | Peer (s) | jaxsel warm (s) | First call (s) | Ratio |\n|---|---|---|---|---|")
    for name, peer, jaxsel_call in list_benchmarks():
        if sys.argv[1:] and not any(word in name for word in sys.argv[1:]):
            continue
        try:
            peer_result = peer()
        except (ImportError, FileNotFoundError, subprocess.CalledProcessError) as error:
            print(f"| {name} | skipped: {type(error).__name__} | | | |")
            continue
        first, warm = measure_first_and_warm(jaxsel_call)
        print(f"| {name} | {peer_result:.3g} | {warm:.3g} | {first:.2g} | {peer_result / warm:,.1f}x |", flush=True)


if __name__ == "__main__":
    main()
