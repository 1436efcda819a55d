"""The result of `tune`."""

from functools import cached_property, partial
from typing import Any

import pandas as pd

from jaxsel._analysis.studies.comparisons import Z_THRESHOLD
from jaxsel._analysis.studies.trials import TrialRunner
from jaxsel._analysis.studies.tuning import TuningOutcome, compute_profiles
from jaxsel._runtime.devices import get_device_count
from jaxsel._runtime.entry_points import runtime_context
from jaxsel._runtime.precision import compute_context
from jaxsel.results.base import Result
from jaxsel.results.charts.figures import Chart
from jaxsel.results.charts.kinds import draw_lines
from jaxsel.results.document import Document, Figure, Table
from jaxsel.results.phrases.common import format_list
from jaxsel.results.phrases.regressions import describe_criterion, get_response_label
from jaxsel.results.phrases.studies import HEADINGS, RMSE_DEFINITION, build_error_figure
from jaxsel.results.phrases.survey_methods import describe_study_design
from jaxsel.results.render.rounding import MONTE_CARLO_ERROR_CAPTION, format_percent

_STRATEGY_LABELS = {"tuned": "Tuned", "aic": "AIC", "bic": "BIC", "full model": "Full model"}


def _describe_strategy(name: str) -> str:
    return "the full model" if name == "full model" else describe_criterion(name)


def _describe_comparison(table: pd.DataFrame) -> str:
    """Compare the tuned RMSE with that of each other strategy in `table`."""
    alternatives = table.drop("tuned").dropna(subset="ratio")
    is_significant = (alternatives["ratio"] - 1).abs() > Z_THRESHOLD * alternatives["ratio_mcse"]
    clauses = [
        f"{format_percent(abs(1 / ratio - 1), 1)} {'lower' if ratio > 1 else 'higher'} than with "
        f"{_describe_strategy(name)}"
        for name, ratio in alternatives["ratio"][is_significant & (alternatives["ratio"] > 0)].items()
    ]
    if ties := list(map(_describe_strategy, alternatives.index[~is_significant])):
        clauses.append(f"within Monte Carlo error of that with {format_list(ties)}")
    return f"On new samples the RMSE is {format_list(clauses)}." if clauses else ""


class TunedPenalties(Result):
    """The penalties that `tune` found.

    Attributes:
        parameters: Keyword arguments for `simulate` and `estimate`: `criterion` (k), `ridge` and `coef_penalty`; or
            `lasso` and, for the elastic net, `ridge`. A logistic model adds `family`.
        table: The RMSE and bias on new samples of the tuned penalties, AIC, BIC and the full model.
        kept_start: Whether `parameters` is the best point of the initial grid, because the descent did not improve it.
        path: The penalties and the smooth RMSE at each optimiser step. None for a logistic model.
        profiles: The hard RMSE against each penalty, with the others at their tuned values, on the tuning samples.
    """

    def __init__(self, outcome: TuningOutcome, trials: TrialRunner) -> None:
        self._penalties = outcome.penalties
        self._replicate_count = outcome.replicate_count
        self._trials = trials
        self.parameters: dict[str, Any] = dict(outcome.penalties)
        if trials.family != "gaussian":
            self.parameters["family"] = trials.family
        self.devices = get_device_count() if self.engine == "jax" else 1
        self.dtype = outcome.dtype
        self.kept_start = outcome.kept_start
        self.path = outcome.path
        self.table = outcome.comparison

    @cached_property
    def profiles(self) -> pd.DataFrame:
        with runtime_context("Tuning", self._execution.requested_engine), compute_context(self.dtype):
            return compute_profiles(self._trials, self._penalties)

    def build_document(self) -> Document:
        assignments = ", ".join(f"{name}={value:.3g}" for name, value in self._penalties.items())
        start_warning = (
            "These penalties are the starting point, the best of a coarse grid: gradient descent did not improve on it."
        )
        caption = (
            f"{RMSE_DEFINITION} All strategies use the same samples, so the ratio is more precise than either RMSE. "
            f"{MONTE_CARLO_ERROR_CAPTION}"
        )
        profile_caption = "The other penalties are fixed at their tuned values. A flat curve means no effect."
        labelled_table = self.table.rename(index=_STRATEGY_LABELS)
        title = "RMSE relative to the tuned penalties"
        return Document(
            title=f"Tuned penalties for the total of {self._response_label}",
            finding=[f"Tuned penalties: {assignments}.", _describe_comparison(self.table)],
            warnings=[start_warning] if self.kept_start else [],
            figures=[build_error_figure(labelled_table, "ratio", title, lambda: list(labelled_table.index), 1.0)],
            sections={
                "Evaluation": [
                    f"By hard selection on {self._replicate_count:,} new samples. The ratio is each RMSE divided by "
                    "the tuned RMSE; mcse is Monte Carlo error.",
                    Table(self.table, caption, HEADINGS, transform=lambda _: labelled_table),
                ],
                "Sensitivity to each penalty": [Figure(name, profile_caption) for name in self._penalties],
            },
            methods=self._describe_methods,
        )

    @property
    def _response_label(self) -> str:
        return get_response_label(self._call_options["formula"])

    def _describe_methods(self) -> list[str]:
        options = self._call_options
        selection = "forward selection" if options["method"] == "forward" else "the lasso (McConville et al., 2017)"
        return [
            f"We tuned a regression estimator (Särndal et al., 1992) of the total of {self._response_label}, with "
            f"terms selected by {selection}, on simulated samples of size {format_list(options['n'])}.",
            *describe_study_design(options),
            "The penalties of a logistic working model were chosen from grids, one at a time, to minimise the RMSE."
            if self.path is None
            else "The penalties started from the best point of a coarse grid, and were refined by stochastic gradient "
            "descent on a smooth relaxation of the mean squared error.",
            "The result was compared with AIC (Akaike, 1974), BIC (Schwarz, 1978) and the full model on "
            f"{self._replicate_count:,} samples that were not used in the tuning (Morris et al., 2019).",
        ]

    def _draw_profile(self, penalty: str, ax: Any) -> None:
        curve = self.profiles.query("penalty == @penalty").set_index("value")[["rmse"]].rename_axis(penalty)
        draw_lines(ax, curve, f"RMSE against {penalty}, whose tuned value is {self.parameters[penalty]:g}", "RMSE")

    def _draw_path(self, path: pd.DataFrame, ax: Any) -> None:
        draw_lines(ax, path[list(self._penalties)], "The optimiser's path", "penalty")
        ax.set_yscale("symlog", linthresh=1e-3)
        ax.set_ylim(bottom=-2e-4)

    def charts(self) -> dict[str, Chart]:
        profiles = {penalty: Chart(partial(self._draw_profile, penalty)) for penalty in self._penalties}
        return profiles if self.path is None else profiles | {"path": Chart(partial(self._draw_path, self.path))}

    def _get_summary_fields(self) -> dict[str, Any]:
        return {"parameters": self.parameters, "kept_start": self.kept_start, "replicates": self._replicate_count}
