"""A LoRA adapter that holds as much of a fine-tune's change as its rank allows."""

from __future__ import annotations

import functools
import math
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from numbers import Integral, Real

from ...core._analysis.array_distance import comparison
from ...core._analysis.change_summary import percent
from ...core._analysis.reduce import reduce_all
from ...core._analysis.singular_values import Matrix
from ...core._analysis.table import Column, Record, Table
from ...core._arrays import dispatch as arrays
from ...core._arrays.dtypes import is_float
from ...core._models.architecture import ModelError
from ...core._models.configs import changes_of_meaning
from ...core._remedies import Mention, Message
from ...core._runtime.progress import progress
from ...core._runtime.text import brief, format_bytes, format_path, listing, plural, printable
from ...core._state.selector import Selector, Where
from .._errors import MismatchError, UsageError, explained
from .._source.source import Source
from .conventions import is_of_tokens, refuse
from .export_model import local_place
from .lora_plan import TunedModel
from .lora_writer import AdapterWriter, check_folder

_MOST_WHOLE = 1 << 20
"""The most values of an untied matrix that goes in whole because a LoRA cannot take it."""

_COLUMNS = (
    Column("path", format_path, left=True),
    Column("stored", str, left=True),
    Column("rank"),
    Column("captured", percent),
    Column("share", percent, header="share of the change"),
    Column("reason", str, left=True),
)


@dataclass
class _Outcome:
    """What became of one weight's change, whose squared norm is `square`."""

    stored: str
    square: float
    captured: float
    rank: int | None = None
    reason: str | None = None


def _checked_rank(rank: object) -> float:
    if isinstance(rank, Integral) and not isinstance(rank, bool) and int(rank) > 0:
        return int(rank)
    if isinstance(rank, Real) and not isinstance(rank, Integral) and 0 < float(rank) <= 1:
        return float(rank)
    usage = " is a whole number above 0, or the share of each change to keep, such as 0.9"
    raise UsageError(Message(Mention("rank"), f"{usage}; got {rank!r}."))


def _not_finite(name: str) -> UsageError:
    return UsageError(f"No adapter was written: the change of {printable(name)} holds NaN or Inf.")


class _Extraction:
    """Sorts a fine-tune's weights into those for LoRA layers, whole ones, and those left out."""

    def __init__(self, pair: TunedModel, where: Where, writer: AdapterWriter) -> None:
        self._pair, self._writer = pair, writer
        self.outcomes: dict[str, _Outcome] = {}
        prefix, selector = pair.model.prefix if pair.model else "", Selector(where)
        selector.pair({name: name.removeprefix(prefix) for name in pair.news})
        selector.require_matches([*pair.news])
        self._names = [name for name in pair.news if pair.ties[name][0] == name]
        self._taken = {
            name
            for name in self._names
            if any(selector.takes(x, pair.news[x]) for x in pair.ties[name])
            and not any(map(selector.excludes, pair.ties[name]))
        }

    def run(self, rank: float) -> None:
        pair = self._pair
        layers = [name for name in self._names if name in self._taken and pair.kind(name)]
        self._sort_rest(sorted({*self._names} - {*layers}))
        with progress(
            "extracting", sum(arrays.spec_of(pair.news[x]).nbytes for x in layers)
        ) as advance:
            for name in layers:
                self._factor(name, rank)
                advance(arrays.spec_of(pair.news[name]).nbytes)
        self._writer.add_whole([k for k, x in self.outcomes.items() if x.stored == "whole"])

    def _factor(self, name: str, rank: float) -> None:
        new, old = self._pair.news[name], self._pair.olds[name]
        rows, *rest = arrays.spec_of(new).shape
        if math.isnan((change := Matrix(new, old, (rows, math.prod(rest)))).square):
            raise _not_finite(name)
        if change.square:
            found = change.factors(rank)
            self._writer.add_layer(name, found.left, found.right)
            self.outcomes[name] = _Outcome("lora", change.square, found.captured, len(found.right))

    def _sort_rest(self, names: list[str]) -> None:
        pair = self._pair
        jobs = {name: (pair.olds[name], pair.news[name]) for name in names if pair.is_paired(name)}
        compared = reduce_all(comparison(0, 0), jobs, "comparing")
        for name in names:
            found = compared.get(name)
            if found and not found.change:
                continue
            if found and found.change and found.change.nonfinite and name in self._taken:
                raise _not_finite(name)
            gap = found.distance if found and is_float(found.after) else None
            square = gap.square if gap else 0
            reason, is_kept = self._why_whole(name)
            stored = "whole" if is_kept else "left out"
            self.outcomes[name] = _Outcome(stored, square, float(is_kept), reason=reason)

    def _why_whole(self, name: str) -> tuple[str | None, bool]:
        """Why a changed weight has no LoRA, and whether it goes in whole."""
        pair, spec = self._pair, arrays.spec_of(self._pair.news[name])
        if name not in self._taken:
            return "not selected", False
        if name not in pair.olds:
            return "the base lacks it", pair.model is not None
        if not pair.is_paired(name):
            old = arrays.spec_of(pair.olds[name]).shape
            if old[1:] != spec.shape[1:]:
                shapes = f"{[*old]} in the base, and {[*spec.shape]} in the fine-tune"
                raise MismatchError(printable(f"No adapter was written: {name} is {shapes}."))
            return f"give the base {spec.shape[0]:,} rows here before loading", True
        if others := pair.ties[name][1:]:
            return f"tied to {others[0]}", True
        if name in pair.untied:
            return "only the base ties it", True
        if len(spec.shape) > 1:
            reason = "no LoRA fits this layer" if pair.modules else "its layer's kind is not known"
            return reason, spec.size <= _MOST_WHOLE or is_of_tokens(name)
        return None, True


def _table(outcomes: dict[str, _Outcome], written: str, notes: list[str]) -> Table:
    whole = sum(x.square for x in outcomes.values())
    order = sorted(
        outcomes.items(), key=lambda x: (x[1].square * (x[1].captured - 1), -x[1].square)
    )
    rows: list[Record] = [
        {"path": name, "stored": x.stored, "rank": x.rank, "captured": x.captured}
        | {"share": x.square / whole, "reason": x.reason}
        for name, x in order
    ]
    counts = Counter(x.stored for x in outcomes.values())
    shares = {
        stored: sum(x.square * x.captured for x in outcomes.values() if x.stored == stored) / whole
        for stored in counts
    }
    held = percent(round(sum(shares.values()), 12))
    title = f"Wrote {written}. It holds {held} of the squared change: "
    title += f"{percent(shares['lora'])} in {plural(counts['lora'], 'LoRA layer')}"
    if counts["whole"]:
        title += f", and {percent(shares['whole'])} in {plural(counts['whole'], 'whole weight')}"
    if counts["left out"]:
        title += f". It leaves out {plural(counts['left out'], 'changed weight')}"
    advice = "A share of the change is not a share of its effect. Compare the losses too."
    return Table(_COLUMNS, rows, f"{title}.", [*notes, advice])


def _other_settings(pair: TunedModel, *, strict: bool) -> str:
    """The fine-tune's settings that differ. Raises if the base would load and compute otherwise."""
    old, new = pair.configs
    changes = changes_of_meaning(old, new) if old and new else {}
    changes.pop("tie_word_embeddings", None)
    texts = {key: printable(f"{key}={brief(value)}") for key, (_, value) in changes.items()}
    # A base that has no labels, or too few tokens, cannot be mistaken for the fine-tune.
    if harmful := [
        texts[key]
        for key, (before, _) in changes.items()
        if not key.endswith("vocab_size")
        and not ("id2label" in key and (before is None or str(before).startswith("LABEL_")))
    ]:
        cause = f"The fine-tune has {listing(harmful, 4)}, and the base does not"
        refuse(
            f"{cause}. An adapter holds no settings, so it would give other results.", strict=strict
        )
    return listing([*texts.values()], 4)


def _notes(pair: TunedModel, writer: AdapterWriter, changes: str) -> Iterator[str]:
    if not pair.modules:
        yield "The kinds of the layers were told from their names. To be sure, pass a live model."
    if pair.strays:
        yield f"The adapter leaves out {listing(pair.strays, 3)}, which are not in both models."
    if changes:
        yield f"An adapter holds no settings, so load the base with these: {changes}."
    if writer.in_place:
        names = listing(writer.in_place, 2)
        yield f"peft loads these into the base, so disabling the adapter keeps them: {names}."


def extract_lora(
    base: Source,
    tuned: Source,
    path: str | os.PathLike[str],
    rank: object,
    where: Where,
    overwrite: bool,
    strict: bool,
) -> Table:
    """`pt.extract_lora` describes the options."""
    place, rank = local_place(path), _checked_rank(rank)
    check = functools.partial(check_folder, place, overwrite)
    check()
    try:
        pair = TunedModel(base, tuned)
    except ModelError as error:
        raise UsageError(f"No adapter was written. {error}") from error
    changes = _other_settings(pair, strict=strict)
    with explained("write", place), place.stage(folder=True, check=check) as staging:
        with AdapterWriter(pair, staging.place) as writer:
            (extraction := _Extraction(pair, where, writer)).run(rank)
            if not any(x.stored == "lora" for x in extraction.outcomes.values()):
                raise UsageError(_why_no_layer(pair, extraction.outcomes))
            size = writer.write(base.name)
        staging.place.flush()
        staging.commit()
    return _table(
        extraction.outcomes, f"{place} ({format_bytes(size)})", [*_notes(pair, writer, changes)]
    )


def _why_no_layer(pair: TunedModel, outcomes: dict[str, _Outcome]) -> str:
    if not any(map(pair.is_paired, pair.news)):
        cause = "the two models have no weight of the same name and shape"
    elif not outcomes:
        cause = "the fine-tune equals the base"
    else:
        changed = printable(listing([*outcomes], 3))
        cause = (
            "no selected weight that changed can have a LoRA. That takes the `weight` of a named "
            "linear layer or embedding of PyTorch, or of a convolution. Without a live model, "
            f"its name or bias must show its kind. These changed: {changed}"
        )
    return f"No adapter was written: {cause}."
