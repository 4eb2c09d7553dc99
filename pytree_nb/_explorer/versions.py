"""Telling one save of a file or a step from another, without reading it."""

from __future__ import annotations

from ..storage._errors import CheckpointError
from ..storage._native.layouts import layout_of
from ..storage._native.manifest import checksum
from ..storage._places.protocol import Readable, map_requests
from ..storage._places.schemes import is_http
from ..storage._runs.protocol import BaseRun

_REMOTE_STEPS = 200
"""At a URL each version takes requests, so only this many of the last steps are asked for it."""


def version_of(target: Readable) -> str | None:
    """Text that changes when a checkpoint is written again. None if there is none."""
    if commit := target.commit():
        return commit
    place = target.readable()
    found: object = place.version() or place.version(layout_of("folder").manifest_key)
    if not found and place.kind() == "folder":  # of another tool
        if place.is_local:
            found = [sorted((x, place.version(x)) for x in place.names() if x[0] != ".")]
        else:
            found = [None if is_http(place.path) else sorted(place.walk())]
    return checksum(ascii(found).encode()) if found else None


def step_versions(run: BaseRun, steps: list[int]) -> dict[int, str | None]:
    """The versions of a run's steps or, at a URL, of the last of them."""

    def version(step: int) -> str | None:
        try:
            return version_of(run.step_place(step))
        except (CheckpointError, OSError):
            return None

    try:
        last = run.step_place(steps[-1]) if steps else None
    except CheckpointError:  # it has just gone, and the next listing will show that
        return {}
    if last is None or last.commit():
        return {}
    asked = steps if last.is_local else steps[-_REMOTE_STEPS:]
    return dict(zip(asked, map_requests(last, version, asked), strict=True))
