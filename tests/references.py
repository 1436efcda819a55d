"""Slow reference implementations of the optimized code paths, and generators of test data."""

import itertools
from fractions import Fraction

import formulaic
import jax
import numpy as np
import pandas as pd
from hypothesis import strategies
from scipy.stats import rankdata

from jaxsel._runtime.compiler import get_compiler_options

seeds = strategies.integers(0, 2**31)


def make_regression_data(seed, rows=40, columns=5, correlation=0.5, noise=1.0):
    rng = np.random.default_rng(seed)
    lag = np.abs(np.subtract.outer(range(columns), range(columns)))
    x = rng.standard_normal((rows, columns)) @ np.linalg.cholesky(correlation**lag).T
    y = 4 + x @ rng.permutation(np.resize([1, 0.2, 0, 0], columns)) + noise * rng.standard_normal(rows)
    return pd.DataFrame(x).add_prefix("x").assign(y=y)


def make_mixed_data(seed, rows=60):
    """Return a table with three numeric columns, two factors, weights and a response."""
    rng = np.random.default_rng(seed)
    data = make_regression_data(seed, rows, 3)
    data["g"] = rng.permutation(np.resize(["a", "b", "c"], rows))
    data["h"] = rng.permutation(np.resize(["u", "v", "w", "z"], rows))
    return data.assign(y=data.y + (data.g == "b") * 0.7 + 0.3 * data.x0 * data.x1, w=rng.uniform(0.5, 2, rows))


class ReferenceDesign:
    """A design matrix from formulaic, with least squares fits on any subset of its terms."""

    def __init__(self, formula, data, weights=None):
        y, x = formulaic.model_matrix(formula, data)
        root_weights = np.sqrt(np.ones(len(x)) if weights is None else data[weights].to_numpy())
        self.x, self.y = x.to_numpy(float) * root_weights[:, None], y.to_numpy(float)[:, 0] * root_weights
        self.factors = set(data.select_dtypes(exclude="number"))
        self.names = list(x.columns)
        self.columns = {str(term): list(indices) for term, indices in x.model_spec.term_indices.items()}
        self.intercept_columns = self.columns.pop("1", [])

    def indices(self, terms):
        return self.intercept_columns + [
            column for term in self.columns if term in terms for column in self.columns[term]
        ]

    def size(self, terms):
        return len(self.indices(terms)) - len(self.intercept_columns)

    def label(self, terms):
        return " + ".join(term for term in self.columns if term in terms) or str(len(self.intercept_columns))

    def allows(self, terms, force_in=(), force_out=(), max_size=None, hierarchy=True):
        margins = {margin for term in terms for margin in self.columns if set(margin.split(":")) < set(term.split(":"))}
        if not hierarchy:
            # A factor is coded against the margins that omit it, so those are still required.
            omitted_expressions = {
                margin: [
                    set(term.split(":")) - set(margin.split(":"))
                    for term in terms
                    if set(margin.split(":")) < set(term.split(":"))
                ]
                for margin in margins
            }
            margins = {
                margin for margin in margins if any(missing <= self.factors for missing in omitted_expressions[margin])
            }
        return (
            set(force_in) <= set(terms)
            and not set(force_out) & set(terms)
            and (max_size is None or self.size(terms) <= max_size)
            and margins <= set(terms)
        )

    def models(self, **options):
        subsets = (itertools.combinations(self.columns, size) for size in range(len(self.columns) + 1))
        return [terms for terms in itertools.chain(*subsets) if self.allows(terms, **options)]

    def fit(self, terms):
        x = self.x[:, self.indices(terms)]
        coef = np.linalg.lstsq(x, self.y)[0]
        return coef, ((self.y - x @ coef) ** 2).sum()

    def compute_risks(self, models, posterior, penalty=1.0):
        """Evaluate equation 2 directly, with an explicit hat matrix."""
        scaled_means = self.x @ posterior.coef[self.names].to_numpy().T / posterior.sigma
        risks = []
        for terms in models:
            q = np.linalg.qr(self.x[:, self.indices(terms)])[0]
            risks.append(penalty * q.shape[1] + ((scaled_means - q @ q.T @ scaled_means) ** 2).sum(0))
        return np.array(risks).T


def count_first_votes(risks, active_candidates):
    votes = dict.fromkeys(active_candidates, Fraction(0))
    for ballot in risks[:, active_candidates]:
        best = np.array(active_candidates)[ballot == ballot.min()]
        for candidate in best:
            votes[candidate] += Fraction(1, len(best))
    return votes


def run_stv(risks):
    """Return the first-choice votes of each round, and the winner."""
    active_candidates = [
        candidate for candidate, votes in count_first_votes(risks, list(range(risks.shape[1]))).items() if votes
    ]
    mean, rounds = risks.mean(0), []
    while len(active_candidates) > 1:
        rounds.append(count_first_votes(risks, active_candidates))
        active_candidates.remove(
            min(active_candidates, key=lambda candidate: (rounds[-1][candidate], -mean[candidate], -candidate))
        )
    return rounds, active_candidates[0]


def count_pairwise_support(risks):
    return np.array([(risks[:, [i]] < risks).sum(0) for i in range(risks.shape[1])])


def compute_standings(risks):
    margin = count_pairwise_support(risks) - count_pairwise_support(risks).T
    votes = count_first_votes(risks, list(range(risks.shape[1])))
    return pd.DataFrame(
        {
            "first_share": [float(count / len(risks)) for count in votes.values()],
            "mean_rank": rankdata(risks, axis=1).mean(0),
            "mean_risk": risks.mean(0),
            "copeland": np.sign(margin).sum(1),
        }
    )


def find_winners(risks):
    table, count = compute_standings(risks), risks.shape[1]
    masks = {
        "plurality": table.first_share == table.first_share.max(),
        "condorcet": table.copeland == count - 1,
        "copeland": table.copeland == table.copeland.max(),
        "borda": table.mean_rank == table.mean_rank.min(),
        "stv": np.arange(count) == run_stv(risks)[1],
    }
    return {rule: np.flatnonzero(mask).tolist() for rule, mask in masks.items()}


def compile_with_low_optimization(function, *example):
    return jax.jit(function).lower(*example).compile(get_compiler_options(one_thread=False, low_optimization=True))
