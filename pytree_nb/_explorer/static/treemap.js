// @ts-check
// The treemap: each part of the tree as large as its bytes or parameters, and coloured by a figure.

/** @import { App } from "./app.js" */
/** @import { Block, Sums, Weight } from "./messages.js" */
/** @import { Box } from "./squarify.js" */

import { coalesced } from "./coalesced.js";
import { button, choice, menu } from "./controls.js";
import { h, put } from "./dom.js";
import { bytes, clamp, count, number, percent } from "./format.js";
import { colouring, inkOn, rgb } from "./paint.js";
import { squarify } from "./squarify.js";

/** @typedef {"change" | "std" | "range" | "mean"} Figure */

/** @type {[Weight, string][]} */
const WEIGHTS = [
  ["bytes", "Bytes"],
  ["size", "Params"],
];
/** @type {[Figure, string, (sums: Sums) => number][]} */
const FIGURES = [
  ["change", "Relative change", (sums) => Number(sums.change ?? (isSame(sums) ? 0 : Number.NaN))],
  ["std", "Standard deviation", (sums) => Number(sums.std ?? Number.NaN)],
  ["range", "Largest magnitude", (sums) => Math.max(-Number(sums.min ?? Number.NaN), Number(sums.max))],
  ["mean", "Size of the mean", (sums) => Math.abs(Number(sums.mean ?? Number.NaN))],
];
/** @type {Record<string, number[]>} The colours of the leaves that differ, and have no figure for it. */
const STATUSES = {
  added: [64, 168, 96],
  removed: [214, 84, 72],
  reshaped: [232, 160, 48],
  recast: [200, 190, 70],
  renamed: [60, 176, 176],
  changed: [150, 120, 90],
};
const HEADING = 15; // pixels

/** @param {Sums} sums */
function isSame({ differing, pending, failed }) {
  return !(differing || pending || failed);
}

export class Treemap {
  /** @type {Weight} */
  weight = "bytes";
  /** With the name of no figure, the first that applies is shown. */
  figure = "";
  /** @type {Block[]} */
  blocks = [];
  signature = "";
  tools = h("div.tools");
  area = h("div.blocks", { role: "img", "aria-label": "Treemap", onmouseleave: () => this.describe(null) });
  colourbar = h("div.colourbar");
  readout = h("div.readout");
  legend = h("div.legend");

  /** @param {App} app */
  constructor(app) {
    this.app = app;
    this.load = coalesced(() => this.fetch(), app.fail);
    const frame = h("div.treemap-frame", {}, this.area, this.colourbar);
    this.element = h("section.treemap", {}, this.tools, frame, h("div.caption", {}, this.readout, this.legend));
    this.resizes = new ResizeObserver(() => this.paint());
    this.resizes.observe(this.area);
  }

  get figures() {
    return FIGURES.slice(this.app.overview.other ? 0 : 1);
  }

  get shown() {
    return this.figures.find(([figure]) => figure === this.figure) ?? this.figures[0];
  }

  /** @param {Partial<Pick<Treemap, "figure" | "weight">>} changes */
  choose(changes) {
    Object.assign(this, changes);
    this.app.moved();
    return this.load();
  }

  /** Called with each page of the table. */
  update() {
    const { overview, table } = this.app;
    const signature = JSON.stringify([overview.epoch, overview.pending, table.listing.query, table.listing.broken]);
    if (signature !== this.signature) this.load();
    else this.markOpen();
    this.signature = signature;
  }

  async fetch() {
    const { app, weight } = this;
    this.element.setAttribute("aria-busy", "true");
    this.blocks = (await app.transport.ask("treemap", { listing: app.table.listing, weight })).blocks;
    const signature = JSON.stringify([this.shown[0], this.figures.length, weight, Boolean(app.table.listing.query)]);
    if (signature !== this.tools.dataset.signature)
      put(
        this.tools,
        menu("What to colour by", this.figures, this.shown[0], (figure) => this.choose({ figure })),
        choice("Area", WEIGHTS, weight, (weight) => this.choose({ weight })),
        app.table.listing.query && button("Show all leaves", () => app.find("")),
      );
    this.tools.dataset.signature = signature;
    this.paint();
    this.element.setAttribute("aria-busy", "false");
  }

  /** Colours go by the logarithm, since the figures span many orders of magnitude. */
  colours() {
    const [, , figureOf] = this.shown;
    const all = this.blocks.flatMap(({ sums, weight }) => (sums ? [{ value: figureOf(sums), weight }] : []));
    const positive = all.filter(({ value }) => value > 0 && value < Infinity);
    // A leaf that is too small to see, such as a list of positions, must not wash out the others.
    const largest = positive.reduce((most, { weight }) => Math.max(most, weight), 0);
    const known = positive.filter(({ weight }) => weight > largest / 1000).map(({ value }) => value);
    const [low, high] = [Math.min, Math.max].map((pick) => known.reduce((a, b) => pick(a, b), known[0]));
    const { of, palette } = colouring({ low: 0, high: 1 }, this.app.dark === true);
    /** @param {number} share The palest colours are kept for zero. */
    const shade = (share) => of(0.15 + 0.85 * clamp(share, 0, 1));
    const gradient = `linear-gradient(to top, ${[0, 0.25, 0.5, 0.75, 1].map((x) => rgb(shade(x)))})`;
    const ends = known.length ? [...new Set([high, Math.sqrt(low * high), low].map((x) => number(x, 2)))] : [];
    const labels = ends.map((text) => h("span", {}, text));
    put(
      this.colourbar,
      ends.length && [h("span.ramp", { style: { background: gradient } }), h("span.ends", {}, labels)],
    );
    /** @param {Block} block */
    const statusOf = ({ sums, status }) => (this.shown[0] === "change" && sums?.change === null ? status : undefined);
    const used = new Set(this.blocks.map(statusOf));
    put(
      this.legend,
      Object.entries(STATUSES).map(
        ([status, colour]) =>
          used.has(status) && h("span", {}, h("i.swatch", { style: { background: rgb(colour) } }), status),
      ),
    );
    /** @param {Block} block */
    return (block) => {
      const [{ sums }, status] = [block, statusOf(block)];
      if (!sums) return null;
      const value = figureOf(sums);
      if (status === "removed" || (status && !(sums.nan + sums.inf))) return STATUSES[status];
      if (sums.nan + sums.inf > 0) return palette.nan;
      if (!(value > 0)) return value === 0 ? of(0) : null;
      return shade(high > low ? Math.log(value / low) / Math.log(high / low) : value < Infinity ? 0.5 : 1);
    };
  }

  paint() {
    const { blocks, area } = this;
    const colourOf = this.colours();
    const children = blocks.map(() => /** @type {number[]} */ ([]));
    for (const [i, { parent }] of blocks.entries()) children[parent]?.push(i);
    /** @type {HTMLElement[]} */
    const drawn = [];
    /** @type {(i: number, box: Box, above?: string) => void} A part with no heading passes its name down. */
    const draw = (i, box, above = "") => {
      const block = blocks[i];
      const name = above ? above + block.joint + block.name : block.name;
      const order = children[i].toSorted((a, b) => blocks[b].weight - blocks[a].weight);
      const weights = order.map((child) => blocks[child].weight);
      const forks = weights[0] < 0.9 * block.weight;
      const headed = name !== "" && forks && box.height > 3 * HEADING && box.width > 44;
      if (block.sums || headed) drawn.push(this.box({ ...block, name }, box, colourOf(block)));
      const inner = headed
        ? { x: box.x + 2, y: box.y + HEADING, width: box.width - 4, height: box.height - HEADING - 2 }
        : box;
      for (const [place, own] of squarify(weights, inner).entries()) draw(order[place], own, headed ? "" : name);
    };
    if (blocks.length && area.clientWidth) draw(0, { x: 0, y: 0, width: area.clientWidth, height: area.clientHeight });
    put(area, drawn, !blocks.length && h("div.empty", {}, "No array is listed."));
    this.markOpen();
    this.describe(null);
  }

  recolour() {
    this.paint();
  }

  /**
   * @param {Block} block
   * @param {Box} box
   * @param {number[] | null} colour
   */
  box(block, { x, y, width, height }, colour) {
    const { app } = this;
    const style = { left: `${x}px`, top: `${y}px`, width: `${width}px`, height: `${height}px` };
    const open = () =>
      block.path !== undefined ? app.openLeaf(block.path) : block.selector && app.find(block.selector);
    return h(
      block.sums ? "div.block" : "div.block.holder",
      {
        style: colour ? { ...style, background: rgb(colour), color: inkOn(colour) } : style,
        "data-path": block.path,
        onmouseenter: () => this.describe(block),
        onmousedown: open,
      },
      width > 30 && height > 14 && h("bdi", {}, block.name),
    );
  }

  markOpen() {
    for (const box of this.area.children)
      box.classList.toggle(
        "pt-opened",
        box.hasAttribute("data-path") && box.getAttribute("data-path") === this.app.pane.path,
      );
  }

  /** @param {Block | null} block */
  describe(block) {
    if (!block)
      return put(this.readout, h("span.faint", {}, "Click a leaf to open it, or a heading to see only its part."));
    const [[, name, figureOf], { sums, weight }] = [this.shown, block];
    const amount = this.weight === "bytes" ? bytes(weight) : `${count(weight)} params`;
    const figure = sums && !Number.isNaN(figureOf(sums)) && `${name.toLowerCase()} ${number(figureOf(sums))}`;
    const odd = sums && sums.nan + sums.inf > 0 && `${count(sums.nan + sums.inf)} NaN or Inf`;
    const facts = [
      `${amount} (${percent(weight / this.blocks[0].weight)})`,
      block.status,
      figure,
      odd,
      sums?.pending && "not read yet",
      sums?.failed && "unreadable",
    ];
    const title = h("b", {}, h("bdi", {}, block.path ?? block.selector ?? block.name));
    return put(this.readout, title, ` ${facts.filter(Boolean).join(" · ")}`);
  }

  close() {
    this.resizes.disconnect();
  }
}
