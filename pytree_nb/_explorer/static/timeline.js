// @ts-check
// A store's steps, and a plot over them of a metric or of the open leaf's statistics.

/** @import { App } from "./app.js" */
/** @import { Plot } from "./charts.js" */
/** @import { Point, StepRow } from "./messages.js" */
/** @import { Drawn } from "./scroller.js" */

import { stepPlot } from "./charts.js";
import { coalesced } from "./coalesced.js";
import { badge, menu } from "./controls.js";
import { h, put, startsIn } from "./dom.js";
import { bytes, clamp, leaves, number, whole } from "./format.js";
import { Scroller } from "./scroller.js";

/** @typedef {"spread" | Exclude<keyof Point, "step">} Statistic */

/** @type {[Statistic, string][]} */
const LEAF_PLOTS = [
  ["spread", "mean, std and range"],
  ["mean", "mean"],
  ["std", "std"],
  ["min", "min"],
  ["max", "max"],
  ["l2", "L2 norm"],
  ["zeros", "zeros"],
  ["nonfinite", "NaN and Inf"],
];

/** @param {number | string | null | undefined} value */
function numeric(value) {
  return value === undefined || value === null ? undefined : Number(value);
}

export class Timeline {
  /** @type {StepRow[]} */
  steps = [];
  /** @type {string[]} */
  metrics = [];
  metric = "";
  /** @type {{ path: string, points: Point[] } | null} */
  series = null;
  /** @type {Statistic | null} What to plot of an open leaf. With null, the metric is plotted. */
  statistic = "spread";
  /** @type {number | null} The step that the explorer is on its way to. */
  wanted = null;

  /** @param {App} app */
  constructor(app) {
    this.app = app;
    this.load = coalesced(() => this.fetchSteps(), app.fail);
    this.loadSeries = coalesced(() => this.fetchSeries(), app.fail);
    this.travel = coalesced(() => this.go(), app.fail);
    this.scroller = new Scroller({
      draw: (index) => this.draw(index),
      onPress: (index, event) => this.press(index, event),
    });
    this.head = h("div.head");
    this.list = h(
      "div.steps",
      { role: "listbox", "aria-label": "Steps", tabindex: 0, onkeydown: (event) => this.key(event) },
      this.head,
      this.scroller.element,
    );
    this.tools = h("div.tools");
    this.chart = h("div.chart");
    this.element = h(
      "section.timeline",
      { hidden: true, "aria-label": "Timeline" },
      this.list,
      h("div.history", {}, this.tools, this.chart),
    );
    this.resizes = new ResizeObserver(() => this.paintChart());
    this.resizes.observe(this.chart);
  }

  get current() {
    return this.wanted ?? this.app.overview.step;
  }

  async fetchSteps() {
    const { steps } = await this.app.transport.ask("steps", {});
    this.steps = steps;
    this.metrics = [...new Set(steps.flatMap((step) => step.metrics.map(([name]) => name)))];
    if (!this.metrics.includes(this.metric)) this.metric = this.metrics[0];
    this.scroller.resize(steps.length);
    put(
      this.head,
      h("div.cell.col-step", {}, "Step"),
      this.columns.map((name) => h("div.cell.col-metric", { title: name }, name)),
      h("div.cell.col-tags", {}, "Tags"),
    );
    this.paint();
    this.scroller.reveal(this.steps.findIndex(({ step }) => step === this.current));
    this.loadSeries();
  }

  /** The metrics that get a column. The others are in each row's tooltip, and can be plotted. */
  get columns() {
    return this.metrics.slice(0, 2);
  }

  async fetchSeries() {
    const { path } = this.app.pane;
    /** @type {Point[]} */
    const points = [];
    this.series = path === null ? null : { path, points };
    this.paint();
    // A long run arrives in slices, so that the explorer stays free for other requests.
    for (let more = true; more && path !== null && path === this.app.pane.path; ) {
      const slice = await this.app.transport.ask("series", { path, after: points.at(-1)?.step ?? null });
      points.push(...slice.points);
      more = slice.more;
      this.paintChart();
    }
  }

  paint() {
    this.scroller.paint();
    /** @type {[string, string][]} */
    const options = this.series ? LEAF_PLOTS.map(([key, text]) => [`leaf:${key}`, text]) : [];
    for (const name of this.metrics) options.push([`metric:${name}`, this.series ? `metric: ${name}` : name]);
    const ofLeaf = this.series && this.statistic !== null;
    /** @param {string} value */
    const choose = (value) => {
      const plot = LEAF_PLOTS.find(([key]) => value === `leaf:${key}`);
      if (plot) this.statistic = plot[0];
      else [this.metric, this.statistic] = [value.slice(7), this.series ? null : this.statistic];
      this.paintChart();
    };
    put(
      this.tools,
      options.length > 0 &&
        menu("What to plot", options, ofLeaf ? `leaf:${this.statistic}` : `metric:${this.metric}`, choose),
      h("span.plotted", {}, this.series ? this.series.path : "Open a leaf to plot its statistics"),
    );
    this.paintChart();
  }

  /** @returns {Plot} */
  plotted() {
    const { series, statistic } = this;
    const points = series && statistic ? series.points : this.steps;
    const common = {
      steps: points.map(({ step }) => step),
      broken: points.find((point) => point.nonfinite)?.step ?? null,
      bands: [],
    };
    if (!series || !statistic)
      return { ...common, line: this.steps.map(({ metrics }) => numeric(new Map(metrics).get(this.metric))) };
    /** @param {keyof Point} name */
    const of = (name) => series.points.map((point) => numeric(point[name]));
    if (statistic !== "spread") return { ...common, line: of(statistic) };
    const [mean, std] = [of("mean"), of("std")];
    const spread = [-1, 1].map((sign) => mean.map((m, i) => Number(m) + sign * Number(std[i])));
    return { ...common, line: mean, bands: [[of("min"), of("max")], spread] };
  }

  paintChart() {
    const { clientWidth: width, clientHeight: height } = this.chart;
    const data = this.plotted();
    put(
      this.chart,
      width > 0 &&
        data.steps.length > 0 &&
        stepPlot({ ...data, width, height, current: this.current, onPick: (step) => this.pick(step) }),
    );
  }

  /**
   * @param {number} index
   * @returns {Drawn}
   */
  draw(index) {
    const entry = this.steps[index];
    const [chosen, base] = [entry.step === this.current, entry.step === this.app.overview.baseStep];
    const metrics = new Map(entry.metrics);
    const about = [
      entry.time && new Date(entry.time * 1000).toLocaleString(),
      entry.bytes !== null && bytes(entry.bytes),
      ...entry.metrics.map(([name, value]) => `${name} = ${value}`),
    ];
    const make = () =>
      h(
        chosen ? "div.row.opened" : "div.row",
        {
          role: "option",
          "aria-selected": String(chosen),
          "data-step": entry.step,
          title: entry.error ?? about.filter(Boolean).join("\n"),
        },
        h("div.cell.col-step", {}, whole(entry.step)),
        this.columns.map((name) => h("div.cell.col-metric", {}, number(metrics.get(name), 4))),
        h(
          "div.cell.col-tags",
          {},
          base && badge("changed", "before"),
          entry.error && badge("failed", "unreadable"),
          entry.nonfinite && badge("nan", "non-finite", `${leaves(entry.nonfinite)} with NaN or Inf`),
          entry.best && badge("added", "best"),
          entry.tags.map((tag) => badge("tied", tag)),
          !chosen && !base && h("span.versus", { title: "Compare with this step (Shift-click)" }, "compare"),
        ),
      );
    return [JSON.stringify([entry, chosen, base, this.columns]), make];
  }

  /**
   * @param {number} index
   * @param {MouseEvent} event
   */
  press(index, event) {
    this.list.focus({ preventScroll: true });
    const { step } = this.steps[index];
    if (event.shiftKey || startsIn(event, ".pt-versus")) this.app.compare({ step });
    else this.pick(step);
  }

  /** @param {number} step */
  pick(step) {
    this.wanted = step;
    this.scroller.reveal(this.steps.findIndex((entry) => entry.step === step));
    this.paintChart();
    this.travel();
  }

  async go() {
    const step = this.wanted;
    if (step === null) return;
    try {
      await this.app.transport.ask("go", { step });
      await this.app.table.load();
    } finally {
      if (this.wanted === step) this.wanted = null;
      this.scroller.paint();
      this.paintChart();
    }
  }

  /** @param {KeyboardEvent} event */
  key(event) {
    const { page } = this.scroller;
    const by = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity }[event.key];
    if (!by || !this.steps.length) return;
    event.preventDefault();
    event.stopPropagation();
    const at = this.steps.findIndex(({ step }) => step === this.current);
    this.pick(this.steps[clamp(at + by, 0, this.steps.length - 1)].step);
  }

  close() {
    this.resizes.disconnect();
    this.scroller.close();
  }
}
