"""How far undo goes back, and the newer work that it spares."""

import weakref

import pytest

from pytree_nb._namespace import fingerprint, undo

NEGATE = "%pytree map np.negative state -o state"


@pytest.mark.parametrize(
    "work",
    [
        "state['step'] = 500",
        "state['note'] = 'kept'",
        "del state['step']",
        "state['params']['dense']['bias'] = np.zeros(3)",
        "state['params']['dense']['bias'] += 1",
        "state['params']['extra'] = {}",
    ],
)
def test_undo_refuses_to_lose_any_later_change(nb, work):
    nb.run(NEGATE)
    nb.run(work)
    now = nb["state"]
    assert "state has changed since" in nb.mistake("%pytree undo")
    assert nb["state"] is now


def test_a_write_into_an_array_that_both_trees_share_is_not_lost_and_so_is_no_bar(nb):
    nb.run(f"{NEGATE} --where params/head")
    nb.run("state['params']['dense']['bias'][:] = 8\n%pytree undo")
    assert nb["state"]["params"]["dense"]["bias"].tolist() == [8, 8, 8]
    assert nb["state"]["params"]["head"]["kernel"].max() == 0.5


def test_undo_goes_back_step_by_step(nb):
    values = []
    for _ in range(3):
        values.append(nb["params"])
        nb.run("%pytree map (lambda x: x + 1) params -o params")
    assert "Next to undo: map into params" in nb.run("%pytree undo").text
    for earlier in reversed(values):
        assert nb["params"] is earlier
        nb.attempt("%pytree undo")
    assert "nothing to undo" in nb.mistake("%pytree undo")


@pytest.mark.parametrize(("bound", "value"), [("SPARE_BYTES", 2 * 48), ("MOST_STEPS", 3)])
def test_the_oldest_steps_go_first_and_their_arrays_are_freed(nb, monkeypatch, bound, value):
    monkeypatch.setattr(undo, bound, value)
    nb.run("del state")
    refs = []
    for _ in range(5):
        refs.append(weakref.ref(nb["params"]["dense"]["bias"]))
        nb.run("%pytree map (lambda x: x + 1) params -o params")
    assert [ref() is not None for ref in refs] == [False, False, True, True, True]
    nb.run("%pytree undo --forget")
    assert not any(ref() is not None for ref in refs)


def test_a_step_beyond_the_bound_on_memory_is_kept_alone(nb, monkeypatch):
    monkeypatch.setattr(undo, "SPARE_BYTES", 0)
    before = nb["state"]
    nb.run(f"{NEGATE}\n%pytree select params head -o head\n%pytree undo\n%pytree undo")
    assert nb["state"] is before


def test_an_interrupt_while_the_result_is_hashed_leaves_a_step_that_needs_force(nb, monkeypatch):
    def stop(_):
        raise KeyboardInterrupt

    before = nb["state"]
    monkeypatch.setattr(fingerprint, "_digest", stop)
    assert isinstance(nb.attempt(NEGATE).error, KeyboardInterrupt)
    assert "may have changed since" in nb.mistake("%pytree undo")
    nb.run("%pytree undo --force")
    assert nb["state"] is before
