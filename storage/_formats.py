"""The table of formats. Detection, suffixes, completion and messages all derive from it.

docs/adding-a-format.md shows how to add one.
"""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass


@dataclass(frozen=True)
class Format:
    """One format that we read, and perhaps write.

    Attributes:
        title: What messages call it.
        module: The file in `_foreign/formats` that reads it as other tools write it. It is
            imported only when something is opened or exported.
        suffixes: The usual ends of its names, in lower case. Reading goes by content, so they
            serve completion, hints and saving.
        is_folder: Whether it is a folder, and not a file.
        layout: The layout of ours in which a save to one of `suffixes` writes a checkpoint.
        exports: Whether a save to one of `suffixes` exports through `module`.
        local_only: Whether its library needs a path on a file system.
        may_hold_steps: Whether such a folder may also be a trainer's, with the steps of a run.
    """

    title: str
    module: str
    suffixes: tuple[str, ...] = ()
    _: KW_ONLY
    is_folder: bool = False
    layout: str | None = None
    exports: bool = False
    local_only: bool = False
    may_hold_steps: bool = False


FORMATS = (
    Format("safetensors", "safetensors_file", (".safetensors",), exports=True),
    Format("PyTorch", "torch_save", (".pt", ".pth", ".bin")),
    Format("GGUF", "gguf_file", (".gguf",)),
    Format("Keras", "keras_archive", (".keras",)),
    Format(".npz", "npz", (".npz",), exports=True),
    Format(".npy", "npy", (".npy", ".eqx")),
    Format("HDF5", "plain_hdf5", (".h5", ".hdf5"), layout="hdf5"),
    Format("Flax msgpack", "flax_msgpack", (".msgpack",)),
    Format("ONNX", "onnx_model", (".onnx",)),
    Format("shard index", "shard_index", (".index.json",)),
    Format("Orbax", "orbax", is_folder=True, local_only=True),
    Format("PyTorch distributed", "torch_dcp", is_folder=True),
    Format("Zarr", "plain_zarr", (".zarr",), is_folder=True, layout="zarr"),
    Format("downloaded models'", "model_folder", is_folder=True, may_hold_steps=True),
)
"""Something that is opened has the first of these formats that it fits."""


def formats(*, folders: bool) -> list[Format]:
    """The formats of folders, or those of files, in the order in which they are tried."""
    return [row for row in FORMATS if row.is_folder == folders]


def read_suffixes() -> tuple[str, ...]:
    """The suffixes of all formats, ours first."""
    return tuple(x for row in sorted(FORMATS, key=lambda row: not row.layout) for x in row.suffixes)


def has_checkpoint_suffix(path: str) -> bool:
    return path.rstrip("/" + os.sep).lower().endswith(read_suffixes())


def written_suffixes() -> tuple[str, ...]:
    return tuple(x for row in FORMATS if row.layout or row.exports for x in row.suffixes)


def suffix_of(path: str) -> str:
    return os.path.splitext(path.rstrip("/" + os.sep))[1].lower()


def written_format(suffix: str) -> Format | None:
    """The format that a save to a name with this suffix writes, if there is one."""
    return next((x for x in FORMATS if (x.layout or x.exports) and suffix in x.suffixes), None)


def _joined(words: Sequence[str], last: str) -> str:
    """The words with commas between them, and `last` before the last one: "a, b or c"."""
    return f"{', '.join(words[:-1])} {last} {words[-1]}" if len(words) > 1 else "".join(words)


def own_suffixes_text() -> str:
    """The suffixes of our checkpoints, for a message."""
    return _joined([x for row in FORMATS if row.layout for x in row.suffixes], "or")


def written_suffixes_text() -> str:
    """The suffixes that a save takes, to follow "ends in" in a message."""
    exported = _joined([x for row in FORMATS if row.exports for x in row.suffixes], "or")
    return f"{own_suffixes_text()}, or in {exported} to export"


def we_read() -> str:
    """The sentence that lists every format."""
    files = _joined([row.title for row in formats(folders=False)], "and")
    folders = _joined([row.title for row in formats(folders=True)], "and")
    return f"pytree-nb reads its own checkpoints and stores, {files} files, and {folders} folders."
