"""A run's settings: the hyperparameters that it wrote down, as plain values by name."""

from __future__ import annotations

import enum
import functools
import itertools
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import PurePath
from typing import Any

import numpy as np

from ...core._url_secrets import redacted
from .._errors import CheckpointError, Damage, Refusal
from .._places.protocol import Readable

RunSettings = dict[str, Any]
"""Each is None, a bool, a number, text, or a list of those. Nested names are joined by dots."""

_STEMS = ("config", "args", "params", "settings", "hparams", "hyperparameters")
_FILES = [f"{stem}.{suffix}" for stem in _STEMS for suffix in ("json", "yaml", "yml")]
_SECRET = re.compile(
    r"(?i)secret|password|passwd|passphrase|credential|webhook|(api|access|private)[-_]?key|token$"
    r"|(^|[-_.])(key|auth|authorization|pwd)$"
)
_NAME_IN_TEXT = re.compile(r"(?<![\w.-])(?:-([\w.-]++)\s|([\w.-]++)[\"']?\s*+[=:])")
"""Matches the name in `--name value`, `name=value` and `name: value`."""
_LONG_WORD = re.compile(r"(hf_|Bearer )?([A-Za-z0-9]{20,})")
_PIECE = re.compile(r"[A-Z]?[a-z]+|[A-Z]+|[0-9]+")
_NO_KEY = re.compile(
    r"(?i)(^|[-_.])(commit|sha\d*|hash|rev|revision|path|dir|run_id|architectures|class|target_)$"
)
"""The settings whose values may well look like keys."""
_MOST_BYTES, _MOST_SETTINGS, _MOST_ITEMS, _DEPTH = 1 << 20, 2000, 50, 8


def settings_in(home: Readable) -> RunSettings:
    """The settings in the usual files of a run's home. Those that cannot be read add none."""
    found: RunSettings = {}
    with suppress(OSError):
        names = home.names()
        keys = [".hydra/config.yaml"] if ".hydra" in names else []
        for key in keys + [name for name in _FILES if name in names]:
            with suppress(CheckpointError, OSError, Damage, Refusal, ValueError, RecursionError):
                data = bytes(home.follow(key).read("", _MOST_BYTES))
                found |= plain_settings(json.loads(data) if key.endswith(".json") else _yaml(data))
    return found


def plain_settings(values: object) -> RunSettings:
    """The plain values in nested mappings, without those that seem to hold a secret."""
    entries = itertools.islice(_entries(values, "", _DEPTH), _MOST_SETTINGS)
    return {name: x for name, x in entries if name and x is not ... and not _has_secret(name, x)}


def _has_secret(name: str, value: object) -> bool:
    """Whether a setting is named as a secret, passes one as a command does, or holds a key."""
    items = value if isinstance(value, list) else [value]
    text = " ".join(x for x in items if isinstance(x, str))
    if any(map(_SECRET.search, [name, *map("".join, _NAME_IN_TEXT.findall(text))])):
        return True
    # A key changes between letters and digits, or their cases, far more often than a class name.
    return any(
        prefix or (len(word) < 3.5 * len(_PIECE.findall(word)) and not _NO_KEY.search(name))
        for prefix, word in _LONG_WORD.findall(text)
    )


def _entries(value: object, name: str, depth: int) -> Iterator[tuple[str, object]]:
    if isinstance(value, Mapping) and value and depth:
        for key, item in value.items():
            yield from _entries(item, f"{name}.{key}" if name else str(key), depth - 1)
    elif isinstance(value, list | tuple) and len(value) <= _MOST_ITEMS:
        items = [*map(_scalar, value)]
        yield name, ... if ... in items else items
    else:
        yield name, _scalar(value)


def _scalar(value: object) -> object:
    """A value as JSON can hold it, or `...`."""
    value = value.value if isinstance(value, enum.Enum) else value
    value = value.item() if isinstance(value, np.generic) else value
    if isinstance(value, str | PurePath):
        return redacted(str(value))
    return value if isinstance(value, int | float | None) else ...


def _yaml(data: bytes) -> object:
    import yaml

    try:
        return yaml.load(data, _yaml_loader())
    except (yaml.YAMLError, TypeError) as error:
        raise ValueError(error) from None


@functools.cache
def _yaml_loader() -> Any:
    """The safe loader, which also takes the tags of Python objects, and gives only their data."""
    import yaml

    def data_of(loader: Any, _: str, node: Any) -> object:
        if isinstance(node, yaml.MappingNode):
            return loader.construct_mapping(node, deep=True)
        if isinstance(node, yaml.SequenceNode):
            return loader.construct_sequence(node, deep=True)
        return node.value or node.tag.rpartition(":")[2]

    loader: Any = type("DataLoader", (yaml.SafeLoader,), {})
    loader.add_multi_constructor("", data_of)
    return loader
