import formulaic
import jax
import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from numpy.testing import assert_allclose

import jaxsel
from jaxsel import regression, survey
from jaxsel._runtime.arrays import use_numpy
from jaxsel.survey.estimator import compute_precisions
from jaxsel.survey.folds import Split
from tests.references import make_mixed_data

UNITS = make_mixed_data(1, 900).assign(case=lambda units: 1.0 * (units.y > 4.5))
SAMPLE = UNITS.head(120).assign(w=lambda sample: 6 * sample.w)
TERMS = ["x0", "x1", "x2", "g", "h"]
FORMULA = f"case ~ {' + '.join(TERMS)}"
OPTIONS = {"population": UNITS, "weights": "w", "family": "binomial"}
W = SAMPLE.w.to_numpy()
Y = SAMPLE.case.to_numpy()


def fit_reference(terms, weights=W):
    """Return the deviance plus twice the rank, and the fitted means of the population, from statsmodels."""
    x = formulaic.model_matrix(" + ".join(["1", *terms]), UNITS).to_numpy(float)
    scaled = weights / weights[weights > 0].mean()
    result = sm.GLM(Y, x[:120], sm.families.Binomial(), var_weights=scaled).fit(tol=1e-12)
    return result.deviance + 2 * x.shape[1], result.predict(x)


def estimate_total(terms, weights=W):
    means = fit_reference(terms, weights)[1]
    return means.sum() + weights @ (Y - means[:120])


@pytest.mark.parametrize("search", ["forward", "backward", "stepwise"])
def test_search_matches_reference_on_exact_deviances(search):
    terms = set(TERMS) if search == "backward" else set()
    while True:
        moves = [terms ^ {term} for term in TERMS if search == "stepwise" or (term in terms) == (search == "backward")]
        if (best := min([terms, *moves], key=lambda model: fit_reference(sorted(model))[0])) == terms:
            break
        terms = best
    result = jaxsel.estimate(FORMULA, SAMPLE, **OPTIONS, criterion="aic", search=search, variance="linearized")
    assert set(result.terms) == terms
    assert_allclose(result.table.estimate, estimate_total(result.terms))
    assert_allclose([result.weights.sum(), result.weights @ Y], [900, estimate_total(result.terms)])


class RoundRobinFolds(survey.Folds):
    def __call__(self, turn, influence):
        return np.arange(len(turn)) % self.count


def test_standard_errors_use_in_sample_or_held_out_residuals():
    weights = jaxsel.calibrate("case ~ x0 + g", SAMPLE, **OPTIONS, folds=RoundRobinFolds(4))
    fold = np.arange(120) % 4
    held_out = np.choose(fold, [fit_reference(["x0", "g"], W * (fold != f))[1][:120] for f in range(4)])
    for variance, means in (("linearized", fit_reference(["x0", "g"])[1][:120]), ("auto", held_out)):
        expected = np.sqrt(120 * np.var(weights.weights * (Y - means), ddof=1))
        assert_allclose(weights.estimate("case", variance=variance).table.se, expected, rtol=2e-3)


def test_replicate_weights_refit_model():
    factors = np.random.default_rng(0).uniform(0.5, 1.5, (3, 120))
    sample = SAMPLE.assign(**{f"r{r}": W * factor for r, factor in enumerate(factors)})
    result = jaxsel.estimate("case ~ x0 + g", sample, **OPTIONS, replicate_weights="r*", replicate_scale=1)
    errors = [estimate_total(["x0", "g"], W * factor) - estimate_total(["x0", "g"]) for factor in factors]
    assert_allclose(result.table.se, np.linalg.norm(errors))


def test_accepts_cell_counts_and_string_response():
    counts = UNITS.groupby(["g", "h"]).size().rename("Freq").reset_index()
    sample = SAMPLE.assign(case=np.where(Y, "yes", "no"))
    table = jaxsel.estimate("case ~ g + h", sample, **OPTIONS | {"population": counts}, variance="linearized").table
    assert_allclose(table.estimate, [900 - estimate_total(["g", "h"]), estimate_total(["g", "h"])])


@pytest.mark.parametrize("response", ["I(x0 > 99)", "I(x0 < 99)"])
def test_constant_response_gives_finite_estimates(response):
    table = jaxsel.estimate(f"{response} ~ x0 + x1", SAMPLE, **OPTIONS, criterion="bic", folds=RoundRobinFolds(3)).table
    assert_allclose(table.estimate, UNITS.eval(response[1:]).sum(), atol=15)
    assert np.isfinite(table[["se", "lower", "upper"]]).all(axis=None)


@pytest.mark.usefixtures("x64")
def test_compiled_batch_matches_numpy():
    frame = survey.Frame.of(UNITS[["x0", "x1", "x2"]].to_numpy(), UNITS.case.to_numpy())
    search = regression.GreedySearch(regression.ModelSpace.of(3))
    model = survey.LogisticModel(survey.GreedyModel(search, regression.InformationCriterion(2.0)))

    def estimate_with_variance(indices):
        rows = survey.Rows(frame, frame.take(indices), survey.Sample(indices, np.full(60, 15.0), np.zeros(60)))
        weighting = survey.weigh(model, rows, Split(None, 3))
        estimand = survey.Estimand(survey.Total(), frame.response(indices)[:, None])
        return estimand.estimates(weighting.weights), compute_precisions(survey.CrossFitted(), weighting, [estimand])[
            0
        ].variance

    samples = np.arange(120).reshape(2, 60)
    actual = jax.jit(jax.vmap(estimate_with_variance), compiler_options={"xla_backend_optimization_level": 0})(samples)
    with use_numpy():
        assert_allclose(np.swapaxes(actual, 0, 1), list(map(estimate_with_variance, samples)))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"population": {"N": 900, "x0": 0}}, "table of units"),
        ({"formula": "y ~ x0"}, "true or false.*not 'y'"),
        ({"formula": "g ~ x0"}, "one of two labels"),
        ({"formula": "case + I(x1 > 0) ~ x0"}, "use calibrate"),
        ({"formula": "case ~ 0 + x0"}, "needs an intercept"),
        ({"calibration": "raking"}, "leave out calibration"),
        ({"lasso": "cv"}, "as a number"),
        ({"criterion": "cp"}, "for least squares"),
        ({"criterion": "aic", "search": "exhaustive"}, "forward, backward or stepwise"),
        ({"variance": "naive"}, "a linear model"),
        ({"family": "poisson"}, "binomial"),
    ],
)
def test_invalid_options_raise_input_error(options, message):
    with pytest.raises(jaxsel.InputError, match=message):
        jaxsel.estimate(**{"formula": "case ~ x0", "sample": SAMPLE} | OPTIONS | options)


def test_separation_with_replicate_weights_raises_error():
    rng = np.random.default_rng(0)
    population = pd.DataFrame({"x": rng.standard_normal(400)})
    sample = population.head(30).assign(y=lambda rows: rows.x > 0, w=400 / 30)
    replicates = {f"r{index}": 400 / 30 * rng.choice([0.5, 1.5], 30) for index in range(8)}
    options = {"population": population, "weights": "w", "replicate_weights": list(replicates), "replicate_scale": 0.5}
    with pytest.raises(jaxsel.InputError, match=r"separate the cases.*ridge"):
        jaxsel.estimate("y ~ x", sample.assign(**replicates), family="binomial", **options)
    assert (
        jaxsel.estimate("y ~ x", sample.assign(**replicates), family="binomial", ridge=0.05, **options).table.se.item()
        > 1
    )
