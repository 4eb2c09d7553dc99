// @ts-check
// Histograms, as SVG that takes its colours from the style sheet.

/** @import { Bins } from "./messages.js" */

import { h, svg } from "./dom.js";
import { apart, count, number, plural } from "./format.js";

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
  const [ends, only] = [apart([low, high]), number(low, 5)];
  const zero = (-low / (high - low)) * width;
  const step = width / counts.length;
  /** @type {(n: number, i: number) => string} */
  const tip = (n, i) => `${low === high ? only : apart(edges.slice(i, i + 2)).join(" to ")}: ${plural(n, "value")}`;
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
      counts.map(
        (n, i) =>
          (n > 0 || low < high) && svg("rect.hit", { x: i * step, width: step, height }, svg("title", {}, tip(n, i))),
      ),
    ),
    h(
      "figcaption",
      {},
      low === high
        ? h("span.constant", {}, `only ${only}`)
        : [h("span", {}, ends[0], beyond(below, "below")), h("span", {}, beyond(above, "above"), ends[1])],
    ),
  );
}
