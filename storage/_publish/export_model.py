"""Writing a folder that transformers' `from_pretrained` loads."""

from __future__ import annotations

import copy
import functools
import json
import os
import re
import warnings
from collections.abc import Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeGuard

import numpy as np

from ...core._arrays import dispatch as arrays
from ...core._arrays.dtypes import dtype_from_json, is_float
from ...core._arrays.grid import cells, part_in, slab_shape
from ...core._arrays.lazy import is_deferred
from ...core._arrays.memory import native
from ...core._arrays.spec import Array, DType, Spec
from ...core._quantized.search import quantized_weights
from ...core._remedies import Mention, Message, Remedy
from ...core._runtime.progress import progress
from ...core._runtime.text import printable
from ...core._state.flat import Flat
from ...core._state.selector import Where
from ...core._state.spill import Spill
from ...core._tree.path_text import dotted
from ...core._warnings import warn
from .._errors import CheckpointError, UsageError, explained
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
from .._source.model_files import (
    CONFIG,
    ModelFiles,
    folder_of,
    is_config,
    json_bytes,
    of_config,
    of_folder,
)
from .._source.source import Source, is_path, resolve
from . import agreement, folder
from .conventions import FLOATS, is_head
from .key_check import check_keys, with_own_names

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
    place, limit = _local_place(path), folder.bytes_in(max_shard_size)
    wanted = None if dtype is None else _float_dtype(dtype)
    provenance, whole = source.provenance, Flat.of(source.tree)
    if config_from is None:
        model = provenance.files()
    else:
        model = _named_files(resolve(config_from, source.options))
    flat = selected(whole, where, place)
    if not any(flat.paths):
        raise UsageError(f"Nothing was exported to {place}: the source has no named weights.")
    known = model
    if config_from is not None and not provenance.is_renamed:
        known = with_own_names(model, source.tree, flat)
    check_keys(whole, flat, known, renamed=provenance.is_renamed, strict=strict)
    check = functools.partial(folder.replaces, place, overwrite)
    with explained("export to", place), place.stage(folder=True, check=check) as staging:
        receipt.staging = staging
        if not model.config and check() and place.has(CONFIG):
            model = _files_of_replaced(place, flat)
        if not model.config:
            lacks = f"{place} gets no {CONFIG}, which from_pretrained needs. Name the model with "
            warn(Message(lacks, Remedy("config_from"), "."))
        found = dict(model.files)
        leaves, specs = _settled(flat, model, wanted, Spill(staging.place.path), strict, where)
        plan = folder.plan_files(model, found, place if check() else None)
        _write_weights(staging.place, leaves, specs, plan.hashes, limit)
        # Writing takes a while, in which the user may have saved more files there.
        plan = folder.plan_files(model, found, place if check() else None)
        for name, data in plan.written.items():
            staging.place.write(name, data)
        folder.carry_over(place, staging.place, plan.kept)
        staging.place.flush()
        staging.commit()


def _files_of_replaced(place: Writable, flat: Flat) -> ModelFiles:
    """The files of the folder being replaced, which must be for weights of the same shapes."""
    model = _named_files(resolve(place.path))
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


def _local_place(path: str | os.PathLike[str]) -> Writable:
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


def _safetensors() -> Exporter:
    format = written_format(".safetensors")
    assert format is not None
    exporter: Exporter = module_of(format)
    return exporter


def _settled(
    flat: Flat, model: ModelFiles, dtype: DType | None, spill: Spill, strict: bool, where: Where
) -> tuple[Leaves, dict[str, Spec]]:
    """The weights to write, and the spec of each. `model` is changed to agree with them."""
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
    metadata = {"format": "pt", folder.HASHES_KEY: json.dumps(hashes)}

    def blocks(name: str) -> Iterator[Array]:
        leaf = leaves.pop(name)  # so that a spilled one gives its room back
        for block in _blocks_as(name, leaf, specs[name].dtype):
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


def _float_dtype(dtype: object) -> DType:
    """The dtype that the user named, as text or as that of any library."""
    name = getattr(dtype, "__name__", None) or str(dtype).removeprefix("torch.")
    if name not in FLOATS:
        choices = f" is one of {', '.join(FLOATS)}; got {printable(name)}."
        raise UsageError(Message(Mention("dtype"), choices))
    return dtype_from_json(name)


def _blocks_as(name: str, leaf: object, dtype: DType) -> Iterator[Array]:
    """A leaf's values in C order, in `dtype`."""
    for block in arrays.blocks_of(leaf):
        if block.dtype == dtype:
            yield block
            continue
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


def _named_files(source: Source) -> ModelFiles:
    """The model's files that `config_from` names. Raises if they have no configuration."""
    given = source.given
    if not source.is_saved and source.checkpoint is None and _is_config_dict(given):
        return of_config(json_bytes(dict(given)))
    if is_config(given):
        return of_config(given.to_json_string().encode())  # type: ignore[attr-defined]
    try:
        if found := _files_at_path(source):
            return found
        opened = source.checkpoint
    except CheckpointError as error:
        raise UsageError(Message(Mention("config_from"), f" is no model: {error}")) from error
    if opened is not None:
        if not (place := folder_of(opened)).has(CONFIG):
            raise UsageError(
                Message(
                    f"There is no {CONFIG} in {place}. Give ",
                    Mention("config_from"),
                    " the model that these weights are for; for an adapter, that is its base.",
                )
            )
        return of_folder(place, opened)
    if (found := source.provenance.files()).config:
        return found
    raise UsageError(
        Message(
            Mention("config_from"),
            " takes a model's folder, hf://org/model, a run's step, or a model or configuration "
            f"of transformers; got {type(given).__name__}.",
        )
    )


def _files_at_path(source: Source) -> ModelFiles | None:
    """The files of a folder with a configuration, or of a JSON file. Weights are optional."""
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


def _is_config_dict(value: object) -> TypeGuard[Mapping[str, object]]:
    return isinstance(value, Mapping) and "model_type" in value
