"""The public function that writes a report."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

from .._api.analysis import check
from .._explorer.assets import MARK, document
from .._explorer.explorer import Explorer
from .._explorer.subjects import SavedSubject, Subject, subject_of
from .._verbs.verb import Verb
from ..core._remedies import Message, Remedy
from ..core._state.rename import Rename
from ..storage._errors import UsageError
from ..storage._places.schemes import is_url, refuse_mistyped_url
from ..storage._source.source import Source, is_path, resolve
from .contents import Checked, contents


@Verb(
    {"source": "SOURCE", "other": "[OTHER]", "path": "FILE"},
    "write the browser as one HTML file",
    "runs/exp report.html",
)
def report(
    source: object,
    path: str | os.PathLike[str],
    other: object = None,
    *,
    rename: Rename = None,
    overwrite: bool = False,
    storage_options: Mapping[str, object] | None = None,
) -> None:
    """Write one HTML file that shows a source or a run, and needs no server and no network.

    It has the browser's table, the findings of `check`, a run's plots and map, and small heatmaps.

    Args:
        path: The file to write, on a disk. An earlier report there is replaced.
        other: A second source, to show what changed from `source` to it.
        rename: `pt.Rules` or `{old_prefix: new_prefix}`, applied to `source` first.
        overwrite: Replace a file that is no report, too.
        storage_options: For a source in a bucket: its endpoint, credentials and the like.

    >>> import numpy as np, pytree_nb as pt
    >>> pt.report({"w": np.ones((2, 3))}, "report.html")
    """
    file = _destination(path, overwrite)
    sources = [resolve(source, storage_options, rename)]
    if other is not None:
        sources.append(resolve(other, storage_options))
    subjects = [*map(subject_of, sources)]
    explorer = Explorer(*subjects)
    checked = [
        Checked(subject, _name(source, subject), functools.partial(check, source))
        for source, subject in zip(sources, subjects, strict=True)
    ]
    found = contents(explorer, checked)
    title = " → ".join(x.title for x in subjects)
    page = document(title, "_report/static/index.js", "_report/static/report.css", data=found)
    file.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(prefix=".", dir=file.parent) as folder:
        (draft := Path(folder, "report")).write_bytes(page.encode())
        draft.replace(file)


def _name(source: Source, subject: Subject) -> str:
    """A whole run is checked as one, though only its latest step is in the table."""
    return (
        subject.run_title
        if source.whole_run and isinstance(subject, SavedSubject)
        else subject.title
    )


def _destination(path: str | os.PathLike[str], overwrite: bool) -> Path:
    if not is_path(path):
        raise UsageError("After the source comes the path of the report, on a disk: page.html.")
    if is_url(os.fspath(path)):
        raise UsageError("A report is written on a disk, not to a URL. Upload the file afterwards.")
    refuse_mistyped_url(os.fspath(path))
    if (file := Path(path).expanduser().resolve()).is_dir():
        raise UsageError(f"{file} is a folder. A report is one file, such as page.html.")
    if file.exists() and not overwrite:
        with file.open("rb") as old:
            if old.read(len(MARK)) != MARK.encode():
                said = f"{file} exists, and is no report. To replace it, pass "
                raise UsageError(Message(said, Remedy("overwrite", True), "."))
    return file
