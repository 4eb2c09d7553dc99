"""Writing a folder that transformers' `from_pretrained` loads."""

from __future__ import annotations

import functools
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import nullcontext
from typing import Any

import numpy as np

from ...core._arrays import dispatch as arrays
from ...core._arrays.dtypes import dtype_from_json
from ...core._arrays.grid import cells, part_in, slab_shape
from ...core._arrays.memory import native
from ...core._arrays.read_ahead import ReadAhead
from ...core._arrays.spec import Array, DType
from ...core._models.architecture import ModelError
from ...core._remedies import Mention, Message, Remedy
from ...core._runtime.gc_pause import collector_paused, collector_resumed
from ...core._runtime.progress import progress
from ...core._runtime.text import printable, quoted_path
from ...core._state.flat import Flat
from ...core._state.selector import Where
from ...core._state.spill import Spill
from ...core._tree.path_text import dotted
from ...core._warnings import warn
from .._errors import UsageError, explained
from .._foreign.protocol import Exporter, module_of
from .._formats import written_format
from .._native.layouts import checkpoint_place, source_place
from .._places import local_files
from .._places.protocol import Writable
from .._places.schemes import is_url
from .._process.signals import signals_deferred
from .._save.begin import selected
from .._save.export import fitting
from .._save.receipt import take_receipt
from .._source.locations import find_store
from .._source.model_files import CONFIG, ModelFiles, json_bytes, weights_of
from .._source.source import Source, is_path, resolve
from . import folder
from .conventions import FLOATS, is_head
from .origin import (
    below,
    for_weights_of,
    lone_model,
    named_files,
    origin_of,
    refuse_sentence_transformer,
    require_same_settings,
    with_rules_applied,
)
from .prefixes import check_prefixes
from .selection import Selection
from .settle import Settled, Wishes, settled
from .tokenizer import named_tokenizer, with_tokenizer

_LONG_WRITE = 256 << 20


@signals_deferred()
@collector_paused()
def export_model(
    source: Source,
    path: str | os.PathLike[str],
    *,
    where: Where,
    config_from: object,
    config: object,
    tokenizer: object,
    dtype: object,
    max_shard_size: object,
    overwrite: bool,
    strict: bool,
) -> None:
    """`pt.export` describes the options."""
    receipt = take_receipt()
    place, limit = local_place(path), folder.bytes_in(max_shard_size)
    wishes = Wishes(_changes(config), None if dtype is None else _float_dtype(dtype), strict)
    source = with_rules_applied(source)
    whole = Flat.of(source.tree)
    prefix = lone_model(source, taken := selected(whole, where, place))
    flat = below(taken, prefix) if prefix else taken
    if not any(flat.paths):
        raise UsageError(f"Nothing was exported to {place}: the source has no named weights.")
    _refuse_sharded(flat)
    refuse_sentence_transformer(whole, strict=strict)
    origin = origin_of(source, flat)
    model = origin.files
    if config_from is not None:
        named = named_files(other := resolve(config_from, source.options))
        keeps_own = (
            other.text is not None and source_place(other.text, other.options).path == place.path
        )
        if not keeps_own and model.weights.keys() == set(map(dotted, flat.paths)):
            require_same_settings(model, named, wishes.changes, other.name, strict=strict)
        model = for_weights_of(model, named)
    new_tokenizer = {} if tokenizer is None else named_tokenizer(resolve(tokenizer, source.options))
    renamed = source.provenance.is_renamed
    check_prefixes(whole, flat, model, origin.prefix, renamed=renamed, strict=strict)
    check = functools.partial(folder.replaces, place, overwrite)
    with explained("export to", place), place.stage(folder=True, check=check) as staging:
        receipt.staging = staging
        if not model.config and check() and place.has(CONFIG):
            model = _files_of_replaced(place, flat)
        if not model.config and not wishes.changes:
            lacks = f"{place} gets no {CONFIG}, which from_pretrained needs. Name the model with "
            warn(Message(lacks, Remedy("config_from"), "."))
        model = with_tokenizer(model, new_tokenizer)
        spill, names = Spill(staging.place.path), [dotted(path) for path in flat.paths]
        leaves = fitting(flat, names, spill, safetensors_exporter(), "An exported model", where)
        selection = Selection(whole, taken, where, prefix)
        try:
            ready = settled(leaves, model, origin.live, origin.moves, wishes, spill, selection)
        except ModelError as error:
            raise UsageError(f"Nothing was exported. {error}") from error
        del leaves
        plan = folder.plan_files(ready.model, model.files, place if check() else None)
        metadata = _torchao_metadata(source) if ready.is_quantized else {}
        metadata |= {"format": "pt", folder.HASHES_KEY: json.dumps(plan.hashes)}
        _write_weights(staging.place, ready, metadata, limit)
        # Writing takes a while, in which the user may have saved more files there.
        plan = folder.plan_files(ready.model, model.files, place if check() else None)
        for name, data in plan.written.items():
            staging.place.write(name, data)
        folder.carry_over(place, staging.place, plan.kept)
        staging.place.flush()
        staging.commit()


def _changes(config: object) -> dict[str, Any]:
    """The user's `config=`, as JSON would give it back."""
    try:
        return dict(json.loads(json.dumps({} if config is None else {**config})))  # type: ignore[dict-item]
    except (TypeError, ValueError):
        usage = " is a dict of the settings to change, with values that JSON can hold. A whole "
        raise UsageError(
            Message(Mention("config"), usage, "configuration goes in ", Mention("config_from"), ".")
        ) from None


def _refuse_sharded(flat: Flat) -> None:
    if path := next((p for p, x in flat.by_path.items() if arrays.is_partly_elsewhere(x)), None):
        raise UsageError(
            f"Nothing was exported: parts of {quoted_path(path)} are in other processes. Have "
            'every process call pt.save(model, "model.zarr"), and then export that from one.'
        )


def _torchao_metadata(source: Source) -> dict[str, object]:
    """torchao keeps the class and the settings of each tensor in the metadata of its file."""
    metadata = source.metadata if isinstance(source.metadata, Mapping) else {}
    if not isinstance(listed := metadata.get("tensor_names"), str):
        return {}
    return {k: x for k, x in metadata.items() if k == "tensor_names" or json.dumps(k) in listed}


def _files_of_replaced(place: Writable, flat: Flat) -> ModelFiles:
    """The files of the folder being replaced, which must be for weights of the same shapes."""
    model = named_files(resolve(place.path))
    theirs = model.weights
    ours = {k: x for k, x in weights_of(flat.by_path).items() if k in theirs or not is_head(k)}
    if ours.keys() != theirs.keys() or any(
        x.dtype != "object" and x.shape != theirs[name].shape for name, x in ours.items()
    ):
        raise UsageError(
            Message(
                f"The {CONFIG} in {place} came with weights of other names or shapes. Name the "
                "model that these are for with ",
                Remedy("config_from"),
                ".",
            )
        )
    return model


def local_place(path: str | os.PathLike[str]) -> Writable:
    if not is_path(path):
        raise UsageError("The source comes first, and then the folder: export(source, folder).")
    if is_url(text := os.fsdecode(path)) and not text.startswith("file://"):
        raise UsageError(
            "An export is a folder on a disk, since from_pretrained reads no bucket. "
            "Export to a disk, and upload that folder."
        )
    place = checkpoint_place(path)
    if (store := find_store(text, None)) and store.ref is not None:
        raise UsageError(f"{text} names a step of a store, and an export is a folder of its own.")
    return place


def safetensors_exporter() -> Exporter:
    format = written_format(".safetensors")
    assert format is not None
    exporter: Exporter = module_of(format)
    return exporter


def _write_weights(
    place: Writable, ready: Settled, metadata: dict[str, object], limit: int
) -> None:
    source, specs = ReadAhead(ready.leaves), ready.specs
    single = folder.weights_name(ready.model.config)
    shards, total = folder.shards_of(specs, limit, single), sum(x.nbytes for x in specs.values())

    def blocks(name: str) -> Iterator[Array]:
        dtype = specs[name].dtype
        for block in source.blocks(name):
            yield from [block] if block.dtype == dtype else _cast_in_parts(name, block, dtype)
            advance(block.size * dtype.itemsize)

    # A long write must not keep the program's other threads from collecting their garbage.
    with (
        progress("export", total) as advance,
        collector_resumed() if total > _LONG_WRITE else nullcontext(),
    ):
        for file, names in shards.items():
            path = place.child(file).path
            safetensors_exporter().write(
                path, {name: specs[name] for name in names}, metadata, blocks
            )
            local_files.sync_file(path)
    if len(shards) > 1:
        homes = {name: file for file, names in shards.items() for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        place.write(f"{single}.index.json", json_bytes(index))


def _float_dtype(dtype: object) -> DType:
    """The dtype that the user named, as text or as that of any library."""
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    if name not in FLOATS:
        choices = f" is one of {', '.join(FLOATS)}; got {printable(name)}."
        raise UsageError(Message(Mention("dtype"), choices))
    return dtype_from_json(name)


def _cast_in_parts(name: str, block: Array, dtype: DType) -> Iterator[Array]:
    for _, box in cells(block.shape, slab_shape(block.shape, 8)):
        yield _cast(name, native(part_in(block, box)), dtype)


def _cast(name: str, values: Array, dtype: DType) -> Array:
    with np.errstate(over="ignore", invalid="ignore"):
        result = values.astype(dtype)
        if (lost := np.isinf(result)).any() and (lost := lost & np.isfinite(values)).any():
            wider = "bfloat16" if dtype == np.float16 else None
            raise UsageError(
                Message(
                    f"Nothing was exported: {printable(name)} holds {float(values[lost][0]):g}, "
                    f"which would overflow to Inf in {dtype}. Export ",
                    "with " if wider else "",
                    Remedy("dtype", wider),
                    ".",
                )
            )
    return result
