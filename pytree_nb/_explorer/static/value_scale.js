// @ts-check
// The vertical scale of a plot: linear, logarithmic, or logarithmic on both sides of zero.

/** @typedef {(number | undefined)[]} Series A value for each step, or none. */

const WIDE = 200; // Beyond this ratio, the smaller values of a linear plot lie within a pixel.

/**
 * The largest finite magnitude at each step, where that is not zero, in rising order.
 * @param {Series[]} series
 */
function magnitudes(series) {
  return series[0]
    .map((_, i) => Math.max(...series.map((s) => (Number.isFinite(s[i]) ? Math.abs(Number(s[i])) : 0))))
    .filter(Boolean)
    .sort((a, b) => a - b);
}

/** @param {Series[]} series */
function finiteValues(series) {
  return series.flat().map(Number).filter(Number.isFinite);
}

/**
 * Whether a linear scale would flatten much of a plot. Values that cross zero come near it by chance.
 * @param {Series[]} series
 */
export function needsLog(series) {
  const sizes = magnitudes(series);
  const positive = finiteValues(series).every((value) => value >= 0);
  return sizes[sizes.length - 1] > WIDE * sizes[positive ? 0 : sizes.length >> 1];
}

/**
 * At most five powers of ten from `low` to `high`, which are exponents.
 * @param {number} low
 * @param {number} high
 */
function decades(low, high) {
  const [first, last] = [Math.ceil(low - 1e-6), Math.floor(high + 1e-6)];
  const by = Math.max(1, Math.ceil((last - first) / 4));
  return Array.from({ length: Math.floor((last - first) / by) + 1 }, (_, i) => Number(`1e${first + i * by}`));
}

/**
 * `share` gives a value's height, from 0 to 1. Null if there is no finite value.
 * @param {Series[]} series
 * @param {boolean} log
 */
export function valueScale(series, log) {
  const values = finiteValues(series);
  if (!values.length) return null;
  const [least, most] = [Math.min, Math.max].map((pick) => values.reduce((a, b) => pick(a, b)));
  const kind = !log ? "linear" : least > 0 ? "log" : "symmetric log";
  const unit = magnitudes(series)[0] ?? 1;
  /** @type {(value: number) => number} */
  const forth = {
    linear: (/** @type {number} */ v) => v / 2, // halved, so that the span cannot overflow
    log: Math.log10,
    "symmetric log": (/** @type {number} */ v) => Math.sign(v) * (Math.log10(Math.abs(v) + unit) - Math.log10(unit)),
  }[kind];
  const [low, high] = [forth(least), forth(most)];
  /** @param {number} value */
  const share = (value) => (low === high ? 0.5 : (forth(value) - low) / (high - low));
  const middle = { linear: least / 2 + most / 2, log: 10 ** (low / 2 + high / 2), "symmetric log": 0 }[kind];
  const inner = [0, middle].find((value) => share(value) > 0.15 && share(value) < 0.85);
  const powers = kind === "log" ? decades(low, high) : [];
  if (log && least === 0 && most > 0) powers.push(0, ...decades(Math.log10(unit) + 0.5, Math.log10(most)));
  const ticks = powers.length > 2 ? powers : low === high ? [least] : [least, inner ?? [], most].flat();
  return { kind, share, ticks };
}
