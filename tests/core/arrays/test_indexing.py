"""Indexing a lazy array gives what NumPy gives, and reads only the pieces that it touches."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

import pytree_nb as pt
from pytree_nb.core._arrays.spec import Spec


class Noted(pt.LazyArray):
    def __init__(self, values, cell):
        self.values, self.cell, self.read = values, cell, 0

    _spec = property(lambda self: Spec(self.values.shape, self.values.dtype))
    _cell = property(lambda self: self.cell)

    def _reader(self):
        def read(box):
            self.read += self.values[box].size
            return self.values[(*box, ...)].copy()

        return read


@st.composite
def indices(draw, shape):
    parts = []
    for n in shape:
        kinds = [st.slices(n), arrays.arrays(bool, n)]
        if n:
            kinds += [
                st.integers(-n, n - 1),
                st.lists(st.integers(-n, n - 1), min_size=2, max_size=2),
            ]
            kinds += [st.integers(0, n - 1).map(np.array), st.just([[0], [n - 1], [0]])]
        parts.append(draw(st.one_of(kinds)))
    start, stop = sorted(draw(st.integers(0, len(shape))) for _ in range(2))
    parts[start:stop] = draw(st.sampled_from([[...], [arrays.arrays(bool, shape[start:stop])]]))
    parts = [draw(x) if isinstance(x, st.SearchStrategy) else x for x in parts]
    parts.insert(draw(st.integers(0, len(parts))), draw(st.sampled_from([None, True, False, ()])))
    return tuple(x for x in parts if type(x) is not tuple)


@given(st.data(), arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=7))
def test_any_index_gives_what_numpy_gives(data, shape):
    values, index = np.arange(np.prod(shape)).reshape(shape), data.draw(indices(shape))
    lazy = Noted(values, tuple(data.draw(st.integers(1, 4)) for _ in shape))
    try:
        expected = values[index]
    except IndexError:
        with pytest.raises(IndexError):
            lazy[index]
    else:
        np.testing.assert_array_equal(lazy[index], expected, strict=True)


@pytest.mark.parametrize(
    ("index", "most"),
    [([5, 6], 20), ([990, 5], 20), (np.array(5), 10), ((5, [1, 3]), 3), (np.s_[::500], 20)],
)
def test_it_reads_what_it_touches_and_keeps_no_more_alive(index, most):
    lazy = Noted(np.ones((1000, 10)), (100, 10))
    found = lazy[index]
    assert lazy.read <= most
    assert (found if found.base is None else found.base).size == found.size


def test_a_field_is_taken_by_its_name():
    values = np.array([(1, 2.0)], "i4,f4")
    assert Noted(values, (1,))["f1"].tolist() == [2.0]


@pytest.mark.parametrize("index", [(np.arange(100),) * 2, np.eye(100, dtype=bool)])
def test_a_diagonal_reads_only_the_cells_that_it_crosses(index):
    lazy = Noted(np.arange(10_000).reshape(100, 100), (10, 10))
    assert lazy[index].tolist() == list(range(0, 10_000, 101))
    assert lazy.read == 1000


@pytest.mark.parametrize("rows", [[1], [1, 0], [True, False], 1])
def test_a_tensor_is_the_index_that_numpy_takes_it_for(rows):
    import torch

    values, index = np.arange(6).reshape(2, 3), torch.tensor(rows)
    np.testing.assert_array_equal(Noted(values, (1, 3))[index], values[index], strict=True)
