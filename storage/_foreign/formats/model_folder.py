"""Telling from its names what a folder is, and joining the shards of a model."""

from __future__ import annotations

import os
import re
from typing import Any

from ....core._runtime.text import listing
from ..._errors import Damage
from ..base import Foreign, Refusal, Source, naturally
from ..detect import HEAD, WE_READ, open_file
from ..local_folder import Folder
from . import orbax

_INDEX = ".index.json"
# One model is often published in several formats. These are Hugging Face's names, best first.
_USUAL = (
    *("model.safetensors", "diffusion_pytorch_model.safetensors", "adapter_model.safetensors"),
    *("pytorch_model.bin", "diffusion_pytorch_model.bin", "adapter_model.bin"),
    *("flax_model.msgpack", "tf_model.h5"),
)
_WEIGHTS = re.compile(r"(?i).*\.(safetensors|bin|pt|pth|ckpt|npz|h5|hdf5|keras|msgpack|zarr)")
_TRAINER = re.compile(r"(training_args|optimizer|scheduler|scaler|rng_state(_\d+)?)\.\w+")
_SHARD = re.compile(r"(.*)-(\d{5})-of-(\d{5})(\.\w+)")


def open_folder(folder: Folder) -> Foreign:
    if folder.has(orbax.TREE) or folder.has(orbax.STEP):
        return orbax.open_orbax(folder)
    if any(map(folder.has, ("zarr.json", ".zgroup", ".zarray"))):
        from .plain_zarr_walk import open_zarr

        return open_zarr(folder)
    names = folder.names()
    models: dict[str, list[str]] = {}
    for name in names:
        whole = _SHARD.sub(r"\1\4", name.removesuffix(_INDEX))
        if _WEIGHTS.fullmatch(whole) and not _TRAINER.fullmatch(whole):
            models.setdefault(whole, []).append(name)
    usual = [name for name in _USUAL if name in models]
    if usual and (len(usual) == len(models) or "config.json" in names):
        return _open_model(folder, usual[0], models[usual[0]])
    if len(models) == 1 and (name := next(iter(models))).lower().endswith(".safetensors"):
        return _open_model(folder, name, models[name])
    raise Refusal(_what_it_holds(folder, names, models))


def _open_model(folder: Folder, name: str, files: list[str]) -> Foreign:
    if name in files:
        return open_file(folder.file(name), name)
    if name + _INDEX in files:
        return open_index(folder, folder.file(name + _INDEX).json())
    stem, suffix = os.path.splitext(name)
    count = max(int(found[3]) for file in files if (found := _SHARD.fullmatch(file)))
    shards = [f"{stem}-{i:05}-of-{count:05}{suffix}" for i in range(1, count + 1)]
    if set(files) - set(shards):
        raise Refusal(f"holds shards of several saves and no index: {listing(files)}.")
    return _joined(folder, shards, {})


def _what_it_holds(folder: Folder, names: list[str], models: dict[str, list[str]]) -> str:
    def example(name: str) -> str:
        return f"Open one of them, such as {os.path.join(folder.shown, name)!r}."

    marks = (orbax.STEP, orbax.TREE, f"default/{orbax.TREE}")
    saved = [name for name in names if any(folder.has(f"{name}/{mark}") for mark in marks)]
    if steps := sorted((x for x in saved if "-tmp" not in x), key=naturally):
        return f"is a folder of Orbax checkpoints: {listing(steps[::-1])}. {example(steps[-1])}"
    if ".metadata" in os.listdir(folder.path) and any(x.endswith(".distcp") for x in names):
        return (
            "is a PyTorch distributed checkpoint, whose index is a pickle. If you trust it, "
            "convert it with torch.distributed.checkpoint.format_utils.dcp_to_torch_save."
        )
    if "saved_model.pb" in names or any(".data-00000-of-" in name for name in names):
        return f"seems to be a TensorFlow checkpoint. {WE_READ}"
    if "checkpoint" in names and any(folder.has(f"{name}/.zarray") for name in names):
        return (
            "is an Orbax checkpoint with no _METADATA. Restore it with Orbax and pass the result."
        )
    choices = [next((x for x in xs if x.endswith(_INDEX)), xs[0]) for xs in models.values()]
    inner = [x + suffix for x in _USUAL for suffix in ("", _INDEX)]
    choices += [name for name in names if any(folder.has(f"{name}/{x}") for x in inner)]
    if choices:
        return f"is a folder that holds {listing(choices)}. {example(choices[0])}"
    held = (
        f"a folder of {listing(names, 5)}, with no model under a usual name"
        if names
        else "an empty folder"
    )
    return f"is {held}. {WE_READ}"


def index_in(source: Source) -> Any:
    """The contents of a file that lists the shards of a model; None for any other file."""
    head = source.read(0, HEAD).tobytes()
    is_json = re.match(rb'(\xef\xbb\xbf)?\s*\{\s*"', head) is not None
    return source.json() if is_json and re.search(rb'"weight_map"\s*:', head) else None


def open_index(folder: Folder, index: Any) -> Foreign:
    homes = index["weight_map"]
    listed = (x for home in homes.values() for x in (home if type(home) is list else [home]))
    opened = _joined(folder, list(dict.fromkeys(listed)), homes)
    return Foreign(opened.tree, opened.format, dict(index.get("metadata") or {}) | opened.metadata)


def _joined(folder: Folder, shards: list[str], homes: dict[str, Any]) -> Foreign:
    if not shards:
        raise Damage("its index lists no shard")
    for name in shards:
        if os.path.isabs(name) or ".." in re.split(r"[\\/]", name):
            raise Refusal(f"points outside its folder at {name!r}, which is not read.")
    if missing := [x for x in shards if not os.path.exists(os.path.join(folder.path, x))]:
        raise Refusal(
            f"lacks {len(missing)} of its {len(shards)} shards: {listing(missing)}. "
            "The download or copy may be incomplete."
        )
    sources = {name: folder.file(name) for name in shards}
    if len({source.path for source in sources.values()}) < len(sources):
        raise Damage("its index lists one shard under several names")
    tree: dict[str, Any] = {}
    metadata: dict[str, Any] = {}
    for name, source in sources.items():
        shard = open_file(source, name)
        # A key that is in two shards is taken from the one that the index names.
        _merge(tree, {key: x for key, x in shard.tree.items() if homes.get(key, name) == name})
        metadata |= shard.metadata
    flat = shard.format in ("safetensors", "torch")
    if flat and (absent := [key for key in homes if key not in tree]):
        raise Damage(f"its index lists {listing(absent)}, which the shards that it names lack")
    if shard.format == "safetensors":
        tree = {key: tree[key] for key in sorted(tree, key=naturally)}
    return Foreign(tree, shard.format, metadata)


def _merge(tree: dict[str, Any], more: dict[str, Any]) -> None:
    for key, value in more.items():
        if key not in tree:
            tree[key] = value
        elif type(value) is dict and type(tree[key]) is dict:
            _merge(tree[key], value)
        else:
            raise Damage(f"two of its shards hold {key!r}")
