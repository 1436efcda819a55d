"""Run every setting of a comparison, with a checkpoint if one is requested, and summarise the replicates."""

from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxsel._analysis.comparisons.batches import Outcomes
from jaxsel._analysis.comparisons.plan import ComparisonPlan
from jaxsel._analysis.studies.code_identity import compute_code_digests
from jaxsel._analysis.studies.study_identity import describe_value, hash_arrays
from jaxsel._core.errors import validate_integer
from jaxsel._runtime.trees import tree_concatenate
from jaxsel.regression.space import ModelSpace
from jaxsel.survey.study.checkpoint import Checkpoint, open_checkpoint
from jaxsel.survey.study.chunks import resume_replicates
from jaxsel.voting.rules import RULES, Rule

MAX_RESULT_BYTES = 2**31
"""The limit on the stored results of all replicates, settings and methods."""

_BYTES_PER_RESULT = 40
_SUMMARY_ELEMENT_COUNT = 2**22


class ComparisonRun(NamedTuple):
    """The results of one setting.

    Attributes:
        plan: The setting and the methods.
        outcomes: Every replicate. A failure has a NaN loss.
        term_counts: Replicates x methods x the counts of selected true terms and of selected other terms.
        true_term_counts: The number of terms with a nonzero true coefficient in each replicate.
        selection_counts: Methods x terms, the number of replicates that selected each term.
    """

    plan: ComparisonPlan
    outcomes: Outcomes
    term_counts: np.ndarray
    true_term_counts: np.ndarray
    selection_counts: np.ndarray


def unpack_terms(space: ModelSpace, packed_columns: np.ndarray) -> np.ndarray:
    """Convert packed column masks to term masks."""
    return space.terms_with(np.unpackbits(packed_columns, axis=-1, count=sum(space.term_widths)).view(bool))


def _collect_run(plan: ComparisonPlan, batches: Iterable[Outcomes]) -> ComparisonRun:
    outcomes = tree_concatenate(list(batches))
    outcomes = outcomes._replace(losses=np.where(np.isfinite(outcomes.losses), outcomes.losses, np.nan))
    space = plan.setting.predictors.problem.space
    term_counts = np.zeros((*outcomes.losses.shape[:2], 2), np.uint16)
    true_term_counts = np.zeros(len(term_counts), np.uint16)
    selection_counts = np.zeros((len(plan.methods), len(space.term_widths)), int)
    step = _SUMMARY_ELEMENT_COUNT // (8 * outcomes.columns[0].size + 1) + 1
    for start in range(0, len(term_counts), step):
        rows = slice(start, start + step)
        terms = unpack_terms(space, outcomes.columns[rows]) & ~np.isnan(outcomes.losses[rows, :, :1])
        true_terms = unpack_terms(space, outcomes.true_columns[rows])
        term_counts[rows, :, 0] = (terms & true_terms[:, None]).sum(2)
        term_counts[rows, :, 1] = (terms & ~true_terms[:, None]).sum(2)
        true_term_counts[rows] = true_terms.sum(1)
        selection_counts += terms.sum(0)
    return ComparisonRun(plan, outcomes, term_counts, true_term_counts, selection_counts)


def _normalise_option(value: Any) -> Any:
    """Convert a built-in rule to its name, and a mapping to sorted lists, which `describe_value` traverses."""
    if isinstance(value, Mapping):
        return [[name, _normalise_option(value[name])] for name in sorted(value)]
    return value.name if isinstance(value, Rule) and value in RULES.values() else value


def _describe_comparison(plans: list[ComparisonPlan]) -> dict[str, Any]:
    """Return the `settings` entry of the checkpoint's manifest."""
    first = plans[0]
    simulators = [plan.get_simulator(0) for plan in plans]
    problem = first.setting.predictors.problem
    methods = [list(map(_normalise_option, call)) for call in first.methods.values()]
    settings = {
        "entry_point": "compare",
        "data": [hash_arrays([simulator.x, simulator.root, simulator.offset]) for simulator in simulators],
        "coef": [hash_arrays([simulator.coef]) for simulator in simulators],
        "sigma": [hash_arrays([simulator.sigma]) for simulator in simulators],
        "terms": problem.formula.labels,
        "intercept": problem.formula.intercept,
        "needs": problem.space.needs.nonzero(),
        "methods": methods,
        "coverage": first.has_coverage,
        "seed": first.setting.seed,
        "code": compute_code_digests(methods),
    }
    return {name: describe_value(value) for name, value in (settings | dict(first.shared_options)).items()}


def run_comparison(plans: list[ComparisonPlan], replicates: Any, directory: Path | None) -> list[ComparisonRun]:
    """Run `replicates` replicates of each plan, resuming from the checkpoint in `directory` if it is not None."""
    result_bytes = _BYTES_PER_RESULT + plans[0].setting.predictors.problem.column_count // 8
    max_count = MAX_RESULT_BYTES // (result_bytes * len(plans) * len(plans[0].methods))
    count = validate_integer("replicates", replicates, 2, max_count)
    compiled_calls = [plan.compile_methods(count * len(plans)) for plan in plans]
    for plan, compiled in zip(plans, compiled_calls, strict=True):
        plan.check_host_methods(compiled)
    if directory is not None:
        open_checkpoint(directory, _describe_comparison(plans))
    runs = []
    for index, (plan, compiled) in enumerate(zip(plans, compiled_calls, strict=True)):
        checkpoint = None if directory is None else Checkpoint(directory, index, Outcomes)
        runs.append(_collect_run(plan, resume_replicates(partial(plan.run_range, compiled), count, checkpoint)))
    return runs
