import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxsel.results.phrases.common import format_list
from jaxsel.results.render import rounding


@pytest.mark.parametrize(
    ("format_value", "arguments", "expected"),
    [
        (rounding.format_with_error, (4.0371, 0.0226), "4.04 ± 0.02"),
        (rounding.format_with_error, (5437.2, 96.0), "5,400 ± 100"),
        (rounding.format_with_error, (-0.0004, 0.03), "0.00 ± 0.03"),
        (rounding.format_with_error, (5.0, 1e-16), "5"),
        (rounding.format_with_error, (np.nan, np.nan), "n/a"),
        (rounding.format_to_standard_error, (4116234.0, 11980.0), "4,116,000"),
        (rounding.format_to_standard_error, (1.234e-12, 2.1e-13), "1.23e-12"),
        (rounding.format_to_standard_error, (612.345, np.nan), "612.3"),
        (rounding.format_interval, (np.nan, np.nan, np.nan), "n/a"),
        (rounding.format_interval, (0.0, 0.0712, 0.0), "0.000 to 0.071"),
        (rounding.format_interval, (1.26, np.inf, 0.5), "1.26 to ∞"),
        (rounding.format_percent_with_error, (0.2549, 0.00436), "25.5% ± 0.4"),
        (rounding.format_percent_with_error, (1.0, 0.0), "100%"),
        (rounding.format_percent, (0.9999,), ">99%"),
        (rounding.format_percent, (1e-40, 1), "<0.1%"),
        (format_list, (["a", "b", "c"],), "a, b and c"),
        (format_list, (list("abcde"), 3), "a, b and 3 others"),
        (format_list, (["a, 1", "a, 2", "b"],), "a, 1; a, 2 and b"),
    ],
)
def test_numbers_are_formatted_to_their_precision(format_value, arguments, expected):
    assert format_value(*arguments) == expected


@given(st.floats(-10, 10), st.floats(-4, 2), st.integers(-20, 20))
def test_rounding_error_is_below_the_sampling_error(digits, log_error, power):
    value = digits * 10.0**power
    error = 10.0 ** (log_error + power)
    assert abs(float(rounding.format_to_monte_carlo_error(value, error).replace(",", "")) - value) <= 0.55 * error
    assert abs(float(rounding.format_to_standard_error(value, error).replace(",", "")) - value) <= 0.055 * error


def test_mcse_columns_are_merged_and_empty_columns_are_dropped():
    table = pd.DataFrame(
        {"share": 0.5, "share_mcse": 0.02, "new": pd.array([None], "Int64").fillna(1200), "empty": np.nan},
        pd.Index(["a"], name="term"),
    )
    cells = rounding.format_table(table, {"share": "Share"}, ["share"])
    assert cells.to_dict("records") == [{"term": "a", "Share": "50% ± 2", "new": "1,200"}]
