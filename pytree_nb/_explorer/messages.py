"""The requests of the page and the explorer's replies, as they travel in JSON.

`static/messages.d.ts` is written from these by `tests/support/declarations.py`.
"""

# Annotations are not postponed here, since `NotRequired` has to be seen at run time.
from typing import Literal, NotRequired, TypedDict

Real = float | Literal["NaN", "Infinity", "-Infinity"]
"""JSON has no NaN or infinity, so they go as the text that JavaScript reads as such."""
SortKey = Literal[
    "name",
    "shape",
    "dtype",
    "size",
    "bytes",
    "mean",
    "std",
    "range",
    "nonfinite",
    "change",
    "delta",
    "cosine",
]
Ticked = Literal["true", "false", "mixed"]
"""In the words of `aria-checked`."""
Side = Literal["values", "before", "after", "difference"]
MapFigure = Literal["growth", "change", "gradient", "ratio", "nonfinite"]
Weight = Literal["bytes", "size"]


class Nothing(TypedDict):
    """A request without arguments, or a reply that only confirms."""


class Listing(TypedDict):
    """The state of the table's controls. `folds` has the groups, by id, that differ from `base`."""

    query: str
    sort: SortKey | None
    descending: bool
    flat: bool
    broken: bool
    base: Literal["auto", "open", "closed"]
    folds: dict[str, bool]


class RowsRequest(TypedDict):
    """Asks for a page, and for the place of the row `find`. `work` measures more leaves first."""

    listing: Listing
    start: int
    count: int
    visible: tuple[int, int]
    find: NotRequired[str | None]
    work: NotRequired[bool]


class TickRequest(TypedDict):
    """Selects or unselects the range of rows between `ids`, or with none all that are listed."""

    listing: Listing
    ids: list[str] | None
    on: bool


class LeafRequest(TypedDict):
    """Names a leaf."""

    path: str


class SideRequest(LeafRequest):
    """Names a leaf, and which of its sides is drawn."""

    side: Side


class LocateRequest(SideRequest):
    """Asks for the worst value or, `after` the `turn` of one, for the next."""

    after: NotRequired[int | None]


class SliceRequest(SideRequest):
    """Names two `axes` of a leaf, and an `index` along the others."""

    axes: tuple[int | None, int | None]
    index: list[int]


class TopRowsRequest(LeafRequest):
    """Asks for the indices of an axis at which a leaf has changed most."""

    axis: int


class TileRequest(SliceRequest):
    """Asks for `size` values of a slice from `start`, in at most `bins` cells."""

    start: tuple[int, int]
    size: tuple[int, int]
    bins: tuple[int, int]
    pooling: Literal["extreme", "mean"]


class SeriesRequest(LeafRequest):
    """Asks for a leaf's statistics at the steps beyond `after`, of this run or the `second`."""

    after: int | None
    second: NotRequired[bool]
    histograms: NotRequired[bool]


class StepsRequest(TypedDict):
    """Asks for the steps of this run, or of the `second` that is laid over its plots."""

    second: NotRequired[bool]


class MapRequest(TypedDict):
    """Asks for the map beyond the `steps` and `rows` that the page has of a `version`.

    It is of the records if `recorded` and there are any. `download` allows fetching weights.
    With `second` it is of the run that is laid over the plots.
    """

    figure: MapFigure
    recorded: bool
    version: int
    steps: int
    rows: int
    download: bool
    second: NotRequired[bool]


class TroubleRequest(TypedDict):
    """Asks where trouble first shows in the map of the records, or else of the checkpoints."""

    recorded: bool
    second: NotRequired[bool]


class MapSearchRequest(TroubleRequest):
    """Asks which leaves of a map match a search."""

    query: str


class TreemapRequest(TypedDict):
    """Asks for the listed leaves as blocks that are as large as their `weight`."""

    listing: Listing
    weight: Weight


class GoRequest(TypedDict):
    """Moves to another step of the store, or to its record."""

    step: int
    record: NotRequired[bool]


class CompareRequest(TypedDict):
    """Compares with a step of the store, or the `second` source. With neither, it stops.

    With both, it is that step of the second run, or its `record`.
    """

    step: NotRequired[int]
    record: NotRequired[bool]
    second: NotRequired[bool]


class OverlayRequest(TypedDict):
    """Asks for the curves of some runs of a sweep. The `metric` may be a pattern."""

    metric: str
    runs: list[str]


class OpenRequest(TypedDict):
    """Opens a run of the sweep, or closes the one that is open."""

    run: str | None


class Sums(TypedDict):
    """The totals of a group of leaves, or of one. `broke` counts changes to or from NaN or Inf."""

    count: int
    size: int
    bytes: int
    nan: int
    inf: int
    tied: int
    pending: int
    failed: int
    differing: int
    broke: int
    mean: Real | None
    std: Real | None
    min: Real | None
    max: Real | None
    change: Real | None
    delta: Real | None
    cosine: Real | None


class TickedSums(Sums):
    """The totals of some leaves, and whether the leaves are selected."""

    tick: Ticked


class RowFacts(TypedDict, total=False):
    """What only some rows have. A leaf has a `path`, and a group that unfolds has `open`.

    `ends` are the least and greatest of integers, as text, since JavaScript would round them.
    """

    path: str
    open: bool
    kind: str
    about: str
    value: str
    shape: list[int]
    dtype: str | None
    histogram: list[int] | None
    ends: tuple[str, str]
    twins: str
    error: str | None
    same: bool
    status: str
    detail: str | None


class PageRow(TickedSums, RowFacts):
    """One row of the table. `parent` is the place of the row that it lies in, or -1."""

    id: str
    name: str
    depth: int
    parent: int
    share: float


class PageOverview(TypedDict):
    """What holds for the whole table. `other` has both titles of a comparison, the earlier first.

    `epoch` grows when other leaves are shown, `edition` when the steps may have changed, and
    `ticks` when the selection does. `notices` say how a saved source has changed.
    `second` is the last saved source elsewhere that was compared, and `secondRun` its run.
    In a `sweep`, `run` is the one that is open.
    """

    title: str
    kind: str
    other: list[str] | None
    statuses: list[tuple[str, int]]
    total: Sums
    pending: int
    selected: int
    step: int | None
    record: bool
    baseStep: int | None
    second: str | None
    secondRun: str | None
    secondStep: int | None
    sweep: bool
    run: str | None
    saved: bool
    location: str | None
    remote: bool
    notices: list[str]
    epoch: int
    edition: int
    ticks: int


class RowsReply(TypedDict):
    """The rows from `start`, of `total` that are listed. `problem` says why there are none."""

    rows: list[PageRow]
    start: int
    total: int
    found: int | None
    matched: TickedSums
    note: str | None
    problem: str | None
    overview: PageOverview


class LeafFigures(TypedDict):
    """The statistics of one leaf."""

    nan: int
    inf: int
    zeros: int
    min: Real | None
    max: Real | None
    mean: Real | None
    std: Real | None
    l2: Real


class Bins(TypedDict):
    """The histogram of one leaf."""

    edges: list[Real]
    counts: list[int]
    below: int
    above: int


class LeafSide(TypedDict):
    """One tree's leaf in full. `value` is the text of what has no heatmap."""

    dtype: str
    label: NotRequired[Side]
    shape: NotRequired[list[int]]
    bytes: NotRequired[int]
    stats: NotRequired[LeafFigures]
    histogram: NotRequired[Bins]
    ends: NotRequired[tuple[str, str]]
    value: NotRequired[str]
    error: NotRequired[str]


class LeafReply(TypedDict):
    """Each tree's leaf at a path, and the side, label and shape of each heatmap to choose from.

    It has a `place` if it is of another step than the table.
    """

    sides: list[LeafSide]
    views: list[tuple[Side, str, list[int]]]
    detail: NotRequired[str | None]
    place: NotRequired[str]
    expression: NotRequired[str]


class ExpressionReply(TypedDict):
    """The Python that gives a leaf."""

    expression: str


class Tile(TypedDict):
    """The cells of a heatmap, each of `step` values. `buffer` has them as little-endian floats."""

    start: tuple[int, int]
    size: tuple[int, int]
    step: list[int]
    shape: list[int]
    texts: list[str] | None
    low: float
    high: float
    magnitudes: bool
    itemsize: int
    buffer: bytes


class Nonfinite(TypedDict):
    """A NaN or infinity, and its `place` `among` those of its leaf."""

    kind: Literal["NaN", "Inf"]
    turn: int
    place: int
    among: int


class LocateReply(TypedDict):
    """The index of a NaN or infinity or, if the leaf has none, of its largest magnitude."""

    index: list[int]
    nonfinite: Nonfinite | None


class CheckReply(TypedDict):
    """Whether a saved source has changed, so that the rows must be fetched again."""

    changed: bool


class StepRow(TypedDict):
    """One step of a store. It has a `checkpoint`, a `record`, or both.

    `moment` is its place on the curves, which differs if checkpoints are numbered by epoch, say.
    `version` changes when it is written again.
    """

    step: int
    moment: int
    version: str
    time: float | None
    metrics: list[tuple[str, float | str]]
    tags: list[str]
    best: bool
    checkpoint: bool
    record: bool
    bytes: int | None
    nonfinite: int | None
    error: str | None


class CurveRow(TypedDict):
    """A metric over the whole run. A long one is thinned, and keeps its spikes and NaN."""

    name: str
    steps: list[int]
    values: list[Real]


class StepsReply(TypedDict):
    """The steps that can be opened, in rising order, and the metrics at and between them.

    `best` is the metric for "best", and whether less is better. `notes` say what faults a
    monitor has found, and what logs are unread.
    """

    steps: list[StepRow]
    best: tuple[str, bool] | None
    curves: list[CurveRow]
    notes: list[str]


class SweepRow(TypedDict):
    """One run of a sweep. Each cell has its text, and any number by which it sorts."""

    name: str
    cells: list[tuple[str, Real | None]]
    troubled: bool
    opens: bool


class SweepReply(TypedDict):
    """The runs of a sweep, the headings of their cells, and the metrics that any of them has."""

    columns: list[str]
    runs: list[SweepRow]
    metrics: list[str]
    notes: list[str]


class OverlayReply(TypedDict):
    """The curve of each run that has the metric, under the run's name."""

    curves: list[CurveRow]


class PollReply(TypedDict):
    """Whether a saved source, or anything in a run's list of steps, is not as it was last sent."""

    changed: bool


class Bars(TypedDict):
    """Counts in equal bins from `low` to `high`."""

    low: float
    high: float
    counts: list[int]


class Point(TypedDict):
    """A leaf at one step. Where it cannot be read there is only the `step`."""

    step: int
    nonfinite: NotRequired[int]
    nan: NotRequired[int]
    inf: NotRequired[int]
    zeros: NotRequired[int]
    min: NotRequired[Real | None]
    max: NotRequired[Real | None]
    mean: NotRequired[Real | None]
    std: NotRequired[Real | None]
    l2: NotRequired[Real]
    histogram: NotRequired[Bars]


class SeriesReply(TypedDict):
    """A stretch of a leaf's history, and whether `more` follows or the list is `outdated`."""

    points: list[Point]
    more: bool
    outdated: bool


class MapSlice(TypedDict):
    """More `steps` of a run's map, of `total`, and the `paths` of any more rows.

    `buffer` has, for each step, the natural logarithm of each row's figure as a little-endian
    float16: NaN where there is none, and infinity for a leaf with NaN or Inf. One step in
    `stride` is shown, and those between that add a NaN or Inf, so `total` may change as steps are
    read. If `download` is above 0, the next step needs a download of so many bytes. `moments` says
    of each path whether it is an optimizer's.
    """

    version: int
    recorded: bool
    figures: list[MapFigure]
    paths: list[str]
    moments: list[bool]
    steps: list[int]
    total: int
    stride: int
    unread: int
    download: int
    buffer: bytes


class PathsReply(TypedDict):
    """The paths that match a search."""

    paths: list[str]


class Trouble(TypedDict):
    """The leaf in which trouble first shows, and the number of `others` at that step."""

    step: int
    path: str
    message: str
    others: int


class TroubleReply(TypedDict):
    """The first trouble, if there is any."""

    trouble: Trouble | None


class Block(TypedDict):
    """A part of a treemap. A leaf has a `path`, and a block with none inside it has `sums`.

    In a comparison, a leaf that differs and has no figure for that has a `status`.
    """

    name: str
    joint: str
    parent: int
    weight: float
    path: NotRequired[str]
    selector: NotRequired[str]
    sums: NotRequired[Sums]
    status: NotRequired[str]


class TreemapReply(TypedDict):
    """The blocks, each after its `parent`."""

    blocks: list[Block]


class AxisNorms(TypedDict):
    """The norms of `count` rows or columns: the least and the greatest of every `by` of them."""

    count: int
    by: int
    lows: list[Real]
    highs: list[Real]
    largest: int
    zeros: int


class SingularValues(TypedDict):
    """The singular values above the `floor`, falling, and the exponential of their entropy."""

    values: list[Real]
    floor: Real
    effectiveRank: float


class SpectrumReply(TypedDict):
    """A matrix's norms, and its singular values or the `problem` with them."""

    rows: AxisNorms
    columns: AxisNorms
    singular: SingularValues | None
    problem: str | None


class TopRow(TypedDict):
    """One index, and its `share` of the leaf's squared change. It has none if it has a new NaN."""

    index: int
    label: str | None
    share: Real | None


class TopRowsReply(TypedDict):
    """The indices that changed most, the largest first."""

    rows: list[TopRow]


class About(TypedDict):
    """The facts and metadata of one saved source. `more` entries of the metadata are left out."""

    title: str
    facts: list[tuple[str, str]]
    metadata: list[tuple[str, str]]
    more: int


class AboutReply(TypedDict):
    """One entry for each saved source."""

    sources: list[About]
