"""Whether a typed destination is one file or a store. Every front end asks here."""

from __future__ import annotations

import difflib
import os

from ..core._remedies import Message, Remedy
from ._errors import UsageError
from ._formats import has_weak_suffix, written_suffixes, written_suffixes_text
from ._native.layouts import checkpoint_place
from ._run_names import has_checkpoint_suffix, is_store, split_ref

_OTHER_FILES = {
    *(".ckpt", ".dill", ".distcp", ".eqx", ".ggml", ".gguf", ".joblib", ".mlmodel"),
    *(".nemo", ".npy", ".onnx", ".pb", ".pdparams", ".pickle", ".pkl", ".pt2", ".pte", ".tflite"),
    *(".hd5", ".hdf", ".he5", ".mat", ".nc", ".parquet", ".csv", ".json", ".txt", ".yaml", ".yml"),
    *(".7z", ".bz2", ".gz", ".tar", ".tgz", ".xz", ".zip", ".zst"),
}
"""Suffixes that belong to no format of ours. Whoever types one expects a file, not a store."""


def saves_to_store(path: str) -> bool:
    """Whether a save to `path` adds a step to a store. If not, it writes one checkpoint.

    A store that exists stays one, whatever its name. A name that suggests a file of a format
    that we do not write is refused. Any other dot, as in `lr0.01`, is part of a store's name.
    """
    checkpoint_place(path)  # it refuses what cannot be written to, such as a mistyped URL
    store, ref = split_ref(path)
    if ref is not None:
        text = f"Save to {store} itself, without @{ref}, and number the step with "
        raise UsageError(Message(text, Remedy("step"), "."))
    if is_store(path):
        return True
    if path.rstrip("/" + os.sep).lower().endswith(written_suffixes()):
        return False
    is_file = has_checkpoint_suffix(path) and not has_weak_suffix(path)
    if is_file or _suggests_a_file(path):
        as_store = "" if is_file else f" For a store, write {path}/"
        raise UsageError(
            f"Cannot write {path}: a file's name ends in {written_suffixes_text()}.{as_store}"
        )
    return True


def _suggests_a_file(path: str) -> bool:
    suffix = os.path.splitext(path)[1].lower()
    misspelt = not suffix[1:].isdigit() and difflib.get_close_matches(
        suffix, written_suffixes(), cutoff=0.75
    )
    return bool(misspelt) or suffix in _OTHER_FILES
