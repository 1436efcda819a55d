import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.utils.estimator_checks import check_estimator

import jaxsel
from jaxsel.sklearn import SubsetRegressor, SubsetSelector

X = jaxsel.datasets.hald()
Y = X.pop("y")


@pytest.mark.parametrize("estimator", [SubsetSelector(), SubsetRegressor("vote", rule="plurality", draws=50)])
@pytest.mark.usefixtures("unchecked_shapes")
def test_passes_estimator_checks(estimator):
    assert {check["status"] for check in check_estimator(estimator, on_skip=None)} <= {"passed", "skipped"}


def test_selector_supports_feature_names_pipelines_and_grid_search():
    pipeline = make_pipeline(SubsetSelector(), LinearRegression()).set_output(transform="pandas").fit(X, Y)
    assert list(pipeline[-1].feature_names_in_) == ["x1", "x2"]
    assert_allclose(pipeline.predict(X), SubsetRegressor().fit(X, Y).predict(X))
    search = GridSearchCV(pipeline, {"subsetselector__max_size": [1, 2]}, cv=3, scoring="neg_mean_squared_error").fit(
        X, Y
    )
    assert search.best_params_ == {"subsetselector__max_size": 2}


@pytest.mark.parametrize("search", ["exhaustive", "backward", "vote"])
def test_any_one_hot_column_can_be_selected(search):
    rng = np.random.default_rng(0)
    x = pd.get_dummies(pd.DataFrame({name: rng.choice(list("abc"), 200) for name in ("g", "h")}), prefix_sep=": ")
    y = 2.0 * x["g: c"] - 3.0 * x["h: c"] + rng.standard_normal(200)
    fitted = SubsetRegressor(search, rule="plurality", penalty=5, draws=50).fit(x, y)
    assert_allclose(fitted.coef_ @ [-0.5, -0.5, 1, 0, 0, 0], 2, atol=0.3)
    if search != "backward":
        assert list(x.columns[fitted.support_]) == ["g: c", "h: c"]
        assert "`g: c` + `h: c`" in fitted.result_.table.index


def test_sample_weight_and_force_in_match_select():
    weights = np.arange(13) % 4 / 2
    expected = jaxsel.select("y ~ .", X.assign(y=Y), weights=weights, force_in="x3")
    for features, forced in ((X, "x3"), (X.to_numpy(), [2])):
        actual = SubsetRegressor(force_in=forced).fit(features, Y, sample_weight=weights)
        assert_allclose([actual.intercept_, *actual.coef_[actual.support_]], expected.coef)
    with pytest.raises(jaxsel.InputError, match="Unknown feature 'x9'"):
        SubsetRegressor(force_in=["x9"]).fit(X, Y)


def test_feature_named_y_is_accepted():
    fitted = SubsetSelector().fit(X.rename(columns={"x1": "y"}), Y)
    assert fitted.result_.terms == ["y", "x2"]
