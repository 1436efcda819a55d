"""The interface of a variance method."""

from abc import abstractmethod
from collections.abc import Sequence
from typing import ClassVar, NamedTuple

from jaxsel._runtime.modules import Module
from jaxsel.survey.statistics import DomainVector, Estimand
from jaxsel.survey.weighting import Weighting


class Precision(NamedTuple):
    """The sampling variability of an estimand's estimates.

    Attributes:
        variance: The variance in each domain.
        df: Its degrees of freedom. None selects those of the design.
        skewness: `sum u^3 / (sum u^2)^1.5` over the sampling units' terms u in the variance, if the method has them.
    """

    variance: DomainVector
    df: DomainVector | None = None
    skewness: DomainVector | None = None


class VarianceMethod(Module):
    """The base class of variance methods. A subclass implements `__call__`."""

    uses_folds: ClassVar[bool] = False
    """Whether the model must be selected again without each fold."""

    @abstractmethod
    def __call__(self, weighting: Weighting, estimands: Sequence[Estimand]) -> list[Precision]:
        """Estimate the variances of a table of estimates. One call receives all estimands, so they can share work.

        Args:
            weighting: The calibrated sample.
            estimands: The quantities to estimate from it.

        Returns:
            The precision of each estimand.
        """
