"""The result of `simulate`."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._analysis.studies.comparisons import find_best_settings_by_run, find_consensus_terms
from jaxsel._analysis.studies.plan import StudyRun
from jaxsel._analysis.studies.replay import Replay
from jaxsel._analysis.studies.simulation import SimulationOutcome
from jaxsel._core.errors import InputError, validate_integer
from jaxsel._runtime.devices import get_device_count
from jaxsel._runtime.precision import compute_context
from jaxsel.results.base import Result
from jaxsel.results.charts.figures import Chart
from jaxsel.results.charts.studies import build_study_charts
from jaxsel.results.document import Block, Document, Figure, Table
from jaxsel.results.phrases import studies, survey_methods
from jaxsel.results.phrases.common import format_level, format_list, include_if
from jaxsel.results.phrases.regressions import get_response_label
from jaxsel.results.render.rounding import MONTE_CARLO_ERROR_CAPTION
from jaxsel.results.simulation_tables import SimulationTables
from jaxsel.survey.designs.base import Design

_BASELINE_CAPTION = (
    "On the same samples. Horvitz-Thompson uses the design weights alone, which for a mean is Hájek's estimator. The "
    "full model has every term."
)


class Simulation(Result):
    """The bias, error and coverage of each setting over repeated samples.

    Attributes:
        table: A row for each setting and estimate. Columns ending in `_mcse` are Monte Carlo standard errors. `failed`
            counts the replicates whose calibration failed, and `undefined` those with too few rows for an estimate.
            The other statistics exclude both.
        baselines: The same statistics on the same samples for Horvitz-Thompson and, if it can be fitted, the full
            model.
        best: A row for each design and n. `contenders` lists the setting with the smallest error, then those that are
            not worse by two paired Monte Carlo errors. `setting` is missing unless that list has one entry.
        sample_sizes: With `target_cv`, the minimum n for each design and setting. It is missing if no n meets the
            target.
        allocation: Strata x designs: the number of sampling units drawn.
        replicates: A row for each setting, estimate and replicate, with its `estimate`, `se`, `df` and `size`.
        inclusion: Settings x terms: the fraction of replicates that selected the term.
        consensus: For each setting, a formula of the most frequently selected terms, as many as the mean term count
            rounded down. Pass it to `simulate` with `criterion=None` to run it as a fixed model.
        truth: The population value of each estimate.
        true_total: The first value of `truth`.
        count: The number of replicates.
        n_units: The number of population rows.
        level: The confidence level of the intervals.
        is_calibrated: False if the settings use the design weights alone, as "y ~ 1" does.
    """

    def __init__(self, outcome: SimulationOutcome) -> None:
        runs, self._target_cv, sample_sizes = outcome
        self._tables = tables = SimulationTables(runs)
        self._population = population = runs[0].plan.inputs.population
        self.level = population.level
        self.is_calibrated = population.has_margins
        self.devices = get_device_count() if self.engine == "jax" else 1
        self.dtype = runs[0].replicates["estimate"].dtype.name
        self.count = runs[0].replicates["estimate"].shape[-1]
        self.n_units = len(population.data)
        self.truth = pd.Series(population.truth.values, population.labels, name="truth")
        self.true_total = float(population.truth.values[0])
        self.table = tables.build_summary()
        self.baselines = tables.build_baselines()
        terms = pd.Index(population.formula.labels, name="term")
        self.inclusion = pd.DataFrame(np.concatenate([run.inclusion for run in runs]), tables.settings.index, terms)
        self.sample_sizes = None if sample_sizes is None else tables.build_sample_sizes(sample_sizes)

    @cached_property
    def best(self) -> pd.DataFrame:
        return self._tables.build_best(find_best_settings_by_run(self._tables.runs))

    @cached_property
    def allocation(self) -> pd.DataFrame:
        return self._tables.build_allocation()

    @cached_property
    def replicates(self) -> pd.DataFrame:
        return self._tables.build_replicates()

    @cached_property
    def consensus(self) -> pd.Series:
        formulas = [self._population.format_formula(find_consensus_terms(row)) for row in self.inclusion.to_numpy()]
        return pd.Series(formulas, self.inclusion.index, name="consensus")

    def _find_run(self, n: Any, design: str | None) -> StudyRun:
        labels = dict(zip(self._tables.runs, self._tables.designs, strict=True))
        runs = [run for run in labels if design is None or labels[run].get("design") == design]

        def has_equal_allocation(run: StudyRun) -> bool:
            is_by_stratum = all(isinstance(size, Mapping | pd.Series) for size in (n, run.plan.n))
            return is_by_stratum and {str(k): v for k, v in n.items()} == {str(k): v for k, v in run.plan.n.items()}

        matches = [run for run in runs if n is None or run.plan.n is n or has_equal_allocation(run)]
        if not matches and not isinstance(n, Mapping | pd.Series | Design):
            matches = [run for run in runs if str(n) == labels[run].get("design")]
            matches = matches or [run for run in runs if n == run.plan.count]
        if len(matches) != 1:
            choices = [", ".join(f"{name}={value!r}" for name, value in label.items()) for label in labels.values()]
            raise InputError(f"n and design must identify one sample size and design: {'; or '.join(choices)}.")
        return matches[0]

    def _replay_sample(self, run: StudyRun, replicate: int) -> Replay:
        with compute_context(self.dtype):
            return Replay(run, validate_integer("replicate", replicate, 0, self.count - 1))

    def sample(self, replicate: int, n: Any = None, design: str | None = None) -> pd.DataFrame:
        """Redraw the sample of one replicate.

        Args:
            replicate: The zero-based replicate index.
            n: If the study has several sample sizes, the value passed to `simulate`, or its total.
            design: If the study has several designs, the design's label in `table`.

        Returns:
            The population rows that were drawn and responded, with each row's `weight` and its sampling unit's
            `probability`. A second stage adds `probability2`, nonresponse within clusters adds `response_rate`, and
            strata that are not a population column add `stratum`.
        """
        return self._replay_sample(self._find_run(n, design), replicate).table

    def estimate_arguments(self, replicate: int, setting: int = 0) -> dict[str, Any]:
        """Build the arguments with which `estimate` reproduces one replicate.

        Args:
            replicate: The zero-based replicate index.
            setting: The setting's index in `table`.

        Returns:
            Keyword arguments for `jaxsel.estimate`.
        """
        runs = self._tables.runs
        settings = runs[0].plan.inputs.grid.settings
        run_index, grid_index = divmod(validate_integer("setting", setting, 0, len(self.inclusion) - 1), len(settings))
        return self._replay_sample(runs[run_index], replicate).build_arguments(settings[grid_index])

    @property
    def _displayed_setting(self) -> int:
        """The setting that is shown in detail: the one with the smallest error under the first design."""
        return self.best["contenders"].iloc[0][0] if len(self.inclusion) > 1 else 0

    def _describe_estimand(self) -> str:
        options = self._call_options
        by, where = options["by"], options["where"]
        return (
            f"{str(options['statistic']).strip('<>')} of {get_response_label(options['formula'])}"
            + include_if(by is not None, f", by {format_list(by)},")
            + include_if(where is not None, f" where {where}")
        )

    def _describe_study(self) -> list[str]:
        population = self._population
        truth = include_if(len(self.truth) == 1, f", whose true {population.statistic} is {self.true_total:,.7g}")
        weighting = (
            "The weights are calibrated to the population size."
            if self.is_calibrated
            else 'The estimates use the design weights alone. calibration="linear" would calibrate them to the '
            "population size."
        )
        return [
            f"{population.formula.text}: {self.count:,} samples from {self.n_units:,} units{truth}. Coverage is of "
            f"{format_level(self.level)} intervals; mcse is Monte Carlo error.",
            include_if(not population.formula.terms, weighting),
        ]

    def _build_inclusion_blocks(self) -> list[Block]:
        if self.inclusion.eq(1).all(axis=None):
            return []
        setting = self._displayed_setting
        return [
            f"The consensus model of setting {setting} is {self.consensus[setting]}. Each term was selected in this "
            "share of samples:",
            studies.build_inclusion_table(self.inclusion, setting, self.count),
        ]

    def _build_allocation_table(self) -> Table | None:
        caption = "The number of sampling units drawn from each stratum."
        return Table(self.allocation, caption) if len(self.allocation) > 1 else None

    def build_document(self) -> Document:
        tables, sizes, estimand = self._tables, self.sample_sizes, self._describe_estimand()
        if sizes is not None and self._target_cv is not None:
            finding = studies.describe_sample_sizes(sizes, self._target_cv, estimand)
            size_blocks: list[Block] = [
                f"The minimum n for a CV of {self._target_cv:g} or, if no n meets it, the minimum CV:",
                Table(sizes, headings=studies.HEADINGS, percent_columns=studies.PERCENT_COLUMNS),
            ]
            # With a target, the sample sizes rank the designs.
            design_comparisons = []
        else:
            finding = studies.describe_best_setting(self.table, self.baselines, self.best, estimand, self.level)
            size_blocks = []
            design_comparisons = studies.compare_designs(self.table, self.best)
        setting_comparisons = studies.compare_settings(self.best) if len(self.inclusion) > len(tables.runs) else []
        includes_cv = sizes is not None or len(self.truth) > 1
        setting_labels = [*tables.designs[0], *tables.strategy_columns, *tables.estimates]
        baseline_labels = [*tables.designs[0], *tables.estimates]
        caption = (
            f"Bias is the mean error. {studies.RMSE_DEFINITION} An accurate standard error is close to it. Coverage is "
            f"the share of intervals that contain the true value. {MONTE_CARLO_ERROR_CAPTION}"
        )
        return Document(
            title=f"A simulated survey of {get_response_label(self._population.formula.text)}",
            finding=finding,
            warnings=studies.list_warnings(self.table, self.count, self.level),
            figures=[studies.build_main_figure(self.table, self.baselines, sizes)],
            sections={
                "Sample sizes": size_blocks,
                "Error and coverage": [
                    *self._describe_study(),
                    studies.build_statistics_table(self.table, setting_labels, includes_cv, caption),
                    *setting_comparisons,
                    *design_comparisons,
                    Figure("distribution", "The first estimate in each sample. The dashed line is the true value."),
                ],
                "Baselines": [
                    studies.build_statistics_table(self.baselines, baseline_labels, includes_cv, _BASELINE_CAPTION)
                ],
                "Allocation": [self._build_allocation_table],
                "Selected terms": self._build_inclusion_blocks(),
            },
            methods=self._describe_methods,
        )

    def _describe_methods(self) -> list[str]:
        options = self._call_options
        criteria = list(self.table["criterion"].dropna().unique())
        weighting = survey_methods.describe_weighting(options | {"criterion": criteria}, "the model's terms")
        return [
            f"We drew {self.count:,} samples from a population of {self.n_units:,} units, and estimated the "
            f"{self._describe_estimand()} from each.",
            *survey_methods.describe_study_design(options),
            *(weighting if self.is_calibrated else ["The design weights were not calibrated."]),
            survey_methods.describe_variance_method(self.table["variance"].iloc[0]),
            "Settings with the same design and sample size shared their samples.",
            "We report each measure of performance with its Monte Carlo error (Morris et al., 2019).",
        ]

    def tables(self) -> dict[str, pd.DataFrame]:
        tables = {"table": self.table, "baselines": self.baselines, "inclusion": self.inclusion}
        tables |= {} if self.sample_sizes is None else {"sample sizes": self.sample_sizes}
        return tables | ({"allocation": self.allocation} if len(self.allocation) > 1 else {})

    def charts(self) -> dict[str, Chart]:
        tables = self._tables
        setting = self._displayed_setting
        labels = [*tables.strategy_columns, *tables.distinct_design_columns, *tables.estimates]
        estimates = tables.runs[0].replicates["estimate"][setting, 0]
        inclusion = self.inclusion.loc[setting]
        return build_study_charts(self.table, labels, setting, estimates, self.true_total, inclusion, self.level)

    def _get_summary_fields(self) -> dict[str, Any]:
        return {
            "true_total": self.true_total,
            "replicates": self.count,
            "baselines": self.baselines,
            "best": self.best,
            "sample_sizes": self.sample_sizes,
            "inclusion": [shares for _, shares in self.inclusion.iterrows()],
            "consensus": self.consensus.tolist(),
        }
