// @ts-check
// Below a heatmap, on request: its matrix's singular values, and the norms of its rows and columns.

/** @import { Child } from "./dom.js" */
/** @import { Heatmap } from "./heatmap.js" */
/** @import { AxisNorms, Real, SingularValues } from "./messages.js" */

import { coalesced } from "./coalesced.js";
import { h, put, svg } from "./dom.js";
import { apart, number, plural, whole } from "./format.js";
import { needsLog, valueScale } from "./value_scale.js";

/**
 * A band from `lows` to `highs`, which may be the same.
 * @param {string} title
 * @param {Real[]} lows
 * @param {Real[]} highs
 * @param {Child} remark
 */
function chart(title, lows, highs, remark) {
  const [low, high] = [lows.map(Number), highs.map(Number)];
  const scale = valueScale([high, low], low.every((x) => x !== 0) && needsLog([high, low]));
  const finite = [...low.keys()].filter((i) => Number.isFinite(low[i] + high[i]));
  /** @type {(i: number) => number} */
  const x = (i) => ((i + 0.5) / low.length) * 200;
  /** @type {(values: number[]) => string[]} */
  const trace = (values) =>
    finite.map((i) => `${x(i).toFixed(2)} ${(58 - 56 * (scale?.share(values[i]) ?? 0)).toFixed(2)}`);
  const odd = [...low.keys()].filter((i) => !Number.isFinite(low[i] + high[i]));
  const ends = apart([Math.max(...finite.map((i) => high[i])), Math.min(...finite.map((i) => low[i]))]);
  return h(
    "figure.curve",
    {},
    h("figcaption", {}, h("b", {}, title), scale?.kind === "log" && h("span.faint", {}, " log scale")),
    h("span.ends", {}, scale && ends.map((text) => h("span", {}, text))),
    svg(
      "svg",
      { viewBox: "0 0 200 60", preserveAspectRatio: "none", role: "img", "aria-label": title },
      scale && svg("path.reach", { d: `M${[...trace(high), ...trace(low).reverse()].join("L")}z` }),
      svg("path.odd", { d: odd.map((i) => `M${x(i)} 0V60`).join("") }),
    ),
    h("p", {}, remark),
  );
}

/**
 * @param {string} noun
 * @param {AxisNorms} norms
 */
function normsChart(noun, { count, lows, highs, largest, zeros }) {
  const worst = highs.every((x) => Number.isFinite(Number(x))) ? "largest" : "NaN or Inf";
  const remark = `${plural(count, noun.toLowerCase())}; ${worst} at ${largest}`;
  return chart(`${noun} norms`, lows, highs, [remark, zeros > 0 && h("span.beyond", {}, `${whole(zeros)} all zero`)]);
}

/**
 * @param {SingularValues} singular
 * @param {number} most
 */
function singularChart({ values, floor, effectiveRank }, most) {
  const hidden = most - values.length;
  return chart("Singular values", values, values, [
    h("span", { title: "The exponential of their entropy" }, "effective rank ", h("b", {}, number(effectiveRank))),
    ` of ${whole(most)}`,
    hidden > 0 && `; ${whole(hidden)} ${floor ? `below ${number(floor, 2)}` : "are zero"}`,
  ]);
}

export class Spectrum {
  /** The slice that it was last asked for. */
  signature = "";
  element = h("div.spectrum", { hidden: true });

  /** @param {Heatmap} heatmap */
  constructor(heatmap) {
    this.heatmap = heatmap;
    this.load = coalesced(
      () => this.fetch(),
      (error) => put(this.element, h("p.problem", {}, error.message)),
    );
  }

  /** @param {boolean} open */
  toggle(open) {
    [this.element.hidden, this.signature] = [!open, ""];
    this.follow();
  }

  get request() {
    const { path, side, viewport } = this.heatmap;
    return { path, side, axes: viewport.axes, index: viewport.index };
  }

  follow() {
    const signature = JSON.stringify(this.request);
    if (this.element.hidden || signature === this.signature) return;
    this.signature = signature;
    put(this.element, h("p.faint", {}, "Working out the singular values…"));
    this.load();
  }

  async fetch() {
    const { request, signature } = this;
    const { rows, columns, singular, problem } = await this.heatmap.app.transport.ask("spectrum", request);
    if (signature !== this.signature) return;
    const slice = request.index.map((at, axis) => (request.axes.includes(axis) ? ":" : at)).join(", ");
    put(
      this.element,
      request.index.length > 2 && h("p.faint.whole-row", {}, `Of the slice [${slice}]`),
      singular ? singularChart(singular, Math.min(rows.count, columns.count)) : h("p.faint", {}, problem),
      normsChart("Row", rows),
      normsChart("Column", columns),
    );
  }
}
