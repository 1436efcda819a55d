"""Coverage and width of 95% intervals, by design, by statistic and by working model.

Usage: coverage.py [designs] [statistics] [models]. Prints a table for each part, and draws results/coverage.png.
"""

import sys
from pathlib import Path
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxsel

REPLICATES = 1000
POPULATION_SIZE = 4000

Settings = dict[str, dict[str, Any]]


def build_normal_population() -> tuple[str, pd.DataFrame]:
    """Build 24 correlated columns (six large slopes, six small), plus design, domain and response columns."""
    rng = np.random.default_rng(0)
    population = jaxsel.datasets.synthetic_population(POPULATION_SIZE, [1, 0.2, 0, 0] * 6, correlation=0.5)
    terms = " + ".join(population.columns[:-1])
    school = np.arange(POPULATION_SIZE) // 8
    signal = (population.y - population.y.mean()) / population.y.std()
    return terms, population.assign(
        region=population.x1 > 0,
        band=np.repeat(["small", "medium", "large"], [3300, 660, 40]),
        school=school,
        size=np.exp(population.x1 / 2),
        area=rng.choice(list("abcd"), POPULATION_SIZE, p=[0.4, 0.3, 0.2, 0.1]),
        clustered=population.y + rng.standard_normal(POPULATION_SIZE // 8)[school],
        skewed=population.y + rng.lognormal(0, 1.5, POPULATION_SIZE),
        base=np.exp(population.x5 / 4 + rng.normal(0, 0.2, POPULATION_SIZE)),
        case=rng.random(POPULATION_SIZE) < 1 / (1 + np.exp(2 - 4 * signal)),
    )


TERMS, POPULATION = build_normal_population()


def build_options(response: str = "y", **options: Any) -> dict[str, Any]:
    return {"formula": f"{response} ~ {TERMS}", "population": POPULATION, **options}


def list_design_settings() -> Settings:
    """List designs for a total, after forward selection by AIC unless the model is fixed."""
    towns = jaxsel.datasets.mu284()
    taxes = {"formula": "RMT85 ~ P85 + P75 + CS82 + SS82 + S82 + ME84 + REV84", "population": towns, "n": 40}
    take_all = {"strata": "band", "n": {"small": 8, "medium": 8, "large": 40}}
    return {
        **{f"Simple random, n = {n}": build_options(n=n) for n in (240, 80, 40)},
        "Simple random, n = 48, fixed model": build_options(n=48, criterion=None),
        "Stratified, n = 80": build_options(n=80, strata="region"),
        "Strata of 8, 8 and a take-all 40, six columns": build_options(**take_all)
        | {"formula": "y ~ x1 + x2 + x3 + x4 + x5 + x6"},
        "By size, n = 80": build_options(n=80, size="size"),
        "12 clusters of 8": build_options("clustered", n=12, cluster="school"),
        "Lognormal errors, n = 80": build_options("skewed", n=80),
        "MU284, n = 40": taxes,
        "MU284 less its three cities, n = 40": taxes | {"population": towns[towns.P85 < 200]},
        "MU284 by size, n = 40": taxes | {"size": "P75"},
    }


def list_statistic_settings() -> Settings:
    """List other statistics, after the same selection. The four domains are 10% to 40% of the population."""
    tables = {
        "Mean": {"statistic": "mean"},
        "Ratio": {"statistic": "ratio", "denominator": "base"},
        "Domain totals": {"by": "area"},
        "Domain means": {"statistic": "mean", "by": "area"},
        "Differences of means": {"statistic": "mean", "by": "area", "versus": "a"},
    }
    samples = {
        "by size, n = 80": build_options(n=80, size="size"),
        "12 clusters": build_options("clustered", n=12, cluster="school"),
    }
    settings = {f"{table}, {sample}": samples[sample] | tables[table] for sample in samples for table in tables}
    return settings | {
        "Raked domain ratios, n = 120": build_options(n=120, by="area", calibration="raking", **tables["Ratio"])
    }


def list_model_settings() -> Settings:
    """List other working models for a total."""
    return {
        "Lasso 0.03, n = 48": build_options(n=48, lasso=0.03),
        "Elastic net, 12 clusters": build_options("clustered", n=12, cluster="school", lasso=0.03, ridge=0.05),
        'Lasso "cv", n = 48': build_options(n=48, lasso="cv"),
        'Lasso "cv", 12 clusters': build_options("clustered", n=12, cluster="school", lasso="cv"),
        'Ridge "cv", by size, n = 48': build_options(n=48, size="size", ridge="cv", criterion=None),
        "Logistic, fixed, n = 240": build_options("case", n=240, family="binomial", criterion=None),
        "Logistic, BIC, n = 120": build_options("case", n=120, family="binomial", criterion="bic"),
        "Logistic lasso 0.03, by size, n = 120": build_options(
            "case", n=120, size="size", family="binomial", lasso=0.03
        ),
    }


PARTS = {"designs": list_design_settings, "statistics": list_statistic_settings, "models": list_model_settings}


def measure_coverage(part: str) -> pd.DataFrame:
    """Measure each method's coverage and mean SE / RMSE. With domains, report the one with the lowest coverage."""
    rows = {}
    for name, options in PARTS[part]().items():
        is_simple = not options.keys() & {"strata", "size", "cluster"}
        alternative_methods = (
            ["naive"] * is_simple + ["linearized", "jackknife"] if part == "designs" else ["linearized"]
        )
        for method in [*alternative_methods, "auto"]:
            table = jaxsel.simulate(**options, replicates=REPLICATES, variance=method).table
            worst = table.iloc[table["coverage"].argmin()]
            rows[name, method] = {"coverage": worst["coverage"], "width": worst["mean_se"] / worst["rmse"]}
            print(name, method, *(f"{value:.3f}" for value in rows[name, method].values()), file=sys.stderr)
    return pd.DataFrame(rows).T


def plot_coverage(table: pd.DataFrame) -> None:
    figure, axes = plt.subplots(1, 2, figsize=(12, 1.5 + 0.25 * len(table)), sharey=True, layout="constrained")
    panels = ("coverage", 0.95, "Coverage of 95% intervals"), ("width", 1, "Mean SE / RMSE")
    for ax, (column, reference, title) in zip(axes, panels, strict=True):
        for marker, (method, values) in zip("sD^o", table[column].items(), strict=False):
            ax.plot(values.to_numpy(), range(len(table)), marker, label=method)
        ax.axvline(reference, color="grey", linestyle="--")
        ax.set(title=title, yticks=range(len(table)), yticklabels=table.index, ylim=(len(table) - 0.5, -0.5))
    axes[0].legend()
    Path("results").mkdir(exist_ok=True)
    figure.savefig("results/coverage.png", dpi=80)


def main() -> None:
    parts = [measure_coverage(part) for part in sys.argv[1:] or PARTS]
    for part in parts:
        print(part.unstack(sort=False).round(2).to_string(), end="\n\n")
    plot_coverage(pd.concat(parts).unstack(sort=False))


if __name__ == "__main__":
    main()
