"""A loop's side of its store: holding it, choosing the step to go on from, and adding steps."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, NamedTuple

from ..core._analysis.nonfinite import troubling_paths
from ..core._arrays.dispatch import is_array
from ..core._models.configs import Changes
from ..core._remedies import Message, Remedy
from ..core._runtime.text import listing, plural, printable
from ..core._state.flat import Flat
from ..core._state.selector import Selector
from ..core._tree.branch import Branch
from ..core._warnings import warn
from ..storage._errors import (
    CheckpointError,
    CorruptCheckpointError,
    MismatchError,
    UnstorableError,
    explained,
)
from ..storage._native.lineage import CLOCK
from ..storage._native.record_folder import visible
from ..storage._native.store_files import LOOP_KEY
from ..storage._open.checkpoint import Checkpoint
from ..storage._save.begin import saving_jointly
from ..storage._source.pairing import config_changes
from ..storage._source.source import resolve
from ..storage._store import Store
from .generators import is_generator
from .job import Job
from .position import INEXACTLY, Position
from .torch_state import INFERRED

_ANOTHER_STATE = (
    "A loop goes on only with the state that it saved. If training added to that, as "
    "add_param_group does, add the same before the loop. To train another state from these values, "
    "load them with pt.restore, and give the loop a new store."
)
_FROM_THE_REST = (
    "To train on from the sound part of a step, load it with pt.restore(step, state, where=...), "
    "and give the loop a new store."
)
_UNSTORABLE = (
    "If training changes such an object, make its class a dataclass, or give it state_dict and "
    "load_state_dict. If not, leave it out. A lazy layer needs one forward pass before the loop."
)
_TRAINED: dict[str, list[weakref.ref[object]]] = {}
"""For each store whose step 0 this process has saved, the objects that it went on to train."""


class SavedStep(NamedTuple):
    """A step to go on from. `process` is whose values to load, if not each process's own."""

    step: int
    checkpoint: Checkpoint
    tree: Flat
    position: Position
    process: int | None


class Steps:
    """The steps of one loop in its store.

    Until there is another, a store has a provisional step 0. Without it, a cell that is run again
    after an early interrupt would start from objects that are partly trained.

    Attributes:
        last: The step that was last saved or loaded.
    """

    def __init__(self, store: Store, job: Job, *, exact: bool, allow_nonfinite: bool) -> None:
        self._store, self._run, self._job = store, store._run, job
        self._is_exact, self._allows_nonfinite = exact, allow_nonfinite
        self.last: int | None = None
        self._may_have_provisional = not job.rank

    @contextmanager
    def held(self) -> Iterator[None]:
        """Keep other loops out of the store."""
        with ExitStack() as stack:
            with explained("write to", self._run.place):
                try:
                    if not self._job.rank:
                        stack.enter_context(self._run.place.reserve())
                except BlockingIOError:
                    raise self._in_use("Another loop is training in") from None
            yield

    def _in_use(self, start: str) -> CheckpointError:
        return CheckpointError(f"{start} {self._run}. Stop it, or give this one another store.")

    # Resuming

    def resume(self, state: Flat, load: Callable[[SavedStep], object]) -> SavedStep | None:
        """Call `load` on the last sound step, and give it. None if training starts afresh."""
        damaged, found = dict[int, str](), None
        for step in reversed(self._job.gather(self._store.steps())[0]):
            problem = ""
            try:
                found = self._open(step, state)
                if not step and self._is_superseded(found, state):
                    found = None
                else:
                    load(found)
            except CorruptCheckpointError as error:
                problem = _cause(error)
            except MismatchError as error:
                if error.plan is None:
                    raise
                raise MismatchError(f"{_cause(error)}\n{_ANOTHER_STATE}", error.plan) from None
            if not (problem := next(filter(None, self._job.gather(problem)), "")):
                self.last = step
                break
            damaged[step] = problem
        if damaged and self.last is None:
            lines = "".join(f"\n  Step {step}: {text}" for step, text in damaged.items())
            cause = f"{self._run} has no sound step to go on from.{lines}"
            raise CorruptCheckpointError(f"{cause}\n{_FROM_THE_REST}")
        if not self._job.rank:
            self._clear_the_way(damaged, afresh=found is None)
        self._job.gather(None)
        self.last = found.step if found else None
        return found

    def _open(self, step: int, state: Flat) -> SavedStep:
        checkpoint, name = self._store.open(step), f"{self._run}@{step}"
        tree = Flat.of(checkpoint._contents.decode(True))
        position, process = Position.of(tree, name), None
        if position is None:
            self._depart(
                f"No loop saved {name}, or it was slimmed since. So it has no place in the data, "
                "nor generators. "
            )
            position, process = Position(processes=self._job.size), 0
        elif position.processes != self._job.size and not position.is_provisional:
            trees = checkpoint._contents.processes
            own = [x for x in (trees.paths if trees else ()) if not x.startswith(LOOP_KEY)]
            self._depart(
                f"{name} was saved by {plural(position.processes, 'process', 'processes')}, and "
                f"this job has {self._job.size}. Each process has its own generators and its own "
                f"share of the data{f', and its own {listing(own)}' if own else ''}, so those "
                "cannot go on exactly. "
            )
            position.generators, position.epoch_top, process = {}, {}, 0
        is_begun = not position.is_provisional
        if is_begun and (changes := _changed_settings(checkpoint, state)):
            shown = listing([f"{key} was {a!r} and is {b!r}" for key, (a, b) in changes.items()], 4)
            self._depart(printable(f"The model has changed since {name} was saved: {shown}. "))
        if not self._allows_nonfinite and (paths := _nonfinite(checkpoint)):
            raise self._nonfinite_error(step, paths)
        return SavedStep(step, checkpoint, tree, position, process)

    def _depart(self, reason: str) -> None:
        """Refuse to go on inexactly, unless that was asked for."""
        if self._is_exact:
            raise MismatchError(Message(reason, INEXACTLY))
        if not self._job.rank:
            warn(f"{reason}Training goes on all the same.")

    def _nonfinite_error(self, step: int, paths: list[str]) -> CheckpointError:
        advice = "No earlier step is finite."
        for earlier in (x for x in reversed(self._store.steps()) if x < step):
            with suppress(CorruptCheckpointError):
                if not _nonfinite(self._store.open(earlier)):
                    advice = (
                        f"The last finite step is {earlier}. To go on from there, delete those "
                        f"after it: pt.Store({str(self._run)!r}).rewind({earlier})"
                    )
                    break
        return CheckpointError(
            Message(
                f"{self._run}@{step} has NaN or Inf in {listing(paths, 3)}. To go on from it all "
                "the same, pass ",
                Remedy("allow_nonfinite", True),
                f" to pt.resume. {advice}",
            )
        )

    def _is_superseded(self, found: SavedStep, state: Flat) -> bool:
        """Whether it is a provisional step, and the program has built its objects anew."""
        trained = _TRAINED.get(self._run.path)
        own = {id(x) for x in _objects(state)}
        is_new = trained is None or (bool(trained) and own.isdisjoint(id(x()) for x in trained))
        return self._job.gather(found.position.is_provisional and is_new and self._is_unused(0))[0]

    def note_objects(self, state: Flat) -> None:
        """Remember what is being trained, if only a provisional step could take that back."""
        if not self.last:
            known = _TRAINED.setdefault(self._run.path, [])
            for x in _objects(state):
                with suppress(TypeError):  # plain containers and numbers have no weak references
                    known.append(weakref.ref(x))

    def _is_unused(self, step: int) -> bool:
        return step not in self._store.tags().values()

    def _clear_the_way(self, damaged: Mapping[int, str], *, afresh: bool) -> None:
        """Set aside the damaged steps, and the records of training that was never saved."""
        run, step = self._run, self.last or 0
        with run.changing(creating=True):
            if damaged:
                run.uncache(damaged)
            names = {number: run.files.set_aside(number, run.layout) for number in damaged}
            if afresh:
                _TRAINED.pop(run.path, None)
                run.uncache([0])
                run.files.delete([0], run.layout)
            entries = run.files.record_entries()
            if any(x.step > step for x in visible(entries)):
                run.files.records.set_aside(step, CLOCK.after(max(x.stamp for x in entries)))
        for number, name in names.items():
            warn(
                f"Step {number} of {run} is damaged, so training goes on from step {step}. "
                f"It is kept in the store as {name}. {damaged[number]}"
            )

    # Saving

    def save(self, tree: object, step: int, metrics: Mapping[str, float], timeout: float) -> None:
        """Start to save a step. Batches that led to no new step replace the last one."""
        self.wait()
        latest = self._store.latest_step()
        # The lock is not enough where the file system has none, or a lease has run out.
        if latest is not None and (self.last is None or latest > self.last):
            raise self._in_use(f"Nothing was saved: another writer has added step {latest} to")
        try:
            with saving_jointly(self._job.library):
                self._store.save(
                    tree,
                    step,
                    metrics=metrics or None,
                    overwrite=step == self.last,
                    background=True,
                    timeout=timeout,
                )
        except UnstorableError as error:
            raise UnstorableError(f"{_cause(error)}\n{_UNSTORABLE}") from None
        self.last = step

    def wait(self) -> None:
        """Wait for the last save. A finite one takes the place of the provisional step."""
        self._store.wait()
        if not (self._may_have_provisional and self.last):
            return
        with suppress(CheckpointError):  # then it stays
            if self._store.steps()[:1] == [0]:
                if _nonfinite(self._store.open(self.last)):
                    return
                position = Position.of(Flat(self._store.open(0)), self._run)
                if position and position.is_provisional and self._is_unused(0):
                    self._store.delete(0)
        self._may_have_provisional = False
        _TRAINED.pop(self._run.path, None)


def _cause(error: CheckpointError) -> str:
    """An error's text, without the lines that offer options of `save` and `restore`."""
    first, *rest = str(error).split("\n")
    return "\n".join([first, *(line for line in rest if line.startswith(" "))])


def _changed_settings(checkpoint: Checkpoint, state: Flat) -> Changes:
    """The settings of the state's models that the program has changed since the save."""
    found = config_changes(resolve(checkpoint), resolve(state))
    return {k: x for k, x in found.items() if not (k.endswith(INFERRED) and None in x)}


def _objects(state: Flat) -> Iterator[Any]:
    """The parts of a state that training may change."""
    for node in state.nodes.values():
        if type(node) is Branch and node.origin is not None:
            yield node.origin
        elif is_array(node) or is_generator(node):
            yield node


def _nonfinite(checkpoint: Checkpoint) -> list[str]:
    """The paths of the user's state that have NaN or Inf."""
    manifest = checkpoint._contents.manifest
    if manifest and manifest.about.nonfinite == 0:
        return []
    own = Selector(lambda path, _: not path.startswith(f"{LOOP_KEY}/"))
    return troubling_paths(Flat(checkpoint), own)
