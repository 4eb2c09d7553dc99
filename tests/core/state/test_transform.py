"""A transform's result has its shape at once, and reads only what a slice needs."""

import numpy as np
from lazy_arrays import Counted

import pytree_nb as pt
from pytree_nb.core._state.transform import Transformed


class Transpose:
    def spec(self, inputs):
        return inputs[0]._replace(shape=inputs[0].shape[::-1])

    def cell(self, inputs):
        return inputs[0][::-1]

    def reader(self, inputs, readers):
        return lambda box: readers[0](box[::-1]).T


def test_a_plan_reads_nothing_and_a_slice_reads_its_own_box():
    values = np.arange(12.0).reshape(3, 4)
    source = Counted(values)
    turned = Transformed(Transpose(), [source])
    assert pt.plan({"w": turned}, {"w": np.zeros((4, 3))}).loaded == ["w"]
    assert not source.reads
    assert turned[1, :2].tolist() == [1, 5]
    assert source.reads == [(slice(0, 2), slice(1, 2))]


def test_transforms_chain_and_are_saved_like_any_array(tmp_path):
    values = np.arange(12.0).reshape(3, 4)
    once = Transformed(Transpose(), [values])
    pt.save([once, Transformed(Transpose(), [once])], tmp_path / "m.h5")
    assert [x.tolist() for x in pt.restore(tmp_path / "m.h5")] == [
        values.T.tolist(),
        values.tolist(),
    ]
