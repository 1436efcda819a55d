"""Compare jaxsel's results with the four Hald tables of Neath, Cavanaugh and Weyhaupt.

The paper's 5,000 draws are not published, so counts agree within Monte Carlo error (about 30 votes).
"""

import pandas as pd

import jaxsel

DRAWS = 5000
# Two misprints are corrected: .2504 for 1270 / 5000, and 1473 for 1437 in round 4.
PLURALITY = {"12": 1270, "123": 1017, "134": 731, "1234": 557, "14": 517, "124": 472, "234": 436}
PAIRWISE = pd.DataFrame(
    {
        "124": [0.6682, 0.6160, 0.8244, 0.5108, None, 0.6534, 0.8512],
        "123": [0.6666, 0.6136, 0.8222, None, 0.4892, 0.5960, 0.8156],
        "134": [0.5658, 0.5782, 0.8022, 0.4040, 0.3466, None, 0.8968],
        "1234": [None, 0.6234, 0.8094, 0.3334, 0.3318, 0.4342, 0.8220],
        "12": [0.3766, None, 0.6522, 0.3864, 0.3840, 0.4218, 0.7196],
    },
    index=["1234", "12", "14", "123", "124", "134", "234"],
)
RANKS = pd.DataFrame(
    {
        "124": [472, 1516, 1659, 949, 321, 83, 0],
        "123": [1017, 1301, 995, 708, 378, 549, 52],
        "134": [731, 821, 777, 1092, 1514, 65, 0],
        "1234": [557, 654, 830, 1272, 1369, 285, 33],
        "12": [1270, 345, 379, 567, 608, 925, 906],
    },
    index=range(1, 8),
)
ROUNDS = pd.DataFrame(
    {
        "123": [1017, 1017, 1271, 1437, 1809, 2980],
        "134": [731, 933, 1123, 1480, 1726, 2020],
        "12": [1270, 1276, 1293, 1302, 1465, 0],
        "1234": [557, 757, 765, 781, 0, 0],
        "14": [517, 543, 548, 0, 0, 0],
        "124": [472, 474, 0, 0, 0, 0],
    },
    index=range(1, 7),
)
WINNERS = {"plurality": "12", "condorcet": "124", "copeland": "124", "borda": "124", "stv": "123"}


def shorten_label(label: str) -> str:
    return label.replace("x", "").replace(" + ", "")


def print_comparison(title: str, expected: pd.DataFrame, actual: pd.DataFrame, digits: int = 0) -> None:
    comparison = pd.concat({"paper": expected, "jaxsel": actual.loc[expected.index, expected.columns]}, axis=1).astype(
        float
    )
    print(f"\n{title}\n{comparison.to_string(float_format=f'{{:.{digits}f}}'.format, na_rep='-')}")


def main() -> None:
    models = [" + ".join(f"x{digit}" for digit in model) for model in PLURALITY]
    result = jaxsel.vote("y ~ .", jaxsel.datasets.hald(), draws=DRAWS, candidates=models)
    votes = (result.table["first_share"] * DRAWS).rename(shorten_label).to_frame("votes")
    print_comparison("Plurality", pd.Series(PLURALITY).to_frame("votes"), votes)
    pairwise = result.pairwise.rename(index=shorten_label, columns=shorten_label).T
    print_comparison("Share who prefer the column to the row", PAIRWISE, pairwise.mask(pairwise == 0), 4)
    print_comparison("Ballots that give each rank", RANKS, result.ranks.rename(shorten_label).T * DRAWS)
    print_comparison(
        "Votes in each round of the transferable vote",
        ROUNDS,
        result.stv_rounds.rename(columns=shorten_label).fillna(0),
    )
    print()
    for rule, winners in result.winners.items():
        close = " (not significant)" if rule in result.close_calls else ""
        print(f"{rule:10} paper {WINNERS[rule]:4} jaxsel {', '.join(map(shorten_label, winners))}{close}")


if __name__ == "__main__":
    main()
