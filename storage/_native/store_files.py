"""The files of a store: its settings, steps, records and tags. docs/format.md specifies them."""

from __future__ import annotations

import functools
import json
import re
import secrets
from collections.abc import Sequence
from contextlib import AbstractContextManager, suppress
from typing import NamedTuple

from ...core._runtime.text import printable
from .._errors import CheckpointError, CorruptCheckpointError, Damage, UsageError
from .._places.protocol import Readable, Version, Writable
from . import cache_file
from .array_names import escaped
from .layouts import LAYOUTS
from .manifest import checksum, dumps
from .protocol import Layout
from .record_folder import FOLDER, Cut, RecordEntry, RecordFolder
from .zarr_layout import COMMIT_MARKER

LOOP_KEY = "_loop"
"""The key, at the top of a step's tree, of what a training loop keeps beside the user's state."""

SETTINGS = "store.json"
MAX_STEP = 10**18 - 1
_VERSION = 1
_REWIND = ".pytree-rewind.json"
_REWRITE = "If this is a store, delete that file: pt.Store writes it again."
_MOST_REWINDS = 100
_TAGS = "tags"
_MAX_JSON_BYTES = 1 << 16
_PREFIX = "step-"
_TAG_FILE = re.compile(r"[^.].*\.[0-9a-f]{8}\.json")
_STEP = re.compile(_PREFIX + r"([0-9]{8}|[1-9][0-9]{8,17})(\.\w+)")


class Settings(NamedTuple):
    """A store's settings.

    Attributes:
        best_rules: The metric and mode for "best", and then former ones.
        id: A random name of the store.
        copy_of: If it is a copy, a name of the run that was copied.
        rewinds: The step and the stamp of its last rewinds, by which a copy knows of them.
    """

    layout: Layout
    best_rules: list[tuple[str, str]]
    id: str = ""
    copy_of: str = ""
    rewinds: tuple[tuple[int, int], ...] = ()


class Rewind(NamedTuple):
    """What a rewind deletes: the checkpoints above `step`, and some records."""

    step: int
    records: Cut


def _rule(value: object) -> tuple[str, str] | None:
    match value:
        case [str(name), "min" | "max" as mode]:
            return name, mode
    return None


def _step_and_stamp(value: object) -> tuple[int, int] | None:
    match value:
        case [int(step), int(stamp)]:
            return step, stamp
    return None


class _Tag(NamedTuple):
    """What a tag's file holds, and the file's version before it was read."""

    version: Version | None
    name: str
    step: int | None


@functools.lru_cache(32)
def _tag_cache(store: str) -> cache_file.FileFacts[_Tag]:
    return cache_file.FileFacts(
        ".pytree-tags.json", lambda x: _Tag(x[0] and Version(*x[0]), *x[1:])
    )


def holds_store(place: Readable) -> bool:
    try:
        return b"pytree_nb_" in place.read(SETTINGS, _MAX_JSON_BYTES)
    except (FileNotFoundError, NotADirectoryError, Damage):
        return False
    except OSError:
        if place.kind() != "folder" or place.has(COMMIT_MARKER.key):
            return False
        raise


def is_part_of_store(name: str) -> bool:
    """Whether a name in a store's folder is that of a step, or of its records or tags."""
    return name in (FOLDER, _TAGS) or bool(_STEP.fullmatch(re.sub(r"^damaged-\w+-", "", name)))


def _checksummed_json(values: dict[str, object]) -> bytes:
    fields = {"pytree_nb_store": _VERSION, **values}
    return json.dumps({**fields, "pytree_nb_checksum": checksum(dumps(fields).encode())}).encode()


def _read_json(place: Readable, key: str, remedy: str) -> dict[str, object] | None:
    """A checksummed JSON file's values, or None if there is no such file."""
    try:
        data = place.read(key, _MAX_JSON_BYTES)
    except (FileNotFoundError, NotADirectoryError):
        return None
    except Damage:
        data = b""
    if key == SETTINGS and b"pytree_nb_" not in data:
        raise CheckpointError(f"{place} has a {SETTINGS} that is not a store's. {remedy}")
    with suppress(LookupError, TypeError, ValueError, AttributeError, RecursionError):
        values = json.loads(data)
        if values.pop("pytree_nb_checksum") == checksum(dumps(values).encode()):
            if values["pytree_nb_store"] > _VERSION:
                raise CheckpointError(f"{place} is a newer store. Upgrade pytree-nb to read it.")
            return dict(values)
    raise CorruptCheckpointError(f"{place.child(key)} is damaged. {remedy}")


def require_tag_name(name: object) -> str:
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
    """A store's settings, steps and tags on disk. Hold `lock` to change them."""

    def __init__(self, place: Writable) -> None:
        self.place, self.records = place, RecordFolder(place)

    def lock(self) -> AbstractContextManager[object]:
        return self.place.lock(_PREFIX)

    def settings(self) -> Settings | None:
        values = _read_json(self.place, SETTINGS, _REWRITE)
        if values is None:
            return None
        match {"former_best": [], "rewinds": []} | values:
            case {
                "format": str(format),
                "best": best,
                "former_best": [*former],
                "rewinds": [*cuts],
            }:
                rules = [_rule(x) for x in ([] if best is None else [best, *former])]
                if format in LAYOUTS and None not in rules:
                    own_id, copy_of = (str(values.get(key, "")) for key in ("id", "copy_of"))
                    rewinds = tuple(filter(None, map(_step_and_stamp, cuts)))
                    return Settings(
                        LAYOUTS[format], [*filter(None, rules)], own_id, copy_of, rewinds
                    )
        raise CorruptCheckpointError(f"{self.place.child(SETTINGS)} is malformed. {_REWRITE}")

    def write_settings(self, settings: Settings) -> None:
        layout, rules, own_id, copy_of, rewinds = settings
        values: dict[str, object] = {"format": layout.name, "best": rules[0] if rules else None}
        if former := rules[1:]:
            values["former_best"] = former
        if copy_of:
            values["copy_of"] = copy_of
        if rewinds:
            values["rewinds"] = rewinds[-_MOST_REWINDS:]
        values["id"] = own_id or secrets.token_hex(8)
        if len(data := _checksummed_json(values)) > _MAX_JSON_BYTES:
            raise UsageError(f"{self.place} has no room to remember another best metric.")
        self.place.publish(SETTINGS, data)

    def fingerprint(self) -> str:
        """Text that is the same on every host that sees this store, and differs for another.

        The random `id` tells apart stores made in one tick of the clock, and the time tells
        apart copies.
        """
        version = self.place.version(SETTINGS)
        return ascii([_read_json(self.place, SETTINGS, _REWRITE), version and version.tag])

    def layout_of_steps(self) -> Layout | None:
        suffixes = {found[2] for found in map(_STEP.fullmatch, self.place.names()) if found}
        return next((x for x in LAYOUTS.values() if x.step_suffix in suffixes), None)

    def step_key(self, step: int, layout: Layout) -> str:
        return f"{_PREFIX}{step:08d}{layout.step_suffix}"

    def _numbers(self, names: list[str], layout: Layout) -> list[int]:
        own = [x[0] for x in map(_STEP.fullmatch, names) if x and x[2] == layout.step_suffix]
        whole = self.place.holding_checkpoints(own)
        return sorted(int(name[len(_PREFIX) : -len(layout.step_suffix)]) for name in whole)

    def steps(self, layout: Layout) -> list[int]:
        names = self.place.names()
        rewind = self._rewind() if _REWIND in names else None
        if _REWIND in names and rewind is None:  # it has just ended
            return self.steps(layout)
        return [step for step in self._numbers(names, layout) if not rewind or step <= rewind.step]

    def record_entries(self, *, pruned: bool = False) -> list[RecordEntry]:
        """The records and marks, without those that a rewind is deleting.

        The metrics of pruned checkpoints are among them only if `pruned` is set.
        """
        rewind = self._rewind()
        entries = (x for x in self.records.entries() if pruned or not x.is_pruned)
        return [x for x in entries if not (rewind and rewind.records.takes(x))]

    def is_ready(self) -> bool:
        """Whether it has its settings, and no rewind is left to finish."""
        return self.settings() is not None and self._rewind() is None

    def _rewind(self) -> Rewind | None:
        if (values := _read_json(self.place, _REWIND, "Delete it, and rewind again.")) is None:
            return None
        step = _step_in(values, self.place.child(_REWIND))
        match values:
            case {"records": [int(last), int(stamp)]}:
                return Rewind(step, Cut(last, stamp))
        return Rewind(step, Cut(step, -1))

    def rewind(self, rewind: Rewind, layout: Layout) -> None:
        """The steps and records vanish together, when the file `_REWIND` appears."""
        self.place.publish(_REWIND, _checksummed_json(rewind._asdict()))
        self.finish_rewind(layout)

    def finish_rewind(self, layout: Layout) -> None:
        if rewind := self._rewind():
            steps = self._numbers(self.place.names(), layout)
            self.delete([step for step in reversed(steps) if step > rewind.step], layout)
            self.records.delete(rewind.records)
            self.place.remove(_REWIND)

    def delete(self, steps: Sequence[int], layout: Layout) -> None:
        self.place.remove(*(self.step_key(step, layout) for step in steps))
        self.untag(set(steps))

    def set_aside(self, step: int, layout: Layout) -> str:
        """Rename a damaged step, so that it no longer counts as one. Gives its new name."""
        key = self.step_key(step, layout)
        self.place.move(key, new_key := f"damaged-{secrets.token_hex(2)}-{key}")
        self.untag({step})
        return new_key

    def _tag_key(self, name: str) -> str:
        # The checksum keeps names apart where case or accents are folded.
        return f"{_TAGS}/{escaped(name)}.{checksum(name.encode())[:8]}.json"

    def tagged(self, name: str) -> int | None:
        return self._read_tag(self._tag_key(name))[1]

    def _read_tag(self, key: str) -> tuple[str, int | None]:
        values = _read_json(self.place, key, "Delete it, and tag the step again.")
        if values is None:
            return "", None
        name = values.get("tag")
        if not isinstance(name, str) or not name.isprintable():
            raise CorruptCheckpointError(f"{self.place.child(key)} is malformed. Delete it.")
        return name, _step_in(values, self.place.child(key))

    def tags(self, damage: list[CheckpointError] | None = None) -> dict[str, int]:
        """Each tag's step, even if deleted. Damaged tags raise, or are added to `damage`."""
        found, cache = {}, _tag_cache(self.place.identity())
        versions = self.place.child(_TAGS).settled_versions()
        known = cache.of(self.place, files := sorted(filter(_TAG_FILE.fullmatch, versions)))
        for file in files:
            version, name, step = known.get(file, (None, "", None))
            try:
                if version is None or version != versions[file]:
                    name, step = self._read_tag(f"{_TAGS}/{file}")
                    cache.add(file, _Tag(versions[file], name, step))
                if step is not None and self._tag_key(name) == f"{_TAGS}/{file}":
                    found[name] = step
            except CorruptCheckpointError as error:
                if damage is None:
                    raise
                damage.append(error)
        return found

    def cache_tags(self) -> None:
        """In a bucket, spare the next process a request for each tag that this one has read."""
        if not self.place.is_local:
            _tag_cache(self.place.identity()).write(self.place)

    def tag(self, name: str, step: int) -> None:
        self.place.publish(self._tag_key(name), _checksummed_json({"tag": name, "step": step}))

    def remove_tag(self, name: str) -> None:
        self.place.remove(self._tag_key(name))

    def untag(self, steps: set[int]) -> None:
        tags = self.tags([]) if steps else {}
        self.place.remove(*(self._tag_key(name) for name, step in tags.items() if step in steps))


def _step_in(values: dict[str, object], file: Readable) -> int:
    step = values.get("step")
    if type(step) is not int or not 0 <= step <= MAX_STEP:
        raise CorruptCheckpointError(f"{file} names no step: {printable(repr(step)[:50])}.")
    return step
