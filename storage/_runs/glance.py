"""The statistics of a few leaves at many steps of a store, without opening each step in full."""

from __future__ import annotations

from contextlib import suppress
from typing import NamedTuple

from ...core._analysis.stats import LeafStats, recorded_stats
from ...core._arrays.dispatch import is_array
from ...core._json.decode import MALFORMED, Decoder
from ...core._state.flat import Flat
from ...core._state.selector import Selector
from .._errors import CheckpointError
from .._native.manifest import ManifestParts
from .protocol import BaseRun
from .records import RecordedArray


class _Choice(NamedTuple):
    """Of one tree: its paths, and for each selected array its place among the entries."""

    tree: str
    paths: list[str]
    places: dict[str, int]


class _Numbered(RecordedArray):
    """Stands in a tree for the array of an entry that has not been parsed."""

    def __init__(self, place: int) -> None:
        self.place = place


class Glances:
    """Most steps have the tree of the step before. Only the selected entries are parsed."""

    def __init__(self, run: BaseRun, selector: Selector) -> None:
        self._run, self._selector = run, selector
        self._choice: _Choice | None = None

    def at(self, step: int) -> tuple[list[str], dict[str, LeafStats]] | None:
        """A step's paths and selected statistics, or None if it must be opened. For any thread."""
        if self._selector.has_functions or self._selector.everything:
            return None
        with suppress(CheckpointError, OSError, *MALFORMED):  # opening it says what is wrong
            parts = self._run.manifest_parts(step)
            if parts and (choice := self._choose(parts)):
                entries = {path: parts.entry(i) for path, i in choice.places.items()}
                leaves = {k: RecordedArray(k, x.spec, x.stats) for k, x in entries.items()}
                found = {k: own for k, x in leaves.items() if (own := recorded_stats(x))}
                return (choice.paths, found) if len(found) == len(leaves) else None
        return None

    def _choose(self, parts: ManifestParts) -> _Choice | None:
        if (choice := self._choice) is None or choice.tree != parts.tree_text:
            flat = Flat(Decoder(_Numbered, False).tree(parts.tree))
            taken = {k: x for k, x in flat.by_path.items() if self._selector.takes(k, x)}
            if any(is_array(x) and type(x) is not _Numbered for x in taken.values()):
                return None  # the tree holds it as a value, which may change from step to step
            places = {k: x.place for k, x in taken.items() if type(x) is _Numbered}
            paths = [*flat.paths, *flat.empty]
            paths = choice.paths if choice and choice.paths == paths else paths  # to keep one copy
            choice = self._choice = _Choice(parts.tree_text, paths, places)
        return choice
