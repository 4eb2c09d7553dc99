// @ts-check
// The controls above a heatmap.

/** @import { Heatmap } from "./heatmap.js" */
/** @import { TileRequest } from "./messages.js" */

import { button, choice, iconButton, menu } from "./controls.js";
import { h, put } from "./dom.js";

/** @type {[TileRequest["pooling"], string][]} */
const POOLINGS = [
  ["extreme", "Extremes"],
  ["mean", "Means"],
];

/** @param {Heatmap} heatmap */
export function tools(heatmap) {
  const { shape, axes } = heatmap.viewport;
  const toggleSpectrum = () => {
    heatmap.spectrum.toggle(Boolean(heatmap.spectrum.element.hidden));
    heatmap.paintTools();
  };
  return [
    heatmap.sides.length > 1 &&
      choice("Values shown", heatmap.sides, heatmap.side, (side) => {
        heatmap.side = side;
        heatmap.show(heatmap.path, heatmap.sides, heatmap.broken);
      }),
    menu("What a cell shows of the values it covers", POOLINGS, heatmap.pooling, (pooling) => {
      heatmap.pooling = pooling;
      heatmap.place();
    }),
    shape.length > 2 &&
      ["Rows", "Columns"].map((name, i) =>
        menu(
          name,
          shape.map((_, axis) => [axis, `${name}: axis ${axis}`]),
          axes[i],
          (axis) => heatmap.turn(i, axis),
        ),
      ),
    h("span.spring"),
    shape.length > 1 &&
      button("Rank and norms", toggleSpectrum, {
        title: "Singular values, and the norms of rows and columns",
        "aria-pressed": String(!heatmap.spectrum.element.hidden),
      }),
    button("Find worst", heatmap.findWorst, {
      title: "Go to each NaN in turn and then to each Inf or, with neither, to the largest magnitude",
    }),
    iconButton("minus", "Zoom out", () => heatmap.zoom(2)),
    iconButton("plus", "Zoom in", () => heatmap.zoom(1 / 2)),
    iconButton("fit", "Show all", () => heatmap.zoom(Infinity)),
  ];
}

/**
 * One for each axis that is neither the rows nor the columns.
 * @param {Heatmap} heatmap
 */
export function sliders(heatmap) {
  const { viewport } = heatmap;
  return viewport.shape.map((length, axis) => {
    if (viewport.axes.includes(axis) || length < 2) return null;
    const value = viewport.index[axis];
    const shown = h("output", {}, String(value));
    const input = h("input", { type: "range", "aria-label": `Axis ${axis}`, min: 0, max: length - 1, value });
    input.addEventListener("input", () => {
      viewport.slide(axis, Number(input.value));
      put(shown, input.value);
      heatmap.place();
    });
    return h("label", {}, `axis ${axis}`, input, shown);
  });
}
