// @ts-check
// One metric of several runs, each in its own colour.

/** @import { CurveRow } from "./messages.js" */

import { put, svg } from "./dom.js";
import { number, whole } from "./format.js";
import { Frame, runsOf, text } from "./plot_frame.js";
import { needsLog } from "./value_scale.js";

/** @typedef {CurveRow & { colour: number }} Line */

export const COLOURS = 10;

/**
 * A line that breaks at each NaN or infinity, and a cross above those.
 * @param {Frame} frame
 * @param {Line} line
 */
function drawn(frame, { name, steps, values, colour }) {
  const finite = values.map((value) => typeof value === "number");
  /** @param {number} i */
  const point = (i) => `${frame.across(steps[i]).toFixed(1)} ${frame.y(Number(values[i])).toFixed(1)}`;
  const runs = runsOf(steps.length, (i) => finite[i]);
  const dotted = runs.flatMap((run) => (steps.length <= 30 || run.length === 1 ? run : []));
  const crosses = steps.flatMap((step, i) => (finite[i] ? [] : `M${frame.across(step) - 3} 12l6 6m0 -6l-6 6`));
  return svg(
    `g.overlaid.colour-${colour}`,
    { "data-run": name },
    svg("path.line", { d: runs.map((run) => `M${run.map(point).join("L")}`).join("") }),
    svg("path.dots", { d: dotted.map((i) => `M${point(i)}h0`).join("") }),
    crosses.length > 0 && svg("path.crosses", { d: crosses.join("") }),
  );
}

/**
 * What is shown for the point nearest to the pointer.
 * @param {Frame} frame
 * @param {Line[]} lines
 * @param {number} x
 * @param {number} y
 */
function pointedAt(frame, lines, x, y) {
  let nearest = { distance: Infinity, cx: 0, cy: 0, label: "" };
  for (const { name, steps, values } of lines) {
    for (const [i, value] of values.entries()) {
      const [cx, cy] = [frame.across(steps[i]), typeof value === "number" ? frame.y(value) : 15];
      const distance = Math.hypot(cx - x, cy - y);
      if (distance < nearest.distance)
        nearest = { distance, cx, cy, label: `${name}, step ${whole(steps[i])}: ${number(value, 5)}` };
    }
  }
  const { cx, cy, label } = nearest;
  return [svg("circle.now", { cx, cy, r: 4 }), text("tip", frame.middle, frame.bottom + 21, "middle", label)];
}

/**
 * The plot's element, and whether its scale is logarithmic.
 * @param {Line[]} lines
 * @param {{ width: number, height: number, log: boolean | null }} view With no `log`, the values decide.
 */
export function overlayPlot(lines, { width, height, log }) {
  const series = [lines.flatMap(({ values }) => values.map(Number))];
  const isLog = log ?? needsLog(series);
  const ends = lines.flatMap(({ steps }) => [steps[0], steps[steps.length - 1]]);
  const [frame, hover] = [new Frame(series, ends, { width, height, log: isLog }), svg("g.hover")];
  /** @param {MouseEvent} event */
  const onmousemove = ({ clientX, clientY }) => {
    const { left, top } = element.getBoundingClientRect();
    put(hover, pointedAt(frame, lines, clientX - left, clientY - top));
  };
  const element = svg(
    "svg.plot",
    { width, height, role: "img", "aria-label": "Plot of the runs", onmousemove, onmouseleave: () => put(hover) },
    frame.axes(),
    lines.map((line) => drawn(frame, line)),
    hover,
  );
  return { element, log: isLog };
}
