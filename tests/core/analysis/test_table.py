import math
import re
from html.parser import HTMLParser

import numpy as np
import pandas as pd
import pytest
from IPython.core.formatters import DisplayFormatter

from pytree_nb.core._analysis.check import check
from pytree_nb.core._analysis.diff import diff
from pytree_nb.core._analysis.stats import stats
from pytree_nb.core._analysis.table import Column, Table
from pytree_nb.core._runtime.text import format_bytes, format_number

COLUMNS = [Column("name", str, left=True), Column("value"), Column("unused")]


class Page(HTMLParser):
    def __init__(self, text):
        super().__init__()
        self.tags, self.texts = set(), []
        self.feed(text)

    def handle_starttag(self, tag, attrs):
        self.tags.add(tag)

    def handle_data(self, data):
        self.texts.append(data)


def test_text_is_aligned_by_width_on_screen_and_drops_empty_columns():
    rows = [{"name": "重み", "value": 1.5}, {"name": "e\u0301", "value": -1000}, {"name": "x"}]
    assert repr(Table(COLUMNS, rows, "Title", ["Note"])).splitlines() == [
        "Title",
        "name  value",
        "重み    1.5",
        "e\u0301     -1000",
        "x",
        "Note",
    ]


def test_users_text_stays_text():
    hostile = "<img src=x onerror=a()>&amp;\x1b[2J\n\u202e"
    shown = r"<img src=x onerror=a()>&amp;\x1b[2J\n\u202e"
    table = Table([Column(hostile, str)], [{hostile: hostile}], hostile, [hostile])
    assert repr(table).splitlines() == [shown] * 4
    page = Page(table._repr_html_())
    assert page.texts == [shown] * 4
    assert "img" not in page.tags


def test_a_huge_table_shows_both_ends_and_keeps_every_record():
    rows = [{"name": "x" * 5000 + f"end{i}", "value": i} for i in range(5000)]
    table = Table(COLUMNS, rows)
    for shown in (repr(table), table._repr_html_()):
        assert len(shown) < 60_000
        assert "end0" in shown and "end4999" in shown and "4,800 rows not shown" in shown
    assert table.records() == rows
    assert pd.DataFrame(table).shape == (5000, 2)


def test_a_wide_table_says_how_many_columns_it_hides():
    row = {f"c{i}": i for i in range(30)}
    assert "6 columns not shown" in repr(Table([Column(key) for key in row], [row]))


@pytest.mark.parametrize("ask", [stats, check, lambda tree: diff({}, tree)])
def test_ipython_shows_results_as_tables(ask):
    result = ask({"kernel": np.zeros((2, 2))})
    shown, _ = DisplayFormatter().format(result)
    assert shown["text/plain"] == repr(result)
    assert "kernel" in Page(shown["text/html"]).texts


def test_numbers_and_sizes_read_well():
    numbers = [0.000012345678, 1234.56, 2**64, math.nan, -math.inf, None]
    texts = ["1.235e-05", "1235", "18446744073709551616", "NaN", "-Inf", ""]
    assert list(map(format_number, numbers)) == texts
    sizes = [0, 1023, 1024, 2**20 - 1, 548_090_880]
    assert list(map(format_bytes, sizes)) == ["0 B", "1023 B", "1.0 KiB", "1.0 MiB", "522.7 MiB"]


def test_counts_of_nan_and_inf_stand_out_in_html():
    page = stats({"bad": np.array([np.nan] * 3 + [np.inf] * 5), "fine": np.ones(7)})._repr_html_()
    assert re.findall(r"<b style[^>]*>(\d+)</b>", page) == ["3", "5"]
