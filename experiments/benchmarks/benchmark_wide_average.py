"""`average` on wide tables beside BAS's MCMC and millipede, at equal Monte Carlo error.

All three sample one posterior: a g-prior with g = n, and a prior probability of 10 / columns for each term. An error is
the root of the summed squared errors of the inclusion probabilities. The cost of a sampler is its CPU time multiplied
by (error / 0.05)^2, which is the time that it needs for an error of 0.05. The peers' default settings
here were the best of those tried at 1,000 columns. A shorter millipede run overstates its cost, because of its burn-in.

millipede needs PyTorch, so --millipede-python names the interpreter of an environment that has it.
"""

import argparse
import subprocess
import tempfile
import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
from workloads import run_in_r

import jaxsel

EFFECT_COUNT = 10
TARGET_ERROR = 0.05


def make_wide_table(row_count: int, column_count: int, correlation: float = 0.9) -> pd.DataFrame:
    """Adjacent columns have this `correlation`, and `EFFECT_COUNT` of them have slopes from 0.2 to 0.6."""
    rng = np.random.default_rng(0)
    x = rng.standard_normal((column_count, row_count))
    for index in range(1, column_count):
        x[index] = correlation * x[index - 1] + np.sqrt(1 - correlation**2) * x[index]
    signal = np.linspace(0.2, 0.6, EFFECT_COUNT) @ x[rng.choice(column_count, EFFECT_COUNT, replace=False)]
    response = pd.Series(signal + rng.standard_normal(row_count), name="y")
    return pd.concat([pd.DataFrame(x.T).add_prefix("x"), response], axis=1)


def run_jaxsel(table: pd.DataFrame, steps: int, seed: int) -> np.ndarray:
    """Return the CPU seconds of all threads, followed by the inclusion probabilities."""
    start = time.process_time()
    probability = EFFECT_COUNT / (table.shape[1] - 1)
    result = jaxsel.average("y ~ .", table, prior="g", model_prior=probability, method="sample", steps=steps, seed=seed)
    return np.append(time.process_time() - start, result.inclusion)


def run_bas(table: pd.DataFrame, iterations: int, random_walk_probability: float, seed: int) -> np.ndarray:
    return run_in_r(__file__, table, *map(str, (EFFECT_COUNT, iterations, random_walk_probability, seed)))


def run_millipede(
    python: str, table: pd.DataFrame, seconds: float, subset_size: int, exploration: float, seed: int
) -> np.ndarray:
    with tempfile.TemporaryDirectory() as directory:
        np.save(path := Path(directory) / "table.npy", table.to_numpy())
        script = Path(__file__).with_name("run_millipede.py")
        command = [python, script, path, *map(str, (EFFECT_COUNT, seconds, subset_size, exploration, seed))]
        return np.array(subprocess.run(command, check=True, capture_output=True).stdout.split(), float)


def list_peers(table: pd.DataFrame, options: argparse.Namespace) -> Iterator[tuple[str, Callable[[int], np.ndarray]]]:
    """Yield the name of each peer and setting, and a function of the seed that runs it."""
    column_count = table.shape[1] - 1
    for probability in options.bas_rw:
        yield f"BAS, prob.rw={probability}", partial(run_bas, table, options.bas_iterations, probability)
    for fraction in options.subset_fractions if options.millipede_python else ():
        subset_size = int(fraction * column_count) * (fraction < 1)
        for exploration in options.explore:
            yield (
                f"millipede, subset_size={subset_size or None}, explore={exploration}",
                partial(run_millipede, options.millipede_python, table, options.seconds, subset_size, exploration),
            )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=500)
    parser.add_argument("--columns", type=int, nargs="+", default=[1000, 10_000])
    parser.add_argument("--runs", type=int, default=3, help="the runs of each sampler, at least 2")
    parser.add_argument("--steps", type=int, default=512, help="the steps of each of jaxsel's chains")
    parser.add_argument("--seconds", type=float, default=30, help="the CPU time of a millipede run")
    parser.add_argument("--subset-fractions", type=float, nargs="*", default=[0.2, 0.1])
    parser.add_argument("--explore", type=float, nargs="+", default=[1])
    parser.add_argument("--bas-iterations", type=int, default=1_000_000)
    parser.add_argument("--bas-rw", type=float, nargs="*", default=[0.5])
    parser.add_argument("--millipede-python")
    options = parser.parse_args()
    print("| Columns | Sampler | CPU (s) | Error | Cost (s) | Cost over jaxsel's |\n|---|---|---|---|---|---|")
    for column_count in options.columns:
        table = make_wide_table(options.rows, column_count)
        # The first run includes compilation, so only its estimate is used.
        runs = np.array([run_jaxsel(table, options.steps, seed) for seed in range(options.runs + 1)])
        reference, variance = runs[:, 1:].mean(0), runs[:, 1:].var(0, ddof=1).sum()
        own_seconds = runs[1:, 0].mean()
        own_cost = own_seconds * variance / TARGET_ERROR**2
        name = f"jaxsel (first call {runs[0, 0]:.3g} s)"
        print(f"| {column_count:,} | {name} | {own_seconds:.3g} | {variance**0.5:.3g} | {own_cost:.3g} | 1 |")
        for name, run_peer in list_peers(table, options):
            results = np.array([run_peer(seed) for seed in range(options.runs)])
            squared_error = ((results[:, 1:] - reference) ** 2).sum(1).mean() - variance / len(runs)
            seconds = results[:, 0].mean()
            cost = seconds * squared_error / TARGET_ERROR**2
            cells = f"{seconds:.3g} | {squared_error**0.5:.3g} | {cost:.3g} | {cost / own_cost:,.0f}x"
            print(f"| {column_count:,} | {name} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
