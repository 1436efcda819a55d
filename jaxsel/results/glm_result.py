"""The attributes and diagnostics that `GlmSelection`, `GlmAverage` and `GlmVote` share."""

from abc import abstractmethod
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import pandas as pd

from jaxsel._analysis.glm_diagnostics import compute_dispersion, describe_separation, is_overdispersed
from jaxsel._inputs.glm_problem import GlmProblem
from jaxsel.regression.glm.family import Family
from jaxsel.results.base import Result
from jaxsel.results.document import Document


class GlmResult(Result):
    """A mixin that adds the family and the diagnostics of one model to a result, its document and its `to_dict`.

    List it before the least-squares class, as in `class GlmVote(GlmResult, Vote)`.
    """

    _problem: GlmProblem
    _diagnostic_model_name: ClassVar[str]
    """The name of the model in `_diagnostic_columns`, such as "the full model"."""

    @property
    @abstractmethod
    def _diagnostic_columns(self) -> np.ndarray:
        """The column mask of the model that `dispersion` and `separation` describe."""

    @abstractmethod
    def _describe_separation_handling(self) -> str:
        """Describe how separation affects this result. The text follows `separation` in the warning."""

    @property
    def family(self) -> str:
        """The name of the family."""
        return self._problem.family_name

    @property
    def event(self) -> Any:
        """The value of a binary response whose probability is modelled. None for any other response."""
        return self._problem.event

    @cached_property
    def dispersion(self) -> float | None:
        """The Pearson statistic divided by its degrees of freedom. None for a binary response or sampling weights."""
        return compute_dispersion(self._problem, self._diagnostic_columns)

    @cached_property
    def separation(self) -> str | None:
        """A sentence that names the separating columns. None if there is no separation."""
        return describe_separation(self._problem, self._diagnostic_columns)

    def build_document(self) -> Document:
        document = super().build_document()  # type: ignore[safe-super]
        finding = list(document.finding)
        warnings = [f"{self.separation} {self._describe_separation_handling()}"] if self.separation else []
        if (dispersion := self.dispersion) is not None:
            statistic = (
                f"Pearson statistic of {self._diagnostic_model_name} is {dispersion:.3g} times its degrees of freedom"
            )
            if is_overdispersed(self._problem, self._diagnostic_columns, dispersion):
                quasi_bic_penalty = dispersion * np.log(self._problem.observation_count)
                warnings.append(
                    f"Overdispersion: the {statistic}, where the family expects 1. Standard errors are then too small "
                    f"by a factor of about {np.sqrt(dispersion):.2g}, and too many terms are selected. In select, "
                    f"criterion={quasi_bic_penalty:.3g} is the BIC penalty corrected for this dispersion."
                )
            else:
                finding.append(f"The {statistic}.")
        return replace(document, finding=finding, warnings=[*warnings, *document.warnings])

    def _get_summary_fields(self) -> dict[str, Any]:
        names = "family", "event", "dispersion", "separation"
        fields = super()._get_summary_fields()  # type: ignore[safe-super]
        return fields | {name: getattr(self, name) for name in names}


def add_ratio_columns(family: Family, table: pd.DataFrame) -> pd.DataFrame:
    """Add the exponentials of the columns `coef`, `lower` and `upper`, unless `family.ratio_name` is None."""
    if family.ratio_name is None:
        return table
    names = {family.ratio_name: "coef", "ratio_lower": "lower", "ratio_upper": "upper"}
    with np.errstate(over="ignore"):
        return table.assign(**{name: np.exp(table[column]) for name, column in names.items()})
