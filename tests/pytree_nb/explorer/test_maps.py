"""The figures of the run map, the treemap and a matrix's spectrum, beside NumPy's."""

from pathlib import Path

import numpy as np
import pytest
from widget_page import LISTING

import pytree_nb as pt
from pytree_nb._explorer import spectrum
from pytree_nb._explorer.explorer import Explorer
from pytree_nb._explorer.subjects import HeldSubject, open_saved

RNG = np.random.default_rng(0)


@pytest.fixture
def store(tmp_path):
    return pt.Store(tmp_path / "run")


class Map:
    """Gathers the slices, as the page does."""

    def __init__(self, source, figure, recorded=True):
        self.explorer = source if isinstance(source, Explorer) else Explorer(open_saved(source))
        self.asked = {"figure": figure, "recorded": recorded, "download": False}
        self.version, self.paths, self.steps, self.cells = 0, [], [], {}
        self.follow()

    def follow(self):
        self.explorer.answer("steps", {})
        while True:
            known = {"version": self.version, "steps": len(self.steps), "rows": len(self.paths)}
            self.last = reply = self.explorer.answer("map", self.asked | known)
            if reply["version"] != self.version:
                self.version, self.paths, self.steps, self.cells = reply["version"], [], [], {}
            self.paths += reply["paths"]
            self.steps += reply["steps"]
            values = iter(np.exp(np.frombuffer(reply["buffer"], "<f2").astype(float)).tolist())
            self.cells |= {(x, n): next(values) for n in reply["steps"] for x in self.paths}
            if len(self.steps) == reply["total"] or reply["download"]:
                return self

    def row(self, path):
        found = [self.cells.get((path, step), np.nan) for step in self.steps]
        return pytest.approx(found, rel=0.01, nan_ok=True)

    @property
    def trouble(self):
        return self.explorer.answer("trouble", {"recorded": self.asked["recorded"]})["trouble"]


def test_each_figure_is_that_of_the_recorded_arrays(store):
    sizes = {10: 2.0, 20: 4.0, 40: 3.0}
    for step, size in sizes.items():
        tree = {"weights": {"w": np.full(4, size), "b": np.full(2, step - 10.0)}}
        tree |= {"grads": {"w": np.full(step, 1e-6)}, "updates": {"w": np.full(4, 0.01)}}
        store.record(tree, step)
    growth = Map(store, "growth")
    assert growth.paths == ["weights/w", "weights/b"]
    assert (growth.row("weights/w"), growth.row("weights/b")) == ([1, 2, 1.5], [0, 1, 3])
    assert Map(store, "change").row("weights/w") == [np.nan, 1 / 10, 0.25 / 20]
    assert Map(store, "gradient").row("grads/w") == [1e-6 * step**0.5 for step in sizes]
    assert Map(store, "ratio").row("updates/w") == [0.01 / x for x in sizes.values()]


@pytest.mark.parametrize("recorded", [False, True])
def test_nan_a_late_leaf_and_the_first_trouble_are_as_check_has_them(store, recorded):
    for step in range(1, 9):
        tree = {"calm": np.ones((2, 2)), "wild": np.full((2, 2), 1.0 if step < 6 else 50.0)}
        tree["calm"][0] = np.nan if step == 8 else 1
        tree |= {"late": np.ones(3)} if step > 6 else {}
        (store.record if recorded else store.save)(tree, step)
    found = Map(store, "growth")
    assert found.row("calm") == [1] * 7 + [np.inf]
    assert found.row("late") == [np.nan] * 6 + [1, 1]
    assert Map(store, "nonfinite").row("calm") == [0] * 7 + [2]
    first = pt.check(store)[0]
    assert (first.step, first.path) == (6, "wild")
    assert found.trouble == {"step": 6, "path": "wild", "message": first.message, "others": 0}


def test_new_steps_add_to_the_map_and_a_rewind_replaces_it(store):
    for step in (1, 2):
        store.save({"w": np.full(2, float(step))}, step)
    found = Map(store, "growth")
    assert found.explorer.answer("poll", {}) == {"changed": False}
    store.save({"w": np.full(2, 3.0)}, 3)
    assert found.explorer.answer("poll", {}) == {"changed": True}
    assert (found.follow().last["steps"], found.row("w")) == ([3], [1, 2, 3])
    store.rewind(1)
    store.save({"w": np.full(2, 0.5)}, 2)
    assert found.follow().row("w") == [1, 0.5]


def test_records_and_checkpoints_have_a_map_each_and_a_damaged_record_is_counted(store):
    for step in (1, 2, 3):
        store.record({"r": np.ones(2)}, step)
    store.save({"c": np.ones(2)}, 2)
    next(Path(store.directory).glob("records/00000002*")).write_bytes(b"damaged")
    found = Map(store, "growth")
    assert (found.row("r"), found.last["unread"]) == ([1, np.nan, 1], 1)
    assert Map(store, "growth", recorded=False).cells == {("c", 2): 1}


def test_a_run_with_too_many_cells_is_thinned_and_says_so(store):
    for step in range(1, 11):
        store.record({"a": np.full(2, float(step)), "b": np.ones(2)}, step)
    explorer = Explorer(open_saved(store))
    explorer.timeline().most_cells = 6
    found = Map(explorer, "growth")
    assert (found.steps, found.row("a"), found.last["stride"]) == ([1, 5, 9], [1, 5, 9], 4)


@pytest.mark.parametrize("recorded", [True, False])
def test_a_thinned_map_misses_no_nan_or_inf(store, recorded):
    broken = {2: {"a": np.inf}, 3: {"a": np.nan}, 4: {"b": np.nan}, 10: {"a": np.nan}}
    explorer = None
    for step in range(1, 11):
        tree = {path: np.array([1, broken.get(step, {}).get(path, 1.0)]) for path in "ab"}
        (store.record if recorded else store.save)(tree, step)
        explorer = explorer or Explorer(open_saved(store))
        explorer.timeline().most_cells = 6
        found = Map(explorer, "growth")
    assert (found.steps, found.last["stride"]) == ([1, 2, 4, 5, 9, 10], 4)
    assert found.row("a") == [1, np.inf, 1, 1, 1, np.inf]
    assert found.row("b") == [1, 1, np.inf, 1, 1, 1]
    assert explorer.answer("trouble", {"recorded": recorded})["trouble"]["step"] == 2


def test_a_remote_run_is_downloaded_only_on_request(site, tmp_path):
    for step in (1, 2):
        np.savez(tmp_path / "m.npz", w=np.full(200_000, float(step)))
        site.files[f"step{step}.npz"] = (tmp_path / "m.npz").read_bytes()
    found = Map(pt.open_run([f"{site.url}/{name}" for name in site.files]), "growth")
    assert (found.steps, found.last["download"]) == ([], 1_600_000)
    found.asked["download"] = True
    assert found.follow().row("w") == [1, 2]


def blocks_of(tree, weight="bytes"):
    request = {"listing": LISTING, "weight": weight}
    return Explorer(HeldSubject(tree)).answer("treemap", request)["blocks"]


def test_a_treemap_counts_a_tied_array_once():
    shared = np.ones(6, "float16")
    tree = {"a.x": shared, "a.y": np.ones(1), "b": shared, "name": "text"}
    found = [(x["name"], x["parent"], x["weight"]) for x in blocks_of(tree)]
    assert found == [("", -1, 20), ("a", 0, 20), ("x", 1, 12), ("y", 1, 8)]
    assert blocks_of(tree, "size")[0]["weight"] == 7


def test_a_treemap_pools_the_parts_that_are_too_small_to_see():
    tree = {"big": np.ones(10_000)} | {f"w{i}": np.ones(1) for i in range(3000)}
    found = [(x["name"], x["weight"]) for x in blocks_of(tree, "size")]
    assert found == [("", 13_000), ("big", 10_000), ("3,000 small parts", 3000)]


def spectrum_of(*leaves, axes=(0, 1), index=(0, 0)):
    side = "difference" if leaves[1:] else "values"
    explorer = Explorer(*(HeldSubject({"w": x}) for x in leaves))
    return explorer.answer("spectrum", {"path": "w", "side": side, "axes": axes, "index": [*index]})


@pytest.mark.parametrize("scale", [1, 1e200, 1j])
@pytest.mark.parametrize("axes", [(0, 2), (2, 0)])
def test_a_slices_singular_values_and_norms_are_numpys(monkeypatch, axes, scale):
    monkeypatch.setattr(spectrum, "_STRIPE", 20)
    array = RNG.normal(size=(5, 2, 17))
    matrix = array[:, 1] if axes == (0, 2) else array[:, 1].T
    found, size = spectrum_of(array * scale, axes=axes, index=(0, 1, 0)), abs(scale)
    values = np.linalg.svd(matrix, compute_uv=False)
    shares = values / values.sum()
    assert found["singular"]["values"] == pytest.approx(values * size)
    assert found["singular"]["effectiveRank"] == pytest.approx(np.exp(-shares @ np.log(shares)))
    for name, axis in (("rows", 1), ("columns", 0)):
        assert found[name]["highs"] == pytest.approx(np.linalg.norm(matrix, axis=axis) * size)


def test_an_update_of_low_rank_shows_its_rank():
    base = RNG.normal(size=(40, 30))
    tuned = base + RNG.normal(size=(40, 3)) @ RNG.normal(size=(3, 30))
    assert len(spectrum_of(base, tuned)["singular"]["values"]) == 3


def test_a_matrix_with_nan_has_norms_that_point_to_it_and_to_its_dead_rows():
    matrix = np.ones((600, 3))
    matrix[500, 1], matrix[7] = np.nan, 0
    found = spectrum_of(matrix)
    assert (found["singular"], "NaN" in found["problem"]) == (None, True)
    rows = found["rows"]
    assert (rows["largest"], rows["zeros"], rows["lows"][7 // rows["by"]]) == (500, 1, 0)


def test_metadata_is_listed_and_a_long_list_is_cut(tmp_path):
    metadata = {"config": {"lr": 0.1}, "tokens": list(range(1000))}
    pt.save({"w": np.ones(1)}, tmp_path / "m.h5", metadata=metadata)
    (found,) = Explorer(open_saved(tmp_path / "m.h5")).answer("about", {})["sources"]
    assert dict(found["facts"])["format"] == "hdf5"
    assert dict(found["metadata"])["config/lr"] == "0.1"
    assert dict(found["metadata"])["tokens"].endswith("15, … 1,000 in all")


def test_a_run_with_no_arrays_has_an_empty_map_and_a_report(store, tmp_path):
    for step in (1, 2):
        store.save({}, step)
    found = Map(store, "growth")
    assert (found.steps, found.paths, found.trouble) == ([1, 2], [], None)
    pt.report(store, tmp_path / "page.html")
    assert (tmp_path / "page.html").is_file()
