"""Validation of the calibration and working model options, and construction of the modules that they specify."""

from typing import Any

import numpy as np

from jaxsel._core.errors import InputError, validate_choice, validate_non_negative
from jaxsel._formula.encoding import Encoding
from jaxsel._inputs.options import (
    build_criterion,
    build_model_space,
    build_search,
    get_criterion_name,
    needs_full_model,
)
from jaxsel._inputs.samples.options import CalibrationOptions, ModelOptions, SpaceOptions
from jaxsel.regression.search.greedy import GreedySearch
from jaxsel.regression.space import ModelSpace
from jaxsel.survey.calibration import Calibration, Linear, Logit, Raking
from jaxsel.survey.estimator import VARIANCE_METHODS
from jaxsel.survey.folds import Folds
from jaxsel.survey.variance.method import VarianceMethod
from jaxsel.survey.working_models.choice import FixedModel, GreedyModel, WorkingModel
from jaxsel.survey.working_models.cross_validation import ELASTIC_NET_RIDGE_GRID, LASSO_GRID, RIDGE_GRID, CrossValidated
from jaxsel.survey.working_models.lasso import LassoModel
from jaxsel.survey.working_models.logistic import LogisticModel
from jaxsel.survey.working_models.searched import SearchedModel

_CALIBRATION_CLASSES: dict[str, Any] = {"linear": Linear, "raking": Raking, "logit": Logit}


def build_calibration(method: Any, bounds: Any) -> Calibration:
    """Build the method that the options `calibration` and `bounds` specify."""
    if isinstance(method, Calibration):
        if bounds is not None:
            raise InputError("A Calibration instance defines its own bounds, so omit bounds.")
        return method
    calibration_class = _CALIBRATION_CLASSES[validate_choice("calibration", method, _CALIBRATION_CLASSES)]
    values = np.asarray(bounds)
    if bounds is not None and (values.shape != (2,) or values.dtype.kind not in "iuf" or not values[0] < values[1]):
        raise InputError(f"bounds must be the minimum and the maximum g-weight, such as (0.5, 2), not {bounds!r}.")
    if calibration_class is Logit and (bounds is None or not -np.inf < values[0] < 1 < values[1] < np.inf):
        raise InputError("A logit calibration needs finite bounds on either side of 1, such as bounds=(0.5, 2).")
    return calibration_class(bounds)


def supports_sparse(calibration: CalibrationOptions, model: ModelOptions) -> bool:
    """Whether `SparseWeighting` implements these options."""
    method = calibration.calibration
    is_builtin = isinstance(method, str) or type(method) in _CALIBRATION_CLASSES.values()
    return is_builtin and not calibration.list_non_default("same_within", "dispersion") and not model.list_non_default()


def _is_cv(penalty: Any) -> bool:
    return isinstance(penalty, str) and penalty == "cv"


def validate_penalty(name: str, value: Any) -> Any:
    """Validate a penalty, which is a non-negative number or "cv"."""
    if isinstance(value, str) and not _is_cv(value):
        raise InputError(f'{name} must be a number, 0 or more, or "cv", not {value!r}.')
    return value if _is_cv(value) else validate_non_negative(name, value)


def build_working_space(options: SpaceOptions, encoding: Encoding, selects: bool) -> ModelSpace:
    """Build the space of working models that `options` allows."""
    return build_model_space(
        encoding,
        force_in=options.force_in,
        force_out=options.force_out,
        max_size=options.max_size,
        hierarchy=options.hierarchy,
        selects=selects,
    )


def list_selection_options(options: ModelOptions) -> list[str]:
    """List the options that have no effect without a criterion, given the other values in `options`."""
    has_lasso = bool(options.list_non_default("lasso"))
    names = ["search", "start", "coef_penalty", "max_size"]
    if options.force_out is None and not (has_lasso and options.force_in is not None):
        names.append("hierarchy")
    if not has_lasso:
        names.append("force_in")
    if not (has_lasso or _is_cv(options.ridge) or options.list_non_default("family")):
        names.append("folds")
    return names


def check_model_options(options: ModelOptions, has_criterion: bool) -> None:
    """Raise InputError if an option has the wrong type, or would have no effect."""
    if not isinstance(options.model, WorkingModel | None):
        raise InputError(f"model must be a jaxsel.survey.WorkingModel, not {options.model!r}.")
    if not (isinstance(options.folds, Folds | None) or hasattr(options.folds, "__len__")):
        raise InputError(f"folds must be a jaxsel.survey.Folds or a column, not {options.folds!r}.")
    if options.model is not None:
        if unused := [name for name in options.list_non_default() if name not in ("model", "folds")]:
            raise InputError(f"model determines the columns and the ridge, so omit {unused[0]}.")
    elif has_criterion and options.list_non_default("lasso"):
        raise InputError("The lasso selects the columns, so pass either lasso or a criterion.")
    elif not has_criterion and (unused := options.list_non_default(*list_selection_options(options))):
        raise InputError(f'{unused[0]} acts only through selection. Pass a criterion, such as "aic", or omit it.')


def validate_variance(variance: Any) -> str | VarianceMethod:
    """Validate the option `variance`: a method's name, or a module."""
    return variance if isinstance(variance, VarianceMethod) else validate_choice("variance", variance, VARIANCE_METHODS)


def _build_linear_model(options: ModelOptions, space: ModelSpace, row_count: int, intercept: bool) -> WorkingModel:
    # `CrossValidated` replaces the 0 of a penalty that is "cv".
    ridge = 0.0 if _is_cv(options.ridge) else validate_penalty("ridge", options.ridge)
    lasso = 0.0 if _is_cv(options.lasso) else validate_penalty("lasso", options.lasso)
    allowed_columns = ~space.forced_out[space.column_terms]
    if lasso or _is_cv(options.lasso):
        return LassoModel(allowed_columns, lasso, ridge, space.forced_in[space.column_terms])
    if options.criterion is not None:
        criterion = build_criterion(options.criterion, options.coef_penalty, space=space, rows=row_count)
        search = build_search(space, options.search, options.start)
    if options.criterion is None or not space.free.any():
        return FixedModel(allowed_columns, ridge)
    if not isinstance(search, GreedySearch):
        return SearchedModel(space, search, criterion, ridge)
    coefficient_count = space.widths[~space.forced_out].sum() + intercept
    if (search.starts_full or needs_full_model(criterion)) and coefficient_count >= row_count:
        raise InputError(
            f"This search fits the full model, whose {coefficient_count:,} coefficients need more than {row_count:,} "
            'rows. Use search="forward" with AIC or BIC.'
        )
    return GreedyModel(search, criterion, ridge)


def _build_logistic_model(options: ModelOptions, base_model: WorkingModel, intercept: bool) -> LogisticModel:
    if not intercept:
        raise InputError('A logistic GREG needs an intercept. Remove "0 +" or "- 1" from the formula.')
    if _is_cv(options.ridge) or _is_cv(options.lasso):
        raise InputError('"cv" is for a linear working model. With family="binomial", give the penalty as a number.')
    if isinstance(base_model, SearchedModel):
        raise InputError('With family="binomial", search must be forward, backward or stepwise.')
    if options.list_non_default("coef_penalty") or get_criterion_name(options.criterion) in ("cp", "adjr2"):
        raise InputError('cp, adjr2 and coef_penalty are for least squares. With family="binomial", use aic or bic.')
    return LogisticModel(base_model)


def build_working_model(
    options: ModelOptions, space: ModelSpace, row_count: int, intercept: bool
) -> WorkingModel | LogisticModel:
    """Build the working model that `options` specifies, for a sample of `row_count` rows."""
    if options.model is not None:
        return options.model
    model = _build_linear_model(options, space, row_count, intercept)
    if validate_choice("family", options.family, ("gaussian", "binomial")) == "binomial":
        return _build_logistic_model(options, model, intercept)
    if not (_is_cv(options.ridge) or _is_cv(options.lasso)):
        return model
    ridges = ELASTIC_NET_RIDGE_GRID if isinstance(model, LassoModel) else RIDGE_GRID
    return CrossValidated(
        model, LASSO_GRID if _is_cv(options.lasso) else None, ridges if _is_cv(options.ridge) else None
    )
