"""Reading a checkpoint in which each process of the save has some values of its own."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass

from ...core._remedies import Mention, Message, Remedy
from ...core._runtime.text import listing
from ...core._state.flat import Flat
from ...core._state.selector import Selector, Where
from ...core._tree.path_text import child_path
from .._errors import UsageError
from .._process.ranks import own_rank


@dataclass(frozen=True)
class ProcessTrees:
    """One tree for each of `count` processes.

    Attributes:
        paths: The leaves and nodes in which the trees differ.
        decode: Like `Contents.decode`, with a rank as its first argument.
    """

    count: int
    paths: list[str]
    decode: Callable[[int, bool], object]

    def decode_own(self, importing: bool) -> object:
        """This process's tree, if the job has `count` processes. Otherwise that of rank 0."""
        own = own_rank()
        return self.decode(own.rank if own and own.size == self.count else 0, importing)

    def below(self, path: str) -> ProcessTrees:
        """The subtrees at `path`."""
        above = child_path(path, "")
        paths = [x.removeprefix(above) for x in self.paths if x.startswith(above)]
        if any(_is_within(path, x) for x in self.paths):
            paths = [""]
        return ProcessTrees(self.count, paths, lambda *x: Flat(self.decode(*x)).nodes[path])

    def decoder_for(self, process: int | None, where: Where, name: str) -> Callable[[bool], object]:
        """The `decode` for a restore. Raises if it needs values that no process has saved."""
        if process is not None:
            if process not in range(self.count):
                got = f" is from 0 to {self.count - 1} for {name}; got {process!r}."
                raise UsageError(Message(Mention("process"), got))
            return functools.partial(self.decode, process)
        own = own_rank()
        if own and own.size != self.count and (paths := self._selected_paths(where)):
            raise UsageError(
                Message(
                    f"{name} was saved by {self.count} processes, and this job has {own.size}. "
                    f"Each had its own {listing(paths)}, so those cannot be restored as they "
                    "were. To give every process the values of process 0, pass ",
                    Remedy("process", 0),
                    ". To keep the template's, leave them out with ",
                    Mention("where"),
                    ".",
                )
            )
        return self.decode_own

    def _selected_paths(self, where: Where) -> list[str]:
        """The entries of `paths` in which `where` selects something."""
        flat, selector = Flat(self.decode(0, False)), Selector(where)
        taken = [path for path, leaf in flat.by_path.items() if selector.takes(path, leaf)]
        taken += filter(selector.takes_empty, flat.empty)
        return [own for own in self.paths if any(_is_within(path, own) for path in taken)]


def _is_within(path: str, node: str) -> bool:
    return path == node or path.startswith(child_path(node, ""))
