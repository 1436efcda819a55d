"""No record of a call, and so no report, holds a value for each row of a table."""

import io
import json

import numpy as np
import pandas as pd
import pytest

import jaxsel
from jaxsel.results.calls import Unrecorded

ROW_COUNT = 12
RNG = np.random.default_rng(0)
COLUMNS = {
    "name": [f"Patient {index}" for index in range(ROW_COUNT)],
    "x": RNG.normal(size=ROW_COUNT).tolist(),
    "y": RNG.normal(size=ROW_COUNT).tolist(),
    "ward": list("aabb" * 3),
    "sex": list("fm" * 6),
    "w": [10.0] * ROW_COUNT,
}
TABLE = pd.DataFrame(COLUMNS)
WEIGHTS = [7.654321 + index for index in range(ROW_COUNT)]
MASK = [index > 1 for index in range(ROW_COUNT)]


def get_container_keywords(result):
    return {name for name, value in result.call.given.items() if isinstance(value, list | dict)}


@pytest.mark.parametrize("convert", [list, tuple, np.array])
def test_no_output_holds_a_table_or_weights(convert, tmp_path):
    data = {name: convert(values) for name, values in COLUMNS.items()}
    result = jaxsel.select("y ~ x", data, weights=convert(WEIGHTS), force_in=["x"])
    result.report(tmp_path / "report.html")
    outputs = [(tmp_path / "report.html").read_text("utf-8"), json.dumps(result.to_dict()), repr(result)]
    for text in [*outputs, result._repr_html_(), repr(result.call)]:
        assert not any(value in text for value in ("Patient", "7.654321", str(COLUMNS["x"][0])))
    assert get_container_keywords(result) == {"force_in"}


@pytest.mark.parametrize("source", ["frame", "mapping", "file"])
def test_lists_of_row_values_are_dropped_and_lists_of_column_names_are_kept(source, tmp_path):
    TABLE.to_csv(tmp_path / "sample.csv", index=False)
    sample = {"frame": TABLE, "mapping": COLUMNS, "file": tmp_path / "sample.csv"}[source]
    options = {"weights": WEIGHTS, "cluster": COLUMNS["name"], "where": MASK, "by": ["ward", "sex"]}
    result = jaxsel.estimate("y ~ 1", sample, **options)
    assert get_container_keywords(result) == {"by"}
    assert result.call.given["cluster"] == Unrecorded("list")


def test_population_totals_are_kept_and_population_rows_are_dropped():
    totals = {"N": 120, "x": 3.0}
    assert jaxsel.calibrate("y ~ x", TABLE, population=totals, weights="w").call.given["population"] == totals
    calibrated = jaxsel.calibrate("y ~ x", TABLE, population=pd.concat([TABLE] * 10), weights="w")
    assert get_container_keywords(calibrated) == set()
    assert get_container_keywords(calibrated.estimate("y", by=COLUMNS["ward"], where=MASK)) == set()


def test_ballots_are_dropped():
    result = jaxsel.elect([[0.1, 0.2], [0.3, 0.1], [0.2, 0.4]], rules=["borda"])
    assert get_container_keywords(result) == {"rules"}


def test_row_values_within_a_design_are_dropped():
    designs = {"stratified": {"strata": COLUMNS["ward"]}, "simple": {}}
    result = jaxsel.simulate("y ~ 1", TABLE, n=6, designs=designs, replicates=4, variance="linearized")
    assert result.call.given["designs"] == {"stratified": {"strata": Unrecorded("list")}, "simple": {}}


def test_column_list_is_recorded_for_standard_input(monkeypatch):
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(b"y,a,w\n1,1,2\n2,1,2\n4,2,2\n7,2,2\n")))
    assert jaxsel.estimate("y ~ 1", "-", weights="w", by=["a"]).call.given["by"] == ["a"]
