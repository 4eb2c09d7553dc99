"""The declared types of requests and replies, and requests that are not of them."""

import re

import numpy as np
import pytest
from declarations import declarations
from widget_page import LISTING, Page, RefusedError

import pytree_nb as pt

ROWS = {"listing": LISTING, "start": 0, "count": 5, "visible": [0, 5]}
TILE = {"path": "w", "side": "values", "axes": [0, 1], "index": [0, 0], "start": [0, 0]}
TILE |= {"size": [2, 2], "bins": [9, 9], "pooling": "mean"}
ACTION = {"listing": LISTING, "options": {}}


@pytest.fixture
def page():
    return Page(pt.browse({"w": np.eye(2)}, actions=True))


def test_the_scripts_are_checked_against_the_messages_of_today():
    for file, text in declarations().items():
        assert file.read_text("utf-8") == text, "Run tests/support/declarations.py"


@pytest.mark.parametrize(
    ("op", "args", "said"),
    [
        ("show", {}, "There is no operation 'show' here."),
        ("go", {}, "The request 'go' is malformed: args.step is missing."),
        ("go", {"step": "../other"}, "args.step must be a whole number, not '../other'"),
        ("go", {"step": True}, "args.step must be a whole number, not True"),
        ("compare", {"path": "a.h5"}, "args takes no 'path'"),
        ("series", {"path": "w", "after": 1.5}, "args.after must be a whole number or null"),
        ("rows", ROWS | {"visible": [0]}, "args.visible must have 2 items, not 1"),
        ("rows", ROWS | {"listing": []}, "args.listing must be an object, not []"),
        ("rows", ROWS | {"listing": LISTING | {"sort": "age"}}, "sort must be 'name' or 'shape'"),
        ("rows", ROWS | {"listing": LISTING | {"folds": {"a": 1}}}, "folds['a'] must be true or"),
        ("tick", {"listing": LISTING, "ids": ["a", 2], "on": True}, "args.ids[1] must be text"),
        ("tile", TILE | {"axes": [1, 1]}, "two different axes"),
        ("tile", TILE | {"size": [0, 2]}, "a value along each"),
        ("tile", TILE | {"axes": [0, 7]}, "another shape"),
        ("tile", TILE | {"axes": [None, 0]}, "another shape"),
        ("tile", TILE | {"start": [-1, 0]}, "another shape"),
        ("apply", ACTION | {"form": {"kind": "save", "path": "a"}}, "args.form.step is missing"),
        ("apply", ACTION | {"form": {"kind": "run", "other": ""}}, "args.form.kind must be"),
    ],
)
def test_a_malformed_request_is_told_what_is_wrong(page, op, args, said):
    with pytest.raises(RefusedError, match=re.escape(said)):
        page.ask(op, **args)
    assert page.ask("tile", **TILE)["texts"] == ["1.0", "0.0", "0.0", "1.0"]


@pytest.mark.parametrize("message", [None, "rows", {"view": "v", "op": "rows", "args": {}}])
def test_a_message_that_is_no_request_gets_an_error(page, message):
    page.widget._handle_custom_msg(message, [])
    assert page.messages[-1]["error"].startswith("The request is malformed: request")
