"""Makes the site's navigation from the tables under "Manual" in README.md.

The first column's header is a group's title, and each row's first link is a page of the group.
Sphinx warns of a page that no table lists.
"""

import re
import shutil

from sphinx.application import Sphinx

TABLE = re.compile(r"^\| (.+?) \|.*\n\|[-|:]+\n((?:\|.*\n)+)", re.MULTILINE)
PAGE = re.compile(r"^\| \[(.+?)\]\((.+?)\)", re.MULTILINE)


def add_navigation(app: Sphinx, page: str, source: list[str]) -> None:
    if page != app.config.root_doc:
        return
    for group, rows in TABLE.findall(source[0].partition("\n## Manual\n")[2]):
        entries = "".join(f"{title} <{file}>\n" for title, file in PAGE.findall(rows))
        source[0] += f"\n```{{toctree}}\n:hidden:\n:caption: {group}\n\n{entries}```\n"


def add_index_page(app: Sphinx, error: Exception | None) -> None:
    """A web server answers a request for the folder with index.html."""
    if error is None:
        shutil.copy(app.outdir / f"{app.config.root_doc}.html", app.outdir / "index.html")


def setup(app: Sphinx) -> None:
    app.connect("source-read", add_navigation)
    app.connect("build-finished", add_index_page)
