// @ts-check
// A folder of runs: their table, and the curves of the ticked ones laid over each other.

/** @import { App } from "./app.js" */
/** @import { CurveRow, SweepReply, SweepRow } from "./messages.js" */

import { coalesced } from "./coalesced.js";
import { button, heading, iconButton, menu, textInput } from "./controls.js";
import { h, put } from "./dom.js";
import { plural } from "./format.js";
import { COLOURS, overlayPlot } from "./overlay_plot.js";

const BY_NAME = new Intl.Collator("en", { numeric: true });

export class Sweep {
  /** @type {SweepReply} */
  listed = { columns: [], runs: [], metrics: [], notes: [] };
  /** @type {Map<string, number>} The ticked runs, each with its colour. */
  ticked = new Map();
  /** @type {CurveRow[]} */
  curves = [];
  metric = "";
  /** @type {boolean | null} With null, the values decide the scale. */
  log = null;
  /** Column -1 has the names. */
  sort = { column: -1, descending: false };
  table = h("table.runs", { "aria-label": "Runs" });
  notes = h("div.sweep-notes");
  chooser = h("span.chooser");
  label = h("span.faint");
  chart = h("div.chart");

  /** @param {App} app */
  constructor(app) {
    this.app = app;
    this.load = coalesced(() => this.fetchRuns(), app.fail);
    this.plot = coalesced(() => this.fetchCurves(), app.fail);
    this.pattern = textInput("A pattern for the metric", {
      placeholder: "or *val*loss",
      title: "For a metric that the runs call differently",
      oninput: () => this.plot(),
    });
    this.scale = button("log scale", () => {
      this.log = this.scale.getAttribute("aria-pressed") !== "true";
      this.paintChart();
    });
    const refresh = iconButton("refresh", "Read the runs again", () => this.load());
    const tools = h("div.tools", {}, this.chooser, this.pattern, this.label, h("span.spring"), this.scale, refresh);
    this.element = h(
      "section.sweep",
      { hidden: !app.overview.sweep, "aria-label": "Sweep" },
      h("div.run-list", {}, this.table),
      this.notes,
      tools,
      this.chart,
    );
    this.resizes = new ResizeObserver(() => this.paintChart());
    this.resizes.observe(this.chart);
  }

  async fetchRuns() {
    const isFirst = !this.listed.runs.length;
    if (isFirst) put(this.label, "Reading the runs…");
    this.listed = await this.app.transport.ask("sweep", {});
    const { runs, metrics, notes } = this.listed;
    if (isFirst) for (const { name } of runs.slice(0, COLOURS)) this.tick(name, true);
    for (const name of this.ticked.keys()) if (!runs.some((run) => run.name === name)) this.ticked.delete(name);
    if (!metrics.includes(this.metric)) this.metric = metrics[0] ?? "";
    /** @type {[string, string][]} */
    const options = metrics.map((name) => [name, name]);
    put(this.chooser, options.length > 0 && menu("What to overlay", options, this.metric, (name) => this.choose(name)));
    put(
      this.notes,
      [`As read at ${new Date().toLocaleTimeString()}.`, ...notes].map((note) => h("div", {}, note)),
    );
    this.paint();
    await this.plot();
  }

  /** @param {string} metric */
  choose(metric) {
    [this.metric, this.pattern.value, this.log] = [metric, "", null];
    this.plot();
  }

  async fetchCurves() {
    const [metric, runs] = [this.pattern.value.trim() || this.metric, [...this.ticked.keys()]];
    try {
      this.curves = (await this.app.transport.ask("overlay", { metric, runs })).curves;
      const lacking = runs.length - this.curves.length;
      put(this.label, lacking > 0 && `${plural(lacking, "ticked run")} without ${metric || "metrics"}`);
    } catch (error) {
      this.curves = []; // as when a pattern that is being typed matches several metrics
      put(this.label, h("span", { title: String(error) }, error instanceof Error && error.message));
    }
    this.paintChart();
  }

  /**
   * A run that is ticked gets the colour that the fewest others have.
   * @param {string} name
   * @param {boolean} on
   */
  tick(name, on) {
    this.ticked.delete(name);
    const uses = Array.from({ length: COLOURS }, (_, i) => [...this.ticked.values()].filter((x) => x === i).length);
    if (on) this.ticked.set(name, uses.indexOf(Math.min(...uses)));
  }

  /**
   * @param {string[]} names
   * @param {boolean} on
   */
  tickAll(names, on) {
    for (const name of names) if (this.ticked.has(name) !== on) this.tick(name, on);
    this.paint();
    this.plot();
  }

  /** @param {string | null} run */
  open(run) {
    return this.app.transport.ask("open", { run }).then(this.app.table.load, this.app.fail);
  }

  /** The runs arrive in the order of their names. Those with an empty cell or NaN come last either way. */
  get sorted() {
    const { column, descending } = this.sort;
    /** @type {(run: SweepRow) => SweepRow["cells"][number]} */
    const cell = (run) => run.cells[column] ?? [run.name, this.listed.runs.indexOf(run)];
    const isEmpty = (/** @type {SweepRow} */ run) => Number(cell(run)[0] === "" || cell(run)[1] === "NaN");
    return this.listed.runs.toSorted((a, b) => {
      const [[textA, numberA], [textB, numberB]] = [cell(a), cell(b)];
      const order =
        numberA === null || numberB === null ? BY_NAME.compare(textA, textB) : Number(numberA) - Number(numberB);
      return isEmpty(a) - isEmpty(b) || (descending ? -order : order) || 0;
    });
  }

  paint() {
    const { columns, runs } = this.listed;
    const names = runs.map(({ name }) => name);
    /** @type {(title: string, column: number) => Element} */
    const sorter = (title, column) => {
      const isSorted = column === this.sort.column;
      const sort = () => {
        this.sort = { column, descending: isSorted && !this.sort.descending };
        this.paint();
      };
      return h("th", {}, heading("run", title, `Sort by ${title}`, isSorted ? this.sort.descending : null, sort));
    };
    const all = this.box("Overlay all runs", names, names.length > 0 && this.ticked.size === names.length);
    const focused = this.table.querySelector(":focus")?.getAttribute("aria-label");
    put(
      this.table,
      h("thead", {}, h("tr", {}, h("th", {}, all), sorter("run", -1), columns.map(sorter))),
      h(
        "tbody",
        {},
        this.sorted.map((run) => this.row(run)),
      ),
    );
    for (const box of this.table.querySelectorAll("input")) if (box.ariaLabel === focused) box.focus();
  }

  /**
   * @param {string} label
   * @param {string[]} names
   * @param {boolean} checked
   */
  box(label, names, checked) {
    return h("input", {
      type: "checkbox",
      "aria-label": label,
      checked,
      onchange: () => this.tickAll(names, !checked),
    });
  }

  /** @param {SweepRow} run */
  row({ name, cells, troubled, opens }) {
    const [colour, isOpen] = [this.ticked.get(name), name === this.app.overview.run];
    const onclick = () => this.open(isOpen ? null : name);
    const title = isOpen ? "Close this run" : "Open this run";
    return h(
      isOpen ? "tr.opened" : "tr",
      { "data-run": name, "data-troubled": troubled },
      h("td", {}, this.box(`Overlay ${name}`, [name], colour !== undefined)),
      h(
        "td",
        {},
        h(colour === undefined ? "span.run-line" : `span.run-line.colour-${colour}`),
        opens ? h("button.run-name", { type: "button", title, onclick }, name) : name,
      ),
      cells.map(([text, number]) => h(number === null ? "td" : "td.figure", {}, text)),
    );
  }

  paintChart() {
    const { clientWidth: width, clientHeight: height } = this.chart;
    const lines = this.curves.map((curve) => ({ ...curve, colour: this.ticked.get(curve.name) ?? 0 }));
    const plot = width > 0 && lines.length > 0 ? overlayPlot(lines, { width, height, log: this.log }) : null;
    put(this.chart, plot?.element);
    this.scale.hidden = !plot;
    this.scale.setAttribute("aria-pressed", String(Boolean(plot?.log)));
  }

  close() {
    this.resizes.disconnect();
  }
}
