"""Public functions that explain a change: its rank, and an adapter that holds it."""

from __future__ import annotations

import os
from collections.abc import Mapping

from .._verbs.verb import Verb
from ..core._analysis import spectrum as _spectrum
from ..core._analysis.table import Table
from ..core._state.selector import Where
from ..storage._publish.extract_lora import extract_lora as _extract_lora
from ..storage._source.pairing import in_one_layout
from ..storage._source.source import resolve


@Verb(
    {"source": "SOURCE"},
    "the singular values of each matrix, or of its change",
    "tuned --base hf://openai-community/gpt2 --where *attn*",
    gives="view",
    more=("--plot",),
)
def spectrum(
    source: object,
    where: Where = None,
    *,
    base: object = None,
    axis: int | None = None,
    storage_options: Mapping[str, object] | None = None,
) -> _spectrum.Spectrum:
    """A row for each matrix, with its `singular_values`, `effective_rank` and `stable_rank`.

    If both sides of a matrix are above 2,048, it gets only its first 64 values, by a randomized
    method. `.plot()` draws the values.

    Args:
        where: A selector for the matrices.
        base: Another source. The rows are then those of each matrix's change from it.
        axis: Cut the arrays of more than two axes along this one, as for stacked layers or experts.
        storage_options: For a bucket: its endpoint, credentials and the like.

    >>> import numpy as np, pytree_nb as pt
    >>> (row,) = pt.spectrum({"w": np.diag([1.0, 5.0])}, base={"w": np.eye(2)})
    >>> row["singular_values"], row["stable_rank"]
    ([4.0, 0.0], 1.0)
    """
    found = resolve(source, storage_options)
    if base is None:
        return found.read(lambda tree: _spectrum.spectrum(tree, where, None, axis))

    def of_change(*trees: object) -> _spectrum.Spectrum:
        new, old = in_one_layout([*map(resolve, trees)])
        return _spectrum.spectrum(new, where, old, axis)

    return found.read(of_change, resolve(base, storage_options))


@Verb(
    {"base": "BASE", "tuned": "TUNED", "folder": "FOLDER"},
    "write a LoRA adapter that holds a fine-tune's change",
    "hf://openai-community/gpt2 tuned adapter --rank 16",
    gives="view",
)
def extract_lora(
    base: object,
    tuned: object,
    folder: str | os.PathLike[str],
    *,
    rank: float,
    where: Where = None,
    overwrite: bool = False,
    strict: bool = True,
    storage_options: Mapping[str, object] | None = None,
) -> Table:
    """Write an adapter that peft loads, with the best low-rank part of each layer's change.

    Changed norms, biases and tied weights go in whole. The result has a row for each weight that
    changed, with how it is `stored`, how much of it was `captured`, and its `share` of the squared
    change. Those that lost most come first.

    Args:
        base: The model before fine-tuning, as any source.
        tuned: The model after it.
        folder: A folder on a disk. It is written whole or not at all.
        rank: A whole number; or a float up to 1, the share of each layer's squared change to keep.
        where: A selector for the weights to take. The table also lists those that it leaves out.
        overwrite: Replace the adapter that is there.
        strict: If False, two models whose settings differ give a warning, not an error.
        storage_options: For a source in a bucket: its endpoint, credentials and the like.

    >>> import numpy as np, pytree_nb as pt
    >>> base, tuned = {"fc.weight": np.zeros((2, 2))}, {"fc.weight": np.diag([3.0, 4.0])}
    >>> (row,) = pt.extract_lora(base, tuned, "adapter", rank=1)
    >>> row["captured"], pt.merge_lora(base, "adapter")["fc.weight"][...].round(6).tolist()
    (0.64, [[0.0, 0.0], [0.0, 4.0]])
    """
    old, new = resolve(base, storage_options), resolve(tuned, storage_options)
    return old.read(lambda *_: _extract_lora(old, new, folder, rank, where, overwrite, strict), new)
