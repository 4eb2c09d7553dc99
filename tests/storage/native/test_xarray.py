"""xarray opens a Zarr checkpoint of numbers."""

import numpy as np
import pytest
import xarray

import pytree_nb as pt


@pytest.mark.parametrize("compress", [False, True])
def test_xarray_sees_each_array_with_dimensions_of_its_own(tmp_path, compress):
    layer = {"w": np.eye(300, dtype="f4"), "w:0": np.arange(2), "none": np.ones((0, 2))}
    tree = {"w": np.zeros(5, "i1"), "scalar": np.array(2.0), "layer": layer, "step": 3}
    pt.save(tree, path := tmp_path / "m.zarr", compress=compress)
    found = xarray.open_datatree(path, engine="zarr", consolidated=False)
    assert found["layer/w"].dims == ("layer:w:0", "layer:w:1")
    names = {"w": tree["w"], "scalar": tree["scalar"], "layer/w": layer["w"]}
    for name, values in (
        names | {"layer/w%3A0": layer["w:0"], "layer/none": layer["none"]}
    ).items():
        np.testing.assert_array_equal(found[name].values, values, strict=True)
