"""A folder of runs as a subject: its table, its runs' curves, and opening one of them."""

from __future__ import annotations

import os
from collections.abc import Callable
from contextlib import suppress

from ..core._analysis.table import Column, Record
from ..core._runtime.text import plural, printable
from ..storage._errors import CheckpointError, MissingError, SeveralRunsError, UnknownFolderError
from ..storage._logs.logged import metric_named
from ..storage._native.layouts import source_place
from ..storage._source.source import Source, resolve
from ..storage._sweep.discover import FoundRun, runs_below
from ..storage._sweep.table import RunSummary, Sweep, table_of
from . import messages as m
from .curves import curve_rows
from .subjects import HeldSubject, Subject, absolute, run_behind
from .wire import RefusalError, number, text

Open = Callable[[Source], Subject]


class SweepSubject(HeldSubject):
    """The runs below a folder. It has no leaves of its own, and reads no weights.

    Attributes:
        notice: If the folder may be one run that has yet to save a step, a message that says so.
    """

    def __init__(self, source: Source, found: list[FoundRun], open_run: Open) -> None:
        super().__init__({})
        self._source, self._open_run = source, open_run
        self._typed, self._place = source.text or "", absolute(source.text or "")
        self.title, self.kind = printable(source.name or ""), plural(len(found), "run")
        self._table: Sweep | None = None
        self.notice: str | None = None
        if len(found) < 2 and not any(map(_has_steps, found)):
            self.notice = f"{self.title} has no step yet. The first will open when it is saved."

    @property
    def _path(self) -> str:
        """As the user typed it, unless the working directory has changed since."""
        return self._typed if absolute(self._typed) == self._place else self._place

    def first_step(self) -> Subject | None:
        """The folder as a run, if it was waiting for a step and now has one."""
        if self.notice:
            with suppress(CheckpointError, OSError):
                return self._open_run(resolve(self._path, self._source.options))
        return None

    def _read(self) -> Sweep:
        found = runs_below([self._path], self._source.options)
        self._table = table_of(found, self._path)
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
    """The subject for a source that is browsed by itself: maybe several runs, or none so far."""
    if source.text is None and not source.is_store:
        return open_subject(source)
    try:
        subject = open_subject(source)
    except (SeveralRunsError, UnknownFolderError, MissingError):
        named = source if source.text else resolve(source.location.path, source.options)
        if (found := _runs_in(named)) is None or not (found or _is_empty(named)):
            raise
        return SweepSubject(named, found, open_subject)
    # A folder may open as the one run of Lightning in it, and hold those of other tools too.
    run = run_behind(subject)
    is_above = run and run.home and len(run.home.path) > len(run.path)
    found = _runs_in(source) if is_above else None
    return SweepSubject(source, found, open_subject) if found and len(found) > 1 else subject


def _runs_in(source: Source) -> list[FoundRun] | None:
    with suppress(CheckpointError):
        return runs_below([source.text or ""], source.options)
    return None


def _is_empty(source: Source) -> bool:
    return all(name[0] == "." for name in source_place(source.text or "", source.options).names())


def _has_steps(found: FoundRun) -> bool:
    with suppress(CheckpointError):
        return found.run is None or bool(found.run.steps())
    return True
