"""Plain HDF5 files, such as Keras weights."""

from __future__ import annotations

from ..._native.hdf5_offsets import SIGNATURE
from ..base import Foreign
from ..protocol import Candidate


def fits(candidate: Candidate) -> bool:
    """Other data, such as MATLAB's header, may come before the signature."""
    file = candidate.file
    starts = [0, *(1 << bits for bits in range(9, file.size.bit_length()))]
    signed = (file.read(start, len(SIGNATURE)).tobytes() == SIGNATURE for start in starts)
    return not candidate.is_zip and any(signed)


def read(candidate: Candidate) -> Foreign:
    from .plain_hdf5_walk import open_hdf5  # it imports h5py

    return open_hdf5(candidate.file)
