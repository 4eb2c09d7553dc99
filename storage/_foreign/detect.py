"""Telling from a file's first bytes what it is."""

from __future__ import annotations

import re
from dataclasses import replace

from ...core._runtime.text import listing
from .._errors import Damage
from . import zip_members
from .base import Foreign, Refusal, Source, blaming
from .byte_runs import Plain
from .formats import flax_msgpack, npz, safetensors_file, torch_save

HEAD = 4096
WE_READ = (
    "pytree-nb reads its own checkpoints and stores, safetensors, .npz, PyTorch, HDF5, Keras and "
    "Flax msgpack files, and Zarr, Orbax and downloaded models' folders."
)
_HDF5 = b"\x89HDF\r\n\x1a\n"
_UNPACK = "Unpack it first."
_AGAIN = "Download it again."
_LOOKS = {
    rb"version https://git-lfs": "a Git LFS pointer, not the weights. Run git lfs pull.",
    rb"(?is)(\xef\xbb\xbf)?\s*<(!doctype|html|head|body|\?xml|error)": (
        f"an HTML or XML page, such as a failed download leaves. {_AGAIN}"
    ),
    rb"\x93NUMPY": "a .npy file, which holds one array. Pass numpy.load(path, mmap_mode='r').",
    rb"\x80[\x02-\x05]": (
        "a pickle, which could run code. If you trust it, load it yourself and pass the result."
    ),
    rb"GGUF": "a GGUF file. Use the safetensors of the model that it was made from.",
    rb"\x1f\x8b|BZh|\xfd7zXZ|\x28\xb5\x2f\xfd|7z\xbc\xaf": f"a compressed file. {_UNPACK}",
    rb"(?s).{257}ustar": f"a tar archive. {_UNPACK}",
    rb"\x89PNG|\xff\xd8\xff": "an image.",
    rb"(?s)....TFL3": "a TensorFlow Lite model.",
    rb"\x08[\x01-\x10][\x12\x28\x3a]": "an ONNX model.",
    rb"\x00+\Z": f"a file that starts with zeros, as an unfinished download does. {_AGAIN}",
}


def open_file(source: Source, name: str) -> Foreign:
    with blaming(source.shown):
        head = source.read(0, HEAD).tobytes()
        if not head:
            raise Refusal("is empty; the download or save may have failed.")
        if head.startswith((b"PK\3\4", b"PK\5\6")):
            return _open_zip(source)
        if safetensors_file.fits(head):
            return safetensors_file.open_safetensors(source)
        if torch_save.fits_legacy(head):
            return torch_save.open_legacy(source)
        # Other data, such as MATLAB's header, may come before the HDF5 signature.
        starts = [0, *(1 << bits for bits in range(9, source.size.bit_length()))]
        if any(source.read(start, 8).tobytes() == _HDF5 for start in starts):
            return _open_hdf5(source)
        look = next((text for mark, text in _LOOKS.items() if re.match(mark, head)), None)
        if look is None and flax_msgpack.fits(head, name):
            return flax_msgpack.open_msgpack(source)
        raise Refusal(f"seems to be {look or _other(head)} {WE_READ}")


def _other(head: bytes) -> str:
    start = head[:80].decode(errors="replace")
    if "\ufffd" not in start[:-1] and "".join(start.split()).isprintable():
        return f"text, starting with {start!r}."
    return f"in an unknown format, starting with the bytes {head[:8].hex(' ')}."


def _open_hdf5(source: Source) -> Foreign:
    from .formats.plain_hdf5_walk import open_hdf5

    return open_hdf5(source)


def _open_zip(source: Source) -> Foreign:
    members = zip_members.members_of(source)
    folder = next(iter(members), "").partition("/")[0]
    if f"{folder}/data.pkl" in members:
        return torch_save.open_zip(source, members, folder)
    weights = members.get("model.weights.h5")
    if isinstance(weights, Plain):
        if weights.source.read(0, 8).tobytes() != _HDF5:
            raise Damage("its weights are no HDF5 file")
        return replace(_open_hdf5(weights.source), format="keras")
    if not members or any(name.endswith(".npy") for name in members):
        return npz.open_npz(source, members)
    raise Refusal(f"seems to be a zip archive of {listing(list(members), 4)}. {_UNPACK} {WE_READ}")
