"""The inputs of a logistic GREG: a binary response, and the population's rows."""

import numpy as np

from jaxsel._core.errors import InputError, quote_names
from jaxsel._formula.responses import Responses
from jaxsel._inputs.totals import KnownTotals
from jaxsel.survey.frame import Frame
from jaxsel.survey.logistic_greg import PopulationUnits

_SEPARATION_TOLERANCE = 0.01


def read_binary_response(responses: Responses) -> np.ndarray:
    """Read the response as one column of 0 and 1. Of two labels, the second is the event."""
    is_one_variable = len(set(responses.labels)) == 1 and len(responses.labels) <= 2
    if not is_one_variable or not np.isin(np.nan_to_num(responses.values), (0, 1)).all():
        raise InputError(
            'family="binomial" needs one response that is true or false, 0 or 1, or one of two labels, as '
            f"I(income > 500) is, not {quote_names(dict.fromkeys(responses.labels))}. For more variables from the same "
            "weights, use calibrate."
        )
    return responses.values[:, -1:]


def check_no_calibration_options(provided_options: list[str]) -> None:
    """Raise if any calibration option was provided."""
    if provided_options:
        raise InputError(f'family="binomial" defines its own weights, so leave out {provided_options[0]}.')


def check_no_separation(table: np.ndarray, response: np.ndarray) -> None:
    """Raise if the fitted means, in `[1, m, y]`, leave no residual. No variance method is valid then."""
    # A constant response cannot be separated, and gets the interval of a proportion with zero cases.
    residuals = table[:, 2] - table[:, 1]
    max_residual = np.abs(residuals).max()
    has_both_outcomes = np.nanmin(response) < np.nanmax(response)
    if has_both_outcomes and max_residual < _SEPARATION_TOLERANCE:
        raise InputError(
            "The terms separate the cases from the others, so the logistic model fits every row and its standard "
            'error would be far too small. Use fewer terms, a penalty such as ridge=0.01, or family="gaussian".'
        )


def build_population_units(known: KnownTotals, frame: Frame) -> PopulationUnits:
    """Build the population rows over which the fitted means are summed, on the frame's scale."""
    if known.units is None:
        raise InputError(
            "A logistic GREG sums its fitted probabilities over the population, so it needs population= as one table "
            "of units, or of counts for every cell. With only totals, omit family."
        )
    table = np.ones((len(known.units), frame.table.shape[1]))
    table[:, 1:-1] = (known.units - frame.centre[:-1]) / frame.scale[:-1]
    return PopulationUnits(table, table[:, 0] if known.counts is None else known.counts)
