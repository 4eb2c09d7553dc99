"""Mutated magic lines. PYTREE_NB_FUZZ=20000 sets the number of examples for a longer run."""

import copy
import os
import shutil
import threading
import warnings

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from IPython.core.error import UsageError

import pytree_nb as pt
from pytree_nb._magics.grammar import magics, parse
from pytree_nb._magics.words import split
from pytree_nb._namespace.mistake import Mistake
from pytree_nb._verbs.options import OPTIONS

EXAMPLES = int(os.environ.get("PYTREE_NB_FUZZ", 150))
pytestmark = [pytest.mark.slow, pytest.mark.timeout(300 + EXAMPLES)]

# The lines are really run. With no slash, tilde or capital letter in them they can name no URL,
# no usual environment variable, and no path beyond the parent of the working folder.
LINES = [
    "state --where *kernel --depth 2",
    'show state["params"] --where re:b.{3}$ --where !head  # note',
    'map (lambda x: x.astype("float16")) params --where *kernel -o half',
    "map (lambda p, a, b: a - b) params m.h5 --with-path",
    "select state *bias -o chosen",
    'save params state "new {n}.h5" --metadata note="a b" --compress',
    "save state new.zarr --where params --overwrite",
    "save state exp --step $n --metric loss=0.25 --tag t{n} --best loss=min --keep-last 2",
    "restore exp@best --like state --cast --no-strict -o back",
    "restore m.h5 --like params --rename dense=head --to numpy --dry-run",
    "diff exp@0 state --atol 1e-3 --rtol=(1 - 0.5)",
    "log exp",
    "check exp@latest",
    "verify m.h5",
    "watch state auto --metric n=n",
    "unwatch state",
    "undo --force",
    "help save",
    "ls -o found",
]
PIECES = [*"()[]{}\"'\\ =-$@#*!:;,.01x\t\0\x1bé\u2003", "re:", "nan", "-1", "()", '""', "{}"]
WORDS = sorted(
    {*magics(), *OPTIONS, *(word for line in LINES for word in split(line))} - {"browse"}
)


@st.composite
def mutated(draw, pieces):
    line = draw(st.sampled_from(LINES))
    for _ in range(draw(st.integers(1, 3))):
        by_word = draw(st.booleans())
        parts = line.split(" ") if by_word else list(line)
        start = draw(st.integers(0, len(parts)))
        new = draw(st.lists(st.sampled_from(WORDS) if by_word else pieces, max_size=1))
        parts[start : start + draw(st.integers(0, 2))] = new
        line = (" " if by_word else "").join(parts)
    return line


@settings(max_examples=EXAMPLES)
@given(mutated(st.sampled_from([*PIECES, "/", "~"]) | st.text(max_size=3)) | st.text())
def test_any_line_is_refused_or_parses_to_what_it_says(line):
    try:
        command = parse(line)
    except Mistake as mistake:
        assert str(mistake)
        return
    assert command.name in magics()
    assert set(command.options) <= set(command.verb.options)
    for word in [*command.words, *(x for values in command.options.values() for x in values)]:
        assert word in line


def test_a_mutated_line_works_or_gets_a_message_and_harms_nothing(nb, tmp_path):
    seed, parent = tmp_path / "seed", tmp_path / "parent"
    pt.save(nb["params"], seed / "m.h5")
    pt.Store(seed / "exp", best=("loss", "min")).save(nb["state"], metrics={"loss": 1.0})
    original, names = copy.deepcopy(nb["state"]), dict(nb.shell.user_ns, n=3)
    outcomes = set()

    @settings(max_examples=EXAMPLES)
    @given(mutated(st.sampled_from(PIECES)))
    def run(line):
        os.chdir(tmp_path)
        shutil.rmtree(parent, ignore_errors=True)
        os.chdir(shutil.copytree(seed, parent / "work"))
        nb.shell.user_ns.update(names, line=line)
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            cell = nb.attempt("get_ipython().run_line_magic('pytree', line)")
            changed = [x for x in ("params", "state", "n") if nb[x] is not names[x]]
            nb.run("%pytree unwatch")
        for thread in threading.enumerate():
            if thread.name == "pytree-nb save":
                thread.join()
        assert cell.error is None or type(cell.error) is UsageError, cell.text
        assert cell.value is None
        assert "\x1b" not in cell.text + cell.stderr
        if cell.error is not None:
            assert 0 < len(str(cell.error)) < 2000
            assert not changed
            np.testing.assert_equal(pt.restore("m.h5"), original["params"])
            np.testing.assert_equal(pt.restore("exp@0"), original)
        np.testing.assert_equal(names["state"], original)
        outcomes.add(cell.error is None)

    run()
    assert outcomes == {True, False}
