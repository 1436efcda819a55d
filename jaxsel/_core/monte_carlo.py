"""The Monte Carlo error of a mean over draws that may be correlated, as those of a Markov chain are.

The variance of the mean of n draws is `(c_0 + 2 c_1 + 2 c_2 + ...) / n`, where `c_k` is their autocovariance at lag k.
The sum is truncated by Geyer's (1992) initial monotone sequence.
"""

import numpy as np
from jaxtyping import Float, Shaped

_MAX_BATCH_COUNT = 4096


def compute_monte_carlo_error(draws: Shaped[np.ndarray, "draws *quantities"]) -> Float[np.ndarray, "*quantities"]:
    """Estimate the standard error of each quantity's mean.

    Args:
        draws: The draws in sampling order, with chains concatenated. Differences between chain means then appear as
            autocorrelation, and increase the error.

    Returns:
        The standard error of each quantity; NaN if there is only one draw.
    """
    draw_count, *shape = draws.shape
    if draw_count < 2:
        return np.full(shape, np.nan)
    # Batching consecutive draws preserves the overall mean, and bounds the cost of the FFT.
    batch_size = -(-draw_count // _MAX_BATCH_COUNT)
    batch_count = draw_count // batch_size
    batch_means = draws[: batch_count * batch_size].reshape(batch_count, batch_size, -1).mean(1, dtype=float)
    spectrum = np.abs(np.fft.rfft(batch_means - batch_means.mean(0), 2 * batch_count, axis=0)) ** 2
    covariances = np.fft.irfft(spectrum, axis=0)[:batch_count] / (batch_count - 1)
    pair_sums = covariances[: batch_count - 1 : 2] + covariances[1::2]
    variance = 2 * np.minimum.accumulate(pair_sums.clip(min=0), axis=0).sum(0) - covariances[0]
    # Negative autocorrelation lowers the variance, but a short chain cannot estimate by how much, so it is bounded.
    variance = np.maximum(variance, covariances[0] / max(1, np.log10(batch_count)))
    return np.sqrt(variance * batch_size / draw_count).reshape(shape)
