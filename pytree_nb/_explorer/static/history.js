// @ts-check
// What is plotted over a store's steps: a metric, or the statistics of the open leaf.

/** @import { CurveRow, Point, StepRow } from "./messages.js" */
/** @import { Plot, PlotStep } from "./step_plot.js" */
/** @import { Timeline } from "./timeline.js" */

import { coalesced } from "./coalesced.js";
import { button, menu } from "./controls.js";
import { h, put } from "./dom.js";
import { whole } from "./format.js";
import { LeafSeries } from "./leaf_series.js";
import { metricOf } from "./step_order.js";
import { seriesOf, stepPlot } from "./step_plot.js";
import { needsLog } from "./value_scale.js";

/** @typedef {"spread" | Exclude<keyof Point, "step">} Statistic */
/** @typedef {Exclude<Statistic, "spread" | "histogram">} Figure */

/** @type {[Statistic, string][]} */
const LEAF_PLOTS = [
  ["spread", "mean, std and range"],
  ["histogram", "histogram"],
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

/**
 * Whether a norm is 0 only because no value is finite.
 * @param {Point | undefined} point
 * @param {Figure} name
 */
function noneFinite(point, name) {
  return name === "l2" && point?.mean === null;
}

/**
 * A metric over the whole run: its curve, with the steps that can be opened among its points.
 * @param {StepRow[]} rows
 * @param {CurveRow[]} curves
 * @param {string} metric
 * @returns {Plot}
 */
function metricPlot(rows, curves, metric) {
  const curve = curves.find(({ name }) => name === metric);
  /** @type {Map<number, PlotStep & { value: number | undefined, broken?: boolean }>} */
  const points = new Map(curve?.steps.map((step, i) => [step, { step, tags: [], value: Number(curve.values[i]) }]));
  for (const row of rows) {
    const { moment: step, best, tags } = row;
    const value = points.get(step)?.value ?? numeric(metricOf(row, metric));
    const broken = Boolean(row.nonfinite || points.get(step)?.broken);
    if (row.checkpoint || points.get(step)?.opens === undefined)
      points.set(step, { step, opens: row.step, best, tags, value, broken });
  }
  const steps = [...points.values()].sort((a, b) => a.step - b.step);
  const [line, broken] = [steps.map(({ value }) => value), steps.map((point) => Boolean(point.broken))];
  return { steps, line, bands: [], broken, breakLabel: "first non-finite leaf" };
}

export class History {
  /** @type {LeafSeries | null} */
  series = null;
  /** @type {LeafSeries | null} The same leaf in the run that is laid over the plot. */
  second = null;
  overlaid = true;
  /** @type {Statistic | null} What to plot of an open leaf. With null, the metric is plotted. */
  statistic = "spread";
  /** @type {boolean | null} The scale that the user chose for this plot. With null, its values decide. */
  log = null;
  signature = "";
  chooser = h("span.chooser");
  label = h("span.plotted");
  progress = h("span.reading");
  chart = h("div.chart");

  /** @param {Timeline} timeline */
  constructor(timeline) {
    this.timeline = timeline;
    this.app = timeline.app;
    this.fetch = coalesced(() => this.fetchSeries(), this.app.fail);
    this.scale = button("log scale", () => {
      this.log = this.scale.getAttribute("aria-pressed") !== "true";
      this.paintChart();
    });
    const onclick = () => {
      this.overlaid = !this.overlaid;
      this.paintChart();
    };
    this.overlay = h("button.button.overlay", { type: "button", hidden: true, onclick });
    const tools = h(
      "div.tools",
      {},
      this.chooser,
      this.label,
      h("span.spring"),
      this.progress,
      this.overlay,
      this.scale,
    );
    this.element = h("div.history", {}, tools, this.chart);
    this.resizes = new ResizeObserver(() => this.paintChart());
    this.resizes.observe(this.chart);
  }

  /** Start again, since another leaf is open or the steps have changed. */
  load() {
    const { path } = this.app.pane;
    if (path !== (this.series?.request.path ?? null)) this.log = null;
    this.series = path === null ? null : new LeafSeries({ path, histograms: this.statistic === "histogram" });
    this.second = path !== null && this.timeline.secondSteps.length ? new LeafSeries({ path, second: true }) : null;
    this.paint();
    this.fetch();
  }

  async fetchSeries() {
    for (const series of [this.series, this.second]) {
      for (let more = true; more && series && [this.series, this.second].includes(series); )
        more = await series.extend(this.app).finally(() => this.paintChart());
    }
  }

  /** What is plotted, as `choose` takes it. */
  get chosen() {
    return this.series && this.statistic ? `leaf:${this.statistic}` : `metric:${this.timeline.metric}`;
  }

  /** @param {string} value */
  choose(value) {
    const plot = LEAF_PLOTS.find(([key]) => value === `leaf:${key}`);
    if (plot) this.statistic = plot[0];
    else
      [this.timeline.chosenMetric, this.statistic] = [
        value.slice("metric:".length),
        this.series ? null : this.statistic,
      ];
    this.log = null;
    if (this.statistic === "histogram" && !this.series?.request.histograms) this.load();
    this.timeline.paint();
    this.app.moved();
  }

  paint() {
    const { series, statistic, chosen } = this;
    const { metrics } = this.timeline;
    /** @type {[string, string][]} */
    const options = series ? LEAF_PLOTS.map(([key, text]) => [`leaf:${key}`, text]) : [];
    for (const name of metrics) options.push([`metric:${name}`, series ? `metric: ${name}` : name]);
    const signature = JSON.stringify([options, chosen]);
    if (signature !== this.signature)
      put(this.chooser, options.length > 0 && menu("What to plot", options, chosen, (value) => this.choose(value)));
    this.signature = signature;
    const label = !series ? "Open a leaf to plot it" : statistic ? series.request.path || "(root)" : "";
    put(this.label, h("bdi", { title: label }, label));
    this.paintChart();
  }

  /**
   * @param {StepRow[]} rows
   * @param {CurveRow[]} curves
   * @param {LeafSeries | null} series
   * @returns {Plot}
   */
  plotted(rows, curves, series) {
    const { statistic } = this;
    if (!series || !statistic) return metricPlot(rows, curves, this.timeline.metric);
    const [points, steps] = [series.at(rows), rows.map((row) => ({ ...row, opens: row.step }))];
    const common = { steps, broken: points.map((point) => Boolean(point?.nonfinite)), breakLabel: "first non-finite" };
    /** @param {Figure} name */
    const of = (name) => points.map((point) => numeric(noneFinite(point, name) ? null : point?.[name]));
    if (statistic === "histogram")
      return { ...common, line: of("mean"), bands: [], bars: points.map((x) => x?.histogram) };
    if (statistic !== "spread") return { ...common, line: of(statistic), bands: [] };
    const [mean, std] = [of("mean"), of("std")];
    const spread = [-1, 1].map((sign) => mean.map((m, i) => (m === undefined ? m : m + sign * Number(std[i]))));
    return { ...common, line: mean, bands: [[of("min"), of("max")], spread] };
  }

  paintChart() {
    const { clientWidth: width, clientHeight: height } = this.chart;
    const { timeline } = this;
    const { secondRun } = this.app.overview;
    const data = this.plotted(timeline.steps, timeline.curves, this.series);
    const ranked = timeline.best?.[0] ?? "";
    if (this.chosen !== `metric:${ranked}`) data.bestBy = ranked;
    const laid = this.overlaid && timeline.secondSteps.length > 0;
    if (laid) data.second = this.plotted(timeline.secondSteps, timeline.secondCurves, this.second);
    const log = this.log ?? [data, data.second].some((plot) => plot && needsLog(seriesOf(plot)));
    const colour = getComputedStyle(this.chart).getPropertyValue("--pt-accent");
    const view = { width, height, log, colour, current: timeline.current, onPick: timeline.choose };
    Object.assign(this.overlay, { hidden: secondRun === null, title: `Lay ${secondRun} over the plot` });
    this.overlay.setAttribute("aria-pressed", String(this.overlaid));
    if (this.overlay.textContent !== secondRun) put(this.overlay, h("span", {}, h("bdi", {}, secondRun)));
    const plot = width > 0 && data.steps.length > 0 ? stepPlot(data, view) : null;
    put(this.chart, plot?.element);
    const [read, all] = [data.line.length, data.steps.length];
    put(this.progress, read < all && `${this.series?.failed ? "Stopped" : "Reading"}: ${whole(read)} of ${whole(all)}`);
    this.chart.setAttribute("aria-busy", String(read < all));
    this.scale.hidden = !plot?.scale;
    this.scale.setAttribute("aria-pressed", String(log));
    this.scale.textContent = plot?.scale === "symmetric log" ? "± log scale" : "log scale";
  }

  close() {
    this.resizes.disconnect();
  }
}
