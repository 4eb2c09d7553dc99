"""What a monitor that looks for faults adds to the head of each record."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ...core._analysis.check import Fault


class Inspection(NamedTuple):
    """A monitor's news since its last record, and what the next monitor and `check` must know.

    Attributes:
        withdrawn: Earlier faults that later steps have disproved.
        ignored: The kinds that it does not look for.
        was_training: Whether the model has taken a step in training mode.
    """

    faults: Sequence[Fault] = ()
    withdrawn: Sequence[Fault] = ()
    ignored: Sequence[str] = ()
    was_training: bool = False

    def to_json(self) -> dict[str, object]:
        lists = {"faults": self.faults, "withdrawn": self.withdrawn}
        rows = {
            k: [[x.path, x.kind, x.message, x.step, x.paths] for x in own]
            for k, own in lists.items()
        }
        return {key: value for key, value in (self._asdict() | rows).items() if value}

    @staticmethod
    def from_json(fields: Any) -> Inspection:
        """Raises one of Python's own errors if it is malformed."""
        faults, withdrawn = ([*map(_fault, fields.get(x, ()))] for x in ("faults", "withdrawn"))
        ignored = [*map(str, fields.get("ignored", ()))]
        return Inspection(faults, withdrawn, ignored, fields.get("was_training") is True)


def _fault(fields: Any) -> Fault:
    path, kind, message, step, paths = fields
    if type(step) is not int or {type(x) for x in (path, kind, message, *paths)} != {str}:
        raise ValueError
    return Fault(path, kind, message, step, tuple(paths))
