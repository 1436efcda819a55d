"""The result of `vote`."""

__lazy_modules__ = ["jaxsel._analysis.model_sets"]

from collections.abc import Iterable
from functools import cache, cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._analysis.model_sets import find_voted_set
from jaxsel._analysis.vote import VoteOutcome, compute_penalty_path, format_candidates
from jaxsel._analysis.vote_baselines import compute_term_statistics, find_criterion_models
from jaxsel._core.errors import InputError, validate_choice, validate_non_negative
from jaxsel._inputs.elections.rules import is_first_choice_only
from jaxsel._runtime.entry_points import entry_point
from jaxsel.regression.inference.model_sets import ModelSet
from jaxsel.regression.posterior import Draws
from jaxsel.results.charts import kinds
from jaxsel.results.charts.figures import Chart
from jaxsel.results.confidence_set import ConfidenceSetResult
from jaxsel.results.document import Block, Document, Figure, Table
from jaxsel.results.election import BALLOT_FIGURES, RANKS_FIGURE, Election
from jaxsel.results.phrases import elections, regressions
from jaxsel.results.phrases.common import capitalize_first, format_count, format_list, include_if
from jaxsel.results.phrases.problems import describe_problem
from jaxsel.results.render.rounding import MONTE_CARLO_ERROR_CAPTION, format_small_percent
from jaxsel.results.selection import Selection

_TERM_HEADINGS = {
    "term": "Term",
    "inclusion": "Inclusion",
    "noise": "Pure noise, on average",
    "noise_95": "Noise, 1 time in 20",
    "probability": "Posterior probability",
}


class Vote(Election, ConfidenceSetResult):
    """An `Election` among regression models, which are labelled as in "x1 + x2".

    Attributes:
        table: The leading models and all winners. Their statistics are relative to all candidate models.
        inclusion: By term, the share of first choices that contain it.
        field: The set of candidate models: "all", "listed" or "contenders". Among contenders, plurality and STV are
            still exact over all subsets. Any other rule is then named as in "borda_among_contenders".
        prior: A description of the prior of the draws.
        penalty: The risk that each coefficient added.
        formula: The formula's text.
        n_rows: The number of rows used.
        n_dropped: The number of rows dropped for a missing value or zero weight.
    """

    _bias_metric = "in units of the error variance"
    _member_value_name = "first_share"
    _selection_class = Selection

    def __init__(self, outcome: VoteOutcome, prior: str) -> None:
        super().__init__(outcome.election)
        self._outcome = outcome
        self._problem = problem = outcome.inputs.problem
        self.devices = outcome.device_count
        self.dtype = outcome.inputs.dtype.name
        self.field = outcome.inputs.field
        self.prior = prior
        self.penalty = outcome.penalty
        self.formula = problem.formula.text
        self.n_rows = problem.rows
        self.n_dropped = problem.n_dropped
        self.inclusion = pd.Series(outcome.inclusion, pd.Index(problem.formula.labels, name="term"), name="inclusion")

    @cached_property
    def posterior(self) -> Draws:
        """The voters, as `Draws` whose `coef` has a column for each coefficient."""
        coef, sigma = self._outcome.inputs.posterior
        return Draws(pd.DataFrame(np.array(coef), columns=self._problem.coefficient_names), np.array(sigma))

    @cached_property
    def first_choice(self) -> pd.Series:
        """Each draw's best model."""
        candidate_indices, inverse = np.unique(self._outcome.tally.first_choice_indices, return_inverse=True)
        labels = format_candidates(self._problem, self._outcome.layout, candidate_indices).to_numpy(object)
        return pd.Series(labels[inverse], name="first_choice").rename_axis("draw")

    @cached_property
    @entry_point("Averaging")
    def term_table(self) -> pd.DataFrame:
        """By term: `inclusion`, its Monte Carlo error `se`, and baselines to compare it with.

        Under the flat prior, `noise` is the mean inclusion of a term of pure noise, and `noise_95` is the inclusion
        that such a term exceeds in 5% of data sets. `probability` is the posterior inclusion probability that
        `average` returns by default. It is omitted where it is expensive to compute.
        """
        return pd.DataFrame(compute_term_statistics(self._outcome, self.prior == "flat"), self.inclusion.index)

    @cached_property
    @entry_point("Searching")
    def criteria(self) -> dict[str, str]:
        """The exact best models by AIC and BIC: among the candidates if they were listed, and otherwise among all.

        For a generalised linear model they use true deviances, and one whose search would be expensive is omitted.
        """
        return find_criterion_models(self._outcome)

    def fit(self, rule: str) -> Selection:
        """Refit the winner of `rule`. Of tied winners, the first in `table` is used.

        Args:
            rule: A key of `winners`.

        Returns:
            The model as `select` returns it, scored by BIC, with simultaneous intervals.
        """
        winners = self.table.index.intersection(self.winners[validate_choice("rule", rule, self.winners)])
        if winners.empty:
            raise InputError(f"The {rule} rule has no winner in this vote. Fit another rule, such as copeland.")
        column = self._election.main_count.labels.get_loc(winners[0])
        (model,) = self._outcome.layout.build_term_masks(self._outcome.tally.candidate_indices[[column]])
        return self._selection_class.of_model(self._problem, model, f"Elected by {rule}")

    def _find_model_set(self, level: float) -> ModelSet:
        return find_voted_set(self._outcome.layout, self._outcome.tally.first_choice_indices, level)

    @entry_point("Voting")
    def penalty_path(self, penalties: Iterable[float] | None = None) -> pd.DataFrame:
        """Count the same draws at other penalties, to show where each winner changes.

        Args:
            penalties: By default 0.25 to 4, in steps of 0.25.

        Returns:
            A row for each rule and run of consecutive penalties, `lowest` to `highest`, that have the same `winner`.
        """
        values = np.arange(1, 17) / 4 if penalties is None else penalties
        return compute_penalty_path(self._outcome, sorted(validate_non_negative("penalty", value) for value in values))

    def build_document(self) -> Document:
        main = elections.find_main_winner(self.winners, self.table.index)
        subject = capitalize_first(regressions.describe_model(regressions.split_terms(main)))
        winners = self.winners | {f"({name.upper()})": [model] for name, model in self.criteria.items()}

        @cache
        def build_short_names() -> tuple[dict[str, str], Table | None]:
            displayed = [model for tied in winners.values() for model in tied[: elections.MAX_DISPLAYED_WINNERS]]
            return regressions.build_model_names([*self.table.index, *displayed], list(self.inclusion.index), displayed)

        def shorten_label(model: str) -> str:
            return build_short_names()[0][model]

        risk_definition = "the model's squared bias plus a penalty for each coefficient"
        return Document(
            title=f"A vote on the models for {regressions.describe_response(self)}",
            finding=[
                describe_problem(self._problem),
                f"{self._describe_candidates()} Prior: {self.prior}. Penalty: {self.penalty:g}.",
                *elections.describe_outcome(self.winners, self.close_calls, main, subject, "model"),
                self._describe_first_choices(),
                self._describe_terms(),
            ],
            figures=[Figure("inclusion", "A bar is the share of voters whose best model contains the term.")],
            sections={
                "Coefficients of the winning model": [lambda: self._build_coefficient_table(main)],
                "Winners": self._build_winner_blocks(winners, shorten_label),
                "Leading models, with Monte Carlo errors": [
                    elections.build_standings_table(
                        self.table, risk_definition, MONTE_CARLO_ERROR_CAPTION, shorten_label, ["mean_risk_se"]
                    ),
                    lambda: build_short_names()[1],
                ],
                "Confidence set": [self._build_confidence_blocks],
                "Terms": self._build_term_blocks(),
                "Ballots": [RANKS_FIGURE, *BALLOT_FIGURES],
            },
            methods=self._describe_methods,
        )

    def _describe_candidates(self) -> str:
        prefix, models = f"{self.voters:,} posterior draws voted on", format_count(self.field_size, "model")
        if self.field != "contenders":
            return f"{prefix} {'all' if self.field == 'all' else 'a list of'} {models}."
        if self._problem.weight_type == "sampling":
            return (
                f"{prefix} {self.field_size:,} contenders, found by a local search for each draw's best subset. Every "
                "rule compares only the contenders."
            )
        if is_first_choice_only(self._election.rules):
            return f"{prefix} all subsets by exact search, and their first choices were {models}."
        return (
            f"{prefix} {self.field_size:,} contenders: each draw's best subset, and the best by expected risk. "
            "Plurality, STV and inclusion are exact over all subsets. The other rules compare only the contenders."
        )

    def _describe_first_choices(self) -> str:
        max_share = self.table["first_share"].max()
        share = f"{format_small_percent(max_share)} of the draws"
        if max_share < 0.5:
            return f"No model is the first choice of more than {share}, so the data do not identify a single model."
        return f"One model is the first choice of {share}."

    def _describe_terms(self) -> str:
        table = self.term_table.sort_values("inclusion", ascending=False, kind="stable")
        if "noise_95" not in table:
            frequent_terms = table.index[table["inclusion"] >= 0.9]
            return f"In at least 90% of first choices: {format_list(frequent_terms) or 'no term'}."
        terms = table.index[table["inclusion"] > table["noise_95"]]
        names = include_if(len(terms), f": {format_list(terms)}")
        return f"Of {format_count(len(table), 'term')}, {len(terms) or 'none'} exceeded the level of pure noise{names}."

    def _build_term_blocks(self) -> list[Block]:
        table = self.term_table
        explanation = (
            "Inclusion is the share of first choices that contain a term. It is not the probability that the term has "
            "an effect."
            + include_if(
                "noise" in table,
                " The noise columns give the mean inclusion of a term of pure noise, and the level that it exceeds one"
                " time in twenty.",
            )
            + include_if("probability" in table, " The posterior probability is from Bayesian model averaging.")
        )

        def sort_terms(data: pd.DataFrame) -> pd.DataFrame:
            data = data.rename(columns={"se": "inclusion_mcse"})
            return data.sort_values("inclusion", ascending=False, kind="stable")

        shares = "inclusion", "noise", "noise_95", "probability"
        return [explanation, Table(table, "", _TERM_HEADINGS, percent_columns=shares, transform=sort_terms)]

    def _build_coefficient_table(self, model: str) -> Table | None:
        for rule, tied in self.winners.items():
            # `fit` refits the first of a rule's tied winners, which may not be `model`.
            if model in tied and (fit := self.fit(rule)).terms == regressions.split_terms(model):
                return regressions.build_coefficient_table(fit.coef_table, "95%", fit.coef_table.attrs["note"])
        return None

    def _describe_methods(self) -> list[str]:
        prior = "a flat prior" if self.prior == "flat" else f"the prior {self.prior}"
        source = f"the posterior of the full model under {prior}"
        if (posterior := self._call_options.get("posterior")) is not None:
            source = "a model-averaged posterior" if "Average" in repr(posterior) else "an external posterior"
        candidates = {
            "all": f"all {self.field_size:,} models",
            "listed": f"a list of {format_count(self.field_size, 'model')}",
            "contenders": f"{self.field_size:,} models, including every draw's best subset by exact search",
        }
        penalty_unit = "coefficient"
        if self._problem.weight_type == "sampling":
            candidates["contenders"] = f"{self.field_size:,} models from a local search for each draw's best subset"
            penalty_unit = "coefficient, multiplied by its relative design effect"
        criteria = [regressions.describe_criterion(name, in_full=True) for name in self.criteria]
        return [
            *regressions.describe_data(self, len(self.inclusion)),
            f"We treated the choice of a model as an election (Neath et al., n.d.). Each of {self.voters:,} draws from "
            f"{source} ranked {candidates[self.field]}.",
            f"A model's risk for a draw was its squared bias {self._bias_metric}, plus {self.penalty:g} for each "
            f"{penalty_unit}.",
            f"The rankings were counted by {elections.format_rules(self.winners)} (Brandt et al., 2016).",
            include_if(criteria, f"For comparison we found the best model by {' and by '.join(criteria)}."),
            "The coefficients are from a separate fit of the winning model. Their intervals and p-values are "
            "simultaneous over all models (Berk et al., 2013).",
        ]

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"models": self.table, "terms": self.term_table}

    def charts(self) -> dict[str, Chart]:
        def draw_inclusion(ax: Any) -> None:
            legend = {
                "noise": "pure noise, on average",
                "noise_95": "noise, 1 in 20",
                "probability": "posterior probability",
            }
            baselines = self.term_table.filter(legend).rename(columns=legend)
            kinds.draw_shares(ax, self.inclusion, "Share of first choices that contain each term", baselines)

        inclusion = Chart(draw_inclusion, len(self.inclusion) + 3)
        return {"inclusion": inclusion, **super().charts(), "confidence_set": self._confidence_chart}

    def _get_summary_fields(self) -> dict[str, Any]:
        names = "field", "prior", "penalty", "criteria", "inclusion", "term_table", "n_dropped"
        return super()._get_summary_fields() | {name: getattr(self, name) for name in names}
