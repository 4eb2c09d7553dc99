"""Files of `torch.save`, in its zip format and in the older one."""

from __future__ import annotations

import contextlib
import io
import pickle
import re
import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from types import ModuleType
from typing import Any

import numpy as np

from ....core._arrays import torch_adapter as adapter
from ....core._arrays.grid import Box
from ....core._arrays.lazy import Reader
from ....core._arrays.spec import Array
from ....core._arrays.traits import checked_traits
from ....core._libraries.torch_private import storage_id
from ....core._state.flat import Flat
from ..._errors import Damage, Refusal
from ..._limits import MAX_BYTES, require_proportion
from ..._places.file_range import FileRange
from ..base import Foreign
from ..byte_runs import Bytes, Plain
from ..protocol import Candidate
from ..refusals import need
from ..strided_array import Strided
from ..zip_members import Members, contents
from .torch_pickle_scan import Survey, survey
from .torch_safe_globals import allowing, finished

_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")
_OLDEST = "2.7"  # before it, torch.load cannot leave storages unread
# These take `map_location` for the name of a device, and refuse a function.
_SELF_PLACING = {
    f"torch._utils._rebuild_{name}"
    for name in ("wrapper_subclass", "device_tensor_from_numpy", "device_tensor_from_cpu_tensor")
}


def _pytorch() -> ModuleType:
    torch = need("torch", "torch", "a PyTorch file")
    if torch.__version__ < _OLDEST:  # it compares as a version, not as text
        raise Refusal(
            f"is a PyTorch file. Reading it needs torch {_OLDEST} or later, and this is "
            f"{torch.__version__}. Upgrade it, or pass torch.load(path) instead of the path."
        )
    return torch


def _top_folder(members: Members) -> str:
    return next(iter(members), "").partition("/")[0]


def fits(candidate: Candidate) -> bool:
    if candidate.is_zip:
        return f"{_top_folder(candidate.members)}/data.pkl" in candidate.members
    return candidate.head[:1] == b"\x80" and _MAGIC in candidate.head[:24]


def read(candidate: Candidate) -> Foreign:
    if candidate.is_zip:
        return _open_zip(candidate.file, candidate.members, _top_folder(candidate.members))
    return _open_legacy(candidate.file)


class _Flagged(Strided):
    """A conjugated or negated view, which PyTorch saves as the original's bytes and a flag."""

    _conjugated = _negated = False

    def _open(self) -> Reader:
        plain = super()._open()

        def read(box: Box) -> Array:
            values = np.conj(plain(box)) if self._conjugated else plain(box)
            return np.asarray(-values if self._negated else values)

        return read


def _open_zip(source: FileRange, members: Members, folder: str) -> Foreign:
    if f"{folder}/constants.pkl" in members:
        raise Refusal(
            "is a TorchScript archive, which holds code. If you trust it, "
            "pass torch.jit.load(path).state_dict() instead."
        )
    torch = _pytorch()
    # torch.save leaves every CRC at zero when it is told not to compute them.
    members = {name: x if x.crc else replace(x, crc=None) for name, x in members.items()}
    # PyTorch finds members in any letter case, and must load the very pickle that we survey.
    if len({name.lower() for name in members}) < len(members):
        raise Damage("two of its members have the same name")
    if f"{folder}/byteorder" in members and contents(members[f"{folder}/byteorder"]) == b"big":
        raise Refusal("was written on a big-endian machine. Pass torch.load(path) instead.")
    if members[f"{folder}/data.pkl"].size > MAX_BYTES:
        raise Refusal(f"has more than the limit of {MAX_BYTES:,} bytes besides its tensors.")
    found = survey(io.BytesIO(contents(members[f"{folder}/data.pkl"])), source.size)
    runs = {key: members[f"{folder}/data/{key}"] for key in found.storages}
    if any(runs[key].size < count for key, count in found.storages.items()):
        raise Damage("a storage declares more bytes than it has")
    if found.names & _SELF_PLACING:
        for run in runs.values():
            contents(run)  # PyTorch does not check the CRC
    try:
        return _load(torch, source, found, lambda sizes: runs)
    except (RuntimeError, TypeError, ValueError) as error:
        if members[f"{folder}/data.pkl"].crc is None:
            raise
        reason = str(error).partition("\n")[0][:300]
        raise Refusal(
            f"holds a pickle that is as it was written, but that torch {torch.__version__} "
            f"does not load here: {reason}"
        ) from error


def _open_legacy(source: FileRange) -> Foreign:
    """Open the older format: five pickles, then each storage's count of elements and its bytes."""
    torch = _pytorch()
    with source.stream() as stream:
        *_, found, keys = [survey(stream, source.size) for _ in range(5)]
        end = stream.tell()
    source.part(end, sum(found.storages.values()))

    def locate(sizes: Mapping[str, int]) -> Mapping[str, Bytes]:
        runs, at = {}, end
        for key in keys.value or ():
            runs[key] = Plain(source.part(at + 8, sizes.get(key, 0)))
            if int.from_bytes(source.read(at, 8).data, "little") != found.storages[key]:
                raise Damage("a storage has another size than it declares")
            at += 8 + runs[key].size
        return runs

    return _load(torch, source, found, locate)


def _load(
    torch: ModuleType,
    source: FileRange,
    found: Survey,
    locate: Callable[[Mapping[str, int]], Mapping[str, Bytes]],
) -> Foreign:
    """Let PyTorch build the tree over storages that it leaves unread, then point into the file."""
    require_proportion(found.elements, source.size)
    if found.names & _SELF_PLACING:
        with allowing(torch, found.names):
            flat = Flat(_unpickle(torch, source, "cpu", skip_data=False))
        return Foreign(
            flat.rebuild([finished(leaf) for leaf in flat.leaves]), "torch", loose_keys=False
        )
    met: list[tuple[object, int, str]] = []

    def note(storage: Any, device: str) -> object:
        if storage.nbytes():
            met.append((storage, storage.nbytes(), device))
        return storage

    with allowing(torch, found.names):
        tree = _unpickle(torch, source, note, skip_data=found.plain)
    by_key = dict(zip((key for key, n in found.storages.items() if n), met, strict=True))
    runs = locate({key: size for key, (_, size, _) in by_key.items()})
    homes = {storage_id(held): (runs[key], device) for key, (held, _, device) in by_key.items()}
    flat = Flat(tree)
    leaves: list[object] = []
    for i, leaf in enumerate(flat.leaves):
        if flat.ties[i] != i:
            leaves.append(leaves[flat.ties[i]])
        elif adapter.owns(leaf) and not leaf.numel() and not leaf.is_meta:
            leaves.append(_lazy(source, leaf, Plain(source.part(0, 0)), "cpu"))
        elif adapter.owns(leaf) and storage_id(leaf.untyped_storage()) in homes:
            leaves.append(_lazy(source, leaf, *homes[storage_id(leaf.untyped_storage())]))
        elif found.plain and (torch.is_tensor(leaf) or torch.is_storage(leaf)):
            return _load(torch, source, replace(found, plain=False), locate)
        else:
            leaves.append(finished(leaf))
    views = {id(leaf): leaf.nbytes for leaf in leaves if isinstance(leaf, Strided)}
    require_proportion(sum(views.values()), source.size)
    return Foreign(flat.rebuild(leaves), "torch", loose_keys=False)


def _lazy(source: FileRange, tensor: Any, run: Bytes, device: str) -> Strided:
    spec, width = adapter.spec(tensor), tensor.element_size()
    if device != "cpu":
        spec = spec._replace(traits=checked_traits({**spec.traits, "device": device}, spec.shape))
    where = run, tensor.storage_offset() * width, tuple(step * width for step in tensor.stride())
    if not tensor.is_conj() and not tensor.is_neg():
        return Strided(source.shown, spec, *where)
    flagged = _Flagged(source.shown, spec, *where)
    flagged._conjugated, flagged._negated = tensor.is_conj(), tensor.is_neg()
    return flagged


def _unpickle(torch: ModuleType, source: FileRange, place: object, *, skip_data: bool) -> object:
    skipping = torch.serialization.skip_data() if skip_data else contextlib.nullcontext()
    with source.stream() as stream, skipping, warnings.catch_warnings():
        warnings.simplefilter("ignore")  # they are about calls of torch.load, and ours is right
        try:
            return torch.load(stream, map_location=place, weights_only=True, mmap=False)
        except pickle.UnpicklingError as error:
            if "not in the zipfile format" in str(error):
                raise Refusal(
                    f"is in PyTorch's older format, which torch {torch.__version__} no longer "
                    "loads under weights_only. If you trust the file, pass "
                    "torch.load(path, weights_only=False) instead of the path."
                ) from None
            if name := re.search(r"GLOBAL (\S+)", str(error)):
                cause = f"holds {name[1]}, which"
            else:
                reason = str(error).split("\n\n")[-2:][0]  # the last paragraph is a link
                cause = f"is a pickle ({reason.strip()[-200:]}) that"
            raise Refusal(
                f"{cause} PyTorch does not load under weights_only, since it could run code. "
                "If you trust the file, allow its classes with "
                "torch.serialization.add_safe_globals([...]), or pass "
                "torch.load(path, weights_only=False) instead of the path."
            ) from None
