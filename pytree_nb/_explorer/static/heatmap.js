// @ts-check
// A leaf's heatmap: its tools, its mouse and keys, and the requests for its cells.

/** @import { App } from "./app.js" */
/** @import { LeafReply, Side, TileRequest } from "./messages.js" */
/** @import { Cells, Drawing } from "./paint.js" */
/** @import { Pair } from "./viewport.js" */

import { coalesced } from "./coalesced.js";
import { h, put } from "./dom.js";
import { apart, whole } from "./format.js";
import { sliders, tools } from "./heatmap_tools.js";
import { cellsOf, colouring, paintTile, rgb, tileImage, tileMarks } from "./paint.js";
import { readout } from "./readout.js";
import { Spectrum } from "./spectrum.js";
import { TopRows } from "./top_rows.js";
import { fractionOf, pair, takeKey, takeWheel, Viewport } from "./viewport.js";

const PIXELS_PER_BIN = 2;

export class Heatmap {
  path = "";
  /** @type {LeafReply["views"]} */
  sides = [];
  /** @type {(Side | undefined)[]} The sides that hold NaN or Inf. */
  broken = [];
  seeking = false;
  /** @type {number | null} The turn of the value that Find worst went to last. */
  found = null;
  /** @type {Side} */
  side = "values";
  /** @type {TileRequest["pooling"]} */
  pooling = "extreme";
  /** @type {Drawing | null} */
  drawing = null;
  /** @type {Pair | null} */
  pointer = null;
  /** @type {Pair | null} */
  drag = null;
  tools = h("div.tools");
  sliders = h("div.sliders");
  rows = h("div.rows");
  columns = h("div.columns");
  colourbar = h("div.colourbar");
  readout = h("div.readout");
  legend = h("div.legend");

  /** @param {App} app */
  constructor(app) {
    this.app = app;
    this.load = coalesced(
      () => this.fetch(),
      (error) => this.showProblem(error.message),
    );
    this.findWorst = coalesced(() => this.locate(), app.failAndCheck);
    const release = () => {
      this.drag = null;
    };
    /** @type {HTMLCanvasElement} */
    this.canvas = h("canvas.canvas", {
      tabindex: 0,
      role: "img",
      "aria-label": "Heatmap. Plus and minus zoom, the arrows pan, 0 shows all.",
      onkeydown: (event) => this.key(event),
      onpointerdown: (event) => this.grab(event),
      onpointermove: (event) => this.point(fractionOf(this.canvas, event)),
      onpointerup: release,
      onpointercancel: release,
      onpointerleave: () => this.point(null),
      ondblclick: (event) => this.zoom(event.shiftKey ? 4 : 1 / 4, fractionOf(this.canvas, event)),
    });
    this.canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
    this.viewport = new Viewport(this.canvas, []);
    this.spectrum = new Spectrum(this);
    this.topRows = new TopRows(this);
    const frame = h("div.frame", {}, this.columns, this.rows, this.canvas, this.colourbar);
    this.element = h(
      "div.heatmap",
      {},
      this.tools,
      this.sliders,
      frame,
      h("div.caption", {}, this.readout, this.legend),
      this.topRows.element,
    );
    this.resizes = new ResizeObserver(() => this.sides.length && this.canvas.clientWidth && this.place());
    this.resizes.observe(this.canvas);
  }

  /**
   * Show a leaf. The viewport stays if only the values are new.
   * @param {string} path
   * @param {LeafReply["views"]} sides
   * @param {Heatmap["broken"]} broken
   */
  show(path, sides, broken) {
    if (String(sides.map(([name]) => name)) !== String(this.sides.map(([name]) => name))) this.side = sides[0][0];
    const [, , shape] = sides.find(([name]) => name === this.side) ?? sides[0];
    if (path !== this.path || String(shape) !== String(this.viewport.shape)) {
      this.viewport = new Viewport(this.canvas, shape);
      this.drawing = null;
      this.spectrum.toggle(false);
    }
    this.spectrum.signature = this.topRows.signature = ""; // the values may be new
    [this.path, this.sides, this.broken, this.found] = [path, sides, broken, null];
    this.seeking = shape.length > 2 && this.isBroken && !this.viewport.picked && !this.app.transport.frozen;
    this.paintTools();
    this.place();
  }

  get isBroken() {
    return this.side === "difference" ? this.broken.length > 0 : this.broken.includes(this.side);
  }

  place() {
    this.viewport.place();
    this.element.setAttribute("aria-busy", "true");
    this.paint();
    this.load();
    this.spectrum.follow();
    this.topRows.follow();
  }

  /**
   * Zoom in on one index of an axis that is on show.
   * @param {number} axis
   * @param {number} at
   */
  goToRow(axis, at) {
    const { viewport } = this;
    viewport.goTo(viewport.index.map((own, i) => (i === axis ? at : viewport.axes.includes(i) ? 0 : own)));
    this.app.say(`At index ${whole(at)} of axis ${axis}.`, "found");
    this.paintTools();
    this.place();
  }

  /**
   * @param {number} factor
   * @param {Pair} anchor
   */
  zoom(factor, anchor = [0.5, 0.5]) {
    this.viewport.zoom(factor, anchor);
    this.place();
  }

  /** @param {Pair} by */
  pan(by) {
    this.viewport.pan(by);
    this.place();
  }

  async fetch() {
    if (this.seeking) await this.seek();
    const { path, side, pooling, viewport, canvas } = this;
    const { region, axes, index } = viewport;
    if (!canvas.clientWidth) return;
    const bins = pair((i) => Math.max(1, Math.floor((i ? canvas.clientWidth : canvas.clientHeight) / PIXELS_PER_BIN)));
    const tile = await this.app.transport.ask("tile", { path, side, axes, index, ...region, pooling, bins });
    if (viewport !== this.viewport || String(axes) !== String(viewport.axes)) return;
    this.element.setAttribute("aria-busy", String(region !== viewport.region));
    this.recolour(cellsOf(tile));
  }

  async locate() {
    const { path, side, viewport, found } = this;
    const { index, nonfinite } = await this.app.transport.ask("locate", { path, side, after: found });
    if (viewport !== this.viewport || side !== this.side) return;
    this.found = nonfinite?.turn ?? null;
    viewport.goTo(index);
    const count = nonfinite && nonfinite.among > 1 ? `, ${whole(nonfinite.place)} of ${whole(nonfinite.among)}` : "";
    this.app.say(`${nonfinite?.kind ?? "Largest magnitude"} at [${index.join(", ")}]${count}.`, "found");
    this.paintTools();
    this.place();
  }

  /** Go to a slice that has a NaN or Inf, unless the user has picked one. */
  async seek() {
    const { path, side, viewport } = this;
    this.seeking = false;
    const { index, nonfinite } = await this.app.transport.ask("locate", { path, side });
    if (!nonfinite || viewport.picked || viewport !== this.viewport) return;
    viewport.index = index;
    this.spectrum.follow();
    this.paintTools();
  }

  /** @param {Cells | undefined} tile */
  recolour(tile = this.drawing?.tile) {
    if (!tile) return;
    const colours = colouring(tile, this.app.dark === true);
    const { found, rings } = tileMarks(tile, colours);
    this.drawing = { tile, colours, rings, image: tileImage(tile, colours) };
    const { low, high, values } = tile;
    const ticks = values.some(Number.isFinite) ? apart([high, low / 2 + high / 2, low], 6) : [];
    put(
      this.colourbar,
      h("span.ramp", { style: { background: colours.gradient } }),
      h(
        "span.ends",
        {},
        ticks.map((text) => h("span", {}, text)),
      ),
    );
    /** @type {(kind: keyof typeof found, text: string, background?: string) => HTMLElement | false} */
    const key = (kind, text, background = "") =>
      found[kind].length > 0 && h("span", {}, h(`i.swatch.${kind}-key`, { style: { background } }), text);
    put(
      this.legend,
      key("nan", "NaN", rgb(colours.palette.nan)),
      key("inf", "Inf", rgb(colours.palette.inf)),
      key("far", "off the scale"),
      this.broken.includes(this.side) && !found.nan.length && !found.inf.length && "NaN or Inf out of view",
    );
    this.paint();
  }

  paint() {
    const { region, axes, extent } = this.viewport;
    [this.rows, this.columns].forEach((labels, i) => {
      const ends = [region.start[i], region.start[i] + region.size[i] - 1];
      put(labels, axes[i] !== null && ends.map((n) => h("span", {}, String(n))));
    });
    this.element.classList.toggle("pt-strip", extent[0] === 1);
    if (this.drawing) paintTile(this.canvas, region, this.drawing);
    else {
      this.canvas.width = 0;
      for (const key of [this.colourbar, this.legend]) put(key);
    }
    this.describe();
  }

  describe() {
    put(this.readout, this.drawing && readout(this.drawing.tile, this.viewport, this.pointer, this.pooling));
  }

  /** @param {string} message */
  showProblem(message) {
    this.drawing = null;
    this.paint();
    this.element.setAttribute("aria-busy", "false");
    put(this.readout, h("span.problem", { title: message }, message));
    this.app.check();
  }

  paintTools() {
    put(this.tools, tools(this));
    put(this.sliders, sliders(this));
  }

  /**
   * @param {number} which
   * @param {number | null} axis
   */
  turn(which, axis) {
    this.viewport.turn(which, axis);
    this.drawing = null;
    this.paintTools();
    this.place();
  }

  /** @param {PointerEvent} event */
  grab(event) {
    if (event.button !== 0) return;
    this.drag = fractionOf(this.canvas, event);
    this.canvas.setPointerCapture(event.pointerId);
  }

  /** @param {Pair | null} at */
  point(at) {
    const { drag } = this;
    this.pointer = at;
    if (!drag || !at) return this.describe();
    this.drag = at;
    this.pan(pair((i) => (drag[i] - at[i]) * this.viewport.region.size[i]));
  }

  /** @param {WheelEvent} event */
  wheel(event) {
    const factor = takeWheel(this.canvas, event);
    if (factor) this.zoom(factor, fractionOf(this.canvas, event));
  }

  /** @param {KeyboardEvent} event */
  key(event) {
    const { factor, signs } = takeKey(event) ?? {};
    if (factor) this.zoom(factor);
    if (signs) this.pan(pair((i) => signs[i] * Math.ceil(this.viewport.region.size[i] / 5)));
  }

  close() {
    this.resizes.disconnect();
  }
}
