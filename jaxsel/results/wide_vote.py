"""The result of `vote` on a table that has no full model."""

from dataclasses import replace
from functools import cached_property
from typing import Any

import pandas as pd

from jaxsel._analysis.vote import VoteOutcome
from jaxsel._analysis.vote_baselines import compute_inclusion_errors
from jaxsel._analysis.wide_vote import Screening
from jaxsel.results.document import Document
from jaxsel.results.phrases import regressions
from jaxsel.results.phrases.common import format_count, include_if
from jaxsel.results.render.rounding import format_small_percent
from jaxsel.results.vote import Vote


class WideVote(Vote):
    """A `Vote` of draws from an average, among the subsets of the terms that those draws hold most often.

    `inclusion`, `term_table` and `posterior` cover only those terms: each draw is projected on them, which leaves its
    ballot unchanged. Its risks omit the bias that all candidates share.

    Attributes:
        candidate_terms: The terms of which every candidate model is a subset.
    """

    def __init__(self, outcome: VoteOutcome, prior: str, screening: Screening) -> None:
        super().__init__(outcome, prior)
        self._screening = screening
        self.candidate_terms = list(self._problem.formula.labels)

    @cached_property
    def term_table(self) -> pd.DataFrame:
        """By candidate term: `inclusion`, its Monte Carlo error `se`, and its `probability` in the average."""
        errors = compute_inclusion_errors(self._outcome)
        return self.inclusion.to_frame().assign(se=errors, probability=self._screening.inclusion)

    @cached_property
    def criteria(self) -> dict[str, str]:
        """Empty, because AIC and BIC do not allow for the choice of the candidate terms."""
        return {}

    def _describe_candidate_terms(self) -> str:
        term_count, drawn_term_count, max_omitted_share = self._screening[:3]
        if self.field == "listed":
            return ""
        return (
            f"The candidates are the subsets of {len(self.candidate_terms):,} of the {format_count(term_count, 'term')}"
            f"{include_if(self.candidate_terms, f': {", ".join(self.candidate_terms)}')}. "
        ) + (
            f"The draws hold {format_count(drawn_term_count, 'term')}, and at most "
            f"{format_small_percent(max_omitted_share)} of them hold any one that is not a candidate."
            if max_omitted_share
            else "No draw holds another term."
        )

    def _describe_candidates(self) -> str:
        return f"{self._describe_candidate_terms()} {super()._describe_candidates()}".strip()

    def build_document(self) -> Document:
        document = super().build_document()
        if self._screening.has_converged:
            return document
        warning = (
            "The chains of the average DO NOT AGREE, so its draws are not reliable. As posterior, pass an average with "
            'method="sample" and more steps, or with a model_prior that expects fewer terms.'
        )
        return replace(document, warnings=[warning, *document.warnings])

    def _describe_methods(self) -> list[str]:
        sentences = super()._describe_methods()
        return [
            *regressions.describe_data(self, self._screening.term_count),
            f"We treated the choice of a model as an election (Neath et al., n.d.). Each of {self.voters:,} draws from "
            f"a model-averaged posterior ranked {format_count(self.field_size, 'model')}.",
            self._describe_candidate_terms(),
            *sentences[len(regressions.describe_data(self, 0)) + 1 :],
        ]

    def _get_summary_fields(self) -> dict[str, Any]:
        return super()._get_summary_fields() | {"candidate_terms": self.candidate_terms}
