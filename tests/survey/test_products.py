"""The unrolled products of a long study, against matrix products."""

from dataclasses import replace

import jax
import numpy as np
from numpy.testing import assert_allclose

from jaxsel._runtime.precision import compute_context
from jaxsel.survey import Frame
from jaxsel.survey.products import compute_cross_products, compute_sample_gram


def test_unrolled_products_equal_matrix_products():
    rng = np.random.default_rng(0)
    left, right = rng.normal(size=(2, 3, 21, 5))
    weights = rng.uniform(size=21)
    frame = replace(Frame.of(left[0, :, :3], left[0, :, 3]), unrolls_products=True)

    def compute_products(left, right):
        return compute_cross_products(frame, left, right), compute_sample_gram(frame, left, weights)

    with compute_context():
        cross_products, grams = jax.jit(jax.vmap(compute_products))(left, right)
    assert_allclose(cross_products, left.mT @ right)
    assert_allclose(grams, left.mT * weights @ left)
