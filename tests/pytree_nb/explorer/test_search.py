import numpy as np
import pytest

from pytree_nb._explorer.path_search import search

PATHS = [f"h.{i}.{part}.{x}" for i in (1, 2) for part in ("attn", "mlp") for x in ("w", "bias")]


@pytest.mark.parametrize(
    ("query", "found"),
    [
        ("attn bias", ["h.1.attn.bias", "h.2.attn.bias"]),
        ("bias attn", ["h.1.attn.bias", "h.2.attn.bias"]),
        ("h.1 bias", ["h.1.attn.bias", "h.1.mlp.bias"]),
        ("h.1.mlp h.2.attn bias", ["h.1.mlp.bias", "h.2.attn.bias"]),
        ("h.2 !bias", ["h.2.attn.w", "h.2.mlp.w"]),
        ("re:attn|mlp h.1 *.w", ["h.1.attn.w", "h.1.mlp.w"]),
    ],
)
def test_each_word_narrows_the_search_except_that_starts_are_alternatives(query, found):
    assert np.array(PATHS)[search(PATHS, query).mask].tolist() == found


@pytest.mark.parametrize(
    ("query", "problem"),
    [
        ("attn mlp", "No path matches *attn and *mlp."),
        ("attn !h", "Every match is left out by !h."),
        ("bias atn", "atn"),
    ],
)
def test_a_search_that_finds_nothing_says_why(query, problem):
    found = search(PATHS, query)
    assert not found.mask.any() and problem in found.problem


@pytest.mark.parametrize(
    ("query", "layers"),
    [("h.1", [1]), ("1", [1]), ("h.1.attn", [1]), ("1.att", [1]), ("!h.1", [10, 11, 21])],
)
def test_a_word_ends_where_a_part_does_wherever_it_starts(query, layers):
    paths = {f"transformer.h.{n}.attn.w": n for n in (1, 10, 11, 21)}
    assert np.array([*paths.values()])[search([*paths], query).mask].tolist() == layers
