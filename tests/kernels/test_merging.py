import jax
import numpy as np
from assertions import assert_allclose

from jaxreg.kernels.least_squares.basis import ReferenceRow
from jaxreg.kernels.least_squares.merging import ReferencedMoments, merge_moments
from jaxreg.kernels.least_squares.moments import Moments


def compute_moments(X, Y, reference_index):
    reference = ReferenceRow(X[reference_index], Y[reference_index])
    Z, E = X - reference.x * [0, 1, 1], Y - reference.y
    counts = np.array(len(X)), np.array(float(len(X))), np.zeros(1, int)
    return ReferencedMoments(reference, Moments(Z.T @ Z, E.T @ Z, (E**2).sum(0), *counts, None))


def test_merged_moments_equal_one_pass_about_the_largest_partitions_reference(rng):
    X, Y = 1e8 + rng.normal(size=(60, 3)), 1e8 + rng.normal(size=(60, 1))
    X[:, 0] = 1
    partitions = [compute_moments(X[rows], Y[rows], 0) for rows in np.split(np.arange(60), [9, 50])]
    stacked = jax.tree.map(lambda *arrays: np.stack(arrays), *partitions)
    merged = merge_moments(stacked, np.zeros(3, int), 1)
    expected = compute_moments(X, Y, 9)
    jax.tree.map(lambda actual, value: assert_allclose(actual[0], value, 1e-12), merged, expected)
