import numpy as np
import pandas as pd
import pytest
import scipy.optimize
from numpy.testing import assert_allclose

import jaxsel
from tests.references import ReferenceDesign, make_mixed_data

FORMULA = "y ~ x0 + g + x1"
UNITS = make_mixed_data(0, 600)
SAMPLE = UNITS.head(72).assign(
    stratum=np.arange(72) // 24, psu=np.arange(72) // 3 % 8, d=UNITS.w[:72] * 7, M=np.repeat([50, 70, 80], 24)
)
OPTIONS = {"weights": "d", "strata": "stratum", "cluster": "psu", "fpc": "M"}
X, TOTALS = ReferenceDesign(FORMULA, SAMPLE).x, ReferenceDesign(FORMULA, UNITS).x.sum(0)
Y, D = SAMPLE.y.to_numpy(), SAMPLE.d.to_numpy()
BY_NAME = {"x1": UNITS.x1.sum(), "g": UNITS.g.value_counts(), "x0": UNITS.x0.sum()}


def compute_g_weights(d):
    return 1 + X @ np.linalg.solve(X.T * d @ X, TOTALS - d @ X)


def compute_design_se(values, sample=SAMPLE):
    totals = (sample.d * values).groupby([sample.stratum, sample.psu]).sum().groupby("stratum")
    return np.sqrt(((1 - totals.size() / sample.groupby("stratum").M.first()) * totals.size() * totals.var()).sum())


def compute_residuals(values, rows=slice(None), x=X):
    return values - x @ np.linalg.solve(x[rows].T * D[rows] @ x[rows], x[rows].T * D[rows] @ values[rows])


def compute_estimate_and_se(formula=FORMULA, sample=SAMPLE, population=UNITS, **options):
    return (
        jaxsel.estimate(formula, sample, population=population, **OPTIONS | options)
        .table[["estimate", "se"]]
        .to_numpy()
    )


@pytest.mark.parametrize("cluster", [None, "school"])
def test_a_census_with_nonresponse_is_a_simple_random_sample_of_respondents(cluster):
    sample = pd.DataFrame({"y": Y, "school": np.arange(len(Y)) % 4, "chance": 1})
    actual = jaxsel.estimate("y ~ 1", sample, cluster=cluster, probabilities="chance", response_rate=0.4)
    assert_allclose(actual.table, jaxsel.estimate("y ~ 1", sample, fpc=0.4).table)
    with pytest.raises(jaxsel.InputError, match="needs probabilities"):
        jaxsel.estimate("y ~ 1", sample, fpc=0.4, response_rate=0.4)
    with pytest.raises(jaxsel.InputError, match="not a percentage"):
        jaxsel.estimate("y ~ 1", sample, probabilities="chance", response_rate=40)


@pytest.mark.parametrize(
    ("where", "total"),
    [("age < 16 | hours > 20", 1011), ("age >= 16 & hours > 20", 10), ("!(age > 15 & hours < 9)", 1011)],
)
def test_condition_uses_three_valued_logic(where, total):
    sample = pd.DataFrame({"y": [1, 10, 100, 1000], "age": [9, 30, 40, 12], "hours": [None, 35, 5, None], "w": 1})
    assert jaxsel.estimate("y ~ 1", sample, weights="w", where=where).table.estimate.item() == total
    with pytest.raises(jaxsel.InputError, match="missing"):
        jaxsel.estimate("y ~ 1", sample.assign(age=30), weights="w", where=where)


def test_horvitz_thompson():
    assert_allclose(compute_estimate_and_se("y ~ 1", population=None), [[D @ Y, compute_design_se(Y)]])


@pytest.mark.parametrize(
    ("statistic", "name"), [("total", "Horvitz-Thompson"), ("mean", "Hajek"), ("median", "Design-weighted")]
)
def test_an_uncalibrated_estimator_is_named_by_its_statistic(statistic, name):
    result = jaxsel.estimate("y ~ 1", SAMPLE, weights=D, statistic=statistic)
    assert repr(result).startswith(name)
    assert result.estimator == result.to_dict()["estimator"] == name


@pytest.mark.parametrize("statistic", ["total", "mean"])
def test_greg_by_domain_linearized_and_by_jackknife(statistic):
    inside = pd.get_dummies(SAMPLE.h).to_numpy(float)

    def compute_estimates(d):
        weights = d * compute_g_weights(d)
        return weights * Y @ inside / (weights @ inside if statistic == "mean" else 1)

    values = (
        Y[:, None] * inside
        if statistic == "total"
        else (Y[:, None] - compute_estimates(D)) * inside / (D * compute_g_weights(D) @ inside)
    )
    linearized = [compute_design_se(compute_g_weights(D) * compute_residuals(column)) for column in values.T]
    assert_allclose(
        compute_estimate_and_se(by="h", statistic=statistic, variance="linearized").T,
        [compute_estimates(D), linearized],
    )
    variance = 0
    for (stratum, _), rows in SAMPLE.groupby(["stratum", "psu"]):
        d = np.where(SAMPLE.index.isin(rows.index), 0, np.where(SAMPLE.stratum == stratum, D * 8 / 7, D))
        variance += (1 - 8 / rows.M.iloc[0]) * 7 / 8 * (compute_estimates(d) - compute_estimates(D)) ** 2
    assert_allclose(compute_estimate_and_se(by="h", statistic=statistic, variance="jackknife")[:, 1], variance**0.5)


@pytest.mark.parametrize("cluster", ["psu", None])
def test_result_is_invariant_to_row_order_and_scale(cluster):
    options = {"criterion": "aic", "ridge": 0.1, "cluster": cluster}
    sample, units = (table.assign(x0=table.x0 * 1e6 + 1e9) for table in (SAMPLE.sample(frac=1, random_state=0), UNITS))
    assert_allclose(
        compute_estimate_and_se(sample=sample, population=units, **options), compute_estimate_and_se(**options)
    )


def test_bounded_weights_solve_the_quadratic_programme():
    result = jaxsel.estimate(FORMULA, SAMPLE, population=UNITS, bounds=(0.72, 1.15), **OPTIONS)
    constraint = scipy.optimize.LinearConstraint(X.T * D, TOTALS, TOTALS)
    best = scipy.optimize.minimize(
        lambda g: D @ (g - 1) ** 2, np.ones(72), bounds=[(0.72, 1.15)] * 72, constraints=constraint, tol=1e-12
    )
    assert compute_g_weights(D).max() > 1.15
    assert_allclose(result.g_weights, best.x, atol=1e-5)
    assert_allclose(result.weights @ X, TOTALS)


def test_totals_by_name_in_every_form(tmp_path):
    counts = UNITS.g.value_counts()
    r_names = {"x1": TOTALS[4], "gc": counts.c, "(Intercept)": 600, "gb": counts.b, "x0": TOTALS[1]}
    brackets = {"x0": TOTALS[1], "x1": TOTALS[4], **{f"g[{level}]": count for level, count in counts.items()}}
    pd.Series(brackets).rename_axis("name").rename("total").to_csv(tmp_path / "totals.csv")
    for population in (BY_NAME, r_names, tmp_path / "totals.csv", pd.DataFrame([r_names])):
        assert_allclose(compute_estimate_and_se(population=population), compute_estimate_and_se())
    assert np.isfinite(compute_estimate_and_se(population=BY_NAME | {"x0": 0})).all()


def test_weights_are_derived_where_they_can_be():
    assert_allclose(jaxsel.estimate("y ~ 1", SAMPLE, strata="stratum", fpc="M").weights, SAMPLE.M / 24)
    simple = jaxsel.estimate("y ~ 1", SAMPLE, population=UNITS)
    assert_allclose(
        simple.table[["estimate", "se", "df"]], [[600 * Y.mean(), 600 * (0.88 * Y.var(ddof=1) / 72) ** 0.5, 71]]
    )
    assert "simple random sample of 600" in " ".join(repr(simple).split())


@pytest.mark.parametrize(("lonely", "inflation"), [("remove", 1), ("average", 1.5**0.5)])
def test_lonely_strata(lonely, inflation):
    sample = SAMPLE.assign(psu=SAMPLE.psu * (SAMPLE.stratum > 0))
    actual = compute_estimate_and_se("y ~ 1", sample, None, lonely=lonely, variance="linearized")[0, 1]
    assert_allclose(actual, inflation * compute_design_se(Y, sample))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample": SAMPLE.assign(psu=SAMPLE.psu * (SAMPLE.stratum > 0))}, "Stratum '0' has only one.*lonely="),
        ({"sample": SAMPLE.assign(y=SAMPLE.y.mask(SAMPLE.index == 2))}, "'y' is missing.*row 3"),
        ({"sample": SAMPLE[SAMPLE.g != "c"]}, "level 'c' in the population"),
        ({"sample": SAMPLE[SAMPLE.g != "c"], "population": BY_NAME}, "level 'c' in the population"),
        ({"population": {"N": 600, "x0": 1, "x1": 1, "gb": 200, "gc": 200, "gd": 5}}, "level 'd' in the population"),
        ({"population": UNITS[UNITS.g != "a"]}, "level 'a' in the sample"),
        ({"population": BY_NAME | {"g": {"b": 3, "c": 4}}}, "level 'a' in the sample"),
        ({"population": BY_NAME | {"N": 5}}, "one positive size"),
        ({"population": {"N": 600, "x0": 1}}, r"totals lack 'g\[T.b\]'"),
        ({"population": None}, "Pass population="),
        ({"formula": "y ~ scale(x0)", "population": {"N": 600, "scale(x0)": 0}}, "needs a table of units"),
        ({"sample": SAMPLE.assign(d=-SAMPLE.d)}, "cannot be negative"),
        ({"fpc": np.full(72, 5)}, "fpc is 5 in stratum '0', which has 8 sampled clusters"),
        ({"sample": SAMPLE[:24:3][:3], "formula": "y ~ x0 + x1"}, "no residual"),
        ({"fpc": "d"}, "varies within"),
        ({"fpc": None, "weights": None}, "weights are unknown"),
        (
            {"formula": "y ~ x0 + I(2 * x0)", "population": {"N": 600, "x0": 5, "I(2 * x0)": 12}},
            "of 'x0'.* 10, but.* 12",
        ),
        ({"bounds": (0.99, 1.01)}, "Widen the bounds"),
        ({"variance": "naive"}, "only to a simple random sample"),
    ],
)
def test_invalid_input_raises(options, message):
    with pytest.raises(jaxsel.InputError, match=message):
        compute_estimate_and_se(**options)


def test_another_sample_of_the_same_width_compiles_nothing(compilations):
    compute_estimate_and_se(criterion="aic")
    compilations.clear()
    compute_estimate_and_se(sample=SAMPLE[5:], population=UNITS[9:], criterion=3, ridge=0.1, seed=1)
    assert compilations == []


@pytest.mark.parametrize(
    "term", ["I(x0 - np.mean(x0))", "I(x0 / x0.max())", "I(x0 > np.median(x0))", "x1:I(x0.rank())"]
)
def test_term_that_depends_on_other_rows_raises_for_another_table(term):
    with pytest.raises(jaxsel.InputError, match=r"depends on the other rows.*center"):
        compute_estimate_and_se(f"y ~ {term}")
    with pytest.raises(jaxsel.InputError, match="depends on the other rows"):
        jaxsel.select(f"y ~ {term}", SAMPLE, force_in=term).predict(UNITS)


def test_stateful_transforms_apply_to_the_population():
    assert_allclose(
        compute_estimate_and_se("y ~ center(x0) + I(2 * x1) + C(g)"),
        compute_estimate_and_se("y ~ scale(x0) + poly(x1, 1) + g"),
    )


def test_a_domain_has_no_more_degrees_of_freedom_than_its_units_allow():
    sample = SAMPLE.assign(domain=np.repeat(["one", "three", "most"], [1, 3, 68]))
    result = jaxsel.estimate("y ~ 1", sample, weights="d", by="domain", statistic="mean")
    assert result.table.df.to_dict() == {"most": 67, "one": 0, "three": 2}
    assert result.table.se.isna().to_dict() == {"most": False, "one": True, "three": False}
    assert "one sampling unit" in result.to_dict()["notes"][0]
    assert jaxsel.estimate("y ~ 1", sample, weights=1.0 * (sample.index < 6)).table.df.item() == 5


def test_totals_of_a_true_or_false_column():
    sample, count = SAMPLE.assign(high=SAMPLE.x0 > 0), (UNITS.x0 > 0).sum()
    expected = compute_estimate_and_se("y ~ high", sample, UNITS.assign(high=UNITS.x0 > 0))
    for totals in ({"high": count}, {"highTRUE": count}, {"high": {True: count, False: 600 - count}}):
        assert_allclose(compute_estimate_and_se("y ~ high", sample, {"N": 600, **totals}), expected)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fpc": 600, "weights": None}, "of the population or of each of its 3 strata"),
        ({"search": "backward"}, "Pass a criterion"),
        ({"formula": "y ~ g", "population": {"N": 600, "gb": 400, "gc": 400}}, "leaves none"),
    ],
)
def test_inconsistent_options_raise(options, message):
    with pytest.raises(jaxsel.InputError, match=message):
        compute_estimate_and_se(**options)


def make_coded_sample():
    rng, kids = np.random.default_rng(0), np.arange(60) % 3
    return pd.DataFrame({"y": rng.normal(3 * kids), "x": rng.normal(size=60), "kids": kids, "paid": kids > 0, "w": 2.0})


def test_counts_by_level_are_only_for_levels():
    sample = make_coded_sample()
    with pytest.raises(jaxsel.InputError, match=r"write C\(kids\)"):
        jaxsel.estimate("y ~ kids", sample, population={"N": 600, "kids": {0: 200, 1: 200, 2: 200}})
    with pytest.raises(jaxsel.InputError, match="one positive size"):
        jaxsel.estimate("y ~ paid", sample, population={"N": 600, "paid": {False: 900, True: 4000}})
    expected = jaxsel.estimate("y ~ paid * x", sample, population={"N": 600, "paid": 410, "x": 5, "paid:x": 7}).table
    r_style_totals = {"N": 600, "paidTRUE": 410, "x": 5, "paidTRUE:x": 7}
    assert_allclose(jaxsel.estimate("y ~ paid * x", sample, population=r_style_totals).table, expected)
    actual = [
        jaxsel.estimate(formula, sample, population=r_style_totals).table for formula in ("y ~ paid", "y ~ C(paid)")
    ]
    assert_allclose(*actual)


def test_domains_keep_their_time_zone():
    days = pd.date_range("2020", periods=3, tz="Asia/Tokyo")
    sample = make_coded_sample().assign(day=days[np.arange(60) % 3])
    assert jaxsel.estimate("y ~ 1", sample, weights="w", by="day").table.index.tolist() == days.tolist()


@pytest.mark.parametrize("terms", ["C(kids) + I(kids * x)", "grade + I(x * (grade > 'a'))", "band + x", "arrow + x"])
def test_a_table_of_units_is_encoded_like_the_sample(terms):
    sample = make_coded_sample()
    sample = sample.assign(
        grade=pd.Categorical.from_codes(sample.kids, list("cab"), ordered=True),
        band=pd.Categorical.from_codes(sample.kids, pd.interval_range(0, 3, closed="both")),
        arrow=sample.kids.map(dict(enumerate("abc"))).convert_dtypes(dtype_backend="pyarrow"),
    )
    result = jaxsel.estimate(f"y ~ {terms}", sample, population=pd.concat([sample, sample]), weights="w")
    assert_allclose(result.g_weights, 1)
