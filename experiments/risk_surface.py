"""RMSE over k, ridge and coef_penalty on King and Slud's population, to test whether coef_penalty reduces it."""

from pathlib import Path

import matplotlib.pyplot as plt

import jaxsel

GRID = {"criterion": [0, 0.5, 1, 2, 4, 8], "ridge": [0, 0.003, 0.01, 0.03, 0.1], "coef_penalty": [0, 3, 10, 30, 100]}
POPULATION = jaxsel.datasets.king_slud()


def main() -> None:
    figure, axes = plt.subplots(2, 5, figsize=(15, 6), sharex=True, sharey=True, layout="constrained")
    for n, panels in zip((60, 200), axes, strict=True):
        table = jaxsel.simulate("y ~ .", POPULATION, n=n, replicates=3000, variance="naive", **GRID).table
        table["k"] = table.criterion.str[2:].astype(float)
        for ax, (weight, group) in zip(panels, table.groupby("coef_penalty"), strict=True):
            surface = group.pivot(index="k", columns="ridge", values="rmse") / table.rmse.min()
            image = ax.imshow(surface, vmin=1, vmax=1.15, cmap="viridis_r", aspect="auto")
            ax.set(title=f"n = {n}, coef_penalty = {weight:g}", xlabel="ridge", ylabel="k")
            ax.set_xticks(range(5), GRID["ridge"])
            ax.set_yticks(range(6), GRID["criterion"])

        # Evaluate the best settings with and without coef_penalty on common new samples.
        best = table.loc[table.groupby(table.coef_penalty > 0).rmse.idxmin(), ["k", "ridge", "coef_penalty"]]
        squares = []
        for k, ridge, weight in best.itertuples(index=False):
            options = {"criterion": k, "ridge": ridge, "coef_penalty": weight, "variance": "naive", "seed": 1}
            validation = jaxsel.simulate("y ~ .", POPULATION, n=n, replicates=20_000, **options)
            squares.append((validation.replicates.estimate - validation.true_total) ** 2)
            print(
                f"n = {n}: k = {k:g}, ridge = {ridge:g}, coef_penalty = {weight:g}: RMSE {validation.table.rmse[0]:.0f}"
            )
        change = (squares[1] - squares[0]) / (2 * squares[0].mean())
        print(f"n = {n}: the penalty changes the RMSE by {change.mean():+.2%} (Monte Carlo error {change.sem():.2%})")
    figure.colorbar(image, ax=axes, label="RMSE / minimum RMSE")
    Path("results").mkdir(exist_ok=True)
    figure.savefig("results/risk_surface.png", dpi=80)


if __name__ == "__main__":
    main()
