"""Coverage and width of 95% intervals from supplied replicate weights, after forward selection by AIC.

Usage: replicate_coverage.py [fay] [successive-differences] [jackknife] [bootstrap] [brr]. Prints one row each.
"""

import sys

import numpy as np
import pandas as pd
from scipy.linalg import hadamard

import jaxsel

SAMPLE_COUNT = 400
POPULATION_SIZE = 4000
METHODS = ["fay", "successive-differences", "jackknife", "bootstrap", "brr"]

POPULATION = jaxsel.datasets.synthetic_population(POPULATION_SIZE, [1, 0.2, 0, 0] * 6, correlation=0.5)
TERMS = list(POPULATION.columns[:-1])
TOTALS = {"N": POPULATION_SIZE, **POPULATION[TERMS].sum()}
POPULATION["clustered"] = POPULATION.y + np.repeat(np.random.default_rng(0).standard_normal(POPULATION_SIZE // 8), 8)


def build_replicate_factors(method: str, unit_count: int, rng: np.random.Generator) -> np.ndarray:
    """Build the weight multipliers, with shape (replicates, sampling units). A jackknife has at most 20 groups."""
    unit = np.arange(unit_count)
    if method == "jackknife":
        groups = min(unit_count, 20)
        return (np.arange(groups)[:, None] != unit % groups) * groups / (groups - 1)
    if method == "bootstrap":
        return rng.multinomial(unit_count - 1, np.full(unit_count, 1 / unit_count), 50) * unit_count / (unit_count - 1)
    signs = hadamard(2 ** (unit_count // 2).bit_length())[:, 1:]
    if method == "successive-differences":
        count = signs.shape[1]
        return 1 + (signs[:, unit % count] - signs[:, (unit + 1 + unit // count) % count]) / 8**0.5
    return 1 + signs[:, unit // 2] * (-1) ** unit * (0.5 if method == "fay" else 1)


def measure_coverage(method: str, unit_count: int, rows_per_unit: int) -> str:
    """Measure coverage and mean SE / RMSE, with the selected terms fixed and with the default variance method."""
    rng = np.random.default_rng(1)
    response = "y" if rows_per_unit == 1 else "clustered"
    weight = POPULATION_SIZE / (unit_count * rows_per_unit)
    options = {"population": TOTALS, "weights": "w", "replicate_weights": "rep*", "replicate_method": method}
    options |= {"fay": 0.5} if method == "fay" else {}
    tables: dict[str, list[pd.DataFrame]] = {"fixed": [], "default": []}
    for _ in range(SAMPLE_COUNT):
        rows = rng.choice(POPULATION_SIZE // rows_per_unit, unit_count, replace=False)[
            :, None
        ] * rows_per_unit + np.arange(rows_per_unit)
        replicates = pd.DataFrame(
            weight * build_replicate_factors(method, unit_count, rng).T.repeat(rows_per_unit, 0), rows.ravel()
        )
        sample = POPULATION.iloc[rows.ravel()].assign(w=weight).join(replicates.add_prefix("rep"))
        chosen = jaxsel.estimate(f"{response} ~ {' + '.join(TERMS)}", sample, criterion="aic", **options)
        tables["default"].append(chosen.table)
        tables["fixed"].append(jaxsel.estimate(f"{response} ~ {' + '.join(chosen.terms)}", sample, **options).table)
    truth = POPULATION[response].sum()
    cells = []
    for name, results in tables.items():
        table = pd.concat(results)
        coverage = ((table.lower < truth) & (truth < table.upper)).mean()
        cells.append(f"{name} {coverage:.3f}, {table.se.mean() / ((table.estimate - truth) ** 2).mean() ** 0.5:.2f}")
    return "; ".join(cells)


def main() -> None:
    for method in sys.argv[1:] or METHODS:
        for unit_count, rows_per_unit in ((40, 1), (80, 1), (12, 8)):
            print(
                f"{method}, {unit_count} units of {rows_per_unit}: "
                f"{measure_coverage(method, unit_count, rows_per_unit)}",
                flush=True,
            )


if __name__ == "__main__":
    main()
