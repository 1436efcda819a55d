"""Compare float32 with float64. Usage: float32_agreement.py [FILE FORMULA ...] adds votes on files."""

import sys
from typing import Any

import numpy as np

import jaxsel

DTYPES = ("float32", "float64")


def compare_votes(name: str, formula: str, data: Any) -> None:
    single, double = (jaxsel.vote(formula, data, draws=1000, dtype=dtype) for dtype in DTYPES)
    differences = (single.table / double.table - 1).abs().max()
    print(
        f"{name}: same winners {single.winners == double.winners}; first choices that differ "
        f"{(single.first_choice != double.first_choice).sum()} of 1,000; maximum relative difference in mean rank "
        f"{differences['mean_rank']:.1e}, in mean risk {differences['mean_risk']:.1e}"
    )


def compare_studies(name: str, formula: str, data: Any, n: int) -> None:
    single, double = (jaxsel.simulate(formula, data, n=n, dtype=dtype) for dtype in DTYPES)
    differences = np.abs(single.replicates.estimate - double.replicates.estimate) / double.table.rmse.item()
    print(
        f"{name}: model sizes that differ {(single.replicates['size'] != double.replicates['size']).sum()} of 1,000; "
        f"difference in estimates / RMSE, median {differences.median():.1e}, maximum {differences.max():.1e}"
    )


def main() -> None:
    compare_votes("Hald", "y ~ .", jaxsel.datasets.hald())
    for file, formula in zip(sys.argv[1::2], sys.argv[2::2], strict=True):
        compare_votes(file, formula, file)
    compare_studies("King and Slud", "y ~ .", jaxsel.datasets.king_slud(), 200)
    compare_studies("MU284", "RMT85 ~ P85 + CS82 + SS82 + S82 + REV84", jaxsel.datasets.mu284(), 40)


if __name__ == "__main__":
    main()
