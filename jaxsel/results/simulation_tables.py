"""The labelled tables of a `Simulation`."""

import math
from typing import Any

import numpy as np
import pandas as pd

from jaxsel._analysis.studies.plan import StudyRun
from jaxsel._analysis.studies.target_cv import SampleSize
from jaxsel.survey.designs.base import Design
from jaxsel.survey.estimator import get_variance_name

_BASELINES = ("Horvitz-Thompson", "full model")
_RESERVED_COLUMNS = (
    *("n", "design", "setting", "baseline", "replicate", "variance"),
    *("truth", "estimate", "se", "size", "df"),
)
_MIN_BROADCAST_ROW_COUNT = 10**7
"""Above this row count, a constant column of the replicate table is a read-only broadcast of one value."""


def _build_design_labels(runs: list[StudyRun]) -> list[dict[str, Any]]:
    """Return each run's `n`, and a `design` label if it has one or if `n` does not identify the run."""
    plans = [run.plan for run in runs]
    keys = [(plan.name, plan.count) for plan in plans]
    if len(set(keys)) == len(keys):
        return [({} if name is None else {"design": name}) | {"n": n} for name, n in keys]
    labels = [": ".join(filter(None, [plan.name, plan.sampler.format_size(plan.n)])) for plan in plans]
    labels = [label if labels.count(label) == 1 else f"{label} ({index + 1})" for index, label in enumerate(labels)]
    return [{"design": label, "n": plan.count} for label, plan in zip(labels, plans, strict=True)]


class SimulationTables:
    """Converts the arrays of a study's runs to labelled tables.

    Attributes:
        runs: One run for each design and sample size.
        designs: The label columns of each run.
        settings: A row for each run and grid entry.
        estimates: The labels of the estimates. It has no columns if there is only one estimate.
        strategy_columns: The grid's columns of `settings` that are not all zero.
    """

    def __init__(self, runs: list[StudyRun]) -> None:
        self.runs = runs
        self.designs = _build_design_labels(runs)
        self._population = runs[0].plan.inputs.population
        strategies = runs[0].plan.inputs.grid.to_table()
        self.strategy_columns = [name for name, values in strategies.items() if values.astype(bool).any()]
        columns = {name: values.to_numpy() for name, values in strategies.items()}
        columns["variance"] = get_variance_name(runs[0].plan.study.method)
        settings = [pd.DataFrame(design | columns) for design in self.designs]
        self.settings = pd.concat(settings, ignore_index=True).rename_axis("setting")
        self.estimates = pd.DataFrame(index=range(1))
        if len(labels := self._population.labels) > 1:
            reserved = {*_RESERVED_COLUMNS, *strategies, *runs[0].statistics}
            names = [f"{name}_" if name in reserved else name for name in labels.names]
            self.estimates = labels.set_names(names).to_frame(index=False)

    @property
    def distinct_design_columns(self) -> list[str]:
        """The minimal label columns that identify each run."""
        labels = [design.get("design") for design in self.designs]
        return ["design"] if None not in labels and len(set(labels)) == len(labels) else list(self.designs[0])

    def _expand_by_estimate(self, rows: pd.DataFrame, statistics: list[dict[str, np.ndarray]]) -> pd.DataFrame:
        """Repeat each of `rows` for every estimate, and append the estimate labels and each run's `statistics`."""
        table = rows.iloc[np.repeat(np.arange(len(rows)), len(self.estimates))]
        truth = {"truth": self._population.truth.values} if self.estimates.size else {}
        columns = {name: np.tile(values, len(rows)) for name, values in (dict(self.estimates.items()) | truth).items()}
        columns |= {name: np.concatenate([part[name].ravel() for part in statistics]) for name in statistics[0]}
        return pd.DataFrame({name: values.to_numpy() for name, values in table.items()} | columns, table.index)

    def build_summary(self) -> pd.DataFrame:
        """Tabulate the statistics of each setting and estimate."""
        return self._expand_by_estimate(self.settings, [run.statistics for run in self.runs])

    def build_baselines(self) -> pd.DataFrame:
        """Tabulate the statistics of Horvitz-Thompson and the full model."""
        indexes = [pd.Index(_BASELINES[: 1 + run.plan.has_full_model], name="baseline") for run in self.runs]
        rows = pd.concat(map(pd.DataFrame, self.designs, indexes))
        return self._expand_by_estimate(rows, [run.baseline_statistics for run in self.runs])

    def build_best(self, settings_by_run: list[list[int]]) -> pd.DataFrame:
        """Tabulate each run's best settings. `setting` is missing unless there is exactly one."""
        unique_best = pd.array([settings[0] if len(settings) == 1 else None for settings in settings_by_run], "Int64")
        return pd.DataFrame(self.designs).assign(setting=unique_best, contenders=settings_by_run)

    def build_sample_sizes(self, sample_sizes: dict[int, SampleSize]) -> pd.DataFrame:
        """Tabulate `sample_sizes`, which is keyed by setting index, with the labels of those settings."""
        table = pd.DataFrame(list(sample_sizes.values()), list(sample_sizes)).astype({"n": "Int64"})
        labels = [name for name in self.designs[0] if name != "n"] + self.strategy_columns
        return self.settings.loc[table.index, labels].join(table).rename_axis("setting")

    def build_allocation(self) -> pd.DataFrame:
        """Tabulate the number of sampling units that each run draws from each stratum."""
        columns = {}
        for run, design in zip(self.runs, self.designs, strict=True):
            if not isinstance(run.plan.n, Design):
                label = ", ".join(str(design[name]) for name in self.distinct_design_columns)
                columns[label] = run.plan.sampler.allocate(run.plan.n)
        return pd.concat(columns, axis=1).astype("Int64") if columns else pd.DataFrame()

    def build_replicates(self) -> pd.DataFrame:
        """Tabulate every replicate. There may be millions, so labels are categorical and values are not copied."""
        shape = len(self.settings), *self.runs[0].replicates["estimate"].shape[1:]

        def broadcast_column(values: Any, axis: int) -> Any:
            is_label = values.dtype.kind not in "if"
            codes, labels = pd.factorize(values) if is_label else (np.asarray(values), None)
            codes = pd.to_numeric(codes, downcast="integer") if is_label else codes
            codes = codes.astype(np.int32) if codes.dtype == np.int64 and np.abs(codes).max() < 2**31 else codes
            if math.prod(shape) > _MIN_BROADCAST_ROW_COUNT and (codes == codes[0]).all():
                repeated = np.broadcast_to(codes[0], math.prod(shape))
            else:
                repeated = np.broadcast_to(np.expand_dims(codes, [i for i in range(3) if i != axis]), shape).flatten()
            return pd.Categorical.from_codes(repeated, labels) if is_label else repeated

        def flatten_field(name: str) -> np.ndarray:
            parts = [run.replicates[name] for run in self.runs]
            values = np.concatenate(parts) if len(parts) > 1 else parts[0]
            return (values if values.shape == shape else np.broadcast_to(values, shape)).ravel()

        columns = {name: broadcast_column(values, 0) for name, values in self.settings.reset_index().items()}
        columns |= {name: broadcast_column(values, 1) for name, values in self.estimates.items()}
        columns["replicate"] = broadcast_column(np.arange(shape[2]), 2)
        columns |= {name: flatten_field(name) for name in ("estimate", "se", "size", "df")}
        return pd.DataFrame(columns | {"failed": ~flatten_field("is_calibrated")}, copy=False)
