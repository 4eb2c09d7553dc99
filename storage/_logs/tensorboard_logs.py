"""The scalars that a run has logged for TensorBoard: finding its event files, and joining them."""

from __future__ import annotations

import re
import threading
from collections.abc import Iterator
from contextlib import suppress
from importlib.util import find_spec
from typing import TYPE_CHECKING

from ...core._analysis.curves import Curve
from .._errors import Refusal
from .._places.protocol import Readable, Version
from .._places.schemes import is_http
from .logged import Logged, Unread

if TYPE_CHECKING:
    from .event_file import EventFile

_CONTAINER = r"tb|tensorboard|tfevents|events|logs?|runs?|summary|summaries"
_SPLIT = r"train|training|val|valid|validation|eval|test"
_HPARAMS = r"\d{10}\.\d+"  # `add_hparams` makes such a folder
_LOG_FOLDER = re.compile(rf"(?i)([a-z]+[-_])*({_CONTAINER}|{_SPLIT})([-_][a-z]+)*|{_HPARAMS}")
_SAYS_NOTHING = re.compile(rf"(?i)(({_CONTAINER})[-_]?)+|.*\d\d[-:_.]?\d\d[-:_.]?\d\d.*")
"""Matches the folders that name no group of curves, such as `tb_logs` or a time of day."""
_DEPTH, _MOST_ENTRIES = 3, 500
_READING = threading.Lock()  # one for all, so that a store can be pickled


def _is_event_file(name: str) -> bool:
    return "tfevents." in name and not name.startswith(".") and not name.endswith("profile-empty")


def has_own_events(folder: Readable, names: list[str]) -> bool:
    """Whether a folder has event files, itself or in a subfolder that cannot be another run."""
    inner = (folder.child(x) for x in names if re.fullmatch(f"(?i){_CONTAINER}|{_SPLIT}", x))
    return any(map(_is_event_file, [*names, *(name for x in inner for name in x.names())]))


def event_files(folder: Readable, depth: int = _DEPTH, above: str = "") -> Iterator[str]:
    """The keys of the event files in a run's home, and below its folders that are named as logs."""
    names: list[str] = []
    # Without the right to list it, checkpoints can still be read. A link may lead out of the run.
    with suppress(PermissionError, Refusal):
        names = [] if is_http(folder.path) else sorted(folder.follow(above).names())
    for name in names:
        if _is_event_file(name):
            yield above + name
        elif depth and (len(names) <= _MOST_ENTRIES if above else _LOG_FOLDER.fullmatch(name)):
            yield from event_files(folder, depth - 1, f"{above}{name}/")


class TensorBoardLogs:
    """The event files in a run's home. A file that has grown is read from where it had ended."""

    def __init__(self, home: Readable) -> None:
        self._home = home
        self._files: dict[str, tuple[Version, EventFile]] = {}

    def version(self) -> dict[str, Version]:
        """A value that changes when anything is logged. It is empty if there are no files."""
        return {key: x for key in event_files(self._home) if (x := self._home.version(key))}

    def read(self) -> Logged:
        if not (versions := self.version()):
            return Logged()
        if find_spec("tensorboard") is None:
            missing = "pip install 'pytree-nb[tensorboard]'"
            return Logged(notes=[f"The logs of TensorBoard in {self._home} need: {missing}"])
        with _READING:
            unread = [*self._update(versions)]
            files = {key: file for key, (_, file) in self._files.items()}
            curves: dict[str, Curve] = {}
            for prefix, own in _by_prefix(files).items():
                curves |= {prefix + tag: curve for tag, curve in _joined(own).items()}
        return Logged(unread=unread).with_curves(curves)

    def _update(self, versions: dict[str, Version]) -> Iterator[Unread]:
        from .event_file import EventFile

        known, self._files = self._files, {}
        for key, version in versions.items():
            seen, file = known.get(key, (None, EventFile()))
            try:
                file = file if seen == version else file.updated(self._home.follow(key))
            except (OSError, Refusal) as error:
                reason = getattr(error, "strerror", None) or f"it {error}".rstrip(".")
            else:
                self._files[key], reason = (version, file), file.damage
            if reason:
                yield Unread(f"{self._home.child(key)}: {reason}.")


def _by_prefix(files: dict[str, EventFile]) -> dict[str, list[EventFile]]:
    """The files by the prefix of their curves' names, which tells `train/` from `val/`."""
    found: dict[str, list[EventFile]] = {}
    for key, file in files.items():
        parts = ["hparams" if re.fullmatch(_HPARAMS, x) else x for x in key.split("/")[:-1]]
        prefix = "".join(f"{x}/" for x in parts if not _SAYS_NOTHING.fullmatch(x))
        found.setdefault(prefix, []).append(file)
    if len(found) == 1 and not re.search(rf"(?i)(^|[/_-])({_SPLIT})/", next(iter(found))):
        return {"": found.popitem()[1]}
    return found


def _joined(files: list[EventFile]) -> dict[str, Curve]:
    """The curves of a run that may have been resumed, without the steps that it went back over.

    One point alone is no sign of going back: a script may have evaluated an earlier checkpoint.
    """
    found: dict[str, Curve] = {}
    for file in sorted(files, key=lambda file: file.started or 0):
        for step in file.restarts:
            found = {tag: curve[curve.steps < step] for tag, curve in found.items()}
        for tag, curve in file.curves().items():
            earlier = found.get(tag, curve[:0])
            kept = earlier[earlier.steps < curve.steps[0]] if len(curve) > 1 else earlier
            found[tag] = Curve.joined([kept, curve])
    return found
