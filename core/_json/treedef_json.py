"""A treedef as JSON text, in the records that checkpoints use."""

from __future__ import annotations

import json

from .._tree.registry import jax_view
from .decode import MALFORMED, Decoder
from .encode import Encoder

_VERSION = 1


def treedef_to_json(branch: object) -> str:
    encoder = Encoder()
    tree = encoder.tree(branch)
    if encoder.problems:
        raise TypeError(f"The treedef has no JSON form: {'; '.join(encoder.problems)}.")
    return json.dumps({"version": _VERSION, "tree": tree})


def treedef_from_json(text: str) -> object:
    try:
        document = json.loads(text)
        if document["version"] != _VERSION:
            raise ValueError(f"its version is {document['version']!r}, not {_VERSION}")
        return Decoder(importing=True).tree(document["tree"], jax_view)
    except MALFORMED as error:
        raise ValueError(f"This is not a treedef's JSON: {error!r}") from error
