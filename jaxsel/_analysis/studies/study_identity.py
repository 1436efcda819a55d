"""The settings that determine a study's replicates, as the JSON data that identifies its checkpoint."""

import dataclasses
import hashlib
import json
import re
from collections.abc import Iterable
from typing import Any

import equinox as eqx
import jax
import numpy as np

from jaxsel._analysis.studies.code_identity import compute_code_digests
from jaxsel._analysis.studies.plan import StudyPlan
from jaxsel._io.json_data import to_json_compatible

# Stored digests include these tags, which map to the fields of each public class by position. The tags must never
# change, so a field can be renamed but not reordered. Add a new field last, with a default: it is excluded from the
# digest while it has that value.
FIELD_TAGS = {
    "Clustered": ("design", "members", "sizes", "starts", "capacity"),
    "CoefficientPenalty": ("base", "weight"),
    "CrossValidated": ("model", "lassos", "ridges", "folds"),
    "FixedModel": ("columns", "ridge"),
    "Folds": ("count",),
    "GreedyModel": ("search", "criterion", "ridge"),
    "GreedySearch": ("space", "direction", "from_full"),
    "InformationCriterion": ("k", "per_log_n"),
    "LassoModel": ("columns", "lasso", "ridge", "unpenalised"),
    "Linear": ("bounds",),
    "LogisticModel": ("model",),
    "Logit": ("bounds",),
    "ModelSpace": ("term_widths", "has_hierarchy", "needs", "forced_in", "forced_out", "max_size"),
    "Nonresponse": ("design", "response"),
    "ProportionalToSize": ("units", "ends", "straddlers", "probabilities", "certain", "strata", "stratum_count"),
    "Raking": ("bounds",),
    "RandomisedSystematic": (
        *("units", "ends", "firsts", "tags", "random_bits", "place_bits", "stratum_start", "bundle_range"),
        *("certain", "probabilities", "strata", "stratum_count"),
    ),
    "Replicated": ("weights", "scale", "df"),
    "Sample": ("rows", "weights", "fraction", "strata", "stratum_count", "psu"),
    "Stratified": ("units", "lowest", "highest", "turn", "template"),
    "TwoStage": ("design", "members", "sizes", "per_cluster"),
}


def _get_tagged_fields(module: eqx.Module) -> dict[str, Any]:
    """Return a module's fields by stored tag. Fields that a user's class declares use their own names."""
    bases = [base for base in type(module).__mro__ if base.__module__.startswith("jaxsel.")]
    tags = next((FIELD_TAGS[base.__name__] for base in bases if base.__name__ in FIELD_TAGS), ())
    built_in_count = len(dataclasses.fields(bases[0])) if bases else 0
    tagged = {}
    for index, field in enumerate(dataclasses.fields(module)):
        value = getattr(module, field.name)
        if index < len(tags) or index >= built_in_count:
            tagged[tags[index] if index < len(tags) else field.name] = value
        elif field.metadata.get("fingerprinted", True) and describe_value(value) != describe_value(field.default):
            tagged[str(index)] = value
    return tagged


def describe_value(value: Any) -> Any:
    """Convert a setting to JSON data. A module becomes its public class name and a digest of its fields."""
    if isinstance(value, list):
        return [describe_value(item) for item in value]
    if isinstance(value, eqx.Module):
        fields = {tag: describe_value(field) for tag, field in _get_tagged_fields(value).items()}
        return {"class": type(value).__qualname__, "sha256": hashlib.sha256(json.dumps(fields).encode()).hexdigest()}
    if eqx.is_array(value):
        return to_json_compatible(np.asarray(value))
    # An object's address differs in each process. The setting "code" covers its content.
    text = json.dumps(to_json_compatible(getattr(value, "__qualname__", value)))
    return json.loads(re.sub(r" at 0x[0-9a-fA-F]+", "", text))


def hash_arrays(arrays: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for values in arrays:
        digest.update(b"none" if values is None else np.ascontiguousarray(values, "<f8").tobytes())
    return digest.hexdigest()


def _describe_optional_settings(plans: list[StudyPlan]) -> dict[str, Any]:
    """Return the settings that formats 1 and 2 lack. Each is None at its default, so those checkpoints still match."""
    population, _, grid, _, calibration = plans[0].inputs
    study = plans[0].study
    samplers = [plan.sampler for plan in plans]
    has_single_basic_design = len(set(samplers)) == 1 and not samplers[0].list_identity_arrays()
    designs = [hash_arrays([item.strata, item.cluster, item.size, *item.list_identity_arrays()]) for item in samplers]
    targets = study.targets and [
        population.statistic,
        [estimand.reference for estimand in study.targets.estimands],
        study.targets.quantiles and [*study.targets.quantiles, population.level],
        hash_arrays(filter(eqx.is_array_like, jax.tree.leaves((study.targets, study.keys)))),
    ]
    calibration_settings = [study.calibration, hash_arrays([study.dispersion, study.households])]
    return {
        "designs": None if has_single_basic_design else designs,
        "estimates": targets,
        "calibration": calibration_settings if calibration.list_non_default() else None,
        "lasso": [rule.lasso for rule in grid.rules] if any(rule.lasso for rule in grid.rules) else None,
        "family": [rule.family for rule in grid.rules] if grid.is_binomial else None,
        "folds": grid.options.folds,
    }


def describe_study(plans: list[StudyPlan], seed: int, dtype: np.dtype) -> dict[str, Any]:
    """Return the `settings` entry of a study's manifest."""
    population, space, grid, variance, _ = plans[0].inputs
    sampler = plans[0].sampler
    options = grid.options
    labels = np.array(population.formula.labels)
    criteria = [options.model or rule.criterion for rule in grid.rules[:: np.size(options.coef_penalty)]]
    modules = [criteria, options.search, options.folds, variance, plans[0].study.calibration]
    settings = {
        "data": hash_arrays(
            [*population.values, sampler.strata, sampler.cluster, sampler.size, population.true_slopes]
        ),
        "terms": labels,
        "intercept": population.frame.intercept,
        "hierarchy": space.has_hierarchy,
        "force_in": labels[space.forced_in],
        "force_out": labels[space.forced_out],
        "max_size": space.max_size,
        "search": options.search,
        "starts_full": plans[0].study.search.starts_full,
        "n": [plan.n for plan in plans],
        "criterion": criteria,
        "ridge": grid.ridges,
        "coef_penalty": options.coef_penalty,
        "variance": variance,
        "seed": int(seed),
        "dtype": dtype.name,
        "needs": space.needs.nonzero(),
        "code": compute_code_digests([*modules, population.options.statistic, [plan.n for plan in plans]]),
    }
    settings |= _describe_optional_settings(plans)
    return {name: describe_value(value) for name, value in settings.items() if value is not None}
