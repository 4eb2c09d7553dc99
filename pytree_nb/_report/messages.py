"""What a report's file holds for its script.

`static/messages.d.ts` is written from these by `tests/support/declarations.py`.
"""

from typing import TypedDict

from .._explorer.messages import (
    AboutReply,
    LeafReply,
    MapFigure,
    MapSlice,
    PageRow,
    Point,
    RowsReply,
    StepsReply,
    Tile,
    TreemapReply,
    Trouble,
)


class ReportedLeaf(TypedDict):
    """A leaf's pane, and its heatmap if there was room."""

    path: str
    pane: LeafReply
    tile: Tile | None


class ReportedSteps(TypedDict):
    """A run's steps, and by path its leaves at some of them."""

    steps: StepsReply
    series: list[tuple[str, list[Point]]]


class ReportedMap(TypedDict):
    """A run's whole map, for one figure."""

    second: bool
    figure: MapFigure
    slice: MapSlice
    trouble: Trouble | None


class ReportedRun(TypedDict):
    """A run, and any `second` that is laid over its plots."""

    first: ReportedSteps
    second: ReportedSteps | None
    maps: list[ReportedMap]


class FindingRow(TypedDict):
    """One finding of `check`."""

    kind: str
    step: int | None
    path: str
    message: str


class ReportedMoment(TypedDict):
    """A leaf as it was at the step of a finding."""

    step: int
    leaf: ReportedLeaf


class Verdict(TypedDict):
    """What `check` says of the main source, or of the `second`."""

    text: str
    second: bool
    findings: list[FindingRow]
    moments: list[ReportedMoment]


class Contents(TypedDict):
    """All the data of a report. `rows` are the unfolded tree, and `ranks` their order by column.

    `unquoted` has each path with quotes, and its spelling without them, which a search takes too.
    """

    first: RowsReply
    rows: list[PageRow]
    unfolded: list[str]
    unquoted: list[tuple[str, str]]
    ranks: dict[str, list[int | None]]
    treemaps: dict[str, TreemapReply]
    about: AboutReply
    leaves: list[ReportedLeaf]
    run: ReportedRun | None
    verdicts: list[Verdict]
    omitted: list[str]
