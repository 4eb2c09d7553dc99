"""The random generators of Python, NumPy and PyTorch, which a restore loads in place."""

from __future__ import annotations

import copy
import random
import sys
from dataclasses import dataclass
from typing import Any

import numpy as np


def _is_torchs(leaf: object) -> bool:
    return isinstance(leaf, getattr(sys.modules.get("torch"), "Generator", ()))


def kind_of(leaf: Any) -> str | None:
    """What a generator is called. Two can take each other's state if that is the same.

    None for any other leaf.
    """
    if isinstance(leaf, random.Random):
        return None if isinstance(leaf, random.SystemRandom) else "random.Random"
    if _is_torchs(leaf):
        return f"torch.Generator on {leaf.device.type}"
    if "numpy.random" not in sys.modules:
        return None
    if isinstance(leaf, np.random.Generator):
        return f"numpy Generator of {type(leaf.bit_generator).__name__}"
    if isinstance(leaf, np.random.RandomState):
        state: Any = leaf.get_state(legacy=False)
        return f"numpy RandomState of {state['bit_generator']}"
    return f"numpy {type(leaf).__name__}" if isinstance(leaf, np.random.BitGenerator) else None


@dataclass(slots=True, eq=False)
class HeldGenerator:
    """A generator outside any object, as a holder that sets its state."""

    generator: Any

    @property
    def engine(self) -> Any:
        """What has the state. Two of NumPy's generators may draw from one."""
        return getattr(self.generator, "bit_generator", self.generator)

    def state_dict(self) -> dict[str, object]:
        engine = self.engine
        if isinstance(engine, random.Random):
            return {"state": engine.getstate()}
        if _is_torchs(engine):
            return {"state": engine.get_state()}
        if isinstance(engine, np.random.RandomState):
            return {"state": engine.get_state(legacy=False)}
        return {"state": (engine.state, copy.copy(engine.seed_seq))}  # `spawn` uses the second

    def load_state_dict(self, state: dict[str, Any]) -> None:
        engine: Any = self.engine
        if isinstance(self.engine, random.Random):
            engine.setstate(state["state"])
        elif isinstance(self.engine, np.random.BitGenerator):
            engine.__setstate__(state["state"])  # as pickle does; `seed_seq` has no setter
        else:
            engine.set_state(state["state"])


@dataclass(slots=True, eq=False)
class GeneratorLoad:
    """Stands in a match for a generator of the template, with the saved one that it follows."""

    own: HeldGenerator
    saved: HeldGenerator
    path: str
