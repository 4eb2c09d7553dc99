"""What `show` gives: a tree on one page."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence

from ..core._analysis.render import TitledTable, as_html, as_text
from ..core._analysis.stats import FIGURES, MOST_DOWNLOAD, download_for_stats
from ..core._analysis.table import Record
from ..core._runtime.gc_pause import collector_paused
from ..core._runtime.text import (
    format_bytes,
    format_number,
    format_path,
    plural,
    printable,
    shorten,
)
from ..core._state.flat import Flat
from ..core._state.selector import Where
from ..storage._open.checkpoint import Checkpoint
from ..storage._source.source import resolve
from .fold_layers import Folding, RowGroup
from .leaf_facts import Fact, gather
from .outline import outline
from .rows import alarm, make_row, page_of, rows_below

_MOST_NAMED = 5


class Overview:
    """What `show` found, as text and as HTML. It keeps no array alive."""

    def __init__(self, page: TitledTable, facts: Sequence[Fact]) -> None:
        self._page, self._facts = page, facts

    def records(self) -> list[Record]:
        """One plain dict for each selected leaf, with nothing folded or cut.

        >>> import numpy as np, pytree_nb as pt
        >>> [(row["path"], row["mean"]) for row in pt.show({"w": np.arange(4.0)}).records()]
        [('w', 1.5)]
        """
        return [
            {"path": x.path, "dtype": x.dtype, "shape": x.shape, "size": x.size, "nbytes": x.nbytes}
            | {name: getattr(x.figures, name, None) for name in FIGURES}
            | {"value": x.value, "tied_to": x.tied_to}
            for x in self._facts
        ]

    def __repr__(self) -> str:
        return as_text(self._page)

    def _repr_html_(self) -> str:
        return as_html(self._page)


@collector_paused()
def overview(
    tree: object, location: str | None, where: Where, depth: int | None, stats: bool | None
) -> Overview:
    flat = Flat.of(tree)
    chosen = flat.select(where)
    download = download_for_stats(flat.leaves[i] for i in chosen) if stats is None else 0
    too_large = download > MOST_DOWNLOAD
    facts = gather(flat, chosen, _needs_download if too_large else lambda _: stats is False)
    root = outline(flat, None if where is None else chosen)
    folding = Folding(root, facts, depth)
    rows = list(rows_below(folding.top, facts))
    if root.leaf in facts:
        rows = [make_row(RowGroup.of(root), facts)]
    listed = list(facts.values())
    name, subtitles = root.kind or type(tree).__name__, list[str]()
    if location is not None:
        name, subtitles = location, _provenance(resolve(tree).require_checkpoint())
    title = " · ".join([shorten(printable(name), 80), *_totals(listed, len(flat.leaves))])
    notes = [_download_note(download), *_notes(folding)] if too_large else _notes(folding)
    page = page_of(title, rows)._replace(subtitles=subtitles, alarm=_alarm(listed), notes=notes)
    return Overview(page, listed)


def _needs_download(leaf: object) -> bool:
    return download_for_stats([leaf]) > 0


def _download_note(download: int) -> str:
    return (
        "Statistics and the search for NaN are left out: they would download "
        f"{format_bytes(download)}. Select a part, or add --stats (in Python, stats=True)."
    )


def _totals(facts: Sequence[Fact], everything: int) -> list[str]:
    own = [fact for fact in facts if fact.tied_to is None and fact.shape is not None]
    leaves = plural(everything, "leaf", "leaves")
    if len(facts) < everything:
        leaves = f"{len(facts):,} of {leaves}"
    if tied := sum(fact.tied_to is not None for fact in facts):
        leaves += f" ({tied:,} tied)"
    if not own:
        return [leaves]
    by_dtype: Counter[str] = Counter()
    for fact in own:
        by_dtype[fact.dtype] += fact.nbytes
    size = format_bytes(by_dtype.total())
    if len(by_dtype) > 1:
        parts = [f"{shorten(name, 24)} {format_bytes(n)}" for name, n in by_dtype.most_common(3)]
        size += f" ({', '.join(parts)}{', …' if len(by_dtype) > 3 else ''})"
    return [leaves, plural(sum(fact.size for fact in own), "value"), size]


def _provenance(checkpoint: Checkpoint) -> list[str]:
    parts = [] if checkpoint.step is None else [f"step {checkpoint.step}"]
    parts += checkpoint._whence
    parts += [f"{name} {format_number(x)}" for name, x in (checkpoint.metrics or {}).items()]
    metadata = checkpoint.metadata
    try:
        parts += [f"metadata {metadata}"] if metadata else []
    except ValueError:  # an array has no truth value, and a huge integer no text
        parts.append("metadata")
    return [printable(shorten(" · ".join(parts)))] if parts else []


def _alarm(facts: Sequence[Fact]) -> str:
    """A line with the full paths of the leaves with NaN or Inf, since folding may hide them."""
    bad = [fact for fact in facts if fact.nonfinite != (0, 0) and fact.tied_to is None]
    if not bad:
        return ""
    named = ", ".join(shorten(format_path(fact.path), 80) for fact in bad[:_MOST_NAMED])
    more = f" and {len(bad) - _MOST_NAMED:,} more" if len(bad) > _MOST_NAMED else ""
    return f"{alarm(bad)} in {plural(len(bad), 'leaf', 'leaves')}: {named}{more}"


def _folded(group: RowGroup) -> Iterator[RowGroup]:
    for child in group.below:
        yield from [child] if child.repeats > 1 else _folded(child)


def _notes(folding: Folding) -> list[str]:
    notes = []
    if folded := next(_folded(folding.top), None):
        example = shorten(folded.first.path, 80)
        notes.append(f"× pools repeated layers. To see one alone, select {example}")
    if folding.cut:
        notes.append("Not everything fits. Select a part, or use browse or .records().")
    return notes
