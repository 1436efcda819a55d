import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from sklearn.exceptions import ConvergenceWarning
from sklearn.utils.estimator_checks import check_estimator

import jaxsel
from jaxsel.sklearn import SubsetClassifier

RNG = np.random.default_rng(0)
X = pd.get_dummies(
    pd.DataFrame({"u": RNG.normal(size=400), "v": RNG.normal(size=400), "g": RNG.choice(list("abc"), 400)})
)
Y = np.where(RNG.random(400) < expit(X["u"] + 2 * X["g_c"] - 1), "yes", "no")


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.usefixtures("unchecked_shapes")
def test_passes_estimator_checks():
    expected_failures = {
        "check_sample_weight_equivalence_on_dense_data": "Many models separate its 15 rows equally well."
    }
    checks = check_estimator(SubsetClassifier(), on_skip=None, expected_failed_checks=expected_failures)
    assert {check["status"] for check in checks} <= {"passed", "skipped", "xfail"}


def test_integer_weights_match_repeated_rows():
    counts = np.random.default_rng(1).integers(0, 4, len(X))
    weighted = SubsetClassifier().fit(X, Y, sample_weight=counts)
    repeated = SubsetClassifier().fit(X.loc[X.index.repeat(counts)], Y.repeat(counts))
    assert_allclose(weighted.predict_proba(X), repeated.predict_proba(X), atol=1e-7)


@pytest.mark.parametrize("options", [{}, {"search": "vote", "rule": "plurality", "penalty": 5, "draws": 200}])
def test_classifier_matches_select_on_one_hot_features(options):
    fitted = SubsetClassifier(**options).fit(X, Y)
    expected = jaxsel.select("y ~ u + v + g_c", X.astype(float).assign(y=Y), family="binomial")
    assert list(X.columns[fitted.support_]) == expected.terms == ["u", "g_c"]
    assert_allclose(fitted.predict_proba(X)[:, 1], expected.fitted)
    assert list(fitted.predict(X)) == list(np.where(expected.fitted > 0.5, "yes", "no"))


def test_separation_warns_and_gives_finite_coefficients():
    with pytest.warns(ConvergenceWarning, match="perfectly by v"):
        fitted = SubsetClassifier().fit(X, X["v"] > 0)
    assert fitted.separated_ and fitted.result_ is None and np.isfinite(fitted.coef_).all()
    assert fitted.score(X, X["v"] > 0) > 0.98
