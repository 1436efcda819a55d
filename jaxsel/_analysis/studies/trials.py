"""The simulation studies, with deterministic selection, that initialise and evaluate `tune`."""

from collections.abc import Mapping, Sequence
from itertools import product
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxsel._analysis.studies.plan import StudyInputs, StudyPlan, StudyRun
from jaxsel._inputs.samples.options import ModelOptions
from jaxsel._inputs.studies.grid import Grid, SelectionRule
from jaxsel._inputs.studies.population import Population
from jaxsel._inputs.studies.sampler import Sampler
from jaxsel._runtime.dispatch import use_jax_for_sampling
from jaxsel._runtime.kernels import kernel, use_low_optimization
from jaxsel._runtime.random_keys import create_key
from jaxsel.regression.space import ModelSpace

Penalties = Mapping[str, float]
"""Penalty values, by their keyword in `simulate`."""


GRID_STREAM, DESCENT_STREAM, EVALUATION_STREAM = range(3)


class PenaltyRange(NamedTuple):
    """The search range of one penalty.

    Attributes:
        values: The grid of values to evaluate.
        unit: The scale below which gradient descent parameterises the penalty linearly.
        min_value: The minimum value at which the model keeps its kind. A lasso of 0 would be the full model.
    """

    values: tuple[float, ...]
    unit: float
    min_value: float = 0.0


PENALTY_RANGES = {
    "criterion": PenaltyRange((0.0, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0), 1.0),
    "lasso": PenaltyRange((0.0003, 0.001, 0.003, 0.01, 0.03, 0.1, 0.3, 1.0), 1e-3, 1e-6),
    "ridge": PenaltyRange((0.0, 0.001, 0.01, 0.03, 0.1, 0.3, 1.0, 10.0), 1e-3),
    "coef_penalty": PenaltyRange((0.0, 1.0, 3.0, 10.0, 30.0, 100.0, 300.0, 1000.0), 4.0),
}


@kernel()
def _split_stream_keys(key: Any) -> list[Any]:
    """Derive keys that are distinct from each other and from the sample keys of `simulate` for any seed."""
    return list(jax.random.split(jax.random.fold_in(key, 2**31), 4))


class TrialRunner:
    """Runs studies of one design and family on several independent streams of samples."""

    def __init__(
        self, population: Population, space: ModelSpace, sampler: Sampler, family: str, replicate_count: int, seed: int
    ) -> None:
        self._population = population
        self._space = space
        self._sampler = sampler
        self.family = family
        self._replicate_count = replicate_count
        self._seed = seed
        # Tuning uses no standard errors, so the cheapest method is sufficient.
        self._variance = "naive" if sampler.is_simple(sampler.options.n) and family == "gaussian" else "linearized"

    def get_stream_key(self, stream: int) -> Any:
        """Return the random key of sample stream `stream`."""
        with use_jax_for_sampling(), use_low_optimization():
            return _split_stream_keys(create_key(self._seed))[stream]

    def build_plan(self, rules: Sequence[Mapping[str, Any]], ridges: Sequence[float]) -> StudyPlan:
        """Build the plan that crosses `rules`, each a mapping of `SelectionRule` fields, with `ridges`."""
        grid = Grid(ModelOptions(), [SelectionRule(**rule, family=self.family) for rule in rules], list(ridges))
        inputs = StudyInputs(self._population, self._space, grid, self._variance)
        return StudyPlan(inputs, self._sampler, self._sampler.options.n)

    def build_comparison_plan(self, penalties: Penalties) -> StudyPlan:
        """Cross the rule of `penalties`, AIC, BIC and the full model (if feasible) with the tuned ridge and ridge 0."""
        rule = {name: value for name, value in penalties.items() if name != "ridge"}
        rules: list[Mapping[str, Any]] = [rule, {"criterion": "aic"}, {"criterion": "bic"}]
        ridges = [penalties.get("ridge", 0.0), 0.0]
        plan = self.build_plan(rules, ridges)
        return self.build_plan([*rules, {}], ridges) if plan.has_full_model else plan

    def run(self, stream: int, plan: StudyPlan) -> StudyRun:
        """Run `plan` on sample stream `stream`."""
        return plan.run(self.get_stream_key(stream), self._replicate_count)

    def evaluate_grid(self, penalties: Penalties, *varied: str) -> list[tuple[float, Penalties]]:
        """Return (RMSE, penalties) at each grid point of the `varied` penalties. The ridge varies fastest."""
        values = {name: PENALTY_RANGES[name].values if name in varied else [penalties[name]] for name in penalties}
        ridges = values.pop("ridge", [0.0])
        rules = [dict(zip(values, point, strict=True)) for point in product(*values.values())]
        run = self.run(GRID_STREAM, self.build_plan(rules, ridges))
        errors = np.nan_to_num(run.statistics["rmse"].ravel(), nan=np.inf)
        grid_points = [{name: rule.get(name, ridge) for name in penalties} for rule, ridge in product(rules, ridges)]
        return list(zip(errors.tolist(), grid_points, strict=True))
