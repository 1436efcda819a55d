"""Newton's method with a backtracking line search, for one convex problem. It works under `jit` and `vmap`.

Source: Boyd and Vandenberghe (2004), Convex Optimization.
"""

from collections.abc import Callable
from typing import NamedTuple

from jaxsel._runtime.arrays import Array, xp
from jaxsel._runtime.control_flow import while_loop


class LineSearch[State](NamedTuple):
    """The line search along one Newton direction.

    Attributes:
        compute_merit: Maps a step length to a scalar, such as the objective or its directional derivative.
        max_merit: A step length is accepted if its merit is at most this value. A NaN merit is rejected.
        min_length: Backtracking stops at this step length. It is at most 1, and 1 disables backtracking.
        update_state: Maps the final step length and its merit to the next state.
    """

    compute_merit: Callable[[Array], Array]
    max_merit: Array
    min_length: Array | float
    update_state: Callable[[Array, Array], State]


def _backtrack[State](search: LineSearch[State]) -> State:
    """Try the step lengths 1, 1/2, 1/4, ... and return the state at the first accepted one."""

    def is_rejected(trial: tuple[Array, Array]) -> Array:
        length, merit = trial
        return ~(merit <= search.max_merit) & (length > search.min_length)

    def halve_length(trial: tuple[Array, Array]) -> tuple[Array, Array]:
        length = trial[0] / 2
        return length, search.compute_merit(length)

    # Starting from a rejected trial of length 2 traces `compute_merit` only once.
    dtype = search.max_merit.dtype
    initial_trial = xp.full((), 2, dtype), xp.full((), xp.nan, dtype)
    return search.update_state(*while_loop(is_rejected, halve_length, initial_trial))


def run_damped_newton[State](
    create_line_search: Callable[[State], LineSearch[State]],
    should_continue: Callable[[State], Array],
    initial_state: State,
    max_iterations: int,
) -> State:
    """Iterate from `initial_state` while `should_continue(state)` is true, at most `max_iterations` times.

    `create_line_search(state)` solves for the Newton direction at `state`. The caller checks the returned state for
    convergence.
    """
    return while_loop(
        lambda carry: should_continue(carry[0]) & (carry[1] < max_iterations),
        lambda carry: (_backtrack(create_line_search(carry[0])), carry[1] + 1),
        (initial_state, xp.int32(0)),
    )[0]
