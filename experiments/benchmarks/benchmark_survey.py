"""`estimate` beside R's survey and Python's svy, each at its best settings. jaxsel gives its default standard errors.

Run by itself, it measures a table of 500 cells from a million rows with 80 replicate weights.
"""

import resource
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
from workloads import Benchmark, make_clustered_sample, measure_seconds, run_in_r

import jaxsel


def time_r_peer(job: str, sample: pd.DataFrame, jaxsel_call: Callable[..., Any]) -> float:
    """The seconds that survey takes. Its first estimate and standard error must equal jaxsel's."""
    time, *figures = run_in_r(__file__, sample, job)
    table = jaxsel_call(variance="jackknife" if job == "jackknife" else "linearized").table
    np.testing.assert_allclose(table[["estimate", "se"]].iloc[0], figures, rtol=1e-4)
    return time


def time_svy(
    sample: pd.DataFrame, totals: dict[str, float], responses: list[str], by: str | None, by_columns: bool
) -> float:
    """The seconds that svy takes. `by_columns` makes a column for each cell, which is far quicker than its `by`."""
    import polars
    import svy

    table = polars.DataFrame(sample.assign(N=1.0).to_dict("list"))
    domains = sample[by].unique().tolist() if by and by_columns else []
    cells = {f"{y}_{d}": polars.col(y) * (polars.col(str(by)) == d) for y in responses for d in domains}

    def estimate() -> None:
        design = svy.Sample(table.with_columns(**cells), svy.Design(psu="psu", wgt="w"))
        calibrated = design.weighting.calibrate(controls=totals)
        calibrated.estimation.total(list(cells) or responses, by=None if cells else by)

    return min(measure_seconds(estimate) for _ in range(1 if by and not by_columns else 4))


def build_estimate_call(
    responses: str, sample: pd.DataFrame, totals: dict[str, float] | None, **options: Any
) -> Callable[..., Any]:
    terms = "1" if totals is None else " + ".join(name for name in totals if name != "N")
    return partial(jaxsel.estimate, f"{responses} ~ {terms}", sample, population=totals, weights="w", **options)


def list_benchmarks() -> Iterator[Benchmark]:
    for rows, columns, strata in ((200, 3, 3), (100_000, 30, 1000)):
        sample, totals = make_clustered_sample(rows, columns, strata)
        for name, job, known in (("Horvitz-Thompson", "plain", None), ("GREG", "stratified", totals)):
            jaxsel_call = build_estimate_call("y", sample, known, strata="domain")
            yield (
                f"{name}, {rows:,} rows in {strata:,} strata / survey",
                partial(time_r_peer, job, sample, jaxsel_call),
                jaxsel_call,
            )

    sample, totals = make_clustered_sample()
    sample = sample.assign(y2=sample.y**2, y3=sample.y.abs())
    in_clusters = partial(build_estimate_call, sample=sample, totals=totals, cluster="psu")
    total = in_clusters("y")
    table = in_clusters("y + y2 + y3", by="domain")
    for name, job, jaxsel_call in (
        ("one calibrated total", "total", total),
        ("one raked total", "raking", in_clusters("y", calibration="raking")),
        ("150 calibrated totals", "table", table),
        ("50 calibrated totals by jackknife", "jackknife", in_clusters("y", by="domain", variance="jackknife")),
    ):
        yield f"{name}, 100,000 rows / survey", partial(time_r_peer, job, sample, jaxsel_call), jaxsel_call
    peer = partial(time_svy, sample, totals)
    yield "one calibrated total, 100,000 rows / svy", partial(peer, ["y"], None, False), total
    for way, by_columns in (("with by", False), ("with a column a cell", True)):
        yield (
            f"150 calibrated totals, 100,000 rows / svy {way}",
            partial(peer, ["y", "y2", "y3"], "domain", by_columns),
            table,
        )


def main() -> None:
    sample, totals = make_clustered_sample(10**6, 10, 500)
    rng = np.random.default_rng(0)
    sample = sample.assign(**{f"replicate{r}": sample.w * rng.choice([0.5, 1.5], len(sample)) for r in range(80)})
    jaxsel_call = build_estimate_call(
        "y", sample, totals, replicate_weights="replicate*", fay=0.5, statistic="mean", by="domain"
    )
    for calibration in ("linear", "raking"):
        time = measure_seconds(partial(jaxsel_call, calibration=calibration))
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
        print(f"{calibration}: {time:.1f} s, and a peak so far of {peak:.2f} GiB with the table")


if __name__ == "__main__":
    main()
