"""A folder of stores becomes a store itself only with a remark."""

import os
import warnings

import pytest

import pytree_nb as pt

pytestmark = pytest.mark.filterwarnings("error::pytree_nb.PytreeWarning")


@pytest.mark.parametrize("inner", ["exp", "sweep/lr0.1/seed0"])
@pytest.mark.parametrize("options", [{}, {"best": ("loss", "min")}])
def test_the_first_save_to_the_parent_of_a_store_warns_and_saves(tmp_path, inner, options):
    pt.Store(tmp_path / inner).save({"w": 1})
    before = os.listdir(tmp_path)
    assert pt.Store(tmp_path).steps() == []
    with warnings.catch_warnings(record=True, action="always") as caught:
        store = pt.Store(tmp_path, keep_last=1, **options)
        store.save({"w": 2})
        store.save({"w": 3})
    (warning,) = caught
    assert warning.category is pt.PytreeWarning and warning.filename == __file__
    assert f"such as {tmp_path / inner}, and now becomes a store" in str(warning.message)
    assert (pt.restore(tmp_path), pt.restore(tmp_path / inner)) == ({"w": 3}, {"w": 1})
    assert [x for x in before if not (tmp_path / x).exists()] == []


def test_as_an_error_the_warning_leaves_a_plain_folder(tmp_path):
    pt.Store(tmp_path / "exp").save({"w": 1})
    with pytest.raises(pt.PytreeWarning):
        pt.Store(tmp_path).save({"w": 2})
    assert [x for x in os.listdir(tmp_path) if not x.startswith(".")] == ["exp"]


def test_a_folder_of_other_things_becomes_a_store_in_silence(tmp_path):
    pt.save({"w": 1}, tmp_path / "logs" / "m.zarr")
    (tmp_path / "notes").write_text("text")
    (tmp_path / "logs" / "store.json").write_text("{}")
    (tmp_path / "loop").symlink_to(tmp_path)
    assert pt.Store(tmp_path).save({"w": 2}) == 0


def test_a_misspelt_store_is_answered_with_the_near_one(tmp_path):
    pt.Store(tmp_path / "first").save({"w": 1})
    with pytest.raises(FileNotFoundError, match=r"Did you mean '.*/first'\?"):
        pt.Store(tmp_path / "frist").restore()
