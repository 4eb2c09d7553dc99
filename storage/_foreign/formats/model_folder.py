"""The folder of a downloaded model, which holds its weights under a usual name."""

from __future__ import annotations

import os
import re

from ....core._runtime.text import listing
from ..._errors import Refusal
from ..._formats import read_suffixes
from ..._places.protocol import Readable
from ..base import Foreign
from ..detect import open_file
from ..files import file_in, visible_names
from .shard_index import INDEX, join_shards, open_index

# One model is often published in several formats. These are Hugging Face's names, best first.
USUAL_NAMES = (
    *("model.safetensors", "diffusion_pytorch_model.safetensors", "adapter_model.safetensors"),
    *("pytorch_model.bin", "diffusion_pytorch_model.bin", "adapter_model.bin"),
    *("flax_model.msgpack", "tf_model.h5"),
)
_SHARED_SUFFIX = ".ckpt"  # several tools use it, for files and for folders
_TRAINER = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.\w+")
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.\w+)")


def models_in(names: list[str]) -> dict[str, list[str]]:
    """The files of each model, by the name that it has or would have as one file."""
    models: dict[str, list[str]] = {}
    suffixes = (*read_suffixes(), _SHARED_SUFFIX)
    for name in names:
        whole = _SHARD.sub(r"\1\4", name.removesuffix(INDEX))
        if whole.lower().endswith(suffixes) and not _TRAINER.fullmatch(whole):
            models.setdefault(whole, []).append(name)
    return models


def _chosen(folder: Readable) -> tuple[str, list[str]] | None:
    """The name and the files of the one model that the folder stands for."""
    models = models_in(names := visible_names(folder))
    usual = [name for name in USUAL_NAMES if name in models]
    if usual and (len(usual) == len(models) or "config.json" in names):
        return usual[0], models[usual[0]]
    if len(models) == 1 and (name := next(iter(models))).lower().endswith(".safetensors"):
        return name, models[name]
    return None


def fits(folder: Readable) -> bool:
    return _chosen(folder) is not None


def read(folder: Readable) -> Foreign:
    if (chosen := _chosen(folder)) is None:
        raise Refusal("changed while it was being opened. Open it again.")
    name, files = chosen
    if name in files:
        return open_file(file_in(folder, name), name, in_folder=True)
    if name + INDEX in files:
        return open_index(folder, file_in(folder, name + INDEX))
    stem, suffix = os.path.splitext(name)
    count = max(int(found[3]) for file in files if (found := _SHARD.fullmatch(file)))
    shards = [f"{stem}-{i:05}-of-{count:05}{suffix}" for i in range(1, count + 1)]
    if set(files) - set(shards):
        raise Refusal(f"holds shards of several saves and no index: {listing(files)}.")
    return join_shards(folder, shards, {})
