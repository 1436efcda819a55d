"""The generalised regression estimator, or GREG (Sarndal, Swensson and Wretman, 1992).

With design weights D, population totals t of the columns X, and a ridge C,

    beta = (X'DX + C)^-1 X'Dy;    total = t' beta + sum d (y - x' beta)

Selection, ridge, totals and folds all work on the one Gram matrix of `[1, x, y]`.
"""

from typing import NamedTuple

from jaxtyping import Float

from jaxsel._runtime.arrays import Array, xp
from jaxsel._runtime.modules import Module
from jaxsel._runtime.segments import compute_gram
from jaxsel.regression.criteria import Scalar
from jaxsel.regression.linear.sweep import Correlations, SweepState, get_aliasing_tolerance
from jaxsel.survey.frame import Frame, Table

Gram = Float[Array, "width width"]


class Moments(Module):
    """A weighted sample's cross-products, on its frame's scale.

    Attributes:
        gram: The Gram matrix of `[1, x, y]`.
        centre: The weighted means of `[x, y]`, or zeros without an intercept.
        inverse_norms: The reciprocal of each centred column's norm; 0 for a constant column.
        correlations: The input of a model search.
    """

    gram: Gram
    centre: Float[Array, " margins"]
    inverse_norms: Float[Array, " margins"]
    correlations: Correlations

    @classmethod
    def from_gram(cls, frame: Frame, gram: Gram, rows: Array) -> "Moments":
        """Centre and scale a Gram matrix. `rows` is the number of rows that it sums over."""
        tolerance = xp.asarray(get_aliasing_tolerance(gram), gram.dtype)
        centre = gram[0, 1:] / gram[0, 0] * frame.intercept
        centred = gram[1:, 1:] - centre[:, None] * gram[0, 1:]
        squares = xp.diagonal(centred)
        is_varying = squares > tolerance * (xp.diagonal(gram)[1:] + tolerance * gram[0, 0])
        norms = xp.sqrt(xp.where(is_varying, squares, 1))
        inverse_norms = xp.where(is_varying, 1 / norms, 0)
        norms = norms * frame.scale
        correlations = Correlations(
            matrix=centred * inverse_norms[:, None] * inverse_norms,
            rows=rows.astype(gram.dtype),
            total_squares=norms[-1] ** 2,
            slope_units=norms[-1] / norms[:-1],
            tolerance=tolerance,
            least_residual=tolerance / 100,
            intercept=frame.intercept,
        )
        return cls(gram, centre, inverse_norms, correlations)

    @classmethod
    def from_rows(cls, frame: Frame, table: Table, weights: Array) -> "Moments":
        """Compute the moments of a sample's rows."""
        return cls.from_gram(frame, compute_gram(table, weights), (weights != 0).sum())

    def coefficients(self, slopes: Float[Array, "... columns"]) -> Float[Array, "... margins"]:
        """Convert standardised slopes to the coefficients of the frame's columns `[1, x]`."""
        slopes = slopes * self.inverse_norms[:-1] / xp.where(self.inverse_norms[-1] > 0, self.inverse_norms[-1], 1)
        intercept = self.centre[-1] - (self.centre[:-1] * slopes).sum(-1, keepdims=True)
        return xp.concatenate([intercept, slopes], -1)


class Greg(NamedTuple):
    """A weighted least-squares or ridge fit."""

    moments: Moments
    swept: SweepState

    @property
    def inverse(self) -> Gram:
        """`(X'DX + C)^-1` for the columns `[1, x, y]`, with zeros for y and for the excluded columns."""
        moments = self.moments
        inverse_norms = moments.inverse_norms[:-1]
        slopes = xp.pad(self.swept.inverse * inverse_norms[:, None] * inverse_norms, 1)
        centre = xp.pad(moments.centre[:-1], 1)
        mixed = (slopes * centre).sum(1)
        corner = moments.correlations.intercept / moments.gram[0, 0] + (mixed * centre).sum()
        is_first = xp.arange(len(slopes)) == 0
        return slopes - is_first[:, None] * mixed - (mixed[:, None] - corner * is_first[:, None]) * is_first

    def total(self, frame: Frame) -> Scalar:
        """Estimate the total of y, in the data's units."""
        moments = self.moments
        coefficients = moments.coefficients(self.swept.slopes)
        scaled = moments.gram[0, -1] + ((frame.totals - moments.gram[0, :-1]) * coefficients).sum()
        return frame.scale[-1] * scaled + frame.centre[-1] * frame.totals[0]


def ridge_coefficients(x: Array, y: Array, weights: Array, penalty: Array | float = 0.0) -> Float[Array, " columns"]:
    """Compute `(X'DX + C)^-1 X'Dy` on the columns as given.

    With a column of ones, unit weights and one penalty for all, this is King and Slud's equation 6 as printed.

    Args:
        x: Rows by columns.
        y: The response.
        weights: The diagonal of D.
        penalty: The diagonal of C, or one number for all of it.

    Returns:
        A coefficient for each column.
    """
    gram = compute_gram(xp.column_stack([x, y]), weights)
    return xp.linalg.solve(gram[:-1, :-1] + xp.diag(xp.broadcast_to(penalty, x.shape[1:])), gram[:-1, -1])
