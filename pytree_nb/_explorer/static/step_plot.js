// @ts-check
// A plot over a store's steps, as SVG that takes its colours from the style sheet.

/** @import { Bars } from "./messages.js" */
/** @import { Series } from "./value_scale.js" */

import { density } from "./density.js";
import { put, svg } from "./dom.js";
import { clamp, number, whole } from "./format.js";
import { Frame, runsOf, text } from "./plot_frame.js";

/**
 * @typedef {object} PlotStep
 * @property {number} step Its place on the axis.
 * @property {number} [opens] The step that a click opens. One that has only metrics has none.
 * @property {boolean} [best]
 * @property {string[]} tags
 */
/**
 * @typedef {object} Plot
 * @property {PlotStep[]} steps
 * @property {Series} line It ends early while the rest is being read.
 * @property {Series[][]} bands Pairs of series, shaded behind the line.
 * @property {boolean[]} broken For each step, whether its weights have NaN or Inf.
 * @property {string} breakLabel What to call the first such step.
 * @property {string} [bestBy] The metric for the best step, if that is not the one on the line.
 * @property {(Bars | undefined)[]} [bars] A histogram for each step, drawn behind the line.
 * @property {Plot} [second] Another run, whose line is laid over this one.
 */
/** @typedef {{ width: number, height: number, log: boolean, colour: string, current: number | null, onPick: (step: number) => void }} View */

/**
 * The stretches of a line. It passes over a step with no figure, unless that step is broken.
 * @param {Plot} plot
 * @param {Series[]} series
 */
function stretches({ line, broken }, ...series) {
  const known = [...line.keys()].filter((i) => line[i] !== undefined || broken[i]);
  const runs = runsOf(known.length, (at) => series.every((own) => Number.isFinite(own[known[at]])));
  return runs.map((run) => run.map((at) => known[at]));
}

/**
 * All that the scale of a plot has to hold.
 * @param {Plot} plot
 * @returns {Series[]}
 */
export function seriesOf({ line, bands, bars }) {
  return [line, ...bands.flat(), ...(bars ? [bars.map((x) => x?.low), bars.map((x) => x?.high)] : [])];
}

/** @param {PlotStep} step */
function namesOf({ best, tags }) {
  return best ? ["best", ...tags] : tags;
}

class Drawing extends Frame {
  /**
   * @param {Plot} plot
   * @param {View} view
   */
  constructor(plot, view) {
    const more = plot.second?.line ?? [];
    const series = seriesOf(plot).map((own) => own.concat(more));
    const ends = [plot, plot.second ?? plot].flatMap(({ steps }) => [steps[0].step, steps[steps.length - 1].step]);
    super(series, ends, view);
    this.plot = plot;
    this.colour = view.colour;
  }

  /** @param {number} i */
  x(i, { steps } = this.plot) {
    return this.across(steps[i].step);
  }

  /**
   * @param {string} kind
   * @param {number} i
   */
  rule(kind, i) {
    return svg(`path.${kind}`, { d: `M${this.x(i)} ${this.top}V${this.bottom}` });
  }

  /**
   * @param {string} kind
   * @param {number} from
   * @param {number} to
   */
  shade(kind, from, to) {
    const width = Math.max(2, this.x(to) - this.x(from));
    return svg(`rect.${kind}`, { x: this.x(from), y: this.top, width, height: this.bottom - this.top });
  }

  /**
   * @param {Plot} plot
   * @param {string} prefix Of its classes.
   */
  curves(plot, prefix = "") {
    const { line } = plot;
    /** @type {(series: Series, run: number[]) => string} */
    const trace = (series, run) =>
      run.map((i) => `${this.x(i, plot).toFixed(1)} ${this.y(series[i]).toFixed(1)}`).join("L");
    /** @param {Series[]} pair */
    const band = ([low, high]) =>
      stretches(plot, low, high).map((run) => `M${trace(low, run)}L${trace(high, run.toReversed())}z`);
    const runs = stretches(plot, line);
    const few = runs.flat().length <= 60;
    const dotted = runs.flatMap((run) => (few || run.length === 1 ? run : []));
    return [
      !prefix && plot.bands.map((pair) => svg("path.band", { d: band(pair).join("") })),
      svg(`path.${prefix}line`, { d: runs.map((run) => `M${trace(line, run)}`).join("") }),
      svg(`path.${prefix}dots`, { d: dotted.map((i) => `M${trace(line, [i])}h0`).join("") }),
    ];
  }

  histograms() {
    const columns = (this.plot.bars ?? []).flatMap((bars, i) => (bars ? [{ x: this.x(i), bars }] : []));
    if (!columns.length) return null;
    const { right, bottom, colour } = this;
    const left = columns.length > 1 ? columns[0].x : this.left;
    return density(columns, (value) => this.y(value), { left, right, height: bottom + 1, colour });
  }

  /** The steps with broken weights, and a cross above each value that is itself NaN or infinite. */
  trouble() {
    const { line, broken, steps, breakLabel } = this.plot;
    const odd = [...line.keys()].filter((i) => line[i] !== undefined && !Number.isFinite(line[i]));
    const first = broken.indexOf(true);
    const crossed = odd.length > 0 && (first < 0 || odd[0] < first);
    const at = crossed ? odd[0] : first;
    if (at < 0) return null;
    const label = `${crossed ? `first ${number(line[at])}` : breakLabel}: step ${whole(steps[at].step)}`;
    const half = label.length * 3;
    return [
      runsOf(broken.length, (i) => broken[i]).map((run) => this.shade("wreck", run[0], run[run.length - 1])),
      this.rule("break", at),
      odd.length > 0 && svg("path.crosses", { d: odd.map((i) => `M${this.x(i) - 3} 15l6 6m0 -6l-6 6`).join("") }),
      text("break-label", clamp(this.x(at), half, this.right - half), 10, "middle", label),
    ];
  }

  /** Where the other run first has NaN or Inf. Its line may go on, over the finite values. */
  secondTrouble() {
    const { second } = this.plot;
    const at = second?.line.findIndex((value, i) => second.broken[i] || !Number.isFinite(value ?? 0)) ?? -1;
    if (!second || at < 0) return null;
    const [x, label] = [this.x(at, second), `second run non-finite: step ${whole(second.steps[at].step)}`];
    return [
      svg("path.second-line", { d: `M${x} ${this.top}V${this.bottom}` }),
      text("second-label", x + (x < this.middle ? 4 : -4), this.top + 11, x < this.middle ? "start" : "end", label),
    ];
  }

  /** A flag below each tagged step, and a ring around the best. By another metric, that lies on the axis. */
  marks() {
    const { steps, line, bestBy } = this.plot;
    const label = bestBy ? `best ${bestBy}` : "best";
    return steps.map((step, i) => {
      if (!namesOf(step).length) return null;
      const [x, y] = [this.x(i), Number.isFinite(line[i]) && bestBy === undefined ? this.y(line[i]) : this.bottom];
      const title = () => svg("title", {}, `${namesOf(step).join(", ")}: step ${whole(step.step)}`);
      const [early, low] = [x < this.middle, y > this.top + 20];
      return [
        step.tags.length > 0 && svg("path.tag-mark", { d: `M${x} ${this.bottom + 3}l4 7h-8z` }, title()),
        step.best && [
          svg("circle.best-mark", { cx: x, cy: y, r: 5 }, title()),
          text("best-label", x + (early ? 6 : -6), y + (low ? -8 : 15), early ? "start" : "end", label),
        ],
      ];
    });
  }

  /** What stands for the values that are still to be read, or that there are none. */
  absence() {
    const { steps, line } = this.plot;
    if (line.length < steps.length) return this.shade("unread", Math.max(0, line.length - 1), steps.length - 1);
    const said = line.some((value) => value !== undefined) ? "No finite values" : "No step has a figure for this";
    return !this.scale && text("tick", this.middle, (this.top + this.bottom) / 2, "middle", said);
  }

  /** @param {number} i */
  pointedAt(i) {
    const { steps, line } = this.plot;
    const value = i < line.length ? number(line[i], 5) || "none" : "not read yet";
    const { second } = this.plot;
    const other = number(second?.line[second.steps.findIndex(({ step }) => step === steps[i].step)], 5);
    const said = `step ${whole(steps[i].step)}: ${value}${other && `, against ${other}`}`;
    const label = [said, ...namesOf(steps[i])].join(" · ");
    return [this.rule("rule", i), text("tip", this.middle, this.bottom + 21, "middle", label)];
  }

  /**
   * The step nearest to `x`. One with a mark draws the pointer from a few pixels away.
   * @param {number} x
   * @param {boolean} toOpen Whether it must be one that can be opened.
   */
  nearest(x, toOpen) {
    const { steps } = this.plot;
    /** @param {number} i */
    const distance = (i) =>
      toOpen && steps[i].opens === undefined ? Infinity : Math.abs(this.x(i) - x) - (namesOf(steps[i]).length ? 4 : 0);
    return steps.reduce((best, _, i) => (distance(i) < distance(best) ? i : best), 0);
  }
}

/**
 * The plot's element, and the name of its scale.
 * @param {Plot} plot
 * @param {View} view
 */
export function stepPlot(plot, view) {
  const drawing = new Drawing(plot, view);
  const hover = svg("g.hover");
  const now = plot.steps.findIndex(({ opens }) => opens === view.current);
  /** @type {(event: MouseEvent, toOpen: boolean) => number} */
  const nearest = (event, toOpen) => drawing.nearest(event.clientX - element.getBoundingClientRect().left, toOpen);
  const element = svg(
    "svg.plot",
    {
      width: view.width,
      height: view.height,
      role: "img",
      "aria-label": "Plot over steps",
      onmousemove: (event) => put(hover, drawing.pointedAt(nearest(event, false))),
      onmouseleave: () => put(hover),
      onmousedown: (event) => {
        event.preventDefault(); // the plot is drawn anew, and would take the focus away with it
        const { opens } = plot.steps[nearest(event, true)];
        if (opens !== undefined) view.onPick(opens);
      },
    },
    drawing.axes(),
    drawing.absence(),
    drawing.histograms(),
    drawing.trouble(),
    now >= 0 && drawing.rule("now", now),
    plot.second && drawing.curves(plot.second, "second-"),
    drawing.curves(plot),
    drawing.secondTrouble(),
    drawing.marks(),
    hover,
  );
  return { element, scale: drawing.scale?.kind };
}
