"""The search for the minimum sample size at which a simulated CV meets a target.

A squared CV is nearly proportional to `1 / n - 1 / N`. The search extrapolates with that relation until one size meets
the target and another does not, and then interpolates between the two.
"""

from collections.abc import Callable

import numpy as np

_RELATIVE_TOLERANCE = 0.02
"""The relative width of the bracket at which the search stops. It is below the Monte Carlo error of most studies."""

_MAX_GROWTH_FACTOR = 16


def _propose_next_size(cvs: dict[int, float], target: float, min_size: int, max_size: int) -> int | None:
    """Return the next sample size to evaluate, or None if the search has finished."""
    passing = min((n for n, cv in cvs.items() if cv <= target), default=None)
    failing = max((n for n in cvs if passing is None or n < passing), default=None)
    # The minimum change doubles with each evaluation, so that a poor extrapolation still brackets the target.
    growth = 2 ** (len(cvs) - 1)

    def extrapolate_size(n: int) -> int:
        return round(1 / ((1 / n - 1 / max_size) * (target / cvs[n]) ** 2 + 1 / max_size))

    if passing is None:
        assert failing is not None
        # A CV that has stopped decreasing indicates a bias that does not vanish with the sample size.
        has_plateaued = any(4 * n <= failing and cvs[failing] > 0.9 * cv and np.isfinite(cv) for n, cv in cvs.items())
        if failing == max_size or has_plateaued:
            return None
        guess = extrapolate_size(failing) if np.isfinite(cvs[failing]) else 2 * failing
        min_next_size = int(failing * (1 + _RELATIVE_TOLERANCE * growth)) + 1
        return min(max(guess, min_next_size), _MAX_GROWTH_FACTOR * failing, max_size)
    step = max(int(_RELATIVE_TOLERANCE * passing), 1)
    if passing == min_size or (failing is not None and passing - failing <= step):
        return None
    if failing is None:
        guess = extrapolate_size(passing) if cvs[passing] and passing < max_size else passing // 4
        return max(min(guess, passing - step * growth), min_size)
    failing_square, passing_square = cvs[failing] ** 2, cvs[passing] ** 2
    fraction = (failing_square - target**2) / (failing_square - passing_square) if np.isfinite(failing_square) else 0.5
    guess = round(1 / (1 / failing + float(np.clip(fraction, 0.1, 0.9)) * (1 / passing - 1 / failing)))
    return min(max(guess, failing + 1), passing - step)


def find_min_sample_sizes(
    compute_cvs: Callable[[int], np.ndarray], target: float, initial_size: int, min_size: int, max_size: int
) -> list[int]:
    """Search the sample size of every setting, sharing the evaluations between settings.

    Args:
        compute_cvs: Runs a study of one sample size, and returns each setting's CV, or infinity if it is undefined.
        target: The maximum CV.
        initial_size: The first size to evaluate.
        min_size: The minimum size.
        max_size: The size of a census.

    Returns:
        For each setting, the minimum size that meets `target` or, if none does, the size with the smallest CV.
    """
    trials = {initial_size: compute_cvs(initial_size)}

    def search_setting(setting: int) -> int:
        while True:
            cvs = {n: float(values[setting]) for n, values in trials.items()}
            if (n := _propose_next_size(cvs, target, min_size, max_size)) is None:
                return min(cvs, key=lambda n: (max(cvs[n], target), n))
            trials[n] = compute_cvs(n)

    return [search_setting(setting) for setting in range(len(trials[initial_size]))]
