// Written from ../messages.py by tests/support/declarations.py. Do not edit.

import type {
  About, AboutReply, AxisNorms, Bars, Bins, Block, CheckReply, CompareRequest, CurveRow, ExpressionReply,
  GoRequest, LeafFigures, LeafReply, LeafRequest, LeafSide, Listing, LocateReply, LocateRequest, MapFigure,
  MapRequest, MapSearchRequest, MapSlice, Nonfinite, Nothing, OpenRequest, OverlayReply, OverlayRequest,
  PageOverview, PageRow, PathsReply, Point, PollReply, Real, RowFacts, RowsReply, RowsRequest, SeriesReply,
  SeriesRequest, Side, SideRequest, SingularValues, SliceRequest, SortKey, SpectrumReply, StepRow, StepsReply,
  StepsRequest, Sums, SweepReply, SweepRow, TickRequest, Ticked, TickedSums, Tile, TileRequest, TopRow,
  TopRowsReply, TopRowsRequest, TreemapReply, TreemapRequest, Trouble, TroubleReply, TroubleRequest, Weight
} from "../../_explorer/static/messages.js";

/** A leaf's pane, and its heatmap if there was room. */
export type ReportedLeaf = {
  path: string;
  pane: LeafReply;
  tile: Tile | null;
};

/** A run's steps, and by path its leaves at some of them. */
export type ReportedSteps = {
  steps: StepsReply;
  series: Array<[string, Array<Point>]>;
};

/** A run's whole map, for one figure. */
export type ReportedMap = {
  second: boolean;
  figure: MapFigure;
  slice: MapSlice;
  trouble: Trouble | null;
};

/** A run, and any `second` that is laid over its plots. */
export type ReportedRun = {
  first: ReportedSteps;
  second: ReportedSteps | null;
  maps: Array<ReportedMap>;
};

/** One finding of `check`. */
export type FindingRow = {
  kind: string;
  step: number | null;
  path: string;
  message: string;
};

/** A leaf as it was at the step of a finding. */
export type ReportedMoment = {
  step: number;
  leaf: ReportedLeaf;
};

/** What `check` says of the main source, or of the `second`. */
export type Verdict = {
  text: string;
  second: boolean;
  findings: Array<FindingRow>;
  moments: Array<ReportedMoment>;
};

/** All the data of a report. `rows` are the unfolded tree, and `ranks` their order by column. */
export type Contents = {
  first: RowsReply;
  rows: Array<PageRow>;
  unfolded: Array<string>;
  unquoted: Array<[string, string]>;
  ranks: Record<string, Array<number | null>>;
  treemaps: Record<string, TreemapReply>;
  about: AboutReply;
  leaves: Array<ReportedLeaf>;
  run: ReportedRun | null;
  verdicts: Array<Verdict>;
  omitted: Array<string>;
};
