import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from pytree_nb.core._analysis.curves import Curve


@given(st.lists(st.tuples(st.integers(-3, 20), st.floats())))
def test_a_curve_has_the_last_value_of_each_step_in_order(points):
    curve = Curve.of([x[0] for x in points], [x[1] for x in points])
    found = [curve.point(i) for i in range(len(curve))]
    np.testing.assert_equal(found, sorted(dict(points).items()))


def test_thinning_keeps_each_spike_each_break_and_both_ends():
    values = np.random.default_rng(0).random(200_000)
    odd = {1234: 500, 50_001: -7, 90_000: np.nan, 90_001: 9, 150_000: np.inf, 150_001: np.nan}
    values[list(odd)] = list(odd.values())
    thinned = Curve.of(np.arange(len(values)) * 3, values).thinned(100)
    assert len(thinned) < 420
    np.testing.assert_equal({step: thinned.at(step * 3) for step in odd}, odd)
    assert (thinned.steps[0], thinned.steps[-1]) == (0, 3 * 199_999)
    np.testing.assert_array_equal(thinned.values, values[thinned.steps // 3])
