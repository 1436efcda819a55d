"""The result of `vote` for a generalised linear model."""

from dataclasses import replace

import numpy as np

from jaxsel._inputs.glm_problem import GlmProblem
from jaxsel.results.document import Document
from jaxsel.results.glm_result import GlmResult
from jaxsel.results.glm_selection import GlmSelection
from jaxsel.results.phrases.common import include_if
from jaxsel.results.vote import Vote


class GlmVote(GlmResult, Vote):
    """A `Vote` among generalised linear models, whose risks are in the Fisher metric of the full fit.

    It adds the attributes `family`, `event`, `dispersion` and `separation`. The last two describe the full model.
    """

    _problem: GlmProblem
    _bias_metric = "in the Fisher metric of the full fit"
    _diagnostic_model_name = "the full model"
    _selection_class = GlmSelection

    @property
    def _diagnostic_columns(self) -> np.ndarray:
        return np.ones(self._problem.factor.columns, bool)

    def _describe_separation_handling(self) -> str:
        return "The full fit is therefore Firth's, which is finite."

    def build_document(self) -> Document:
        document = super().build_document()
        notes = [
            f"Risks are measured {self._bias_metric}.",
            include_if(not self._outcome.inputs.is_external, "The draws are from its normal approximation."),
            include_if(len(self.criteria) < 2, "The AIC or BIC model is omitted where its search would be expensive."),
        ]
        return replace(document, finding=[*document.finding, *notes])
