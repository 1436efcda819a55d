"""Run the replicates of one setting: compiled methods in one program, and the others through the entry points."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import Partial

from jaxsel._analysis.comparisons import batches
from jaxsel._analysis.comparisons.batches import Outcomes
from jaxsel._analysis.comparisons.compilation import CompiledCall, EntryPoints, can_compile_design, compile_calls
from jaxsel._analysis.comparisons.host import HostReplicate, extract_fit
from jaxsel._core.errors import InputError
from jaxsel._inputs.comparisons.methods import MethodCall, group_calls
from jaxsel._inputs.comparisons.settings import POSTERIOR_BLOCK_SIZE, Setting
from jaxsel._inputs.elections.draws import is_average
from jaxsel._runtime.arrays import use_numpy
from jaxsel._runtime.devices import get_device_count, is_on_cpu
from jaxsel._runtime.dispatch import Stage, should_compile, use_jax_for_sampling
from jaxsel._runtime.kernels import use_low_optimization
from jaxsel._runtime.padding import round_up_to_power_of_two
from jaxsel._runtime.random_keys import create_key
from jaxsel._runtime.sharding import copy_to_device
from jaxsel._runtime.trees import tree_take
from jaxsel.regression.simulation.data_sets import DataSet, Simulator
from jaxsel.regression.simulation.fitters import CustomFitter
from jaxsel.survey.study.chunks import compute_batch_size, run_compiled_chunks, run_host_chunks

_PROBE_COUNT = 20
"""A method that fails on each of this many first replicates is an error."""
_FITS_PER_VOTE = 4
"""A vote costs about this many more fits than a search."""
_MAX_LOW_OPTIMIZATION_ELEMENTS = 2e6
_MAX_POISSON_COUNT = 10**6
"""JAX samples Poisson counts in float32."""

type CompiledGroups = list[tuple[list[int], CompiledCall]]
"""Each compiled call, after the indices of the methods that it outputs. Those that use NumPy are last."""


class ComparisonPlan:
    """The methods of a comparison on one setting.

    Args:
        setting: The setting.
        methods: The methods, by label.
        entry_points: The functions that run a method on the host.
        shared_options: The keywords that every call to them receives.
        has_coverage: Whether to compute intervals, which only the entry points do.

    Attributes:
        selects_model: A mask of the methods that select one model.
    """

    def __init__(
        self,
        setting: Setting,
        methods: dict[str, MethodCall],
        entry_points: EntryPoints,
        shared_options: Mapping[str, Any],
        has_coverage: bool,
    ) -> None:
        self.setting = setting
        self.methods = methods
        self.shared_options = shared_options
        self.has_coverage = has_coverage
        self._calls = list(methods.values())
        self.selects_model = np.array([call.selects_model for call in self._calls])
        self._entry_points = entry_points
        self._cached_simulator = 0, setting.build_simulator(0)

    def get_simulator(self, index: int) -> Simulator:
        """Return the simulator of replicate `index`."""
        cached = self._cached_simulator
        if (block_index := self.setting.get_block_index(index)) != cached[0]:
            cached = self._cached_simulator = block_index, self.setting.build_simulator(block_index)
        return cached[1]

    def draw_replicate(self, index: int) -> HostReplicate:
        """Draw replicate `index` on the host."""
        simulator = self.get_simulator(index)
        with use_jax_for_sampling(), use_low_optimization():
            data = jax.device_get(batches.draw_data_set(simulator, create_key(self.setting.seed), np.int64(index)))
        if self.setting.family == "poisson" and not 0 <= data.y.min() <= data.y.max() <= _MAX_POISSON_COUNT:
            raise InputError(
                f"A simulated count exceeds {_MAX_POISSON_COUNT:,}. Reduce coef, which is on the log scale."
            )
        return HostReplicate(self.setting, simulator.add_fixed_arrays(data), self._entry_points, self.shared_options)

    def _split_by_simulator(self, indices: range) -> list[range]:
        if not is_average(self.setting.truth):
            return [indices] if indices else []
        starts = [indices.start, *(index for index in indices[1:] if not index % POSTERIOR_BLOCK_SIZE)]
        return [block for block in map(range, starts, [*starts[1:], indices.stop]) if block]

    def draw_data_sets(self, count: int) -> DataSet:
        """Draw the first `count` replicates as one batch."""
        key = create_key(self.setting.seed)
        with use_low_optimization():
            blocks = [
                batches.draw_data_sets(self.get_simulator(block.start), key, np.array(block))
                for block in self._split_by_simulator(range(count))
            ]
        keys = jnp.concatenate([batch.key for batch in blocks])
        arrays = jax.tree.map(lambda *leaves: np.concatenate(leaves), *(batch._replace(key=None) for batch in blocks))
        return arrays._replace(key=keys)

    def compile_methods(self, replicate_count: int) -> CompiledGroups:
        """Build the compiled calls. A user's module is always compiled."""
        _, _, problem, root = self.setting.predictors
        calls = self._calls
        compiled = [
            ([index], CompiledCall(CustomFitter(call.output), problem.column_count**2))
            for index, call in enumerate(calls)
            if call.kind == "module"
        ]
        is_eligible = self.setting.family == "gaussian" and not self.has_coverage
        groups = group_calls(calls, range(len(calls)))
        fit_count = replicate_count * sum(1 + (calls[group[0]].kind == "vote") * _FITS_PER_VOTE for group in groups)
        if is_eligible and should_compile(Stage.STUDY, fit_count) and can_compile_design(problem, root):
            for group in groups:
                if call := compile_calls(problem, [calls[index] for index in group], self._entry_points):
                    # NumPy finishes a few thousand searches before XLA could compile one.
                    uses_numpy = not should_compile(Stage.RESAMPLED_SEARCH, replicate_count * call.numpy_size)
                    compiled.append((group, call._replace(uses_numpy=uses_numpy)))
        return sorted(compiled, key=lambda item: item[1].uses_numpy)

    def check_host_methods(self, compiled: CompiledGroups) -> None:
        """Raise `InputError` for a method that is not compiled and fails on each of the first replicates."""
        pending = sorted(set(range(len(self._calls))).difference(*(group for group, _ in compiled)))
        groups = group_calls(self._calls, pending)
        for index in range(_PROBE_COUNT):
            if not groups:
                return
            replicate = self.draw_replicate(index)
            for group in list(groups):
                calls = [self._calls[method_index] for method_index in group]
                try:
                    result = replicate.run_call(calls)
                    if calls[0].kind == "function":
                        replicate.extract_coefficients(result)
                    groups.remove(group)
                except InputError as error:
                    if index == _PROBE_COUNT - 1:
                        raise InputError(f"The method '{list(self.methods)[group[0]]}' cannot run. {error}") from error

    def _run_on_host(self, index: int, compiled: Outcomes | None = None) -> Outcomes:
        """Run the methods that have a NaN loss in `compiled`, which is a batch of one. None runs every method."""
        calls = self._calls
        is_pending = np.array([call.kind != "module" for call in calls])
        if compiled is not None and not (is_pending := is_pending & np.isnan(compiled.losses[0, :, 0])).any():
            return compiled
        replicate = self.draw_replicate(index)
        coef = np.full((len(calls), len(replicate.data.coef)), np.nan)
        interval_counts = np.zeros((len(calls), 3), np.uint16)
        for group in group_calls(calls, np.flatnonzero(is_pending).tolist()):
            # The entry points reject some data sets, such as those with complete separation.
            with suppress(InputError):
                result = replicate.run_call([calls[method_index] for method_index in group])
                for method_index in group:
                    with suppress(InputError):
                        fit = extract_fit(calls[method_index], result)
                        coef[method_index] = replicate.extract_coefficients(fit)
                        interval_counts[method_index] = self.has_coverage and replicate.count_covering_intervals(fit)
        with use_numpy():
            outcome = batches.evaluate_coefficients(self.get_simulator(index), replicate.data, coef)
        outcome = tree_take(outcome._replace(interval_counts=interval_counts), np.newaxis)
        if compiled is not None:
            outcome.losses[:, ~is_pending] = compiled.losses[:, ~is_pending]
            outcome.columns[:, ~is_pending] = compiled.columns[:, ~is_pending]
        return outcome

    def _run_compiled(self, compiled: CompiledGroups, indices: range, replicate_count: int) -> Iterator[Outcomes]:
        """Run `indices`, which share a simulator, and are part of a range of `replicate_count` replicates."""
        simulator, key = self.get_simulator(indices.start), create_key(self.setting.seed)
        element_counts = [simulator.element_count, *(call.element_count for _, call in compiled)]
        is_short = replicate_count * sum(element_counts) < _MAX_LOW_OPTIMIZATION_ELEMENTS
        batch = compute_batch_size(max(element_counts))
        if not is_on_cpu():
            batch = min(batch, round_up_to_power_of_two(len(indices), 256) * get_device_count())
        method_indices = [index for group, _ in compiled for index in group]
        order = np.full(len(self._calls), -1)
        order[method_indices] = np.arange(len(method_indices))
        traced = copy_to_device((simulator, [call.fitter for _, call in compiled if not call.uses_numpy]))
        if not (numpy_fitters := [call.fitter for _, call in compiled if call.uses_numpy]):
            return run_compiled_chunks(Partial(batches.run_batch, *traced, order, key), indices, batch, is_short)
        chunks = run_compiled_chunks(Partial(batches.start_batch, *traced, key), indices, batch, is_short)
        return map(partial(batches.finish_batch, simulator, numpy_fitters, order), chunks)

    def _finish_on_host(self, outcomes: Outcomes, indices: range) -> Iterator[Outcomes]:
        def finish_replicate(index: int) -> Outcomes:
            return self._run_on_host(index, tree_take(outcomes, [index - indices.start]))

        if np.isnan(outcomes.losses[:, [call.kind != "module" for call in self._calls]]).any():
            return run_host_chunks(finish_replicate, indices)
        return iter([outcomes])

    def run_range(self, compiled: CompiledGroups, indices: range) -> Iterator[Outcomes]:
        """Yield the replicates at `indices` in order. `compiled` is the result of `compile_methods`."""
        if not compiled:
            yield from run_host_chunks(self._run_on_host, indices)
            return
        for block in self._split_by_simulator(indices):
            start = block.start
            for outcomes in self._run_compiled(compiled, block, len(indices)):
                yield from self._finish_on_host(outcomes, range(start, start + len(outcomes.losses)))
                start += len(outcomes.losses)
