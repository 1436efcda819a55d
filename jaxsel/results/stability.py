"""The result of `Selection.stability`: how often each term and model is selected on resampled rows."""

from typing import Any

import numpy as np
import pandas as pd

from jaxsel._inputs.problem import Problem
from jaxsel.results.base import Result
from jaxsel.results.charts import kinds, model_grid
from jaxsel.results.charts.figures import Chart
from jaxsel.results.document import Document, Figure, Table
from jaxsel.results.phrases.common import format_count, format_list
from jaxsel.results.phrases.problems import describe_problem
from jaxsel.results.phrases.regressions import build_model_names, get_response_label
from jaxsel.results.render.rounding import MONTE_CARLO_ERROR_CAPTION, format_percent

_MAX_DISPLAYED_MODEL_COUNT = 20
_MAX_FULL_TABLE_TERM_COUNT = 100
_MAX_DISPLAYED_TERM_COUNT = 50
_STABLE_INCLUSION_THRESHOLD = 0.9
_HEADINGS = {"model": "Model", "term": "Term", "share": "Chosen in", "chosen": "Chosen on all rows"}


def _build_share_table(shares: np.ndarray, sample_count: int, is_chosen: np.ndarray, index: pd.Index) -> pd.DataFrame:
    errors = np.sqrt(shares * (1 - shares) / sample_count)
    return pd.DataFrame({"share": shares, "share_mcse": errors, "chosen": is_chosen}, index)


class Stability(Result):
    """The frequency with which a search selects each term and each model on resampled rows.

    Attributes:
        inclusion: For each term, the proportion of samples whose selected model contains it.
        table: Those proportions with their Monte Carlo errors. `chosen` marks the terms selected on the full data.
        models: The same columns for each model that any sample selected, most frequent first.
        samples: The number of samples on which the search succeeded.
        formula: The formula passed to `select`.
        n_rows: The number of rows that were resampled.
    """

    def __init__(
        self, problem: Problem, selected_model: np.ndarray, sample_models: np.ndarray, drawn_count: int, replace: bool
    ) -> None:
        formula = problem.formula
        self.formula = formula.text
        self.n_rows = problem.rows
        self.samples = len(sample_models)
        self.table = _build_share_table(
            sample_models.mean(0), self.samples, selected_model, pd.Index(formula.labels, name="term")
        )
        self.inclusion = self.table["share"].rename("inclusion")
        _, first_indices, counts = np.unique(
            np.packbits(sample_models, axis=1), return_index=True, return_counts=True, axis=0
        )
        order = np.argsort(-counts, kind="stable")
        self._masks = sample_models[first_indices[order]]
        labels = pd.Index([formula.format_model(model) for model in self._masks], name="model")
        self.models = _build_share_table(
            counts[order] / self.samples, self.samples, (self._masks == selected_model).all(1), labels
        )
        self._data_description = describe_problem(problem)
        self._resampling = "bootstrap samples" if replace else "random halves of the rows"
        if problem.weight_type == "sampling":
            self._resampling = f"{'bootstrap samples' if replace else 'random halves'} of the sampling units"
        self._failure_count = drawn_count - self.samples

    def build_document(self) -> Document:
        chosen_share = self.models["share"][self.models["chosen"]].sum()
        stable_terms = self.inclusion.index[self.inclusion >= _STABLE_INCLUSION_THRESHOLD]
        models = self.models.head(_MAX_DISPLAYED_MODEL_COUNT)
        short_names, name_legend = build_model_names(list(models.index), list(self.inclusion.index))
        caption = f"The share of samples in which the search selected each. {MONTE_CARLO_ERROR_CAPTION}"
        terms, terms_caption = self.table, caption
        if len(terms) > _MAX_FULL_TABLE_TERM_COUNT:
            terms = terms[terms["share"] > 0].nlargest(_MAX_DISPLAYED_TERM_COUNT, "share")
            terms_caption = f"The {len(terms)} most frequently selected of {len(self.table):,} terms. {caption}"
        failure_warning = (
            f"In {self._failure_count:,} other samples there were too few distinct rows. They are excluded."
        )
        return Document(
            title=f"How stable is the model for {get_response_label(self.formula)}?",
            finding=[
                self._data_description,
                f"On {self.samples:,} {self._resampling}, the search selected the same model "
                f"{format_percent(chosen_share)} of the time, and {format_count(len(self.models), 'different model')} "
                "in total.",
                f"Chosen in at least {format_percent(_STABLE_INCLUSION_THRESHOLD)} of the samples: "
                f"{format_list(stable_terms) or 'no term'}.",
            ],
            warnings=[failure_warning] if self._failure_count else [],
            figures=[Figure("inclusion", "The longer a bar, the less that term's selection depends on the sample.")],
            sections={
                "Terms": [Table(terms, terms_caption, _HEADINGS, percent_columns=["share"])],
                "Models": [
                    Table(
                        models,
                        caption,
                        _HEADINGS,
                        percent_columns=["share"],
                        transform=lambda table: table.rename(index=short_names),
                    ),
                    lambda: name_legend,
                ],
            },
            methods=self._describe_methods,
        )

    def _describe_methods(self) -> list[str]:
        return [
            f"We repeated the whole model search on {self.samples:,} resamples of the {self.n_rows:,} observations, "
            "and counted how often each term and each model was selected (Hastie et al., 2009)."
        ]

    def tables(self) -> dict[str, pd.DataFrame]:
        return {"terms": self.table, "models": self.models}

    def charts(self) -> dict[str, Chart]:
        grid = pd.DataFrame(self._masks, [f"{share:.1%}" for share in self.models["share"]], self.table.index)
        return {
            "inclusion": Chart(
                lambda ax: kinds.draw_shares(ax, self.inclusion, "Samples that choose each term"), len(self.table)
            ),
            "models": Chart(
                lambda ax: model_grid.draw_term_grid(ax, grid, "The models chosen most often", "share of samples"),
                min(len(grid), kinds.MAX_ROW_COUNT) + 5,
            ),
        }

    def _get_summary_fields(self) -> dict[str, Any]:
        return {"inclusion": self.inclusion, "models": self.models, "samples": self.samples}
