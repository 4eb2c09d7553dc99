"""Errors and warnings carry their remedies as data, and each front end spells them."""

import pickle
import shlex

import numpy as np
import pytest

import pytree_nb as pt
from pytree_nb._cli import main


def test_the_remedies_of_a_mismatch_make_the_restore_work(tmp_path):
    pt.save({"old": {"w": np.ones(2)}}, path := tmp_path / "m.h5")
    like = {"new": {"w": np.zeros(2, "float32")}}
    with pytest.raises(pt.MismatchError) as caught:
        pt.restore(path, like)
    assert caught.value.remedies == [pt.Remedy("rename", {"old/": "new/"}), pt.Remedy("cast", True)]
    assert "with rename={'old/': 'new/'} and cast=True." in str(caught.value)
    options = {remedy.option: remedy.value for remedy in caught.value.remedies}
    assert pt.restore(path, like, **options)["new"]["w"].tolist() == [1, 1]


def test_remedies_survive_the_way_from_another_process(tmp_path):
    with pytest.raises(pt.CheckpointError) as caught:
        pt.save({"w": np.ones(1), "file": object()}, tmp_path / "m.h5")
    again = pickle.loads(pickle.dumps(caught.value))
    assert (str(again), again.remedies) == (str(caught.value), [pt.Remedy("where", ["!file"])])


def test_an_option_that_would_not_help_is_no_remedy(tmp_path):
    (tmp_path / "m.h5").write_text("notes")
    with pytest.raises(pt.CheckpointError, match="overwrite=True does not replace") as caught:
        pt.save({"w": 1}, tmp_path / "m.h5", overwrite=True)
    assert caught.value.remedies == []


def test_a_warning_has_our_class_and_its_remedies(tmp_path):
    pt.save({"f": np.sin}, path := tmp_path / "m.h5")
    with pytest.warns(pt.PytreeWarning, match="pass like=;") as caught:
        pt.restore(path)
    assert caught[0].message.remedies == [pt.Remedy("like", ...)]
    assert issubclass(pt.PytreeWarning, UserWarning)


def test_a_user_s_name_that_reads_like_an_option_stays_as_it_is(nb, capsys):
    name = "a overwrite=True b.h5"
    pt.save({"w": 1}, name)
    expected = f"{name} exists. Pass --overwrite to replace it."
    assert expected in nb.mistake(f"%pytree save params {name!r}")
    assert main(["convert", name, name]) == 2
    assert expected in capsys.readouterr().err


@pytest.mark.parametrize("key", ["a b", "it's", "back\\slash", "x=y", "$HOME", "{x}", "a/b"])
def test_a_magic_s_advice_runs_when_pasted_whatever_the_keys(nb, key):
    pt.save({key: {"w": np.ones(2)}}, "m.h5")
    nb["like"] = {"new": {"w": np.zeros(2)}}
    line = "%pytree restore m.h5 --like like -o found"
    advice = nb.mistake(line).partition("They would match with ")[2].removesuffix(".")
    assert advice.startswith("--rename ")
    nb.run(f"{line} {advice}")
    assert nb["found"]["new"]["w"].tolist() == [1, 1]
    nb["tree"] = {key: object(), "w": 1}
    line = "%pytree save tree part.h5"
    advice = nb.mistake(line).partition("out with ")[2].partition(", or teach")[0]
    nb.run(f"{line} {advice}")
    assert pt.restore("part.h5") == {"w": 1}


def test_the_command_s_advice_runs_when_pasted(nb, capsys):
    pt.save({"w": np.ones(2), "two words": np.array(["text"])}, "m.h5")
    command = ["convert", "m.h5", "m.safetensors"]
    assert main(command) == 2
    advice = capsys.readouterr().err.partition("out with ")[2].partition(", or")[0]
    assert main([*command, *shlex.split(advice)]) == 0
    assert list(pt.open("m.safetensors")) == ["w"]


def test_a_store_s_options_are_spelled_as_flags(nb):
    nb.run("%pytree save params run")
    assert "Give --best, as in --best loss=min, once" in nb.mistake("%pytree run@best")
    with pytest.raises(pt.CheckpointError, match=r"as in best=\('loss', 'min'\)"):
        pt.open("run@best")
    assert "without --format" in nb.mistake("%pytree save params run --format hdf5")
    assert "--best is a metric's name" in nb.mistake("%pytree save params other --best loss=low")
