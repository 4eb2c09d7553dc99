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

export type Form = CompareForm | MapForm | SaveForm | RestoreForm;

export type RetryOptions = Record<string, unknown>;

/** A request on its way to the kernel. `view` and `id` come back with the reply. */
export type Envelope = {
  view: string;
  id: number;
  op: string;
  args: unknown;
};

/** What the notebook's controls show. */
export type NotebookState = {
  actions: boolean;
  into: string | null;
  undo: string | null;
  stale: boolean;
};

/** A page of rows in a notebook. */
export type NotebookPage = {
  rows: Array<PageRow>;
  start: number;
  total: number;
  found: number | null;
  matched: TickedSums;
  note: string | null;
  problem: string | null;
  overview: PageOverview;
  notebook: NotebookState;
};

/** The fields of Compare. */
export type CompareForm = {
  kind: "compare";
  other: string;
};

/** The fields of Map. */
export type MapForm = {
  kind: "map";
  expression: string;
  into: string;
};

/** The fields of Save. */
export type SaveForm = {
  kind: "save";
  path: string;
  step: string;
};

/** The fields of Restore. `like` passes the variable `into` as the template, if it exists. */
export type RestoreForm = {
  kind: "restore";
  source: string;
  into: string;
  like: boolean;
};

/** A form as it is filled in. With no leaf selected, it is for those that `listing` lists. */
export type ActionRequest = {
  form: Form;
  listing: Listing;
  options: RetryOptions;
};

/** The line of Python for a form and the leaves that it is for, or else what is `lacking`. */
export type LineReply = {
  line: string | null;
  scope?: string | null;
  lacking?: string;
};

/** A button that sends the request again, with these options in place of its own. */
export type Retry = {
  label: string;
  options: RetryOptions;
};

/** A message of the library in the form's words, and the remedies that it offers there. */
export type Notice = {
  text: string;
  retries: Array<Retry>;
};

/** One leaf in the preview of a map. */
export type MappedLeaf = {
  path: string;
  before: LeafSide;
  after: LeafSide;
};

/** The first leaves of a map, and how many `more` it has. */
export type MapPreview = {
  leaves: Array<MappedLeaf>;
  more: number;
};

/** What an action did, and the line of Python that does the same. */
export type Done = {
  message: string;
  line?: string;
};

/** What came of previewing or applying an action. It has one of these fields. */
export type Outcome = {
  mapped?: MapPreview;
  plan?: Notice;
  done?: Done;
  failure?: Notice;
};

export type Operations = {
  rows: { request: RowsRequest; reply: NotebookPage };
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
  line: { request: ActionRequest; reply: LineReply };
  preview: { request: ActionRequest; reply: Outcome };
  apply: { request: ActionRequest; reply: Outcome };
  undo: { request: Nothing; reply: Done };
};
