"""Writing a folder that transformers' `from_pretrained` loads."""

from __future__ import annotations

import copy
import functools
import json
import os
from collections.abc import Iterator
from typing import Any

from ...core._arrays import dispatch as arrays
from ...core._arrays.dtypes import is_float
from ...core._arrays.lazy import is_deferred
from ...core._arrays.spec import Array, DType, Spec
from ...core._quantized.search import quantized_weights
from ...core._remedies import Mention, Message, Remedy
from ...core._runtime.progress import progress
from ...core._state.flat import Flat
from ...core._state.selector import Where
from ...core._state.spill import Spill
from ...core._tree.path_text import dotted
from ...core._warnings import warn
from .._errors import UsageError, explained
from .._foreign.protocol import Exporter, module_of
from .._formats import written_format
from .._native.layouts import checkpoint_place
from .._places import local_files
from .._places.protocol import Writable
from .._places.schemes import is_url
from .._process.signals import signals_deferred
from .._save.begin import selected
from .._save.export import fitting
from .._save.receipt import take_receipt
from .._source.model_files import CONFIG, ModelFiles, json_bytes
from .._source.source import Source, is_path, resolve
from . import agreement, folder, old_files
from .config_from import named_files
from .key_check import check_keys, with_own_names
from .names import is_head
from .weights import blocks_as, float_dtype

Leaves = dict[str, Any]


@signals_deferred()
def export_model(
    source: Source,
    path: str | os.PathLike[str],
    *,
    where: Where,
    config_from: object,
    dtype: object,
    max_shard_size: object,
    overwrite: bool,
    strict: bool,
) -> None:
    """`pt.export` describes the options."""
    receipt = take_receipt()
    place, limit = _local(path), folder.bytes_in(max_shard_size)
    wanted = None if dtype is None else float_dtype(dtype)
    own, whole = source.provenance, Flat.of(source.tree)
    model = (
        own.files() if config_from is None else named_files(resolve(config_from, source.options))
    )
    flat = selected(whole, where, place)
    if not any(flat.paths):
        raise UsageError(f"Nothing was exported to {place}: the source has no named weights.")
    known = (
        model if config_from is None or own.is_renamed else with_own_names(model, source.tree, flat)
    )
    check_keys(whole, flat, known, renamed=own.is_renamed, strict=strict)
    check = functools.partial(folder.replaces, place, overwrite)
    with explained("export to", place), place.stage(folder=True, check=check) as staging:
        receipt.staging = staging
        if not model.config and check() and place.has(CONFIG):
            model = _files_there(place, flat)
        if not model.config:
            lacks = f"{place} gets no {CONFIG}, which from_pretrained needs. Name the model with "
            warn(Message(lacks, Remedy("config_from"), "."))
        found = dict(model.files)
        leaves, specs = _settled(flat, model, wanted, Spill(staging.place.path), strict, where)
        plan = old_files.plan_files(model, found, place if check() else None)
        _write_weights(staging.place, leaves, specs, plan.hashes, limit)
        # Writing takes a while, in which the user may have saved more files there.
        plan = old_files.plan_files(model, found, place if check() else None)
        for name, data in plan.written.items():
            staging.place.write(name, data)
        old_files.carry_over(place, staging.place, plan.kept)
        staging.place.flush()
        staging.commit()


def _files_there(place: Writable, flat: Flat) -> ModelFiles:
    """The files of the folder that is replaced, for new values of the very same weights."""
    model = named_files(resolve(place.path))
    shapes = {
        dotted(path): None if is_deferred(x) or not arrays.is_array(x) else arrays.spec_of(x).shape
        for path, x in flat.by_path.items()
    }
    own = {name: x for name, x in shapes.items() if name in model.shapes or not is_head(name)}
    if own.keys() != model.shapes.keys() or any(
        x not in (None, model.shapes[k]) for k, x in own.items()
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


def _local(path: str | os.PathLike[str]) -> Writable:
    if not is_path(path):
        raise UsageError("The source comes first, and then the folder: export(source, folder).")
    if is_url(text := os.fsdecode(path)) and not text.startswith("file://"):
        raise UsageError(
            "An export is a folder on a disk, since from_pretrained reads no bucket. "
            "Export to a disk, and upload that folder."
        )
    return checkpoint_place(path)


def _safetensors() -> Exporter:
    format = written_format(".safetensors")
    assert format is not None
    exporter: Exporter = module_of(format)
    return exporter


def _settled(
    flat: Flat, model: ModelFiles, dtype: DType | None, spill: Spill, strict: bool, where: Where
) -> tuple[Leaves, dict[str, Spec]]:
    """The weights to write, and what each is written as. `model` is made to agree with them."""
    names = [dotted(path) for path in flat.paths]
    leaves = fitting(flat, names, spill, _safetensors(), "An exported model", where)
    config, before = model.config, copy.deepcopy(model.config)
    agreement.settle_ties(leaves, config, spill.of, strict=strict)
    specs = {name: arrays.spec_of(leaf) for name, leaf in leaves.items()}
    has_codes = bool(quantized_weights(Flat(leaves).root))
    quantized = agreement.settle_quantization(specs, config, has_codes, strict=strict)
    if dtype is not None:
        if quantized:
            why = " would spoil the scales of quantized weights. Export pt.dequantize(source)."
            raise UsageError(Message(Mention("dtype"), why))
        specs = {name: x._replace(dtype=dtype) if is_float(x) else x for name, x in specs.items()}
    if config and not quantized:
        agreement.settle_dtype(specs, config, chosen=dtype is not None)
    agreement.settle_vocabulary(specs, model)
    config.pop("transformers_weights", None)  # it names a file of the old folder
    if config != before:
        model.files[CONFIG] = json_bytes(config)
    return leaves, specs


def _write_weights(
    place: Writable, leaves: Leaves, specs: dict[str, Spec], hashes: dict[str, str], limit: int
) -> None:
    shards, total = folder.shards_of(specs, limit), sum(x.nbytes for x in specs.values())
    metadata = {"format": "pt", old_files.WRITTEN: json.dumps(hashes)}

    def blocks(name: str) -> Iterator[Array]:
        leaf = leaves.pop(name)  # so that a spilled one gives its room back
        for block in blocks_as(name, leaf, specs[name].dtype):
            yield block
            advance(block.nbytes)

    with progress("export", total) as advance:
        for file, names in shards.items():
            path = place.child(file).path
            _safetensors().write(path, {name: specs[name] for name in names}, metadata, blocks)
            local_files.sync_file(path)
    if len(shards) > 1:
        homes = {name: file for file, names in shards.items() for name in names}
        index = {"metadata": {"total_size": total}, "weight_map": homes}
        place.write(folder.INDEX, json_bytes(index))
