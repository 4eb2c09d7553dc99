"""A folder of runs as a subject: its table, its runs' curves, and opening one of them."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress

from ..core._analysis.table import Column, Record
from ..core._runtime.text import plural, printable
from ..storage._errors import CheckpointError, MissingError, SeveralRunsError, UnknownFolderError
from ..storage._logs.logged import metric_named
from ..storage._source.source import Source, resolve
from ..storage._sweep.discover import runs_below
from ..storage._sweep.table import RunSummary, Sweep, sweep_of
from . import messages as m
from .curves import curve_rows
from .subjects import HeldSubject, Subject, absolute, run_behind
from .wire import RefusalError, number, text

Open = Callable[[Source], Subject]


class SweepSubject(HeldSubject):
    """The runs below a folder. It has no leaves of its own, and reads no weights."""

    def __init__(self, source: Source, count: int, open_run: Open) -> None:
        super().__init__({})
        self._source, self._open_run = source, open_run
        self._typed, self._place = source.text or "", absolute(source.text or "")
        self.title, self.kind = printable(source.name or ""), plural(count, "run")
        self._table: Sweep | None = None

    def _read(self) -> Sweep:
        # The names are as the user typed them, unless the working directory has changed since.
        path = self._typed if absolute(self._typed) == self._place else self._place
        self._table = sweep_of(path, self._source.options)
        self.kind = plural(len(self._table), "run")
        return self._table

    def _runs(self) -> dict[str, RunSummary]:
        return {text(x.found.name): x for x in (self._table or self._read()).summaries}

    def listing(self) -> m.SweepReply:
        """Read the runs again."""
        table = self._read()
        used = (x for x in table._columns[1:] if any(row[x.key] is not None for row in table))
        columns = list(used)
        runs: list[m.SweepRow] = [
            {
                "name": text(row["run"]),
                "cells": [_cell(row, column) for column in columns],
                "troubled": run.is_troubled,
                "opens": bool(run.timeline and run.timeline.steps),
            }
            for row, run in zip(table, table.summaries, strict=True)
        ]
        return {
            "columns": [text(x.header or x.key) for x in columns],
            "runs": runs,
            "metrics": list(map(text, table.metrics)),
            "notes": list(map(text, table._notes)),
        }

    def overlay(self, request: m.OverlayRequest) -> m.OverlayReply:
        runs, curves = self._runs(), {}
        for name in request["runs"]:
            if name in runs and (timeline := runs[name].timeline):
                shown = {text(metric): curve for metric, curve in timeline.curves.items()}
                if (metric := metric_named(request["metric"], shown, name)) is not None:
                    curves[name] = shown[metric]
        return {"curves": curve_rows(curves)}

    def open(self, name: str) -> Subject:
        if (run := self._runs().get(name)) is None:
            raise RefusalError("There is no such run now.")
        folder = run.found.folder
        is_typed = folder.is_local and os.path.realpath(str(folder)) == folder.path
        return self._open_run(
            resolve(str(folder) if is_typed else folder.path, self._source.options)
        )


def _cell(row: Record, column: Column) -> tuple[str, m.Real | None]:
    """A cell's text, and the number by which it sorts."""
    value = row[column.key]
    shown = "" if value is None else text(column.format(value), 200)
    return shown, number(value) if type(value) in (int, float) else None


def sweep_or_subject(source: Source, open_subject: Open) -> Subject:
    """The subject for a source that is browsed by itself, which may be a folder of runs."""
    if source.text is None:
        return open_subject(source)
    try:
        subject = open_subject(source)
    except (SeveralRunsError, UnknownFolderError, MissingError):
        if not (count := _count_runs(source)) or source.is_store:
            raise
    else:
        # A folder may open as the one run of Lightning in it, and hold those of other tools too.
        home = (run := run_behind(subject)) and run.home
        if not run or not home or len(home.path) <= len(run.path):
            return subject
        if (count := _count_runs(source)) < 2:
            return subject
    return SweepSubject(source, count, open_subject)


def _count_runs(source: Source) -> int:
    with suppress(CheckpointError):
        return len(runs_below(source.text or "", source.options))
    return 0
