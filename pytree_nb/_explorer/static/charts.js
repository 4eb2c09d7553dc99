// @ts-check
// Histograms and plots over steps, as SVG that takes its colours from the style sheet.

/** @import { Bins } from "./messages.js" */

import { h, put, svg } from "./dom.js";
import { clamp, count, number, plural, whole } from "./format.js";

/** @typedef {(number | undefined)[]} Series A value for each step, or none. */
/**
 * @typedef {object} Plot
 * @property {number[]} steps
 * @property {Series} line
 * @property {Series[][]} bands Pairs of series, shaded behind the line.
 * @property {number | null} broken The first step that is not finite.
 */

/**
 * @param {number[]} counts
 * @param {number} width
 * @param {number} height
 */
function barsPath(counts, width, height) {
  const most = Math.max(...counts, 1);
  const step = width / counts.length;
  const gap = step > 3 ? 0.5 : 0;
  /** @type {(n: number, i: number) => string} */
  const bar = (n, i) => {
    const tall = Math.max(1, (n / most) * height); // one value among millions still shows
    return `M${(i * step + gap / 2).toFixed(2)} ${height}v${-tall.toFixed(2)}h${(step - gap).toFixed(2)}V${height}z`;
  };
  return counts.map((n, i) => (n ? bar(n, i) : "")).join("");
}

/** @param {number[]} counts */
export function sparkline(counts) {
  return svg(
    "svg.spark",
    { viewBox: "0 0 80 16", preserveAspectRatio: "none", "aria-hidden": "true" },
    svg("path", { d: barsPath(counts, 80, 16) }),
  );
}

/** @param {Bins} bins */
export function histogram({ edges, counts, below, above }) {
  const [width, height] = [256, 60];
  const [low, high] = [Number(edges[0]), Number(edges.at(-1))];
  const zero = (-low / (high - low)) * width;
  const step = width / counts.length;
  /** @type {(n: number, i: number) => string} */
  const tip = (n, i) => `${number(edges[i], 4)} to ${number(edges[i + 1], 4)}: ${plural(n, "value")}`;
  /** @type {(n: number, side: string) => Element | null} */
  const beyond = (n, side) =>
    n ? h("span.beyond", { title: `${plural(n, "outlier")} ${side} the bars` }, `${count(n)} ${side}`) : null;
  return h(
    "figure.histogram",
    {},
    svg(
      "svg",
      { viewBox: `0 0 ${width} ${height}`, preserveAspectRatio: "none", role: "img", "aria-label": "Histogram" },
      svg("path.bars", { d: barsPath(counts, width, height) }),
      low < 0 && high > 0 && svg("path.zero", { d: `M${zero} 0V${height}` }),
      counts.map((n, i) => svg("rect.hit", { x: i * step, width: step, height }, svg("title", {}, tip(n, i)))),
    ),
    h(
      "figcaption",
      {},
      h("span", {}, number(low), beyond(below, "below")),
      h("span", {}, beyond(above, "above"), number(high)),
    ),
  );
}

/**
 * Linear, unless a few values dwarf the rest, as when a run diverges; then logarithmic in the tails.
 * @param {number[]} values
 * @param {number} top
 * @param {number} bottom
 */
function valueScale(values, top, bottom) {
  const sizes = values
    .map(Math.abs)
    .filter(Boolean)
    .sort((a, b) => a - b);
  const typical = sizes[sizes.length >> 1] ?? 1;
  const bent = sizes[sizes.length - 1] > 200 * typical;
  /** @type {((value: number) => number)[]} */
  const [forth, back] = bent ? [(v) => Math.asinh(v / typical), (t) => Math.sinh(t) * typical] : [(v) => v, (t) => t];
  let low = forth(values.reduce((a, b) => Math.min(a, b)));
  let high = forth(values.reduce((a, b) => Math.max(a, b)));
  if (low === high) [low, high] = [low - (Math.abs(low) || 1) / 2, high + (Math.abs(high) || 1) / 2];
  const fine = Math.max(Math.abs(low), Math.abs(high)) / (high - low);
  return {
    bent,
    y: (/** @type {number} */ v) => bottom - ((forth(v) - low) / (high - low)) * (bottom - top),
    ticks: [low, Math.min(-low, high) > (high - low) / 6 ? 0 : (low + high) / 2, high].map(back),
    digits: clamp(Math.ceil(Math.log10(fine)) + 2, 3, 6),
  };
}

/**
 * Stretches of consecutive steps at which all of `series` are finite.
 * @param {number[]} steps
 * @param {...Series} series
 */
function finiteRuns(steps, ...series) {
  /** @type {number[][]} */
  const runs = [[]];
  for (const i of steps.keys()) {
    if (series.every((s) => Number.isFinite(s[i]))) runs[runs.length - 1].push(i);
    else runs.push([]);
  }
  return runs.filter((run) => run.length);
}

/**
 * A `line` of values over `steps`, with `bands` (pairs of series) behind it.
 * @param {Plot & { width: number, height: number, current: number | null, onPick: (step: number) => void }} plot
 */
export function stepPlot({ width, height, steps, line, bands, current, broken, onPick }) {
  const [left, right, top, bottom] = [56, width - 12, 16, height - 20];
  const span = steps[steps.length - 1] - steps[0];
  /** @param {number} step */
  const x = (step) => (span ? left + ((step - steps[0]) / span) * (right - left) : (left + right) / 2);
  const finite = [line, ...bands.flat()].flat().map(Number).filter(Number.isFinite);
  const scale = valueScale(finite.length ? finite : [0], top, bottom);
  /** @type {(series: Series, i: number) => string} */
  const at = (series, i) => `${x(steps[i]).toFixed(1)} ${scale.y(Number(series[i])).toFixed(1)}`;
  /** @type {(series: Series, run: number[]) => string} */
  const trace = (series, run) => run.map((i) => at(series, i)).join("L");
  /** @param {Series[]} pair */
  const band = ([low, high]) =>
    finiteRuns(steps, low, high)
      .map((run) => `M${trace(low, run)}L${trace(high, run.toReversed())}z`)
      .join("");
  const runs = finiteRuns(steps, line);
  /** @type {(kind: string, tx: number, ty: number, anchor: string, content: string) => Element} */
  const text = (kind, tx, ty, anchor, content) => svg(`text.${kind}`, { x: tx, y: ty, "text-anchor": anchor }, content);
  const hover = svg("g.hover");
  /** @type {(event: MouseEvent) => number} */
  const nearest = (event) => {
    const px = event.clientX - plot.getBoundingClientRect().left;
    return steps.reduce((best, step, i) => (Math.abs(x(step) - px) < Math.abs(x(steps[best]) - px) ? i : best), 0);
  };
  /** @param {MouseEvent} event */
  const point = (event) => {
    const i = nearest(event);
    const label = `step ${whole(steps[i])}: ${number(line[i], 5) || "none"}`;
    put(
      hover,
      svg("path.rule", { d: `M${x(steps[i])} ${top}V${bottom}` }),
      text("tip", (left + right) / 2, height - 5, "middle", label),
    );
  };
  const late = broken !== null && x(broken) > (left + right) / 2;
  const plot = svg(
    "svg.plot",
    {
      width,
      height,
      role: "img",
      "aria-label": "Plot over steps",
      onmousemove: point,
      onmouseleave: () => put(hover),
      onmousedown: (event) => onPick(steps[nearest(event)]),
    },
    finite.length > 0 &&
      scale.ticks.map((v) => [
        svg("path.grid", { d: `M${left} ${scale.y(v)}H${right}` }),
        text("tick", left - 6, scale.y(v) + 3.5, "end", number(v, scale.digits)),
      ]),
    text("tick", left, height - 5, "start", whole(steps[0])),
    span > 0 && text("tick", right, height - 5, "end", whole(steps[steps.length - 1])),
    scale.bent && text("tick", late ? left : right, 10, late ? "start" : "end", "log scale"),
    broken !== null && [
      svg("rect.wreck", { x: x(broken), y: top, width: right - x(broken), height: bottom - top }),
      svg("path.break", { d: `M${x(broken)} ${top - 3}V${bottom}` }),
      text("break-label", x(broken), 10, late ? "end" : "start", `first non-finite: step ${whole(broken)}`),
    ],
    bands.map((pair) => svg("path.band", { d: band(pair) })),
    current !== null && steps.includes(current) && svg("path.now", { d: `M${x(current)} ${top}V${bottom}` }),
    svg("path.line", { d: runs.map((run) => `M${trace(line, run)}`).join("") }),
    svg("path.dots", {
      d: runs
        .flatMap((run) => (steps.length <= 60 || run.length === 1 ? run : []))
        .map((i) => `M${at(line, i)}h0`)
        .join(""),
    }),
    hover,
  );
  return plot;
}
