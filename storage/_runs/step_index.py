"""Reading the start of many steps' manifests, and a cache of what "best" and pruning need of them.

The cache may be stale. So pruning rereads each step that it is about to delete, and each step whose
facts justify that, and "best" rereads the winner.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import NamedTuple

from ...core._json.decode import MALFORMED
from ...core._runtime.threads import run_all
from .._errors import CheckpointError, ReplacedError
from .._look_again import SWAP_TRIES, look_again
from .._native import cache_file
from .._native.layouts import manifest_at
from .._native.lineage import Lineage
from .._native.manifest import About, parse_about, parsing
from .._native.protocol import Layout
from .._native.store_files import StoreFiles
from .._places.protocol import Readable

_KEY = ".pytree-index.json"


def read_abouts(files: StoreFiles, layout: Layout, steps: list[int]) -> dict[int, About | str]:
    """The start of each step's manifest, or why it cannot be read. Gone steps are left out."""
    places = (files.place.child(files.step_key(step, layout)) for step in steps)
    abouts = run_all((functools.partial(_read_about, x) for x in places), files.place.threads or 1)
    return {step: about for step, about in zip(steps, abouts, strict=True) if about is not None}


def _read_about(target: Readable) -> About | str | None:
    def read() -> About:
        place = target.readable()
        with suppress(FileNotFoundError):
            if (kind := place.kind()) and (text := manifest_at(place, kind)) is not None:
                with parsing(place):
                    return parse_about(text, place)
        raise ReplacedError(f"{target} is not a checkpoint of pytree-nb.")

    try:
        return look_again(read, SWAP_TRIES)
    except ReplacedError as error:
        return str(error) if target.kind() else None
    except (CheckpointError, OSError) as error:
        return str(error)


class StepFacts(NamedTuple):
    """Part of a manifest's `About`. The cache keeps only the metrics by which steps are ranked.

    Attributes:
        version: On a disk, text that changes with the manifest's file.
    """

    lineage: Lineage
    nonfinite: int | None
    metrics: dict[str, float]
    version: str = ""


class StepIndex:
    """The facts of a store's steps.

    Args:
        names: The metrics by which steps are ranked.

    Attributes:
        facts: By step. One that cannot be read is in `unread` instead, with the reason.
    """

    def __init__(
        self, files: StoreFiles, layout: Layout, names: Iterable[str], steps: list[int]
    ) -> None:
        self._files, self._layout, self._names = files, layout, sorted(set(names))
        self._cached = self._load() if len(steps) > cache_file.FEW else {}
        self.facts = {step: self._cached[step] for step in steps if step in self._cached}
        self.unread: dict[int, str] = {}
        self._fresh: set[int] = set()
        self.confirm(step for step in steps if step not in self._cached)

    def confirm(self, steps: Iterable[int]) -> bool:
        """Read any of these steps that has not been read yet. False if there was none."""
        versions = {step: self._version(step) for step in sorted(set(steps) - self._fresh)}
        abouts = read_abouts(self._files, self._layout, list(versions))
        for step, version in versions.items():
            self.facts.pop(step, None)
            if isinstance(x := abouts.get(step), About):
                self.facts[step] = StepFacts(x.lineage, x.nonfinite, x.metrics, version)
            elif x is not None:
                self.unread[step] = x
        self._fresh.update(versions)
        return bool(versions)

    def confirm_changed(self) -> None:
        """On a disk, read the steps whose files have changed, whoever changed them."""
        if self._files.place.is_local:
            self.confirm([n for n, x in self.facts.items() if x.version != self._version(n)])

    def _version(self, step: int) -> str:
        place = self._files.place.child(self._files.step_key(step, self._layout))
        return ascii(place.version(self._layout.manifest_key)) if place.is_local else ""

    def _load(self) -> dict[int, StepFacts]:
        with suppress(*MALFORMED):
            found = cache_file.read_cache(self._files.place, _KEY)
            if set(found["metrics"]) >= set(self._names):
                return {
                    int(step): StepFacts(
                        Lineage.from_json(lineage),
                        None if count is None else int(count),
                        {name: float(value) for name, value in metrics.items()},
                        version,
                    )
                    for step, (lineage, count, metrics, version) in found["steps"].items()
                }
        return {}

    def _row(self, facts: StepFacts) -> list[object]:
        metrics = {x: float(facts.metrics[x]) for x in self._names if x in facts.metrics}
        return [facts.lineage.to_json(), facts.nonfinite, metrics, facts.version]

    def write(self, deleted: Iterable[int] = ()) -> None:
        """Write the cache if it is wrong, or lacks several steps. The caller holds the lock."""
        steps = self.facts.keys() - set(deleted)
        reread = steps & self._fresh & self._cached.keys()
        is_wrong = any(
            ascii(self._row(self.facts[x])) != ascii(self._row(self._cached[x])) for x in reread
        )
        if is_wrong or len(steps - self._cached.keys()) > cache_file.FEW:
            rows = {step: self._row(self.facts[step]) for step in sorted(steps)}
            with suppress(CheckpointError, OSError):
                value = {"metrics": self._names, "steps": rows}
                cache_file.write_cache(self._files.place, _KEY, value)


def trim_index(files: StoreFiles, kept: Callable[[], Iterable[int]]) -> None:
    """Drop all other steps from the cache, if there is one. The caller holds the lock."""
    if not files.place.has(_KEY):
        return
    found, names = cache_file.read_cache(files.place, _KEY), set(map(str, kept()))
    if not isinstance(found, dict) or not isinstance(rows := found.get("steps"), dict):
        files.place.remove(_KEY)
    elif rows.keys() - names:
        found["steps"] = {step: row for step, row in rows.items() if step in names}
        cache_file.write_cache(files.place, _KEY, found)
