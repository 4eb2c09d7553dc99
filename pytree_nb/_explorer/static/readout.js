// @ts-check
// The line below a heatmap: what lies under the pointer or, with none, what a cell stands for.

/** @import { TileRequest } from "./messages.js" */
/** @import { Cells } from "./paint.js" */
/** @import { Pair, Viewport } from "./viewport.js" */

import { h } from "./dom.js";
import { number, whole } from "./format.js";

/**
 * @param {Cells} tile
 * @param {Viewport} viewport
 * @param {Pair | null} pointer
 * @param {TileRequest["pooling"]} pooling
 */
export function readout(tile, { region, axes, index }, pointer, pooling) {
  const exact = tile.step.every((n) => n === 1);
  const cell = pointer?.map((f, i) =>
    Math.floor((region.start[i] + f * region.size[i] - tile.start[i]) / tile.step[i]),
  );
  if (!cell || cell.some((n, i) => n < 0 || n >= tile.shape[i])) {
    const block = axes[0] === null ? `${whole(tile.step[1])} values` : `${tile.step.join(" × ")} block`;
    const pooled = `${pooling === "mean" ? "Mean" : "Most extreme"} of each ${block}`;
    return h("span.faint", {}, (exact ? "One cell per value" : pooled) + (tile.magnitudes ? ", as magnitudes" : ""));
  }
  const place = index.map((fixed, axis) => {
    const i = axes.indexOf(axis);
    if (i < 0) return fixed;
    const from = tile.start[i] + cell[i] * tile.step[i];
    return tile.step[i] === 1 ? from : `${from}:${Math.min(from + tile.step[i], tile.start[i] + tile.size[i])}`;
  });
  const i = cell[0] * tile.shape[1] + cell[1];
  return [`[${place.join(", ")}] ${tile.texts ? "=" : "≈"} `, h("b", {}, tile.texts?.[i] ?? number(tile.values[i], 5))];
}
