// Written from ../messages.py by tests/support/declarations.py. Do not edit.

export type Real = number | "NaN" | "Infinity" | "-Infinity";

export type SortKey = "name" | "shape" | "dtype" | "size" | "bytes" | "mean" | "std" | "range" | "nonfinite" | "change" | "delta" | "cosine";

export type Ticked = "true" | "false" | "mixed";

export type Side = "values" | "before" | "after" | "difference";

export type MapFigure = "growth" | "change" | "gradient" | "ratio" | "nonfinite";

export type Weight = "bytes" | "size";

/** A request without arguments, or a reply that only confirms. */
export type Nothing = Record<string, never>;

/** The state of the table's controls. `folds` has the groups, by id, that differ from `base`. */
export type Listing = {
  query: string;
  sort: SortKey | null;
  descending: boolean;
  flat: boolean;
  broken: boolean;
  base: "auto" | "open" | "closed";
  folds: Record<string, boolean>;
};

/** Asks for a page, and for the place of the row `find`. `work` measures more leaves first. */
export type RowsRequest = {
  listing: Listing;
  start: number;
  count: number;
  visible: [number, number];
  find?: string | null;
  work?: boolean;
};

/** Selects or unselects the range of rows between `ids`, or with none all that are listed. */
export type TickRequest = {
  listing: Listing;
  ids: Array<string> | null;
  on: boolean;
};

/** Names a leaf. */
export type LeafRequest = {
  path: string;
};

/** Names a leaf, and which of its sides is drawn. */
export type SideRequest = {
  path: string;
  side: Side;
};

/** Asks for the worst value or, `after` the `turn` of one, for the next. */
export type LocateRequest = {
  path: string;
  side: Side;
  after?: number | null;
};

/** Names two `axes` of a leaf, and an `index` along the others. */
export type SliceRequest = {
  path: string;
  side: Side;
  axes: [number | null, number | null];
  index: Array<number>;
};

/** Asks for the indices of an axis at which a leaf has changed most. */
export type TopRowsRequest = {
  path: string;
  axis: number;
};

/** Asks for `size` values of a slice from `start`, in at most `bins` cells. */
export type TileRequest = {
  path: string;
  side: Side;
  axes: [number | null, number | null];
  index: Array<number>;
  start: [number, number];
  size: [number, number];
  bins: [number, number];
  pooling: "extreme" | "mean";
};

/** Asks for a leaf's statistics at the steps beyond `after`, of this run or the `second`. */
export type SeriesRequest = {
  path: string;
  after: number | null;
  second?: boolean;
  histograms?: boolean;
};

/** Asks for the steps of this run, or of the `second` that is laid over its plots. */
export type StepsRequest = {
  second?: boolean;
};

/** Asks for the map beyond the `steps` and `rows` that the page has of a `version`. */
export type MapRequest = {
  figure: MapFigure;
  recorded: boolean;
  version: number;
  steps: number;
  rows: number;
  download: boolean;
  second?: boolean;
};

/** Asks where trouble first shows in the map of the records, or else of the checkpoints. */
export type TroubleRequest = {
  recorded: boolean;
  second?: boolean;
};

/** Asks which leaves of a map match a search. */
export type MapSearchRequest = {
  recorded: boolean;
  second?: boolean;
  query: string;
};

/** Asks for the listed leaves as blocks that are as large as their `weight`. */
export type TreemapRequest = {
  listing: Listing;
  weight: Weight;
};

/** Moves to another step of the store, or to its record. */
export type GoRequest = {
  step: number;
  record?: boolean;
};

/** Compares with a step of the store, or the `second` source. With neither, it stops. */
export type CompareRequest = {
  step?: number;
  record?: boolean;
  second?: boolean;
};

/** Asks for the curves of some runs of a sweep. The `metric` may be a pattern. */
export type OverlayRequest = {
  metric: string;
  runs: Array<string>;
};

/** Opens a run of the sweep, or closes the one that is open. */
export type OpenRequest = {
  run: string | null;
};

/** The totals of a group of leaves, or of one. `broke` counts changes to or from NaN or Inf. */
export type Sums = {
  count: number;
  size: number;
  bytes: number;
  nan: number;
  inf: number;
  tied: number;
  pending: number;
  failed: number;
  differing: number;
  broke: number;
  mean: Real | null;
  std: Real | null;
  min: Real | null;
  max: Real | null;
  change: Real | null;
  delta: Real | null;
  cosine: Real | null;
};

/** The totals of some leaves, and whether the leaves are selected. */
export type TickedSums = {
  count: number;
  size: number;
  bytes: number;
  nan: number;
  inf: number;
  tied: number;
  pending: number;
  failed: number;
  differing: number;
  broke: number;
  mean: Real | null;
  std: Real | null;
  min: Real | null;
  max: Real | null;
  change: Real | null;
  delta: Real | null;
  cosine: Real | null;
  tick: Ticked;
};

/** What only some rows have. A leaf has a `path`, and a group that unfolds has `open`. */
export type RowFacts = {
  path?: string;
  open?: boolean;
  kind?: string;
  about?: string;
  value?: string;
  shape?: Array<number>;
  dtype?: string | null;
  histogram?: Array<number> | null;
  ends?: [string, string];
  twins?: string;
  error?: string | null;
  same?: boolean;
  status?: string;
  detail?: string | null;
};

/** One row of the table. `parent` is the place of the row that it lies in, or -1. */
export type PageRow = {
  count: number;
  size: number;
  bytes: number;
  nan: number;
  inf: number;
  tied: number;
  pending: number;
  failed: number;
  differing: number;
  broke: number;
  mean: Real | null;
  std: Real | null;
  min: Real | null;
  max: Real | null;
  change: Real | null;
  delta: Real | null;
  cosine: Real | null;
  tick: Ticked;
  path?: string;
  open?: boolean;
  kind?: string;
  about?: string;
  value?: string;
  shape?: Array<number>;
  dtype?: string | null;
  histogram?: Array<number> | null;
  ends?: [string, string];
  twins?: string;
  error?: string | null;
  same?: boolean;
  status?: string;
  detail?: string | null;
  id: string;
  name: string;
  depth: number;
  parent: number;
  share: number;
};

/** What holds for the whole table. `other` has both titles of a comparison, the earlier first. */
export type PageOverview = {
  title: string;
  kind: string;
  other: Array<string> | null;
  statuses: Array<[string, number]>;
  total: Sums;
  pending: number;
  selected: number;
  step: number | null;
  record: boolean;
  baseStep: number | null;
  second: string | null;
  secondRun: string | null;
  secondStep: number | null;
  sweep: boolean;
  run: string | null;
  saved: boolean;
  location: string | null;
  remote: boolean;
  notices: Array<string>;
  epoch: number;
  edition: number;
  ticks: number;
};

/** The rows from `start`, of `total` that are listed. `problem` says why there are none. */
export type RowsReply = {
  rows: Array<PageRow>;
  start: number;
  total: number;
  found: number | null;
  matched: TickedSums;
  note: string | null;
  problem: string | null;
  overview: PageOverview;
};

/** The statistics of one leaf. */
export type LeafFigures = {
  nan: number;
  inf: number;
  zeros: number;
  min: Real | null;
  max: Real | null;
  mean: Real | null;
  std: Real | null;
  l2: Real;
};

/** The histogram of one leaf. */
export type Bins = {
  edges: Array<Real>;
  counts: Array<number>;
  below: number;
  above: number;
};

/** One tree's leaf in full. `value` is the text of what has no heatmap. */
export type LeafSide = {
  dtype: string;
  label?: Side;
  shape?: Array<number>;
  bytes?: number;
  stats?: LeafFigures;
  histogram?: Bins;
  ends?: [string, string];
  value?: string;
  error?: string;
};

/** Each tree's leaf at a path, and the side, label and shape of each heatmap to choose from. */
export type LeafReply = {
  sides: Array<LeafSide>;
  views: Array<[Side, string, Array<number>]>;
  detail?: string | null;
  place?: string;
  expression?: string;
};

/** The Python that gives a leaf. */
export type ExpressionReply = {
  expression: string;
};

/** The cells of a heatmap, each of `step` values. `buffer` has them as little-endian floats. */
export type Tile = {
  start: [number, number];
  size: [number, number];
  step: Array<number>;
  shape: Array<number>;
  texts: Array<string> | null;
  low: number;
  high: number;
  magnitudes: boolean;
  itemsize: number;
  buffer: DataView;
};

/** A NaN or infinity, and its `place` `among` those of its leaf. */
export type Nonfinite = {
  kind: "NaN" | "Inf";
  turn: number;
  place: number;
  among: number;
};

/** The index of a NaN or infinity or, if the leaf has none, of its largest magnitude. */
export type LocateReply = {
  index: Array<number>;
  nonfinite: Nonfinite | null;
};

/** Whether a saved source has changed, so that the rows must be fetched again. */
export type CheckReply = {
  changed: boolean;
};

/** One step of a store. It has a `checkpoint`, a `record`, or both. */
export type StepRow = {
  step: number;
  moment: number;
  version: string;
  time: number | null;
  metrics: Array<[string, number | string]>;
  tags: Array<string>;
  best: boolean;
  checkpoint: boolean;
  record: boolean;
  bytes: number | null;
  nonfinite: number | null;
  error: string | null;
};

/** A metric over the whole run. A long one is thinned, and keeps its spikes and NaN. */
export type CurveRow = {
  name: string;
  steps: Array<number>;
  values: Array<Real>;
};

/** The steps that can be opened, in rising order, and the metrics at and between them. */
export type StepsReply = {
  steps: Array<StepRow>;
  best: [string, boolean] | null;
  curves: Array<CurveRow>;
  notes: Array<string>;
};

/** One run of a sweep. Each cell has its text, and any number by which it sorts. */
export type SweepRow = {
  name: string;
  cells: Array<[string, Real | null]>;
  troubled: boolean;
  opens: boolean;
};

/** The runs of a sweep, the headings of their cells, and the metrics that any of them has. */
export type SweepReply = {
  columns: Array<string>;
  runs: Array<SweepRow>;
  metrics: Array<string>;
  notes: Array<string>;
};

/** The curve of each run that has the metric, under the run's name. */
export type OverlayReply = {
  curves: Array<CurveRow>;
};

/** Whether a saved source, or anything in a run's list of steps, is not as it was last sent. */
export type PollReply = {
  changed: boolean;
};

/** Counts in equal bins from `low` to `high`. */
export type Bars = {
  low: number;
  high: number;
  counts: Array<number>;
};

/** A leaf at one step. Where it cannot be read there is only the `step`. */
export type Point = {
  step: number;
  nonfinite?: number;
  nan?: number;
  inf?: number;
  zeros?: number;
  min?: Real | null;
  max?: Real | null;
  mean?: Real | null;
  std?: Real | null;
  l2?: Real;
  histogram?: Bars;
};

/** A stretch of a leaf's history, and whether `more` follows or the list is `outdated`. */
export type SeriesReply = {
  points: Array<Point>;
  more: boolean;
  outdated: boolean;
};

/** More `steps` of a run's map, of `total`, and the `paths` of any more rows. */
export type MapSlice = {
  version: number;
  recorded: boolean;
  figures: Array<MapFigure>;
  paths: Array<string>;
  moments: Array<boolean>;
  steps: Array<number>;
  total: number;
  stride: number;
  unread: number;
  download: number;
  buffer: DataView;
};

/** The paths that match a search. */
export type PathsReply = {
  paths: Array<string>;
};

/** The leaf in which trouble first shows, and the number of `others` at that step. */
export type Trouble = {
  step: number;
  path: string;
  message: string;
  others: number;
};

/** The first trouble, if there is any. */
export type TroubleReply = {
  trouble: Trouble | null;
};

/** A part of a treemap. A leaf has a `path`, and a block with none inside it has `sums`. */
export type Block = {
  name: string;
  joint: string;
  parent: number;
  weight: number;
  path?: string;
  selector?: string;
  sums?: Sums;
  status?: string;
};

/** The blocks, each after its `parent`. */
export type TreemapReply = {
  blocks: Array<Block>;
};

/** The norms of `count` rows or columns: the least and the greatest of every `by` of them. */
export type AxisNorms = {
  count: number;
  by: number;
  lows: Array<Real>;
  highs: Array<Real>;
  largest: number;
  zeros: number;
};

/** The singular values above the `floor`, falling, and the exponential of their entropy. */
export type SingularValues = {
  values: Array<Real>;
  floor: Real;
  effectiveRank: number;
};

/** A matrix's norms, and its singular values or the `problem` with them. */
export type SpectrumReply = {
  rows: AxisNorms;
  columns: AxisNorms;
  singular: SingularValues | null;
  problem: string | null;
};

/** One index, and its `share` of the leaf's squared change. It has none if it has a new NaN. */
export type TopRow = {
  index: number;
  label: string | null;
  share: Real | null;
};

/** The indices that changed most, the largest first. */
export type TopRowsReply = {
  rows: Array<TopRow>;
};

/** The facts and metadata of one saved source. `more` entries of the metadata are left out. */
export type About = {
  title: string;
  facts: Array<[string, string]>;
  metadata: Array<[string, string]>;
  more: number;
};

/** One entry for each saved source. */
export type AboutReply = {
  sources: Array<About>;
};

export type Operations = {
  rows: { request: RowsRequest; reply: RowsReply };
  tick: { request: TickRequest; reply: Nothing };
  untick: { request: Nothing; reply: Nothing };
  leaf: { request: LeafRequest; reply: LeafReply };
  expression: { request: LeafRequest; reply: ExpressionReply };
  tile: { request: TileRequest; reply: Tile };
  locate: { request: LocateRequest; reply: LocateReply };
  spectrum: { request: SliceRequest; reply: SpectrumReply };
  topRows: { request: TopRowsRequest; reply: TopRowsReply };
  treemap: { request: TreemapRequest; reply: TreemapReply };
  about: { request: Nothing; reply: AboutReply };
  steps: { request: StepsRequest; reply: StepsReply };
  poll: { request: Nothing; reply: PollReply };
  map: { request: MapRequest; reply: MapSlice };
  mapSearch: { request: MapSearchRequest; reply: PathsReply };
  trouble: { request: TroubleRequest; reply: TroubleReply };
  count: { request: Nothing; reply: StepsReply };
  series: { request: SeriesRequest; reply: SeriesReply };
  sweep: { request: Nothing; reply: SweepReply };
  overlay: { request: OverlayRequest; reply: OverlayReply };
  open: { request: OpenRequest; reply: Nothing };
  go: { request: GoRequest; reply: Nothing };
  compare: { request: CompareRequest; reply: Nothing };
  check: { request: Nothing; reply: CheckReply };
  refresh: { request: Nothing; reply: Nothing };
};
