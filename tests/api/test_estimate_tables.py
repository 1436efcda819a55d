import json

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxsel
from jaxsel.survey.variance import small_domains
from tests.survey.towns import CALIBRATED, DESIGN, STRATIFIED, TOWNS, TWO_STAGE

WEIGHTS = jaxsel.calibrate("~ kind + P75", **CALIBRATED)
ESTIMATE_COLUMNS = ["estimate", "se"]


def test_rows_are_labelled_by_variable_domain_and_quantile():
    result = WEIGHTS.estimate("RMT85 + kind", by=["large", "REG"])
    cell = STRATIFIED.large & (STRATIFIED.REG == 2)
    row = result.table.loc["kind[left]", True, 2]
    assert_allclose(row[["estimate", "n"]], [WEIGHTS.weights[cell & (STRATIFIED.kind == "left")].sum(), cell.sum()])
    assert_allclose(row.cv, row.se / row.estimate)
    assert json.dumps(result.to_dict()) and result.plot("estimates")
    quantiles = WEIGHTS.estimate("RMT85 + P85", by="large", statistic="quantile", quantiles=[0.2, 0.8]).table
    assert quantiles.index.names == ["variable", "large", "quantile"]
    large = STRATIFIED.large
    expected = np.quantile(STRATIFIED.P85[large], 0.2, weights=WEIGHTS.weights[large], method="inverted_cdf")
    assert quantiles.estimate["P85", True, 0.2] == expected


@pytest.mark.parametrize("statistic", ["total", "mean", "quantile"])
def test_a_subpopulation_is_a_domain(statistic):
    by_domain = WEIGHTS.estimate("RMT85", statistic=statistic, by="large").table
    assert_allclose(WEIGHTS.estimate("RMT85", statistic=statistic, where="large").table, by_domain.tail(1))


@pytest.mark.parametrize(
    "condition",
    [
        "S82 > 41 & large",
        "S82 > 41 and kind != 'left' or not large",
        "41 < S82 <= 51 | kind in ['left', 'mixed']",
        "~large & `S82` not in [41, 49]",
        "gappy.isna() | gappy > 500",
        "gappy.notna()",
        "large & ~kind.isna()",
    ],
)
def test_conditions_read_as_in_pandas_query(condition):
    assert WEIGHTS.estimate("RMT85", where=condition).table.n.item() == len(STRATIFIED.query(condition))


def test_a_condition_can_name_the_label_of_an_interval():
    sample = STRATIFIED.assign(band=pd.cut(STRATIFIED.S82, [0, 45, 200]).astype(str))
    actual = jaxsel.estimate("RMT85 ~ 1", sample, weights="w", where="band == '(0, 45]'")
    assert actual.table.n.item() == (sample.S82 <= 45).sum()


def test_the_median_is_the_middle_quantile():
    median, quantile = (WEIGHTS.estimate("RMT85", statistic=name, by="large").table for name in ("median", "quantile"))
    pd.testing.assert_frame_equal(median, quantile)


def test_a_statistic_need_not_be_defined_outside_its_domain():
    def compute_mean_log(weights, values):
        return jnp.average(jnp.log(values[:, 0]), weights=weights)

    options = {"where": "large", "missing": "exclude"}
    expected = WEIGHTS.estimate("log(gappy)", statistic="mean", **options).table
    assert_allclose(
        WEIGHTS.estimate("gappy", statistic=compute_mean_log, **options).table[ESTIMATE_COLUMNS],
        expected[ESTIMATE_COLUMNS],
    )


@pytest.mark.parametrize(
    "options", [{"by": "gappy"}, {"where": "gappy > 0"}, {"statistic": "ratio", "denominator": "gappy"}]
)
def test_rows_that_lack_a_domain_or_denominator_are_counted(options):
    with pytest.raises(jaxsel.InputError, match='use missing="exclude"'):
        WEIGHTS.estimate("RMT85", **options)
    notes = WEIGHTS.estimate("RMT85", missing="exclude", **options).notes
    assert any(note.startswith("'gappy") and "is missing in 10 rows" in note for note in notes)


def test_missing_rows_are_excluded_per_variable():
    result = WEIGHTS.estimate("gappy + RMT85", statistic="mean", missing="exclude")
    answered = WEIGHTS.estimate("ME84", statistic="mean", where=STRATIFIED.gappy.notna()).table
    assert_allclose(result.table, pd.concat([answered, WEIGHTS.estimate("RMT85", statistic="mean").table]))
    assert "'gappy' is missing in 10 rows" in result.notes[-1]


def test_a_difference_is_the_total_of_a_signed_variable():
    difference = WEIGHTS.estimate("RMT85", by="large", versus=False, variance="linearized").table
    signed = WEIGHTS.estimate("I(RMT85 * (2 * large - 1))", variance="linearized").table
    assert_allclose(difference[ESTIMATE_COLUMNS], signed[ESTIMATE_COLUMNS])


def test_domain_block_size_does_not_change_the_table(monkeypatch):
    expected = WEIGHTS.estimate("RMT85", by="REG", versus=8).table
    monkeypatch.setattr("jaxsel.survey.variance.linearized._BLOCK_ELEMENT_COUNT", 3 * 71)
    assert_allclose(WEIGHTS.estimate("RMT85", by="REG", versus=8).table, expected)


@pytest.mark.parametrize("calibration", [WEIGHTS, jaxsel.calibrate("~ 1", **DESIGN)], ids=["calibrated", "plain"])
def test_proportion_interval_is_within_unit_range_and_nonempty(calibration):
    table = calibration.estimate("I(P85 > 60) + I(P85 < 60)", statistic="mean", by="REG").table
    assert {0, 1} < set(table.estimate.round(12))
    assert (table.lower >= 0).all() and (table.upper <= 1).all() and (table.upper - table.lower > 0.2).all()


def test_certain_units_add_neither_variance_nor_degrees_of_freedom():
    full_sample, noncertainty_sample = (
        jaxsel.estimate("RMT85 ~ 1", sample, probabilities="chance").table
        for sample in (STRATIFIED, STRATIFIED[STRATIFIED.chance < 1])
    )
    assert_allclose(full_sample[["se", "df"]], noncertainty_sample[["se", "df"]])
    assert full_sample.df.item() == (STRATIFIED.chance < 1).sum() - 1 < 70


def test_domain_df_subtracts_only_its_own_strata():
    table = jaxsel.estimate("RMT85 ~ 1", **DESIGN, by="kind").table
    assert (table.df == table.n - STRATIFIED.groupby("kind").REG.nunique()).all()


def test_all_clusters_with_subsampling_has_nonzero_variance():
    sample = TWO_STAGE.assign(w=TWO_STAGE.cluster_size / 3)
    expected = jaxsel.estimate("RMT85 ~ 1", sample, strata="CL", fpc="cluster_size").table
    assert_allclose(jaxsel.estimate("RMT85 ~ 1", sample, cluster="CL", fpc=16, weights="w").table, expected)
    assert_allclose(jaxsel.estimate("RMT85 ~ 1", sample, cluster="CL", fpc=[16, "cluster_size"]).table, expected)
    assert jaxsel.estimate("RMT85 ~ P75", TOWNS, population=TOWNS).table.se.item() == 0


def test_rows_of_weight_zero_need_no_values():
    blank = pd.concat([STRATIFIED, pd.DataFrame({"w": [0.0, 0.0]})], ignore_index=True)
    result = jaxsel.estimate("RMT85 ~ kind + P75", **CALIBRATED | {"sample": blank}, by="kind")
    assert_allclose(result.table, WEIGHTS.estimate("RMT85", by="kind").table)
    assert (result.weights.tail(2) == 0).all()


@pytest.mark.parametrize("search", ["forward", "exhaustive"])
def test_any_dummy_of_a_full_set_can_be_chosen(search):
    units = TOWNS.join(pd.get_dummies(TOWNS.kind, dtype=float)).assign(y=lambda t: 9 * t.right + np.sin(t.LABEL))
    result = jaxsel.estimate("y ~ left + mixed + right", units[::4], population=units, criterion="bic", search=search)
    assert result.terms == ["right"]


def test_saturated_search_raises():
    units = pd.DataFrame(np.random.default_rng(0).normal(size=(100, 41))).add_prefix("x")
    with pytest.raises(jaxsel.InputError, match="no residual degrees of freedom"):
        jaxsel.estimate("x0 ~ .", units.head(12), population=units, criterion="aic")
    assert np.isfinite(jaxsel.estimate("x0 ~ .", units.head(12), population=units, lasso=0.01).table.se.item())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"responses": "gappy"}, 'missing="exclude"'),
        ({"responses": "RMT85 ~ P85"}, "Name only the variables"),
        ({"responses": "kind", "statistic": "quantile"}, "needs numbers"),
        ({"statistic": "ratio"}, "passed together"),
        ({"denominator": "P85"}, "passed together"),
        ({"quantiles": 0.5}, 'needs statistic="quantile"'),
        ({"statistic": "quantile", "quantiles": 50}, "Each quantile"),
        ({"where": "P85"}, "true or false"),
        ({"where": "P85 < 0"}, "true in no row"),
        ({"where": "gappy > 500"}, "missing"),
        ({"versus": "left"}, "by must give two or more"),
        ({"by": "kind", "versus": "lef"}, "left"),
    ],
)
def test_invalid_input_raises(options, message):
    with pytest.raises(jaxsel.InputError, match=message):
        WEIGHTS.estimate(**{"responses": "RMT85"} | options)


def test_many_domains_get_the_same_errors_from_the_expanded_variance(monkeypatch):
    sample = STRATIFIED.assign(domain=STRATIFIED.LABEL % 17)
    options = CALIBRATED | {"sample": sample, "by": "domain", "where": "P85 > 6", "statistic": "mean"}
    actual = jaxsel.estimate("RMT85 ~ P75", **options).table
    monkeypatch.setattr(small_domains, "_MAX_CELL_COUNT", 0)
    pd.testing.assert_frame_equal(actual, jaxsel.estimate("RMT85 ~ P75", **options).table)


def test_total_from_normalised_weights_has_a_warning():
    sample = jaxsel.datasets.mu284().assign(w=lambda towns: towns.S82 / towns.S82.mean())
    assert "have a mean of 1," in jaxsel.estimate("P85 ~ 1", sample, weights="w").notes[0]
    assert not jaxsel.estimate("P85 ~ 1", sample, weights="w", statistic="mean").notes
    assert not jaxsel.estimate("P85 ~ 1", sample, fpc=284).notes
