"""A regression on a survey sample, whose criteria and standard errors follow from the sampling design."""

from functools import cached_property
from typing import Any

from jaxsel._core.errors import InputError
from jaxsel._inputs.glm_problem import GlmProblem
from jaxsel._inputs.samples.expressions import read_subpopulation
from jaxsel._inputs.samples.groups import list_column_names
from jaxsel._inputs.survey_sample import SurveySample
from jaxsel.regression.glm.family import Family
from jaxsel.regression.glm.sampling import SamplingDesign


class SurveyProblem(GlmProblem):
    """A `GlmProblem` with sampling weights. Rows that are not in use remain part of the design.

    Args:
        family: The family.
        formula: A formula with one response, and optionally offsets.
        sample: The data and the design.
        where: The subpopulation, or None. A row for which it is missing is dropped.
        **options: The keyword arguments of `Problem` that constrain the models.
    """

    def __init__(self, family: Family, formula: str, sample: SurveySample, where: Any, **options: Any) -> None:
        self._sample, self._notes = sample, sample.notes
        self._where, membership = read_subpopulation(sample.table, where, sample.weights > 0)
        super().__init__(
            family,
            formula,
            sample.table,
            sample.weights * (membership == 1),
            weight_type="sampling",
            reserved_columns=sample.design_columns + list_column_names(where),
            **options,
        )
        self.n_dropped -= int(((membership == 0) & (sample.weights > 0)).sum())
        # The fitter now has the design, so a result need not keep the table.
        del self._sample

    @cached_property
    def design(self) -> SamplingDesign:  # type: ignore[override]
        """The design of the rows in use."""
        design = self._sample.build_design(self.matrix.is_used)
        if design.df < 1:
            raise InputError(
                f"The design has no degrees of freedom in the {self.rows:,} rows in use: no stratum has them in two "
                "randomly sampled units. Use a larger subpopulation, or merge strata."
            )
        return design

    @property
    def design_description(self) -> str:
        """The subpopulation, the design and the variance method, as sentences."""
        subpopulation = [] if self._where is None else [f"The subpopulation is {self._where}."]
        return " ".join([*subpopulation, self.design.describe(), *self._notes])
