"""Checkpoint format versions, and the migration of earlier formats. docs/studies.md documents them.

| Format | Changes from the preceding format |
|---|---|
| 2 | None that affects reading |
| 3 | The default standard error, `df` and `is_calibrated`, the order of PPS samples, and the hierarchy of terms |
| 4 | The standard errors under nonresponse within clusters |
| 5 | `skewness` and `design_df`, uncalibrated errors under nonresponse, "y ~ 1", and the identity of user code |
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from jaxsel._core.errors import InputError
from jaxsel._runtime.trees import tree_take
from jaxsel.regression.space import ModelSpace
from jaxsel.survey.designs.nonresponse import Nonresponse
from jaxsel.survey.designs.pps import PpsClass, ProportionalToSize, RandomisedSystematic
from jaxsel.survey.study.outcomes import Outcome, Replicate, count_replicates
from jaxsel.survey.study.study import Study
from jaxsel.survey.variance.linearized import Linearized
from jaxsel.survey.variance.naive import Naive

FORMAT = 5

type ReplicateFunction = Callable[[range], Replicate]
"""Computes the replicates with these indices."""

_VERIFIED_REPLICATE_COUNT = 4


class Conventions(NamedTuple):
    """The conventions under which a study was started. They also apply when it is extended.

    Attributes:
        precedes_format_3: PPS samples come from one order of the units, a term requires only the terms whose
            expressions it contains, and an option that affects no setting is accepted.
        precedes_format_5: A formula without terms is calibrated to the population size. The settings omit user code,
            and leave JAX's random stream unspecified.
    """

    precedes_format_3: bool = False
    precedes_format_5: bool = False

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "Conventions":
        """Infer them from stored settings, which no migration changes. Format 3 added "needs", and 5 added "code"."""
        return cls("needs" not in settings, "code" not in settings)

    @property
    def pps_class(self) -> PpsClass:
        """The design class that `size=` selects."""
        return ProportionalToSize if self.precedes_format_3 else RandomisedSystematic

    def filter_settings(self, settings: Mapping[str, Any]) -> dict[str, Any]:
        """Remove the settings that a study with these conventions did not store."""
        omitted = ["needs"] * self.precedes_format_3 + ["code"] * self.precedes_format_5
        return {name: value for name, value in settings.items() if name not in omitted}


def build_margin_space(
    widths: np.ndarray, expressions: Sequence[Iterable[str]], has_hierarchy: bool, **constraints: Any
) -> ModelSpace:
    """The models of a study with `precedes_format_3`. `constraints` are keywords of `ModelSpace.of`."""
    parts = [set(term) for term in expressions]
    needs = np.array([[part < term for part in parts] for term in parts], bool).reshape(len(parts), len(parts))
    return ModelSpace.of(widths, needs=needs if has_hierarchy else None, **constraints)


def infer_file_format(arrays: Mapping[str, Any]) -> int:
    """Return the format of a replicate file. Formats 1 and 2 are indistinguishable, and both return 2."""
    return int(arrays.get("format", 3 if "strategies_is_calibrated" in arrays else 2))


def get_min_current_format(study: Study) -> int:
    """Return the earliest format whose replicates of `study` equal those of the current version."""
    return 5 if study.adjusts_for_skewness or isinstance(study.design, Nonresponse) else 3


def migrate_replicates(
    study: Study, stored: Replicate, file_format: int, start: int, compute: ReplicateFunction
) -> Replicate:
    """Update replicates, starting at index `start`, whose `file_format` precedes `get_min_current_format(study)`.

    Estimates and models are unchanged. In formats 1 and 2 the linearized and naive standard errors are current, and
    their degrees of freedom are the design's. All other standard errors are recomputed on the same samples.
    """
    is_plain_method = not study.adjusts_for_skewness and type(study.method) in (Linearized, Naive)
    are_errors_current = file_format < 3 and is_plain_method
    current = compute(range(start, start + (1 if are_errors_current else count_replicates(stored))))

    def merge_outcomes(stored_outcome: Outcome, current_outcome: Outcome) -> Outcome:
        if are_errors_current:
            return stored_outcome._replace(
                df=np.broadcast_to(np.asarray(current_outcome.df), stored_outcome.se.shape),
                is_calibrated=np.ones(stored_outcome.se.shape, bool),
            )
        estimate, _, size, terms, slope_error, *_ = stored_outcome
        return current_outcome._replace(estimate=estimate, size=size, terms=terms, slope_error=slope_error)

    return Replicate(*map(merge_outcomes, stored, current))


def verify_replicates(stored: Replicate, compute: ReplicateFunction, has_user_code: bool) -> None:
    """Validate a checkpoint with `precedes_format_5` by recomputing its first replicates.

    The Horvitz-Thompson estimates depend only on the samples and the statistic. Other user code affects the estimates
    of the strategies, so those are compared too if `has_user_code`.
    """
    count = min(count_replicates(stored), _VERIFIED_REPLICATE_COUNT)

    def select_estimates(replicates: Replicate) -> np.ndarray:
        strategies, baselines = tree_take(replicates, slice(count))
        return np.append(baselines.estimate[:, 0], strategies.estimate if has_user_code else [])

    expected, actual = select_estimates(stored), select_estimates(compute(range(count)))
    tolerance = np.finfo(stored.baselines.estimate.dtype).eps ** (1 / 3)
    scale = np.nanmax(np.abs(expected), initial=0)
    if not np.allclose(actual, expected, tolerance, tolerance**2 * scale, equal_nan=True):
        raise InputError(
            "This call does not reproduce the first replicates in the checkpoint. They were computed with another "
            "function or module of the same name, or with JAX_THREEFRY_PARTITIONABLE=0. Restore that code, or use "
            "another directory."
        )
