import pytest

import pytree_nb as pt


@pytest.fixture(params=[".h5", ".zarr"])
def saved(request, tmp_path):
    def save(tree, **options):
        pt.save(tree, path := tmp_path / f"saved{request.param}", overwrite=True, **options)
        return path

    return save
