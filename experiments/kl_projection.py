"""Compare a vote in the Fisher metric with a vote by exact Kullback-Leibler projection.

Each posterior draw is treated as the true distribution. Its exact loss under a model is twice the minimum
Kullback-Leibler divergence to that model, which is the deviance of the model fitted to the draw's means. `vote` uses
the second-order approximation of that loss, in the metric of the full fit. Both elections use the same draws, so they
differ only by that approximation.

Usage: kl_projection.py [ROWS ...]
"""

import sys

import jax
import numpy as np
import pandas as pd

import jaxsel
from jaxsel.regression import Binomial, Family, Observations, Poisson, fit_glm, subset_masks

DRAWS = 300
DATA_SETS = 40
ROWS = (50, 200)
Z_VALUES = np.array([3.0, 2.0, 1.0, 0.0, 0.0])
"""The true slopes, approximately in standard errors, so that selection is equally difficult at every row count."""
NAMES = [f"x{column}" for column in range(len(Z_VALUES))]
MODELS = subset_masks(len(NAMES))
LABELS = [" + ".join(np.array(NAMES)[model]) or "1" for model in MODELS]
RULES = ("plurality", "copeland", "borda", "stv")


@jax.jit
def compute_exact_risks(family: Family, x: jax.Array, coef: jax.Array) -> jax.Array:
    """Compute the coefficient count plus twice the divergence of the projection, with shape (draws, models)."""

    def compute_draw_risks(truth: jax.Array) -> jax.Array:
        means = family.mean(truth[0] + x @ truth[1:])
        return fit_glm(Observations.of(x, means, family), MODELS).deviance + MODELS.sum(1) + 1

    return jax.lax.map(compute_draw_risks, coef)


def compare_elections(rng: np.random.Generator, family: Family, rows: int) -> dict[str, float] | None:
    """Run both elections on one simulated table. Returns None if the table is completely separated."""
    x = np.sqrt(0.7) * rng.normal(size=(rows, len(NAMES))) + np.sqrt(0.3) * rng.normal(size=(rows, 1))
    is_binomial = isinstance(family, Binomial)
    eta = x @ Z_VALUES / np.sqrt(rows * (0.2 if is_binomial else 1))
    y = rng.binomial(1, 1 / (1 + np.exp(-eta))) if is_binomial else rng.poisson(np.exp(eta))
    table = pd.DataFrame(x, columns=NAMES).assign(y=y)
    try:
        vote = jaxsel.vote("y ~ .", table, family=family, draws=DRAWS, rules=RULES, top=len(MODELS))
    except jaxsel.InputError:
        return None
    risks = pd.DataFrame(np.asarray(compute_exact_risks(family, x, vote.posterior.coef.to_numpy())), columns=LABELS)
    exact = jaxsel.elect(risks, rules=RULES)
    first_choices = risks.to_numpy().argmin(1)
    return {
        **{f"same {rule}": float(bool(set(vote.winners[rule]) & set(exact.winners[rule]))) for rule in RULES},
        "same first choice": (vote.first_choice == np.array(LABELS)[first_choices]).mean(),
        "largest inclusion gap": np.abs(vote.inclusion - MODELS[first_choices].mean(0)).max(),
    }


def main() -> None:
    jax.config.update("jax_enable_x64", True)
    results = {}
    for family in (Binomial(), Poisson()):
        for rows in [int(argument) for argument in sys.argv[1:]] or ROWS:
            rng = np.random.default_rng(rows)
            comparisons = pd.DataFrame(filter(None, (compare_elections(rng, family, rows) for _ in range(DATA_SETS))))
            results[type(family).__name__, rows] = {"tables": len(comparisons), **comparisons.mean()}
    print(pd.DataFrame(results).T.round(3).to_string())


if __name__ == "__main__":
    main()
