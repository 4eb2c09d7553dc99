"""The config.json that Hugging Face's libraries keep beside a model's weights."""

from __future__ import annotations

from typing import Any

from .._errors import CheckpointError
from .._places.protocol import Readable
from .files import file_in, read_json
from .refusals import blaming


def config_beside(place: Readable) -> dict[str, Any]:
    """The configuration in a folder, or beside a file. It is empty if none can be read."""
    try:
        with blaming(str(place)):
            folder = place if place.kind() == "folder" else place.parent()
            config = read_json(file_in(folder, "config.json"))
    except CheckpointError:
        return {}
    return config if isinstance(config, dict) else {}
