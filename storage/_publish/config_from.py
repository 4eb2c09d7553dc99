"""The model's files that `config_from` names."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Mapping
from contextlib import suppress
from typing import TypeGuard

from ...core._remedies import Mention, Message
from .._errors import CheckpointError, UsageError, explained
from .._native.layouts import source_place
from .._source.model_files import (
    CONFIG,
    ModelFiles,
    folder_of,
    is_config,
    json_bytes,
    of_config,
    of_folder,
)
from .._source.source import Source


def named_files(source: Source) -> ModelFiles:
    """It is an error if there is no configuration."""
    given = source.given
    if not source.is_saved and source.checkpoint is None and _is_settings(given):
        return of_config(json_bytes(dict(given)))
    if is_config(given):
        return of_config(given.to_json_string().encode())  # type: ignore[attr-defined]
    try:
        if found := _without_weights(source):
            return found
        opened = source.checkpoint
    except CheckpointError as error:
        raise UsageError(Message(Mention("config_from"), f" is no model: {error}")) from error
    if opened is not None:
        if not (folder := folder_of(opened)).has(CONFIG):
            raise UsageError(
                Message(
                    f"There is no {CONFIG} in {folder}. Give ",
                    Mention("config_from"),
                    " the model that these weights are for; for an adapter, that is its base.",
                )
            )
        return of_folder(folder, opened)
    if (found := source.provenance.files()).config:
        return found
    raise UsageError(
        Message(
            Mention("config_from"),
            " takes a model's folder, hf://org/model, a run's step, or a model or configuration "
            f"of transformers; got {type(given).__name__}.",
        )
    )


def _without_weights(source: Source) -> ModelFiles | None:
    """Those of a folder with a configuration, or of a JSON file. Neither needs to have weights."""
    if source.text is None or source.location.ref is not None:
        return None
    with explained("open", place := source_place(source.text, source.options)):
        if place.kind() == "folder" and place.has(CONFIG):
            weights = None
            with suppress(CheckpointError), warnings.catch_warnings(action="ignore"):
                weights = source.tree  # for their names
            return of_folder(place, weights)
        if place.kind() == "file" and re.search(r"(?<!\.index)\.json$", str(place)):
            return of_folder(place.parent(), None, os.path.basename(str(place)))
    return None


def _is_settings(value: object) -> TypeGuard[Mapping[str, object]]:
    return isinstance(value, Mapping) and "model_type" in value
