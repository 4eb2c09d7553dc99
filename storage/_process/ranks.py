"""This process's place in a distributed job."""

from __future__ import annotations

import sys
from typing import NamedTuple

from ...core._libraries.jax_private import coordination_client


class Rank(NamedTuple):
    """This is process `rank` of the `size` that `library`, "torch" or "jax", has connected."""

    library: str
    rank: int
    size: int


def own_rank() -> Rank | None:
    """This process's rank. None unless the program has started a job of several processes."""
    torch, jax = sys.modules.get("torch.distributed"), sys.modules.get("jax")
    if torch and torch.is_available() and torch.is_initialized() and torch.get_world_size() > 1:
        return Rank("torch", torch.get_rank(), torch.get_world_size())
    if jax and coordination_client() and jax.process_count() > 1:
        return Rank("jax", jax.process_index(), jax.process_count())
    return None
