import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.linear_model import Lasso, Ridge

import jaxsel
from jaxsel._runtime.arrays import use_numpy
from jaxsel.survey import CrossValidated, FixedModel, Frame, LassoModel, Rows, Sample
from jaxsel.survey.estimator import build_training
from jaxsel.survey.folds import Split
from jaxsel.survey.working_models.cross_validation import _assign_tuning_folds
from tests.references import make_regression_data

UNITS = make_regression_data(3, 500, 12, noise=2)
X = UNITS.drop(columns="y").to_numpy()[:60]
Y = UNITS.y.to_numpy()[:60]
WEIGHTS = np.random.default_rng(0).uniform(4, 12, 60)
CLUSTER = np.arange(60) // 2
GRID = np.array([1, 0.5, 0.2, 0.1, 0.05, 0.02, 0.005])
ALL = np.ones(12, bool)


def create_training(split=None):
    frame = Frame.of(X, Y)
    sample = Sample(np.arange(60), WEIGHTS, np.zeros(30), np.arange(30) // 10, 3, CLUSTER)
    return build_training(Rows(frame, frame.table, sample), split)


def compute_residuals(estimator_class, penalty, weights):
    """Compute the residual of every row, from a fit on columns standardised with `weights`."""
    values = np.column_stack([X, Y])
    centred = values - np.average(values, 0, weights)
    sd = np.sqrt(np.average(centred**2, 0, weights))
    scaled = centred / sd
    fit = estimator_class(penalty, tol=1e-12).fit(scaled[:, :-1], scaled[:, -1], weights / weights.sum())
    return (scaled[:, -1] - fit.predict(scaled[:, :-1])) * sd[-1]


def find_best_penalty(estimator_class, weights, fold):
    def compute_cv_error(penalty):
        return sum(
            (weights * (fold == f)) @ compute_residuals(estimator_class, penalty, weights * (fold != f)) ** 2
            for f in range(5)
        )

    return min(GRID, key=compute_cv_error)


def test_folds_preserve_clusters_and_balance_strata():
    with use_numpy():
        fold = _assign_tuning_folds(create_training(), 5)
    assert (fold[::2] == fold[1::2]).all()
    assert (np.bincount(CLUSTER // 10 * 5 + fold) == 4).all()


@pytest.mark.parametrize(
    ("estimator_class", "name", "model"),
    [
        (Lasso, "lasso", CrossValidated(LassoModel(ALL, 0.0), lassos=GRID)),
        (Ridge, "ridge", CrossValidated(FixedModel(ALL), ridges=GRID)),
    ],
)
def test_nested_cross_validation_matches_reference(estimator_class, name, model):
    with use_numpy():
        data = create_training(Split(CLUSTER % 3, 3))
        fold = _assign_tuning_folds(data, 5)
        choices = model.choose(data)
        assert model.penalties(data)[name] == find_best_penalty(estimator_class, WEIGHTS, fold)
    for fit_index, (columns, ridge) in enumerate(zip(choices.columns, choices.ridge, strict=True)):
        weights = WEIGHTS * (fit_index - 1 != CLUSTER % 3)
        x = (X - np.average(X, 0, weights))[:, columns]
        y = Y - np.average(Y, 0, weights)
        slopes = np.linalg.solve(x.T * weights @ x + np.diag(ridge[columns] * (weights @ x**2)), x.T * weights @ y)
        assert_allclose(
            y - x @ slopes,
            compute_residuals(estimator_class, find_best_penalty(estimator_class, weights, fold), weights),
            atol=1e-6,
        )


@pytest.mark.parametrize("options", [{"lasso": "cv"}, {"ridge": "cv", "criterion": "aic"}])
def test_estimate_is_invariant_to_seed_and_row_order(options):
    sample = UNITS.head(15)
    formula = "y ~ x0 + x1 + x2 + x3"
    first = jaxsel.estimate(formula, sample, population=UNITS, **options)
    second = jaxsel.estimate(formula, sample[::-1], population=UNITS, seed=1, **options)
    fixed = jaxsel.estimate(formula, sample, population=UNITS, **options | first.penalties)
    assert_allclose([second.table.estimate, fixed.table.estimate], [first.table.estimate] * 2)
    assert "Cross-validation selected" in " ".join(repr(first).split())
