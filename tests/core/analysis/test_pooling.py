"""Pooled statistics equal those of all the values together."""

import numpy as np
import pytest

import pytree_nb as pt
from pytree_nb.core._analysis.pooling import pooled_counts, pooled_moments


@pytest.mark.parametrize("scale", [1e-300, 1.0, 1e307])
def test_each_group_gets_the_moments_of_its_leaves_values(scale):
    numbers = np.random.default_rng(0)
    leaves = [numbers.normal(n, 1, 10 * n + 2) for n in range(4)]
    counts = np.array([*map(len, leaves), 0])
    means, stds = (scale * np.array([*map(f, leaves), np.nan]) for f in (np.mean, np.std))
    mean, std = pooled_moments(counts, means, stds, np.array([0, 0, 0, 1, 2]), 3)
    groups = [np.concatenate(leaves[:3]), leaves[3]]
    np.testing.assert_allclose(mean / scale, [*map(np.mean, groups), np.nan])
    np.testing.assert_allclose(std / scale, [*map(np.std, groups), np.nan])


def test_histograms_of_two_ranges_are_laid_side_by_side():
    found = pt.stats([np.arange(0, 1024) / 1024, np.arange(3072, 4096).repeat(3) / 1024])
    counts = pooled_counts([leaf.histogram for leaf in found.values()], 4)
    assert counts.tolist() == pytest.approx([1024, 0, 0, 3072])
