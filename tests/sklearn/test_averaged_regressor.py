import pandas as pd
import pytest
from numpy.testing import assert_allclose
from sklearn.utils.estimator_checks import check_estimator

import jaxsel
from jaxsel.sklearn import AveragedRegressor
from tests.references import make_mixed_data

HALD = jaxsel.datasets.hald()
MIXED = make_mixed_data(0)


@pytest.mark.usefixtures("unchecked_shapes")
def test_passes_estimator_checks():
    checks = check_estimator(AveragedRegressor("g", max_size=2), on_skip=None)
    assert {check["status"] for check in checks} <= {"passed", "skipped"}


def test_regressor_averages_one_hot_columns_and_skips_constants():
    features = pd.get_dummies(MIXED.g, dtype=float).assign(x0=MIXED.x0, one=1.0)
    fitted = AveragedRegressor().fit(features, MIXED.x0 + 5 * features.c + MIXED.x2 / 4)
    assert fitted.result_.table.index[0] == "c + x0"
    assert (fitted.inclusion_[-1], fitted.coef_[-1], fitted.result_.n_models) == (0, 0, 14)
    regressor = AveragedRegressor().fit(HALD.drop(columns="y"), HALD.y)
    assert_allclose(regressor.predict(HALD.drop(columns="y")), jaxsel.average("y ~ .", HALD).predict(HALD))
