// @ts-check
// A leaf's histograms over the steps, as a picture: the denser the values, the deeper the colour.

/** @import { Bars } from "./messages.js" */

import { h, penOf, svg } from "./dom.js";

/**
 * Each histogram reaches halfway to its neighbours, and has its fullest bin in full colour.
 * @param {{ x: number, bars: Bars }[]} columns From left to right.
 * @param {(value: number) => number} y
 * @param {{ left: number, right: number, height: number, colour: string }} frame
 */
export function density(columns, y, { left, right, height, colour }) {
  const canvas = h("canvas", { width: Math.ceil(right), height });
  const pen = penOf(canvas);
  pen.fillStyle = colour;
  let from = Math.round(left);
  for (const [i, { x, bars }] of columns.entries()) {
    const to = Math.round(i + 1 < columns.length ? (x + columns[i + 1].x) / 2 : columns.length > 1 ? x : right);
    if (to <= from) continue;
    const { low, high, counts } = bars;
    /** @param {number} bin */
    const edge = (bin) => y(low * (1 - bin / counts.length) + high * (bin / counts.length));
    const most = Math.max(...counts);
    for (const [bin, count] of counts.entries()) {
      pen.globalAlpha = count && 0.08 + 0.92 * (count / most);
      pen.fillRect(from, edge(bin + 1), to - from, Math.max(edge(bin) - edge(bin + 1), 1 / counts.length));
    }
    from = to;
  }
  return svg("image.density", { href: canvas.toDataURL(), width: canvas.width, height });
}
