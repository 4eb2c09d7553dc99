// @ts-check
// What is plotted over a store's steps: a metric, or the statistics of the open leaf.

/** @import { Point } from "./messages.js" */
/** @import { Plot } from "./step_plot.js" */
/** @import { Timeline } from "./timeline.js" */

import { coalesced } from "./coalesced.js";
import { button, menu } from "./controls.js";
import { h, put } from "./dom.js";
import { whole } from "./format.js";
import { metricOf } from "./step_order.js";
import { stepPlot } from "./step_plot.js";
import { needsLog } from "./value_scale.js";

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

export class History {
  /** @type {{ path: string, points: Point[], failed: boolean } | null} */
  series = null;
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
    const tools = h("div.tools", {}, this.chooser, this.label, h("span.spring"), this.progress, this.scale);
    this.element = h("div.history", {}, tools, this.chart);
    this.resizes = new ResizeObserver(() => this.paintChart());
    this.resizes.observe(this.chart);
  }

  /** Start again, since another leaf is open or the steps have changed. */
  load() {
    const { path } = this.app.pane;
    if (path !== (this.series?.path ?? null)) this.log = null;
    this.series = path === null ? null : { path, points: [], failed: false };
    this.paint();
    this.fetch();
  }

  /** A long run arrives in slices, so that the explorer stays free for other requests. */
  async fetchSeries() {
    const { series } = this;
    for (let more = true; more && series && series === this.series; ) {
      const request = { path: series.path, after: series.points.at(-1)?.step ?? null };
      try {
        const slice = await this.app.transport.ask("series", request);
        series.points.push(...slice.points);
        more = slice.more;
        if (slice.outdated) this.app.check();
      } catch (error) {
        series.failed = true;
        throw error;
      } finally {
        this.paintChart();
      }
    }
  }

  /** @param {string} value */
  choose(value) {
    const plot = LEAF_PLOTS.find(([key]) => value === `leaf:${key}`);
    if (plot) this.statistic = plot[0];
    else [this.timeline.metric, this.statistic] = [value.slice("metric:".length), this.series ? null : this.statistic];
    this.log = null;
    this.timeline.paint();
  }

  paint() {
    const { series, statistic } = this;
    const { metrics, metric } = this.timeline;
    /** @type {[string, string][]} */
    const options = series ? LEAF_PLOTS.map(([key, text]) => [`leaf:${key}`, text]) : [];
    for (const name of metrics) options.push([`metric:${name}`, series ? `metric: ${name}` : name]);
    const chosen = series && statistic ? `leaf:${statistic}` : `metric:${metric}`;
    const signature = JSON.stringify([options, chosen]);
    if (signature !== this.signature)
      put(this.chooser, options.length > 0 && menu("What to plot", options, chosen, (value) => this.choose(value)));
    this.signature = signature;
    const label = !series ? "Open a leaf to plot its statistics" : statistic ? series.path || "(root)" : "";
    put(this.label, h("bdi", { title: label }, label));
    this.paintChart();
  }

  /** @returns {Plot} */
  plotted() {
    const { series, statistic } = this;
    const { steps, metric } = this.timeline;
    if (!series || !statistic) {
      const line = steps.map((step) => numeric(metricOf(step, metric)));
      const broken = steps.map((step) => Boolean(step.nonfinite));
      return { steps, line, bands: [], broken, breakLabel: "first non-finite leaf" };
    }
    const known = new Map(series.points.map((point) => [point.step, point]));
    const reached = series.points.at(-1)?.step ?? -Infinity;
    const points = steps.filter(({ step }) => step <= reached).map(({ step }) => known.get(step));
    const common = { steps, broken: points.map((point) => Boolean(point?.nonfinite)), breakLabel: "first non-finite" };
    /** @param {keyof Point} name */
    const of = (name) => points.map((point) => numeric(point?.[name]));
    if (statistic !== "spread") return { ...common, line: of(statistic), bands: [] };
    const [mean, std] = [of("mean"), of("std")];
    const spread = [-1, 1].map((sign) => mean.map((m, i) => Number(m) + sign * Number(std[i])));
    return { ...common, line: mean, bands: [[of("min"), of("max")], spread] };
  }

  paintChart() {
    const { clientWidth: width, clientHeight: height } = this.chart;
    const { timeline } = this;
    const data = this.plotted();
    const log = this.log ?? needsLog([data.line, ...data.bands.flat()]);
    const view = { width, height, log, current: timeline.current, onPick: timeline.choose };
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
