"""The files of a store: its settings, steps and tags. docs/format.md specifies them."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from ...core._runtime.text import printable
from .._errors import CheckpointError, CorruptCheckpointError, Damage, UsageError
from .._places.protocol import Place
from .array_names import escaped
from .manifest import checksum, dumps

SETTINGS = "store.json"
SUFFIXES = {"zarr": ".zarr", "hdf5": ".h5"}
MAX_STEP = 10**18 - 1
_VERSION = 1
_REWIND = ".pytree-rewind.json"
_TAGS = "tags"
_MOST_BYTES = 1 << 16
_STEP = re.compile(r"step-([0-9]{8}|[1-9][0-9]{8,17})(\.zarr|\.h5)")
_NUMBERED = re.compile(r"[^0-9]*([0-9]{1,30})")
_OTHERS = {"_CHECKPOINT_METADATA": "Orbax", "trainer_state.json": "Hugging Face's Trainer"}


def holds_store(place: Place) -> bool:
    try:
        return b"pytree_nb_" in place.read(SETTINGS, _MOST_BYTES)
    except (FileNotFoundError, NotADirectoryError, Damage):
        return False
    except OSError:
        if place.kind() != "folder":
            return False
        raise


def other_steps(place: Place) -> str:
    """If a local folder that is no store holds another tool's steps, sentences that say so."""
    with suppress(OSError):
        if place.threads is None and place.kind() == "folder" and not holds_store(place):
            numbered = [(int(x[1]), x[0]) for x in map(_NUMBERED.fullmatch, place.names()) if x]
            for _, name in sorted(numbered, reverse=True):
                step = place.child(name)
                for mark, tool in _OTHERS.items():
                    if step.child(mark).kind() == "file":
                        return (
                            f"{place} holds checkpoints of {tool}, which are not a store's steps. "
                            f"Open one by its path, such as {str(step)!r}."
                        )
    return ""


def _seal(values: dict[str, Any]) -> bytes:
    sealed = {"pytree_nb_store": _VERSION, **values}
    return json.dumps({**sealed, "pytree_nb_checksum": checksum(dumps(sealed).encode())}).encode()


def _unseal(place: Place, key: str, remedy: str) -> dict[str, Any] | None:
    """A small file's values, or None if there is no such file or it is not ours."""
    try:
        data = place.read(key, _MOST_BYTES)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Damage:
        data = b""
    if key == SETTINGS and b"pytree_nb_" not in data:
        raise CheckpointError(f"{place} has a {SETTINGS} that is not a store's. {remedy}")
    with suppress(LookupError, TypeError, ValueError, AttributeError, RecursionError):
        values: dict[str, Any] = json.loads(data)
        if values.pop("pytree_nb_checksum") == checksum(dumps(values).encode()):
            if values["pytree_nb_store"] > _VERSION:
                raise CheckpointError(f"{place} is a newer store. Upgrade pytree-nb to read it.")
            return values
    raise CorruptCheckpointError(f"{place.child(key)} is damaged. {remedy}")


def require_tag_name(name: Any) -> str:
    if not isinstance(name, str) or not 0 < len(name) <= 200 or not name.isprintable():
        raise UsageError(f"A tag's name is text of 1 to 200 printable characters; got {name!r}.")
    reserved = name in ("latest", "best") or re.fullmatch(r"[-+]?\d+", name)
    if reserved or "@" in name or name != name.strip():
        raise UsageError(
            f"{name!r} cannot be a tag. A tag is not 'latest', 'best' or a number, has no '@', "
            "and has no space at either end."
        )
    return name


class StoreFiles:
    """Whoever changes anything through it holds the store's lock."""

    def __init__(self, place: Place) -> None:
        self.place = place

    def settings(self) -> tuple[str, tuple[str, str] | None] | None:
        remedy = "If this is a store, delete that file: pt.Store writes it again."
        values = _unseal(self.place, SETTINGS, remedy)
        if values is None:
            return None
        match values:
            case {"format": "zarr" | "hdf5" as format, "best": None}:
                return format, None
            case {"format": "zarr" | "hdf5" as format, "best": [str(name), "min" | "max" as mode]}:
                return format, (name, mode)
        raise CorruptCheckpointError(f"{self.place.child(SETTINGS)} is malformed. {remedy}")

    def write_settings(self, format: str, best: tuple[str, str] | None) -> None:
        self.place.publish(SETTINGS, _seal({"format": format, "best": best}))

    def format_of_steps(self) -> str | None:
        suffixes = {found[2] for found in map(_STEP.fullmatch, self.place.names()) if found}
        return next((name for name, suffix in SUFFIXES.items() if suffix in suffixes), None)

    def step_key(self, step: int, format: str) -> str:
        return f"step-{step:08d}{SUFFIXES[format]}"

    def _numbers(self, names: list[str], format: str) -> list[int]:
        own = [name for name in names if _STEP.fullmatch(name) and name.endswith(SUFFIXES[format])]
        whole = self.place.holding_checkpoints(own)
        return sorted(int(name[len("step-") : -len(SUFFIXES[format])]) for name in whole)

    def steps(self, format: str) -> list[int]:
        names = self.place.names()
        last = self._rewinding_to() if _REWIND in names else None
        if _REWIND in names and last is None:  # it has just ended
            return self.steps(format)
        return [step for step in self._numbers(names, format) if last is None or step <= last]

    def _rewinding_to(self) -> int | None:
        values = _unseal(self.place, _REWIND, "Delete it, and rewind again.")
        return None if values is None else _step_in(values, self.place.child(_REWIND))

    def rewind(self, step: int, format: str) -> None:
        """The later steps vanish together, when the marker appears."""
        self.place.publish(_REWIND, _seal({"step": step}))
        self.finish_rewind(format)

    def finish_rewind(self, format: str) -> None:
        if (last := self._rewinding_to()) is not None:
            later = [step for step in self._numbers(self.place.names(), format) if step > last]
            self.delete(reversed(later), format)
            self.place.remove(_REWIND)

    def delete(self, steps: Iterable[int], format: str) -> None:
        gone = set()
        for step in steps:
            self.place.remove(self.step_key(step, format))
            gone.add(step)
        self.untag(gone)

    def _tag_key(self, name: str) -> str:
        # The checksum keeps names apart where case or accents are folded.
        return f"{_TAGS}/{escaped(name)}.{checksum(name.encode())[:8]}.json"

    def tagged(self, name: str) -> int | None:
        return self._read_tag(self._tag_key(name))[1]

    def _read_tag(self, key: str) -> tuple[str, int | None]:
        values = _unseal(self.place, key, "Delete it, and tag the step again.")
        if values is None:
            return "", None
        name = values.get("tag")
        if not isinstance(name, str) or not name.isprintable():
            raise CorruptCheckpointError(f"{self.place.child(key)} is malformed. Delete it.")
        return name, _step_in(values, self.place.child(key))

    def tags(self, damage: list[CheckpointError] | None = None) -> dict[str, int]:
        """Also those whose step is gone. Damaged ones raise, unless there is a list for them."""
        found = {}
        for file in sorted(self.place.child(_TAGS).names()):
            try:
                if re.fullmatch(r"[^.].*\.[0-9a-f]{8}\.json", file):
                    name, step = self._read_tag(f"{_TAGS}/{file}")
                    if step is not None and self._tag_key(name) == f"{_TAGS}/{file}":
                        found[name] = step
            except CorruptCheckpointError as error:
                if damage is None:
                    raise
                damage.append(error)
        return found

    def tag(self, name: str, step: int) -> None:
        self.place.publish(self._tag_key(name), _seal({"tag": name, "step": step}))

    def remove_tag(self, name: str) -> None:
        self.place.remove(self._tag_key(name))

    def untag(self, steps: set[int]) -> None:
        for name, step in self.tags([]).items() if steps else ():
            if step in steps:
                self.remove_tag(name)


def _step_in(values: dict[str, Any], file: Place) -> int:
    step = values.get("step")
    if type(step) is not int or not 0 <= step <= MAX_STEP:
        raise CorruptCheckpointError(f"{file} names no step: {printable(repr(step)[:50])}.")
    return step
