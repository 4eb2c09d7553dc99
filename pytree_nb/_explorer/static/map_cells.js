// @ts-check
// The cells of a run's map as they arrive, and pooling them into pixels.

/** @import { MapFigure, MapSlice } from "./messages.js" */
/** @import { Region } from "./viewport.js" */

/** The number that each 16-bit float stands for. */
export const VALUES = Float32Array.from({ length: 1 << 16 }, (_, bits) => {
  const [exponent, fraction] = [(bits >> 10) & 31, bits & 1023];
  const special = fraction ? Number.NaN : Infinity;
  const size = exponent === 31 ? special : exponent ? (1024 + fraction) * 2 ** (exponent - 25) : fraction * 2 ** -24;
  return bits >> 15 ? -size : size;
});
export const [ABSENT, BROKEN, ZERO] = [0x7e00, 0x7c00, 0xfc00];
const SAMPLE = 200_000;

/**
 * For each 16-bit float, how much it deserves its pixel. What is absent has 0, and NaN or Inf the most.
 * @param {boolean} twoSided Whether shrinking is as notable as growing.
 */
function ranksOf(twoSided) {
  return Uint16Array.from(VALUES, (value, bits) => {
    if (Number.isNaN(value)) return 0;
    if (twoSided) return value === Infinity ? 0xffff : 1 + (bits & 0x7fff);
    return bits >> 15 ? 0x8000 - (bits & 0x7fff) : 0x8000 + bits;
  });
}

export class MapCells {
  /** @type {string[]} */
  paths = [];
  /** @type {boolean[]} */
  moments = [];
  /** @type {number[]} */
  steps = [];
  /** @type {Uint16Array[]} For each step, by row. Rows that came later are beyond its end. */
  columns = [];

  /**
   * @param {MapFigure} figure
   * @param {MapSlice} first
   */
  constructor(figure, first) {
    this.figure = figure;
    this.ranks = ranksOf(figure === "growth");
    this.last = first;
    this.add(first);
  }

  /** @param {MapSlice} slice */
  add(slice) {
    const { buffer, byteOffset, byteLength } = slice.buffer;
    const cells = new Uint16Array(new Uint8Array(buffer, byteOffset, byteLength).slice().buffer);
    this.last = slice;
    this.paths = this.paths.concat(slice.paths);
    this.moments = this.moments.concat(slice.moments);
    const height = this.paths.length;
    for (const [i, step] of slice.steps.entries()) {
      this.steps.push(step);
      this.columns.push(cells.subarray(i * height, (i + 1) * height));
    }
  }

  /**
   * The logarithms that the colours span: all but the few farthest out.
   * @param {Int32Array} shown The rows. An optimizer's moments swing widely, so they count only if they are alone.
   */
  span(shown) {
    const weights = shown.filter((row) => !this.moments[row]);
    const order = weights.length && this.figure !== "nonfinite" ? weights : shown;
    const [all, found] = [order.length * this.columns.length, /** @type {number[]} */ ([])];
    for (let i = 0; i < all; i += 1 + Math.floor((((i * 0.618) % 1) * 2 * all) / SAMPLE)) {
      const value = VALUES[this.columns[Math.floor(i / order.length)][order[i % order.length]] ?? ABSENT];
      if (Number.isFinite(value)) found.push(this.figure === "growth" ? Math.abs(value) : value);
    }
    const sorted = Float32Array.from(found).sort();
    const [low, high] = [0.01, 0.99].map((share) => sorted[Math.round(share * (sorted.length - 1))] ?? 0);
    if (this.figure === "nonfinite") return { low: 0, high: sorted.at(-1) ?? 0 };
    if (this.figure !== "growth") return low < high ? { low, high } : { low: low - 1, high: high + 1 };
    const reach = high || sorted.at(-1) || Math.LN2;
    return { low: -reach, high: reach };
  }

  /**
   * The most notable cell of each pixel: its bits, and its place as `column * rows + row`.
   * @param {Int32Array} order
   * @param {Region} region
   * @param {number} height
   * @param {number} width
   */
  pool(order, { start: [top, left], size: [rows, columns] }, height, width) {
    const { ranks } = this;
    const [bits, places] = [new Uint16Array(width * height).fill(ABSENT), new Int32Array(width * height).fill(-1)];
    const edges = Int32Array.from({ length: height + 1 }, (_, y) => top + Math.ceil((y * rows) / height));
    const best = new Uint16Array(height);
    for (let column = left, x = -1; column < Math.min(left + columns, this.columns.length); column++) {
      const [cells, next] = [this.columns[column], Math.floor(((column - left) * width) / columns)];
      if (next !== x) best.fill(0);
      x = next;
      for (let y = 0; y < height; y++) {
        for (let row = edges[y], stop = edges[y + 1]; row < stop; row++) {
          const own = order[row] < cells.length ? cells[order[row]] : ABSENT;
          if (ranks[own] <= best[y]) continue;
          best[y] = ranks[own];
          bits[y * width + x] = own;
          places[y * width + x] = column * order.length + row;
        }
      }
    }
    return { bits, places, height, width };
  }
}
