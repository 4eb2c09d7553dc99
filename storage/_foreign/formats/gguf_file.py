"""GGUF, the format of llama.cpp: one file, or the numbered parts of a split one."""

from __future__ import annotations

import functools
import re

from ....core._runtime.text import listing
from ....core._runtime.threads import TRANSFERS, run_all
from ..._errors import Damage, Refusal
from ..._limits import require_count, require_proportion
from ..._places.file_range import FileRange
from ..base import Foreign, ForeignArray
from ..files import file_in
from ..protocol import Candidate
from ..refusals import blaming
from .gguf_arrays import array_of, library
from .gguf_header import MAGIC, Header, read_header

_NUMBER, _COUNT, _TENSORS = "split.no", "split.count", "split.tensors.count"
_PART = re.compile(r"(.*)-([0-9]{5})-of-([0-9]{5})(\.gguf)", re.IGNORECASE)


def fits(candidate: Candidate) -> bool:
    return candidate.head.startswith(MAGIC)


def read(candidate: Candidate) -> Foreign:
    library()
    header = read_header(candidate.file)
    is_split = header.metadata.get(_COUNT, 1) not in (0, 1)  # merging leaves a count of 0
    parts = _all_parts(candidate, header) if is_split else [header]
    tree: dict[str, ForeignArray] = {}
    for part in parts:
        if twice := [name for name in part.tensors if name in tree]:
            raise Refusal(f"has parts of different models: two of them hold {listing(twice, 3)}.")
        with blaming(part.file.shown):
            tree |= {name: array_of(part.file, name, x) for name, x in part.tensors.items()}
    if is_split and len(tree) != (expected := header.metadata.get(_TENSORS, len(tree))):
        raise Refusal(
            f"has parts of different models: they hold {len(tree):,} tensors, not {expected}."
        )
    require_count(len(tree))
    require_proportion(sum(x.nbytes for x in tree.values()), sum(x.file.size for x in parts))
    return Foreign(tree, "gguf", parts[0].metadata, parts=tuple(x.file.place for x in parts))


def _all_parts(candidate: Candidate, own: Header) -> list[Header]:
    """The header of each part. Parts know their numbers, and find each other only by name."""
    number, count = own.metadata.get(_NUMBER), own.metadata[_COUNT]
    if type(number) is not int or type(count) is not int or not 0 <= number < count:
        raise Damage("its number among the parts of a split model is malformed")
    named = _PART.fullmatch(re.split(r"[/\\]", candidate.name)[-1])
    if named is None or (int(named[2]), int(named[3])) != (number + 1, count):
        raise Refusal(
            f"is part {number + 1} of {count} of a split model. For the others to be found, "
            f"its name must end in -{number + 1:05}-of-{count:05}.gguf."
        )
    folder = candidate.file.place.parent()
    names = [f"{named[1]}-{i + 1:05}-of-{count:05}{named[4]}" for i in range(count)]
    headers = {number: own}

    def fetch(i: int) -> None:
        if folder.version(names[i]) is not None:
            headers[i] = _part(file_in(folder, names[i]), i, own)

    # In rounds, so that a count of thousands does not cost a request for each missing part.
    for start in range(0, count, TRANSFERS):
        wanted = [i for i in range(start, min(start + TRANSFERS, count)) if i != number]
        run_all((functools.partial(fetch, i) for i in wanted), TRANSFERS)
        if missing := [names[i] for i in wanted if i not in headers]:
            raise Refusal(
                f"is one of {count} parts, and its folder lacks {listing(missing)}. "
                "The download or copy may be incomplete."
            )
    return [headers[i] for i in range(count)]


def _part(file: FileRange, number: int, sibling: Header) -> Header:
    with blaming(file.shown):
        header = read_header(file)
        expected = {key: sibling.metadata.get(key) for key in (_COUNT, _TENSORS)}
        for key, value in ({_NUMBER: number} | expected).items():
            if (found := header.metadata.get(key)) != value:
                raise Refusal(
                    f"does not belong with {sibling.file.shown}: "
                    f"its {key} is {found!r:.40}, not {value!r:.40}."
                )
    return header
