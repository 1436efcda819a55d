"""King and Slud's 15 settings and coefficient penalty, with the printed and the corrected formulas, and the lasso.

Prints the evidence for each of the paper's conclusions, and draws its figures in results/king_slud.png.
"""

from pathlib import Path

import jax
import jax.numpy as jnp
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd

import jaxsel
from jaxsel import regression, survey

SIZES, KS, REPLICATES, RIDGE = [200, 500, 800], [2, 3, 4, 5, "bic"], 10_000, 0.115
POPULATION = jaxsel.datasets.king_slud()
X, Y = np.column_stack([np.ones(len(POPULATION)), POPULATION.drop(columns="y")]), POPULATION["y"].to_numpy()
TRUTH = np.array([1, *POPULATION.attrs["true_slopes"]["y"].values()])


class PrintedPenalty(regression.Criterion):
    """AIC plus the absolute slopes in the data's units, so that it changes with the units of y."""

    def __call__(self, fit: regression.Fit) -> jax.Array:
        return fit.n * jnp.log(fit.rss) + 2 * fit.rank + jnp.abs(fit.slopes * fit.slope_units).sum()


def evaluate_printed_formulas(n: int, consensus: str) -> dict[str, float]:
    """Evaluate equations 5 to 10 on the consensus model: no residual term, and a ridge that includes the intercept."""
    column_mask = np.isin(["1", *POPULATION.columns[:-1]], ["1", *consensus.split(" ~ ")[1].split(" + ")])
    design, x = survey.SimpleRandom(len(Y), n), jnp.asarray(X[:, column_mask])

    def compute_errors(key: jax.Array) -> dict[str, jax.Array]:
        rows = design.draw(key).rows
        ols, ridge = (survey.ridge_coefficients(x[rows], jnp.asarray(Y)[rows], jnp.ones(n), c) for c in (0, RIDGE * n))
        return {
            "printed_greg": len(Y) / n * x[rows].sum(0) @ ols - Y.sum(),
            "printed_ridge": x.sum(0) @ ridge - Y.sum(),
            "ols_error": ((ols - TRUTH[column_mask]) ** 2).sum(),
            "ridge_error": ((ridge - TRUTH[column_mask]) ** 2).sum(),
        }

    draws = pd.DataFrame(jax.lax.map(compute_errors, jax.random.split(jax.random.key(n), REPLICATES)))
    return {
        "greg_bias": draws.printed_greg.mean(),
        "greg_sd": draws.printed_greg.std(),
        "ridge_bias": draws.printed_ridge.mean(),
        "ridge_sd": draws.printed_ridge.std(),
        "coef_error_ridge_over_ols": (draws.ridge_error.mean() / draws.ols_error.mean()) ** 0.5,
    }


def compare_lasso_with_coef_penalty(n: int) -> dict[str, float]:
    """Evaluate each method's best grid point on common new samples. Monte Carlo errors are of paired differences."""
    options = {"n": n, "variance": "naive"}
    grid = {
        "criterion": [0, 1, 2, 4],
        "coef_penalty": [0, 10, 30, 100],
        "lasso": [0.001, 0.003, 0.006, 0.01, 0.02, 0.03],
    }
    grid_results = jaxsel.simulate("y ~ .", POPULATION, replicates=2000, **grid, **options).table.sort_values("rmse")
    penalised = grid_results.query("coef_penalty > 0").iloc[0]
    k, lasso = float(penalised.criterion[2:]), grid_results.query("lasso > 0").lasso.iloc[0]
    best = {"criterion": [k, "aic"], "coef_penalty": [penalised.coef_penalty, 0], "lasso": lasso}
    validation = jaxsel.simulate("y ~ .", POPULATION, replicates=REPLICATES, seed=1, **best, **options)
    squares = (
        validation.replicates.pivot(index="replicate", columns="setting", values="estimate") - validation.true_total
    ) ** 2
    change = (squares[4] - squares[0]) / (2 * squares[0].mean())
    results = {"k": k, "coef_penalty": penalised.coef_penalty, "lasso": lasso}
    results |= dict(zip(["rmse_aic", "rmse_penalty", "rmse_lasso"], validation.table.rmse[[3, 0, 4]], strict=True))
    return results | {"lasso_minus_penalty_%": 100 * change.mean(), "mcse_%": 100 * change.sem()}


def print_claim(claim: str, evidence: pd.DataFrame) -> None:
    print(f"\n{claim}\n{evidence.round(3).to_string()}")


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    options = {"n": SIZES, "replicates": REPLICATES, "variance": "naive"}
    study = jaxsel.simulate("y ~ .", POPULATION, criterion=KS, ridge=[0, RIDGE], **options)
    unpenalised, ridge = (study.table[study.table.ridge == value].set_index(["n", "criterion"]) for value in (0, RIDGE))
    consensus = study.consensus[study.table.ridge == 0]
    printed = pd.DataFrame(
        [evaluate_printed_formulas(n, model) for (n, _), model in zip(unpenalised.index, consensus, strict=True)],
        unpenalised.index,
    )
    printed_by_n = printed.groupby("n").mean()

    print_claim(
        "1. The GREG is unbiased (corrected, then as printed).",
        unpenalised[["bias", "bias_mcse", "sd"]].join(printed.iloc[:, :2]),
    )
    corrected, as_printed = ((values**2).mean() ** 0.5 / 10 for values in (unpenalised.sd, printed.greg_sd))
    print(f"SD of a mean of 100 totals: corrected {corrected:.0f}, printed {as_printed:.0f}, paper 222")
    print_claim(
        "2. Ridge is biased, by about -834.",
        ridge[["bias", "bias_mcse", "sd"]].groupby("n").mean().join(printed_by_n.iloc[:, 2:4]),
    )
    print_claim("3. Larger samples select more variables.", unpenalised.mean_size.unstack())
    print_claim(
        "4. The naive standard error matches the true one (their ratio).",
        (unpenalised.mean_se / unpenalised.sd).unstack(),
    )
    corrected_error = (ridge.slope_error / unpenalised.slope_error).groupby("n").mean().to_frame("corrected")
    print_claim(
        "5. Ridge recovers the coefficients better (its error over that of OLS).",
        corrected_error.join(printed_by_n.iloc[:, 4]),
    )
    penalised = pd.concat(
        [
            jaxsel.simulate("y ~ .", POPULATION, coef_penalty=[0, 1, 10, 30], **options).table,
            jaxsel.simulate("y ~ .", POPULATION, criterion=PrintedPenalty(), **options).table,
        ]
    ).sort_values("n", kind="stable")
    print_claim(
        "6. The new penalty selects fewer variables, at the same variance, with a bias.",
        penalised[["n", "criterion", "coef_penalty", "mean_size", "sd", "bias", "bias_mcse"]],
    )

    lasso_comparison = pd.DataFrame({n: compare_lasso_with_coef_penalty(n) for n in (60, 200, 500)}).T.rename_axis("n")
    print_claim("7. The new penalty compared with the lasso.", lasso_comparison)

    figure, axes = plt.subplots(2, 3, figsize=(14, 8), layout="constrained")
    panels = [
        (unpenalised.bias, "Bias of the GREG"),
        (printed.ridge_bias, "Bias of the printed ridge"),
        (unpenalised.mean_size, "Variables selected"),
        (unpenalised.sd, "SD of the GREG (dashed: naive)"),
    ]
    for ax, (values, title) in zip(axes.flat, panels, strict=False):
        values.unstack(0, sort=False).plot(ax=ax, marker="o", title=title)
    unpenalised.mean_se.unstack(0, sort=False).plot(ax=axes[1, 0], style="--", color="grey", legend=False)
    sizes = study.replicates.query("setting == 0")["size"]
    sizes.value_counts().sort_index().plot.bar(ax=axes[1, 1], title="Variables selected by AIC at n = 200")
    study.plot("distribution", axes[1, 2])
    Path("results").mkdir(exist_ok=True)
    figure.savefig("results/king_slud.png", dpi=80)


if __name__ == "__main__":
    main()
