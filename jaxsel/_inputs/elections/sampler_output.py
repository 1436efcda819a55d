"""Extract a regression's coefficients and sigma from the named variables that a sampler returns.

NumPyro returns a mapping of sites, and PyMC and Bambi return ArviZ data. Other variables, such as hyperparameters, are
ignored. The draws of each chain stay contiguous and in order, so that their autocorrelation can be estimated.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from jaxsel._core.errors import InputError, quote_names
from jaxsel.regression.posterior import Draws

_INTERCEPT_NAMES = "Intercept", "intercept", "(Intercept)"
_AMBIGUOUS_INTERCEPT_NAMES = "alpha", "a", "b0", "beta0", "beta_0"
_SLOPE_NAMES = "beta", "betas", "b", "coef", "coefs", "w"
_LEVEL_PATTERN = re.compile(r"\[(?:T\.)?(.*?)\](?=:|$)")

_LABEL_HINT = (
    "Name a site after each design column, or label a vector's entries: "
    "jaxsel.Draws(pandas.DataFrame(beta, columns=...), sigma)."
)


class _Site(NamedTuple):
    """One variable. `values` has draws on its first axis, and `labels` names the entries of a labelled vector."""

    values: np.ndarray
    labels: list[str] | None = None


def _read_arviz_sites(dataset: Any) -> dict[str, _Site]:
    """Read the variables of a posterior group, or of the result of `arviz.extract`."""
    draw_dims = ["sample"] if "sample" in dataset.dims else ["chain", "draw"]
    if not set(draw_dims) <= set(dataset.dims):
        raise InputError(
            f"The posterior has the dimensions {quote_names(dataset.dims)}, without chain and draw, or sample."
        )
    if "sample" in dataset.dims and {"chain", "draw"} <= set(dataset.coords):
        dataset = dataset.isel(sample=np.lexsort((dataset["draw"].values, dataset["chain"].values)))
    sites = {}
    for name, variable in dataset.data_vars.items():
        if set(draw_dims) <= set(variable.dims):
            variable = variable.transpose(*draw_dims, ...)
            values = variable.values.reshape(-1, *variable.shape[len(draw_dims) :])
            entries = variable[variable.dims[-1]].values
            is_labelled = values.ndim == 2 and not np.array_equal(entries, np.arange(len(entries)))
            sites[str(name)] = _Site(values, list(map(str, entries)) if is_labelled else None)
    return sites


def _read_mapping_sites(samples: Mapping[str, Any], scalars: Sequence[str]) -> dict[str, _Site]:
    """Read the variables of a mapping. The shape of any of `scalars` shows whether the draws are grouped by chain."""
    shapes = [np.shape(samples[name]) for name in scalars if name in samples]
    shape = min(
        shapes or [np.shape(values)[:-1] for values in samples.values() if np.ndim(values) > 1], key=len, default=()
    )
    sites = {}
    for name, values in samples.items():
        values = np.atleast_1d(np.asarray(values))
        has_draws = values.shape[: len(shape)] == shape
        sites[str(name)] = _Site(values.reshape(-1, *values.shape[len(shape) :]) if has_draws else values)
    return sites


def _normalize_term(term: str) -> str:
    """Remove spaces, backticks and the `np.` prefix, which Bambi's formulas need for functions such as `log`."""
    return re.sub(r"[ `]|\bnp\.(?=\w+\()", "", term)


def _match_term_columns(name: str, site: _Site, columns_by_term: Mapping[str, list[str]]) -> list[str]:
    """Return the design columns of a site that is named after a term.

    Bambi labels the entries of a factor by level, those of an interaction as "b, v", and those of a basis by index.
    """
    columns = columns_by_term[_normalize_term(name)]
    if site.labels is None:
        if site.values.shape[1:] not in ((len(columns),), () if len(columns) == 1 else None):
            raise InputError(
                f"The posterior's '{name}' has shape {site.values.shape}, but that term has {quote_names(columns)}."
            )
        return columns
    by_levels = {", ".join(_LEVEL_PATTERN.findall(column)): column for column in columns} | {
        column: column for column in columns
    }
    if unknown := [label for label in site.labels if label not in by_levels]:
        raise InputError(
            f"The posterior's '{name}' has {quote_names(unknown)}, but that term has {quote_names(columns)}. "
            "Use the same first level for the factor in both."
        )
    return [by_levels[label] for label in site.labels]


def _match_named_columns(sites: Mapping[str, _Site], names: Sequence[str]) -> tuple[dict[str, np.ndarray], list[str]]:
    """Return the draws of each design column that a site or an entry is named after, and the unmatched sites."""
    columns_by_term = defaultdict(list)
    for column in names:
        for term in {column, _LEVEL_PATTERN.sub("", column)}:
            columns_by_term[_normalize_term(term)].append(column)
    draws_by_column: dict[str, np.ndarray] = {}
    unused = []
    for name, site in sites.items():
        if set(site.labels or ()) & set(names):
            entries = [
                "Intercept" if label in _INTERCEPT_NAMES and label not in names else label
                for label in site.labels or ()
            ]
            if unknown := [entry for entry in entries if entry not in names]:
                raise InputError(f"The posterior's '{name}' has {quote_names(unknown)}, which the formula lacks.")
        elif _normalize_term(name) in columns_by_term:
            entries = _match_term_columns(name, site, columns_by_term)
        else:
            unused.append(name)
            continue
        if duplicates := [entry for entry in entries if entry in draws_by_column]:
            raise InputError(f"More than one of the posterior's variables covers {quote_names(duplicates)}. Keep one.")
        draws_by_column |= dict(zip(entries, np.reshape(site.values, (-1, len(entries))).T, strict=True))
    return draws_by_column, unused


def _match_unlabelled_vector(sites: Mapping[str, _Site], missing: list[str]) -> dict[str, np.ndarray]:
    """Match `missing`, in order, to the unique unlabelled vector of that length. Return {} if there is none."""
    vectors = [name for name, site in sites.items() if site.labels is None and site.values.shape[1:] == (len(missing),)]
    conventional = [name for name in vectors if name in _SLOPE_NAMES]
    if len(conventional or vectors) > 1:
        raise InputError(
            f"Any of the posterior's {quote_names(conventional or vectors)} could be the coefficients. Keep one."
        )
    return dict(zip(missing, sites[(conventional or vectors)[0]].values.T, strict=True)) if vectors else {}


def extract_draws(output: Any, names: Sequence[str], response: str, has_sigma: bool = True) -> Draws:
    """Extract the draws of the columns `names`, and of sigma if `has_sigma`, from a mapping, a table or a Dataset."""
    variables = list(map(str, output))
    sigma = next((name for name in ("sigma", f"{response}_sigma") if name in variables and has_sigma), None)
    if sigma is None and has_sigma:
        raise InputError(
            f"The posterior lacks 'sigma', the errors' standard deviation; it has {quote_names(variables)}."
        )
    scalars = [sigma] if sigma else [*names, *_INTERCEPT_NAMES, *_AMBIGUOUS_INTERCEPT_NAMES]
    sites = _read_arviz_sites(output) if hasattr(output, "data_vars") else _read_mapping_sites(output, scalars)
    draws_by_column, unused = _match_named_columns({name: site for name, site in sites.items() if name != sigma}, names)
    unused_sites = {name: sites[name] for name in unused}
    scalars = [
        name
        for name in (*_INTERCEPT_NAMES, *_AMBIGUOUS_INTERCEPT_NAMES)
        if name in unused_sites and unused_sites[name].values.ndim == 1
    ]
    if "Intercept" in names and "Intercept" not in draws_by_column:
        # A vector that is long enough to include the intercept takes precedence over an ambiguous name.
        if not set(scalars) & set(_INTERCEPT_NAMES):
            draws_by_column |= _match_unlabelled_vector(
                unused_sites, [name for name in names if name not in draws_by_column]
            )
        if "Intercept" not in draws_by_column and scalars:
            draws_by_column["Intercept"] = unused_sites[scalars[0]].values
    if missing := [name for name in names if name not in draws_by_column]:
        draws_by_column |= _match_unlabelled_vector(unused_sites, missing)
    if missing := [name for name in names if name not in draws_by_column]:
        raise InputError(f"The posterior lacks {quote_names(missing)}; it has {quote_names(variables)}. {_LABEL_HINT}")
    reference_draws = sites[sigma].values if sigma else draws_by_column[names[0]]
    if mismatched := [name for name in names if len(draws_by_column[name]) != len(reference_draws)]:
        raise InputError(
            f"The posterior has {len(reference_draws):,} draws of {sigma or names[0]}, "
            f"but a different number of {quote_names(mismatched)}."
        )
    return Draws(pd.DataFrame({name: draws_by_column[name] for name in names}), reference_draws if sigma else None)
