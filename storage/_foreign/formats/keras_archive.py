"""A .keras file: a zip archive with the weights as one HDF5 member."""

from __future__ import annotations

from dataclasses import replace

from ..._errors import Damage
from ..._native.hdf5_offsets import SIGNATURE
from ..base import Foreign
from ..byte_runs import Plain
from ..protocol import Candidate

_WEIGHTS = "model.weights.h5"


def fits(candidate: Candidate) -> bool:
    return isinstance(candidate.members.get(_WEIGHTS), Plain)


def read(candidate: Candidate) -> Foreign:
    from .plain_hdf5_walk import open_hdf5

    weights = candidate.members[_WEIGHTS].source
    if weights.read(0, len(SIGNATURE)).tobytes() != SIGNATURE:
        raise Damage("its weights are no HDF5 file")
    return replace(open_hdf5(weights), format="keras")
