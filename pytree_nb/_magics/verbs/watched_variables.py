"""One watch: variables that are saved to a store whenever they have changed."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import NamedTuple

from ..._display.messages import left_on_disk
from ..._namespace.fingerprint import HashCache, fingerprint
from ..._namespace.mistake import Mistake
from ..._verbs.arguments import pairs
from ...core._arrays.dispatch import is_array
from ...core._runtime.text import did_you_mean
from ...core._state.flat import Flat
from ...storage._save.receipt import Receipt
from ...storage._source.source import is_path, resolve
from ...storage._store import Store
from ..call import Call
from ..short_errors import release, short_message
from . import save
from .deletions import deletions
from .earlier_work import Offer, earlier_work


class Line(NamedTuple):
    """Something that a watch has to say."""

    text: str
    is_trouble: bool = False


def reason(error: BaseException) -> str:
    text = short_message(error) or f"{type(error).__name__}: {error}"
    release(error)
    return text


def metric_words(call: Call) -> dict[str, str]:
    """Each metric's expression, which is evaluated at every save."""
    return pairs("--metric", call.command.options.get("--metric", ()), call.scope)


@dataclass(slots=True)
class Watch:
    """It holds the variables' names, so it keeps no array alive.

    Attributes:
        first: The fingerprint of the variables when the watch began.
        saved: The fingerprint of what was saved last.
        trouble: Why the last try failed.
        lacking: The metrics that the last step had no number for.
    """

    call: Call
    names: list[str]
    path: str
    store: Store
    first: int | None = None
    saved: int | None = None
    had_arrays: bool = False
    trouble: str | None = None
    lacking: set[str] = field(default_factory=set)
    known: HashCache = field(default_factory=dict)

    def __str__(self) -> str:
        return ", ".join(self.names)

    @property
    def in_background(self) -> bool:
        return "--background" in self.call.command

    def tree(self) -> object:
        variables = self.call.scope.names
        for name in self.names:
            if name not in variables:
                raise Mistake(
                    f"There is no variable {name}.{did_you_mean(name, self.call.scope.public())}"
                )
        values = [variables[name] for name in self.names]
        if len(values) == 1 and is_path(values[0]):
            raise Mistake(f"{self} is a {type(values[0]).__name__}, not a tree.")
        return resolve(save.bundle(self.names, values)).tree

    def save(self, tree: object, now: int, receipt: Receipt) -> list[Line]:
        """Add `tree`, whose fingerprint is `now`, as a step."""
        has_arrays = any(is_array(x) and x.shape for x in Flat.of(tree).leaves)
        if self.had_arrays and not has_arrays and self.store._retention:
            # As after `state = None`, which frees memory.
            raise Mistake("It no longer holds arrays, and its step would push out one that does.")
        metrics, lacking = self._metrics()
        try:
            with receipt.of_save_to(self.path):
                step = self.store.save(tree, metrics=metrics, background=self.in_background)
        finally:
            if receipt.committed or receipt.in_background:
                self.saved, self.had_arrays = now, has_arrays
        verb = "saving" if self.in_background else "saved"
        saved = f"pytree watch: {verb} {self} as {self.path.rstrip('/')}@{step}."
        offer = Offer(self.names, tree, self.call.scope.names)
        texts = (
            " ".join([saved, *deletions(receipt)]),
            *earlier_work(resolve(self.store), receipt, offer),
        )
        lines = [*map(Line, texts)]
        for name in [name for name in lacking if name not in self.lacking]:
            text = f"pytree watch: steps have no metric {name} until it is a number."
            lines.append(Line(f"{text} {lacking[name]}", is_trouble=True))
        self.lacking = set(lacking)
        return lines

    def _metrics(self) -> tuple[dict[str, float], dict[str, str]]:
        """The metrics that are numbers now, and why each other one is not."""
        numbers, lacking = {}, {}
        for name, word in metric_words(self.call).items():
            try:
                numbers[name] = self.call.scope.number(word, f"--metric {name}", float)
            except Exception as error:
                lacking[name] = reason(error)
        return numbers, lacking

    def _save_change(self, tree: object, now: int, receipt: Receipt, by_cell: bool) -> list[Line]:
        # The cell that initializes the variables has run again, with the same seed.
        if by_cell and now == self.first and self.saved is not None and self.store._retention:
            self.store._run.use.leave_attempt()
        return self.save(tree, now, receipt)

    def save_if_changed(self, *, by_cell: bool) -> list[Line]:
        """A watch that fails stays on and tries again. It gives each reason once."""
        receipt = Receipt()
        try:
            now = fingerprint(tree := self.tree(), self.known)
            lines = [] if now == self.saved else self._save_change(tree, now, receipt, by_cell)
            self.trouble = None
        except KeyboardInterrupt as error:
            release(error)
            text = f"pytree watch: interrupted. {left_on_disk(receipt)} The watch is still on."
            lines = [Line(text, is_trouble=True)]
        except Exception as error:
            earlier, self.trouble = self.trouble, reason(error)
            text = f"pytree watch: {self} was not saved. {self.trouble}"
            if receipt.committed:
                text = f"pytree watch: {self} was saved, but a failure followed. {self.trouble}"
            lines = [Line(text, is_trouble=True)] * (self.trouble != earlier)
        return lines
