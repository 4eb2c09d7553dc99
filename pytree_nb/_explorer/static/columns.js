// @ts-check
// What each column of the table shows for a row.

/** @import { Child } from "./dom.js" */
/** @import { PageRow, SortKey } from "./messages.js" */
/** @import { Pieces } from "./path_name.js" */

import { sparkline } from "./charts.js";
import { badge } from "./controls.js";
import { h, icon } from "./dom.js";
import { apart, bytes, count, leaves, number, percent, plural, shapeText, whole } from "./format.js";
import { pathName } from "./path_name.js";

/** @typedef {{ key: SortKey, title: string, hint?: string, cell: (row: PageRow) => Child }} Column */

/**
 * @param {number} share
 * @param {string} text
 */
function meter(share, text) {
  const width = `${share > 0 ? Math.max(2, Math.min(1, share) * 100) : 0}%`;
  return [h("span.meter", {}, h("span", { style: { width } })), h("span.amount", {}, text)];
}

/**
 * @param {PageRow} row
 * @param {Child} content
 */
function statistic(row, content) {
  return row.pending && row.path !== undefined ? h("span.wait") : content;
}

/** @param {PageRow} row */
function rangeText(row) {
  if (row.min === null || row.size === 1) return "";
  const [low, high] = apart([row.min, row.max], 6);
  const title = (row.ends ?? [row.min, row.max]).join(" to ");
  return [h("span.low", { title }, low), h("span.to", {}, "…"), h("span.high", { title }, high)];
}

/** @param {PageRow} row */
function changeMeter(row) {
  if (row.change === null) return "";
  if (row.broke)
    return h("span.broke", { title: `${plural(row.broke, "value")} changed to or from NaN or Inf` }, "NaN or Inf");
  if (row.change === "Infinity" && row.cosine === null)
    return h("span.from-zero", { title: "It was all zeros, so its change is relative to nothing" }, "from zero");
  // Changes span many orders of magnitude: the bar runs from a millionth to the leaf's own norm.
  const change = Number(row.change);
  return meter(Number.isFinite(change) ? change && Math.max(0.02, 1 + Math.log10(change) / 6) : 1, number(change));
}

/** @type {Column} */
const SHAPE = {
  key: "shape",
  title: "Shape",
  cell: (row) =>
    row.shape
      ? h("span", { title: shapeText(row.shape) }, shapeText(row.shape))
      : row.path === undefined && row.count > 0 && h("span.faint", {}, leaves(row.count)),
};
/** @type {Column} */
const DTYPE = { key: "dtype", title: "Dtype", cell: (row) => row.dtype };
/** @type {Column} */
const SIZE = {
  key: "size",
  title: "Params",
  hint: "Elements. Tied arrays count once.",
  cell: (row) => (row.size || row.shape ? h("span", { title: whole(row.size) }, count(row.size)) : ""),
};

/** @type {Column[]} */
export const TREE_COLUMNS = [
  SHAPE,
  DTYPE,
  SIZE,
  {
    key: "bytes",
    title: "Bytes",
    hint: "Share of the whole tree's bytes",
    cell: (row) =>
      row.bytes ? h("span.share", { title: bytes(row.bytes) }, meter(row.share, percent(row.share))) : "",
  },
  {
    key: "mean",
    title: "Mean",
    cell: (row) => statistic(row, h("span", { title: row.size === 1 && row.ends?.[0] }, number(row.mean))),
  },
  {
    key: "std",
    title: "Std",
    hint: "Standard deviation",
    cell: (row) => statistic(row, row.size > 1 && number(row.std)),
  },
  {
    key: "range",
    title: "Range",
    hint: "Finite values; sorts by the largest magnitude",
    cell: (row) => statistic(row, rangeText(row)),
  },
  {
    key: "nonfinite",
    title: "Values",
    hint: "Histogram; sorts by the count of NaN and Inf",
    cell: (row) => statistic(row, row.histogram && sparkline(row.histogram)),
  },
];

/** @type {Column[]} */
export const CHANGE_COLUMNS = [
  {
    key: "change",
    title: "Relative change",
    hint: "‖after − before‖ ÷ ‖before‖; for a group, its largest",
    cell: (row) => statistic(row, h("span.share", {}, changeMeter(row))),
  },
  { key: "delta", title: "Max |Δ|", cell: (row) => statistic(row, number(row.delta)) },
  {
    key: "cosine",
    title: "Cosine",
    hint: "For a group, its smallest",
    cell: (row) => statistic(row, row.cosine !== null && Number(row.cosine).toFixed(6).replace("-", "−")),
  },
];

export const COMPARE_COLUMNS = [SHAPE, DTYPE, SIZE, ...CHANGE_COLUMNS];

/** @param {Partial<PageRow>} row */
export function healthBadges({ nan = 0, inf = 0, tied = 0, failed = 0, twins, error }) {
  const ties = twins ? `The same array as ${twins}` : "Leaves that are the same array as another";
  return [
    nan > 0 && badge("nan", `${count(nan)} NaN`, plural(nan, "NaN value")),
    inf > 0 && badge("inf", `${count(inf)} Inf`, plural(inf, "infinite value")),
    tied > 0 && badge("tied", tied > 1 ? `${count(tied)} tied` : "tied", ties),
    failed > 0 && badge("failed", failed > 1 ? `${count(failed)} unreadable` : "unreadable", error),
  ];
}

/**
 * @param {PageRow} row
 * @param {Pieces} pieces
 */
export function nameCell(row, pieces) {
  const group = row.path === undefined;
  return h(
    "div.cell.col-name",
    { role: "gridcell", style: { paddingLeft: `${Math.min(row.depth, 16) * 14}px` } },
    h("span.twist", {}, row.open !== undefined && icon("fold")),
    pathName(pieces, row.path || row.name),
    row.kind && h("span.kind", {}, row.kind),
    row.about && h("span.kind.about", { title: row.about }, h("bdi", {}, row.about)),
    row.value !== undefined && h("span.value", { title: row.value }, row.value),
    row.status && badge(row.status, row.status, row.detail),
    group && row.differing > 0 && badge("changed", `${count(row.differing)} differ`),
    healthBadges(row),
    !group && h("span.copy", { title: "Copy the Python expression (C)" }, icon("copy")),
  );
}
