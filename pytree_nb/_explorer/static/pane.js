// @ts-check
// The pane for one leaf: its Python expression, its figures, its histogram and its heatmap.

/** @import { App } from "./app.js" */
/** @import { Child } from "./dom.js" */
/** @import { LeafFigures, LeafReply, LeafSide } from "./messages.js" */

import { histogram } from "./charts.js";
import { coalesced } from "./coalesced.js";
import { iconButton } from "./controls.js";
import { h, put } from "./dom.js";
import { bytes, number, shapeText, whole } from "./format.js";
import { Heatmap } from "./heatmap.js";

/** @param {LeafSide[]} sides */
function factsTable(sides) {
  /** @type {(name: keyof LeafFigures) => (side: LeafSide) => Child} */
  const figure = (name) => (side) => side.stats && number(side.stats[name], 5);
  /** @type {(name: "zeros" | "nan" | "inf") => (side: LeafSide) => Child} */
  const tally = (name) => (side) =>
    side.stats && (side.stats[name] ? h(`span.${name}-count`, {}, whole(side.stats[name])) : "0");
  /** @type {[string, (side: LeafSide) => Child][]} */
  const lines = [
    ["mean", figure("mean")],
    ["std", figure("std")],
    ["min", (side) => side.ends?.[0].replace("-", "−") ?? figure("min")(side)],
    ["max", (side) => side.ends?.[1].replace("-", "−") ?? figure("max")(side)],
    ["L2", (side) => figure(side.stats?.mean === null ? "mean" : "l2")(side)],
    ["zeros", tally("zeros")],
    ["NaN", tally("nan")],
    ["Inf", tally("inf")],
  ];
  const paired = sides.length > 1;
  const long = sides.some((side) => side.ends?.some((end) => end.length > 12));
  return h(
    paired || long ? "dl.facts.paired" : "dl.facts",
    {},
    paired &&
      h(
        "div",
        {},
        h("dt"),
        sides.map((side) => h("dd.faint", {}, side.label)),
      ),
    lines.map(([name, show]) =>
      h(
        "div",
        {},
        h("dt", {}, name),
        sides.map((side) => h("dd", {}, show(side) || "–")),
      ),
    ),
  );
}

/** @param {LeafSide} side */
export function specText(side) {
  return side.shape ? `${side.dtype} · ${shapeText(side.shape)} · ${bytes(side.bytes ?? 0)}` : side.dtype;
}

export class Pane {
  /** @param {App} app */
  constructor(app) {
    this.app = app;
    /** @type {string | null} */
    this.path = null;
    this.heatmap = new Heatmap(app);
    this.load = coalesced(() => this.fetch(), app.fail);
    this.top = h("div.pane-top");
    this.figures = h("div.figures");
    this.element = h(
      "section.pane",
      { hidden: true, "aria-label": "Leaf" },
      this.top,
      h("div.pane-body", {}, this.figures, this.heatmap.element),
      this.heatmap.spectrum.element,
    );
  }

  /** @param {string | null} path */
  open(path) {
    this.path = path;
    this.element.hidden = path === null;
    return this.load();
  }

  async fetch() {
    const { path } = this;
    if (path === null) return;
    this.element.setAttribute("aria-busy", "true");
    // Whatever happens, the leaf before must not stay on screen under this one's name.
    /** @type {LeafReply} */
    const leaf = await this.app.transport
      .ask("leaf", { path })
      .catch((error) => ({ sides: [{ dtype: "", error: error.message }], views: [] }));
    if (path !== this.path) return;
    this.element.setAttribute("aria-busy", "false");
    const [{ sides, views, expression }, { step, other }] = [leaf, this.app.overview];
    const place = leaf.place ? `in ${leaf.place}` : step !== null && !other && `at step ${whole(step)}`;
    put(
      this.top,
      h("span.pane-name", { title: path }, h("bdi", {}, path || "(root)")),
      place && h("span.at-step", {}, place),
      h("span.spec", {}, [...new Set(sides.map(specText))].join("  →  ")),
      h("span.spring"),
      expression && [
        h("code.expression", { title: expression }, expression),
        iconButton("copy", "Copy the Python expression", () => this.app.copy(expression)),
      ],
      iconButton("close", "Close the leaf", () => this.app.openLeaf(null)),
    );
    const last = sides.at(-1);
    put(
      this.figures,
      !last && !leaf.detail && h("p.faint", {}, "There is no leaf at this path now."),
      leaf.detail && h("p.faint", {}, leaf.detail),
      sides.length === 1 && last?.histogram && histogram(last.histogram),
      sides.length > 1 &&
        h(
          "div.pair",
          {},
          sides.map((side) => side.histogram && histogram(side.histogram)),
        ),
      sides.some((side) => side.stats) && factsTable(sides),
      sides.map((side) => [
        sides.length > 1 && (side.value !== undefined || side.error) && h("p.faint", {}, side.label),
        side.value !== undefined && h("pre.text", {}, side.value),
        side.error && h("p.problem", {}, side.error),
      ]),
    );
    this.heatmap.element.hidden = !views.length;
    const broken = sides.filter(({ stats }) => stats && stats.nan + stats.inf > 0).map(({ label }) => label);
    if (views.length) this.heatmap.show(path, views, broken);
    else this.heatmap.spectrum.toggle(false);
    if (sides.some((side) => side.error)) this.app.check();
  }
}
