"""`average` beside R's BAS and BMS. Run by itself, it compares the errors of the two samplers on datafls."""

import subprocess
from collections.abc import Iterator
from functools import partial

import numpy as np
import pandas as pd
from workloads import Benchmark, load_datafls, load_real_table, make_table, measure_first_and_warm, run_in_r

import jaxsel

STEPS = 1024
"""With this many steps a chain, the errors on datafls are no greater than those of BMS's 200,000 draws."""


def run_r_peer(task: str, data: pd.DataFrame) -> np.ndarray:
    """The seconds that a peer took, and then whatever it found."""
    return run_in_r(__file__, data, task)


def average_exactly(data: pd.DataFrame) -> pd.Series:
    return jaxsel.average("y ~ .", data, prior="g").coef


def average_by_sampling(data: pd.DataFrame, steps: int = STEPS, seed: int = 0) -> pd.DataFrame:
    result = jaxsel.average("y ~ .", data, prior="g", method="sample", steps=steps, seed=seed)
    return result.coef.to_frame().assign(se=result.se, inclusion=result.inclusion)


def list_benchmarks() -> Iterator[Benchmark]:
    tables = {
        "2^20 models, clear signal": make_table(200, 20),
        "Hitters, 2^19": load_real_table("ISLR", "Hitters", "Salary"),
        "College, 2^17": load_real_table("ISLR", "College", "Outstate"),
    }
    for name, data in tables.items():
        yield f"average, {name} / BAS", lambda data=data: run_r_peer("bas", data)[0], partial(average_exactly, data)
    try:
        growth = load_datafls()
    except (FileNotFoundError, subprocess.CalledProcessError):
        return
    yield "average, datafls sampled / BMS", lambda: run_r_peer("bms", growth)[0], partial(average_by_sampling, growth)


def main(runs: int = 6) -> None:
    growth = load_datafls()
    truth = average_by_sampling(growth, 2**16, runs).inclusion.dropna().to_numpy()
    peer_result = np.array([run_r_peer("bms", growth) for _ in range(runs)])
    estimates = np.array([average_by_sampling(growth, seed=seed).inclusion.dropna() for seed in range(runs)])
    seconds = measure_first_and_warm(partial(average_by_sampling, growth))[1]
    for name, time, inclusion in (
        ("BMS", np.median(peer_result[:, 0]), peer_result[:, 1:]),
        ("jaxsel", seconds, estimates),
    ):
        print(f"{name}: {time:.2f} s, RMS error of inclusion {np.sqrt(((inclusion - truth) ** 2).mean()):.4f}")


if __name__ == "__main__":
    main()
