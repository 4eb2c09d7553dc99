// @ts-check
// The map of a run: every leaf down and every step across. Its tools, and the requests for its cells.

/** @import { App } from "./app.js" */
/** @import { MapFigure, Trouble } from "./messages.js" */
/** @import { Pair } from "./viewport.js" */

import { coalesced } from "./coalesced.js";
import { button, choice, iconButton, menu } from "./controls.js";
import { h, put } from "./dom.js";
import { bytes, leaves, plural, whole } from "./format.js";
import { MapCells } from "./map_cells.js";
import { FIGURES, figureText } from "./map_figures.js";
import { areaOf, MapPicture } from "./map_picture.js";
import { MapRows } from "./map_rows.js";
import { MapWindow } from "./map_window.js";
import { isMixed } from "./step_order.js";

/** @type {[boolean, string][]} */
const KINDS = [
  [true, "Records"],
  [false, "Checkpoints"],
];

const [QUICK_CELLS, REST_MS] = [500_000, 120];

export class RunMap {
  /** @type {MapFigure} */
  figure = "growth";
  recorded = true;
  /** Whether the user chose the map of the run that is laid over the plots. */
  second = false;
  download = false;
  /** @type {MapCells | null} */
  cells = null;
  rows = new MapRows([], null);
  /** @type {Trouble | null} */
  trouble = null;
  /** What the rows were chosen by, and what the cells were asked for. */
  searched = "";
  asked = "";
  signature = "";
  frame = 0;
  moving = 0;
  tools = h("div.tools");
  readout = h("div.readout");
  empty = h("div.empty", { hidden: true });

  /** @param {App} app */
  constructor(app) {
    this.app = app;
    this.load = coalesced(() => this.fetch(), app.fail);
    this.window = new MapWindow({
      onMove: () => this.move(),
      onPoint: () => this.describe(),
      onPick: (at) => this.pick(at),
    });
    this.picture = new MapPicture(this.window.canvas, ({ start, stop }) =>
      this.window.show([start, this.window.start[1]], [stop - start, this.window.size[1]]),
    );
    const caption = h("div.caption", {}, this.readout, this.picture.legend);
    this.element = h("section.map", { "aria-label": "Run map" }, this.tools, this.empty, this.picture.element, caption);
    this.resizes = new ResizeObserver(() => this.paint());
    this.resizes.observe(this.window.canvas);
  }

  /** @param {Partial<Pick<RunMap, "figure" | "recorded" | "second" | "download">>} changes */
  choose(changes) {
    Object.assign(this, changes);
    this.app.moved();
    this.picture.element.classList.add("pt-outdated");
    return this.load();
  }

  /** Which steps of which run are mapped. */
  get subject() {
    return { recorded: this.recorded, second: this.second && this.app.overview.secondRun !== null };
  }

  get wanted() {
    return JSON.stringify([this.figure, this.subject]);
  }

  /** Called with each page of the table, whose search narrows the map too. */
  update() {
    if (this.searched !== this.app.table.listing.query) this.load();
    this.paint();
  }

  /** A long run arrives in slices, so that the explorer stays free for other requests. */
  async fetch() {
    const { app } = this;
    this.element.setAttribute("aria-busy", "true");
    for (let more = true; more; ) {
      if (!this.element.isConnected || !app.seen) return;
      more = await this.fetchSlice();
    }
    this.trouble = (await app.transport.ask("trouble", this.subject)).trouble;
    this.paintTools();
    this.paint();
    this.element.setAttribute("aria-busy", "false");
  }

  /** Gives whether there is more. */
  async fetchSlice() {
    const { figure, subject, wanted, download, app } = this;
    const old = this.asked === wanted ? this.cells : null;
    const known = { version: old?.last.version ?? 0, steps: old?.steps.length ?? 0, rows: old?.paths.length ?? 0 };
    const slice = await app.transport.ask("map", { figure, download, ...subject, ...known });
    if (slice.figures.length && !slice.figures.includes(figure)) {
      [this.figure] = slice.figures;
      return true;
    }
    const { query } = app.table.listing;
    const goesOn = old?.last.version === slice.version;
    const isNew = !goesOn || slice.paths.length > 0 || query !== this.searched;
    const found = isNew && query.trim() ? await app.transport.ask("mapSearch", { query, ...subject }) : null;
    if (goesOn) old.add(slice);
    else if (slice.version !== this.cells?.last.version) this.trouble = null;
    const cells = goesOn ? old : new MapCells(figure, slice);
    if (isNew) this.arrange(new MapRows(cells.paths, found && new Set(found.paths)));
    [this.cells, this.asked, this.searched] = [cells, wanted, query];
    this.window.extent = [Math.max(1, this.rows.order.length), Math.max(1, slice.total)];
    const more = cells.steps.length < slice.total && !slice.download;
    this.empty.hidden = this.rows.order.length > 0;
    this.picture.element.hidden = !this.empty.hidden;
    put(this.empty, more ? "Reading the run…" : cells.paths.length ? "The search finds no row." : "No figures yet.");
    this.paintTools();
    this.recolour();
    this.picture.element.classList.toggle("pt-outdated", this.asked !== this.wanted);
    return more || this.asked !== this.wanted;
  }

  /** @param {MapRows} rows */
  arrange(rows) {
    if (rows.order.length !== this.rows.order.length) this.window.size[0] = Infinity;
    this.rows = rows;
  }

  recolour() {
    if (this.cells) this.picture.recolour(this.cells, this.rows, this.app.dark === true);
    this.paint();
  }

  /** Pooling many cells takes several frames, so it waits until the view rests. */
  move() {
    clearTimeout(this.moving);
    const rest = () => {
      this.moving = 0;
      this.paint();
    };
    this.moving = areaOf(this.window.region) > QUICK_CELLS ? setTimeout(rest, REST_MS) : 0;
    this.paint();
  }

  paint() {
    this.frame ||= requestAnimationFrame(() => {
      const { app, cells } = this;
      const { step, record } = app.overview;
      const isOfThis = app.pane.path !== null && !this.subject.second;
      const isOnMap = isOfThis && record === cells?.last.recorded && cells.steps.includes(step ?? -1);
      const open = { step: isOnMap ? step : null, path: app.pane.path };
      this.frame = 0;
      if (cells && !(this.moving && this.picture.layers.length))
        this.picture.pool(cells, this.rows, this.window.region);
      if (cells) this.picture.paint(cells, this.rows, this.window.region, { trouble: this.trouble, open });
      this.describe();
    });
  }

  paintTools() {
    if (!this.cells) return;
    const { figures, recorded, download, stride } = this.cells.last;
    const [{ timeline, overview }, { second }] = [this.app, this.subject];
    const both = isMixed(second ? timeline.secondSteps : timeline.steps);
    /** @type {[boolean, string][]} */
    const runs = [
      [false, overview.title.replace(/(\/records)?@\d+$/, "")],
      [true, overview.secondRun ?? ""],
    ];
    const signature = JSON.stringify([figures, this.wanted, recorded, both, runs, download, this.trouble]);
    if (signature === this.signature) return;
    this.signature = signature;
    const offered = FIGURES.filter(([figure]) => figures.includes(figure));
    put(
      this.tools,
      offered.length > 0 && menu("What to colour by", offered, this.figure, (figure) => this.choose({ figure })),
      overview.secondRun !== null && menu("Which run to map", runs, second, (second) => this.choose({ second })),
      both && choice("Steps shown", KINDS, recorded, (recorded) => this.choose({ recorded })),
      download > 0 && button(`Download ${bytes(download)} for each step`, () => this.choose({ download: true })),
      this.trouble && this.troubleButton(this.trouble, stride > 1),
      h("span.spring"),
      iconButton("minus", "Zoom the map out", () => this.window.zoom([2, 2])),
      iconButton("plus", "Zoom the map in", () => this.window.zoom([1 / 2, 1 / 2])),
      iconButton("fit", "Show the whole map", () => this.window.zoom([Infinity, Infinity])),
    );
  }

  /**
   * @param {Trouble} trouble
   * @param {boolean} thinned
   */
  troubleButton({ step, path, message, others }, thinned) {
    const also = others ? ` and ${whole(others)} more` : "";
    const text = `First trouble ${thinned ? "by" : "at"} step ${whole(step)}: ${path}${also}`;
    const title = `${path}: ${message}.${others ? " Any of the leaves may be its source." : ""}`;
    return h(
      "button.button.trouble",
      { type: "button", title, onclick: () => this.open(path, step) },
      h("span", {}, text),
    );
  }

  describe() {
    const { cells, rows } = this;
    if (!cells) return;
    const cell = !this.moving && this.window.pointer && this.picture.cellAt(this.window.pointer, rows.order.length);
    if (cell) {
      const place = `${rows.paths[cell.row]} at step ${whole(cells.steps[cell.column])}`;
      const sign = Number.isFinite(cell.value) ? " ≈ " : ": ";
      put(this.readout, h("bdi", {}, place), sign, h("b", {}, figureText(cells.figure, cell.value)));
      return;
    }
    const { total, stride, unread } = cells.last;
    const read = cells.steps.length < total ? `${whole(cells.steps.length)} of ` : "";
    const notes = [
      `${leaves(rows.order.length)}${rows.prefix && ` in ${rows.prefix}*`} over ${read}${plural(total, "step")}`,
      cells.figure === "growth" && cells.steps.length > 0 && `against step ${whole(cells.steps[0])}`,
      stride > 1 && `one step in ${whole(stride)} is shown, and those that add a NaN or Inf`,
      unread > 0 && `${plural(unread, "step")} cannot be read`,
    ];
    put(this.readout, h("span.faint", {}, notes.filter(Boolean).join("; ")));
  }

  /** @param {Pair} at */
  pick(at) {
    const cell = !this.moving && this.picture.cellAt(at, this.rows.order.length);
    if (cell && this.cells) this.open(this.rows.paths[cell.row], this.cells.steps[cell.column]);
  }

  /**
   * @param {string} path
   * @param {number} step
   */
  async open(path, step) {
    const [{ app }, { second }, record] = [this, this.subject, this.cells?.last.recorded];
    if (app.transport.frozen) return app.openLeaf(path, { step, second });
    if (second) await app.compare({ second, step, record });
    else await app.timeline.pick(step, record);
    app.openLeaf(path);
  }

  close() {
    this.resizes.disconnect();
  }
}
