"""A survey's design, weighting and variance method, as sentences for a methods section."""

from typing import Any

from jaxsel.results.calls import Unrecorded
from jaxsel.results.phrases.common import format_count, format_list, include_if, lowercase_first
from jaxsel.results.phrases.regressions import describe_constraints, describe_criterion, describe_search

MAX_LISTED_TERM_COUNT = 40

_VARIANCE_DESCRIPTIONS = {
    "crossfit": "were cross-fitted: each sampling unit's residual came from a model that was selected and fitted "
    "without it, which accounts for selection and fitting on the same sample. Degrees of freedom were reduced for "
    "leverage (Bell and McCaffrey, 2002) and for dominant units",
    "linearized": "were computed by Taylor linearization (Särndal et al., 1992)",
    "leverage-corrected": "were computed by Taylor linearization, with each residual corrected for its leverage "
    "(Bell and McCaffrey, 2002)",
    "jackknife": "came from a delete-one jackknife that repeated any calibration (Wolter, 2007)",
    "replicated": "came from the replicate weights, with any selection and calibration repeated in each (Wolter, 2007)",
    "naive": "came from the naive formula (King and Slud, n.d.), which treats the model as fixed",
}
_VARIANCE_NOTES = {
    "crossfit": "Standard errors are cross-fitted, which accounts for selecting and fitting the model on this sample.",
    "linearized": "Standard errors are linearized, and treat the model as fixed.",
    "leverage-corrected": "Standard errors are linearized, with each residual corrected for its leverage.",
    "jackknife": "Standard errors are from a jackknife that recalibrates each replicate, and treat the model as fixed.",
    "replicated": "Standard errors are from the replicate weights, which each repeat any selection and calibration.",
    "naive": "The standard error is King and Slud's naive one, which treats the model as fixed.",
}
_CALIBRATION_NAMES = {"linear": "linear (GREG) calibration", "raking": "raking", "logit": "logit calibration"}


def _describe_provided_options(options: dict[str, Any], **sentences: str) -> list[str]:
    """Format the sentence of each option that has a value, with that value in place of the braces."""
    used = {name: options[name] for name in sentences if options.get(name) not in (None, 0, [], [0])}
    return [sentences[name].format(format_list(value)) for name, value in used.items()]


def _describe_generated_replicates(options: dict[str, Any]) -> str:
    if options.get("replicate_weights") is not None:
        return ""
    if fay := options.get("fay"):
        return f"Replicate weights were made by balanced repeated replication, with Fay's coefficient {fay}."
    methods = {"bootstrap": "the rescaled bootstrap (Rao et al., 1992)", "brr": "balanced repeated replication"}
    method = methods.get(str(options.get("replicate_method")).lower())
    return include_if(method, f"Replicate weights were made by {method}.")


def _describe_sample_design(options: dict[str, Any]) -> list[str]:
    """Describe the design of the sample passed to `estimate` or `calibrate`."""
    return [
        *_describe_provided_options(
            options,
            strata="The sample was stratified by {}.",
            cluster="Its sampling units were given by {}.",
            weights="Design weights were taken from {}.",
            fpc="Finite population corrections were taken from {}.",
            probabilities="Selection probabilities were taken from {}.",
            response_rate="Nonresponse was treated as a further phase of sampling, at the rate {}.",
            replicate_weights="The design was represented by the replicate weights {}.",
        ),
        _describe_generated_replicates(options),
        include_if(
            options.get("lonely", "error") != "error",
            f'Strata of one sampling unit were handled by the rule "{options.get("lonely")}".',
        ),
    ]


def describe_study_design(options: dict[str, Any]) -> list[str]:
    """Describe the design by which `simulate` or `tune` drew its samples."""
    if designs := options.get("designs"):
        texts = [" ".join(describe_study_design(options | design | {"designs": None})) for design in designs.values()]
        return [f'In the design "{label}", {lowercase_first(text)}' for label, text in zip(designs, texts, strict=True)]
    sentences = _describe_provided_options(
        options,
        strata="Samples were stratified by {}.",
        allocation="The allocation to strata was {}.",
        take_all="These units were sampled with certainty: {}.",
        cluster="The sampling units were given by {}.",
        per_cluster="From each cluster, {} were drawn.",
        size="The inclusion probability was proportional to {}.",
        response="Each unit responded with the probability in {}.",
    )
    if isinstance(options.get("n"), Unrecorded):
        return [f"Samples were drawn by the design {options['n']}."]
    return sentences or ["Samples were simple random samples without replacement."]


def _list_grid_values(value: Any) -> list[Any]:
    """List an option's values. In a study, it may have several."""
    return value if isinstance(value, list) else [value]


def _describe_penalty(model: str, penalty: Any) -> str:
    penalties = _list_grid_values(penalty)
    values = ["a value chosen by cross-validation" if item == "cv" else str(item) for item in penalties]
    return include_if(any(penalties), f"{model}, with its penalty set to {' or '.join(values)}.")


def describe_weighting(options: dict[str, Any], totals: str) -> list[str]:
    """Describe the calibration to `totals`, and the selection of the working model."""
    calibration = _CALIBRATION_NAMES.get(options["calibration"], f"the method {options['calibration']}")
    targets = {
        "gaussian": f"the population totals of {totals}",
        "binomial": f"the population total of the probabilities from a logistic regression on {totals}",
    }
    target = ", or to ".join(targets[family] for family in _list_grid_values(options["family"]))
    criteria = [item for item in _list_grid_values(options["criterion"]) if str(item).lower() != "none"]
    criterion_names = " or by ".join(describe_criterion(item, in_full=True) for item in criteria)
    return [
        f"Weights were adjusted by {calibration} (Deville and Särndal, 1992) to {target}.",
        include_if(
            criteria, f"Terms were selected by {describe_search(options['search'])}, scored by {criterion_names}."
        ),
        *describe_constraints(options),
        include_if(options["bounds"], f"Each adjustment factor was bounded between {format_list(options['bounds'])}."),
        _describe_penalty("The working model was fitted by the lasso (McConville et al., 2017)", options["lasso"]),
        _describe_penalty("Slopes were shrunk by a ridge", options["ridge"]),
        *_describe_provided_options(
            options,
            coef_penalty="The criterion added a penalty of {} per unit of absolute standardised slope.",
            population_weights="The totals were estimated from a reference sample with the weights {}.",
            min_weight="Weights were at least {}.",
            max_weight="Weights were at most {}.",
            same_within="All members of one {} were given the same weight.",
            dispersion="The working variance was proportional to {}.",
        ),
    ]


def describe_calibration_methods(
    options: dict[str, Any], row_count: int, terms: list[str] | None, response: str
) -> list[str]:
    """Describe a sample, its design and its weighting. `terms` is None if the weights were not calibrated.

    `response` describes any nonresponse adjustment.
    """
    sentences = [
        f"The sample had {format_count(row_count, 'observation')}.",
        *_describe_sample_design(options),
        response,
    ]
    if terms is None and response:
        return sentences
    if terms is None:
        return [*sentences, "Estimates used the design weights without calibration (Horvitz and Thompson, 1952)."]
    return sentences + describe_weighting(options, format_list(terms, MAX_LISTED_TERM_COUNT) or "its size")


def describe_variance_method(method: Any) -> str:
    """Describe how the standard errors were computed."""
    return f"Standard errors {_VARIANCE_DESCRIPTIONS.get(method, f'came from the method {method}')}."


def summarize_variance_method(method: str) -> str:
    """Describe the standard errors of a calibrated estimate briefly, for a summary."""
    return _VARIANCE_NOTES.get(method, f"Standard errors are by the method {method}.")
