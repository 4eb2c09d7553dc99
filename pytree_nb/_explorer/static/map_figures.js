// @ts-check
// What a run's map can show: each figure's name, its text and its colours.

/** @import { MapFigure } from "./messages.js" */

import { count, number } from "./format.js";
import { VALUES } from "./map_cells.js";
import { colouring } from "./paint.js";

/** @type {[MapFigure, string][]} */
export const FIGURES = [
  ["growth", "Norm against its first value"],
  ["change", "Change of the norm per step"],
  ["gradient", "Gradient norm"],
  ["ratio", "Update to weight"],
  ["nonfinite", "NaN and Inf"],
];

/**
 * @param {MapFigure} figure
 * @param {number} logarithm
 */
export function figureText(figure, logarithm) {
  const value = Math.exp(logarithm);
  if (logarithm === Infinity) return "NaN or Inf";
  if (figure === "nonfinite") return count(Math.round(Number(value.toPrecision(2))));
  if (figure !== "growth" || !value) return number(value, 2);
  if (Math.abs(logarithm) > 0.1) return `×${number(value, 2)}`;
  return logarithm ? `${logarithm > 0 ? "+" : ""}${number(Math.expm1(logarithm) * 100, 2)}%` : "×1";
}

/**
 * @param {number[]} from
 * @param {number[]} to
 * @param {number} share
 */
function mixed(from, to, share) {
  return from.map((own, i) => Math.round(own + (to[i] - own) * share));
}

/**
 * @param {MapFigure} figure
 * @param {{ low: number, high: number }} span
 * @param {boolean} dark
 */
export function mapColours(figure, { low, high }, dark) {
  const signed = figure === "growth";
  const { of, palette } = colouring({ low: signed ? -1 : 0, high: 1 }, dark);
  const [plain, zero] = [palette.plain[0], mixed(palette.plain[0], [128, 128, 128], 0.6)];
  const broken = mixed(plain, palette.nan, dark ? 0.45 : 0.3);
  /** @param {number} logarithm */
  const colour = (logarithm) => {
    const share = high > low ? Math.min((logarithm - low) / (high - low), 1) : 1;
    if (figure === "nonfinite") return logarithm < 0 ? plain : mixed(plain, palette.nan, 0.45 + 0.55 * share);
    if (!Number.isFinite(logarithm)) return logarithm > 0 ? broken : zero;
    return of(signed ? logarithm / high : share);
  };
  /** @type {Uint32Array} A pixel for each 16-bit float, worked out when it is first met. */
  const pixels = new Uint32Array(VALUES.length);
  /** @param {number} bits */
  const pixel = (bits) => {
    if (!pixels[bits] && !Number.isNaN(VALUES[bits]))
      [pixels[bits]] = new Uint32Array(Uint8Array.of(...colour(VALUES[bits]), 255).buffer);
    return pixels[bits];
  };
  const stops = Array.from({ length: 9 }, (_, i) => colour(low + ((high - low) * i) / 8));
  return { pixel, stops, broken, zero, palette };
}
