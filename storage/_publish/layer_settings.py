"""Settings that have a value for each layer, such as `layer_types`, and so must move with it."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, NamedTuple

from ...core._arrays.dispatch import tie_key
from ...core._libraries.transformers_private import completed_config
from ...core._models.architecture import is_known
from ...core._models.configs import Config, settings_of, with_changes
from ...core._state.flat import Flat
from ...core._tree.path_text import dotted

_NUMBERED = re.compile(r"(.*?)\.([0-9]{1,9})\.")


def layer_numbers(names: Mapping[str, object]) -> dict[str, set[int]]:
    """The numbers in each list of layers, by the name of the list."""
    found: dict[str, set[int]] = {}
    for numbered in filter(None, map(_NUMBERED.match, names)):
        found.setdefault(numbered[1], set()).add(int(numbered[2]))
    return found


class Reordering(NamedTuple):
    """A list of `length` layers, and the old number of each layer of the new list."""

    length: int
    order: tuple[int, ...]


def reorderings(before: Flat, after: Flat) -> set[Reordering]:
    """How the lists of layers have changed, as far as the two trees share their arrays."""
    if before is after:
        return set()
    olds = {dotted(path): leaf for path, leaf in before.by_path.items()}
    # A Sequential whose activations leave gaps in its numbers is no list of layers.
    counts = {name: len(x) for name, x in layer_numbers(olds).items() if max(x) < len(x)}
    places = {tie_key(leaf): x for name, leaf in olds.items() if (x := _NUMBERED.match(name))}
    lists: dict[tuple[str, str], dict[int, int]] = {}
    for path, leaf in after.by_path.items():
        new, key = _NUMBERED.match(dotted(path)), tie_key(leaf)
        if new and key is not None and (old := places.get(key)) and old[1] in counts:
            lists.setdefault((old[1], new[1]), {})[int(new[2])] = int(old[2])
    found = (
        Reordering(counts[name], tuple(x for _, x in sorted(pairs.items())))
        for (name, _), pairs in lists.items()
    )
    return {x for x in found if x.order != tuple(range(x.length))}


class _PerLayer(NamedTuple):
    """A setting with these values, and the settings beside it that count the layers."""

    key: str
    values: list[Any]
    counters: list[str]


def _per_layer(settings: Mapping[str, Any]) -> Iterator[_PerLayer]:
    for key, values in settings.items():
        if isinstance(values, list) and len(values) > 1 and "token" not in key:
            part = re.compile(re.escape(key[: key.rfind(".") + 1]) + r"\w*layers?")
            counters = [x for x in filter(part.fullmatch, settings) if settings[x] == len(values)]
            yield from [_PerLayer(key, values, counters)] if counters else ()


class LayerSettings:
    """The per-layer settings of a configuration, apart from those that the user gives anew."""

    def __init__(self, config: Config, asked: Config, moves: set[Reordering]) -> None:
        settings: dict[str, Any] = {}
        with suppress(Exception):  # transformers rejects it, which building the model will say
            settings = settings_of(completed_config(config)) if is_known(config) else {}
        self._lists = [x for x in _per_layer(settings) if x.key not in settings_of(asked)]
        self._moves = moves

    def _changed(self, config: Config) -> Iterator[tuple[str, list[Any] | None]]:
        """Each list that has to change for this configuration, and its new values if certain."""
        now = settings_of(config)
        for key, values, counters in self._lists:
            counts = [now.get(x, len(values)) for x in counters]
            count = next((x for x in counts if x != len(values)), len(values))
            orders = [
                x.order for x in self._moves if (x.length, len(x.order)) == (len(values), count)
            ]
            if all(x == values[0] for x in values):
                yield from [(key, values[:1] * count)] if count in range(10**5) else ()
            elif orders or count != len(values):
                yield key, [values[i] for i in orders[0]] if len(orders) == 1 else None

    def applied_to(self, config: Config) -> dict[str, Any]:
        old = {x.key: x.values for x in self._lists}
        return with_changes(config, {k: x for k, x in self._changed(config) if x and x != old[k]})

    def unknown(self, config: Config) -> list[str]:
        """The settings whose values for the new layers cannot be told."""
        return [key for key, values in self._changed(config) if values is None]
