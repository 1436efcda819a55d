"""The tests, every benchmark, and each main kernel's distance from this device's limits.

Usage: device.py [--kernels-only]. The limits are measured on a large float64 product and a large sum.
"""

import os
import subprocess
import sys
from functools import partial
from pathlib import Path

import jax
import jax.numpy as jnp
from workloads import make_table, measure_first_and_warm

import jaxsel
from jaxsel import regression

SCRIPT_DIRECTORY = Path(__file__).parent


def measure_warm_seconds(function: object, *arguments: object) -> float:
    compiled = jax.jit(function)
    return measure_first_and_warm(lambda: jax.block_until_ready(compiled(*arguments)))[1]


def report_kernels() -> None:
    jax.config.update("jax_enable_x64", True)
    is_cpu = jax.default_backend() == "cpu"
    side, draws, replicates = (2048, 500, 20_000) if is_cpu else (8192, 5000, 1_000_000)
    flops = 2 * side**3 / measure_warm_seconds(lambda a: a @ a, jnp.ones((side, side)))
    bandwidth = (
        40
        * 16
        * 8
        * side**2
        / measure_warm_seconds(lambda a: jax.lax.fori_loop(0, 40, lambda i, b: b + i, a), jnp.ones(8 * side**2))
    )
    print(f"{jax.devices()[0].device_kind}: {flops / 1e9:,.0f} GFLOP/s, {bandwidth / 1e9:,.0f} GB/s\n")
    print("| Kernel | Warm (s) | Rate | Least time (s) | Bound by | Distance |\n|---|---|---|---|---|---|")

    def print_row(name: str, elapsed: float, units: float, flops_each: float, bytes_each: float) -> None:
        min_seconds = {"arithmetic": units * flops_each / flops, "bandwidth": units * bytes_each / bandwidth}
        bound, lower_bound = max(min_seconds.items(), key=lambda item: item[1])
        distance = elapsed / lower_bound
        print(f"| {name} | {elapsed:.3g} | {units / elapsed:.3g} /s | {lower_bound:.2g} | {bound} | {distance:.0f}x |")

    data = make_table(200, 15)
    factor = regression.factorise(data.drop(columns="y").to_numpy(), data["y"].to_numpy())
    voters = regression.draw_posterior(jax.random.key(0), factor, draws)
    # A cell is a short dot product and eight sums, and is written once.
    print_row("Enumeration, cells", measure_warm_seconds(regression.subset_risks, factor, voters), 2**15 * draws, 32, 8)
    # An election must at least make each cell once. Pruning can beat this count.
    vote = partial(jaxsel.vote, "y ~ .", make_table(200, 20), draws=draws, candidates="all")
    print_row("All rules on 2^20 subsets, cells", measure_first_and_warm(vote)[1], 2**20 * draws, 32, 8)
    # About a thousand nodes a draw, each with a few passes over a 25 x 25 matrix that stays in cache.
    vote = partial(jaxsel.vote, "y ~ .", make_table(72, 41), draws=2 * draws, rules="plurality")
    print_row("Exact first choices at p = 41, draws", measure_first_and_warm(vote)[1], 2 * draws, 1000 * 5 * 25**2, 0)
    # A replicate gathers 500 x 32 numbers, and makes one Gram matrix and about fifty sweeps.
    study = partial(jaxsel.simulate, "y ~ .", make_table(20_000, 30), n=500, replicates=replicates, variance="naive")
    print_row("Survey study, replicates", measure_first_and_warm(study)[1], replicates, 2 * 550 * 32**2, 8 * 500 * 32)


def main() -> None:
    # Several processes share the device, so none may take most of its memory at the start.
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    jobs = (
        []
        if "--kernels-only" in sys.argv
        else [["-m", "pytest"], [SCRIPT_DIRECTORY / "features.py"], [SCRIPT_DIRECTORY / "peers.py"]]
    )
    failures = [
        subprocess.run([sys.executable, *job], cwd=SCRIPT_DIRECTORY.parent.parent, check=False).returncode
        for job in jobs
    ]
    report_kernels()
    sys.exit(any(failures))


if __name__ == "__main__":
    main()
