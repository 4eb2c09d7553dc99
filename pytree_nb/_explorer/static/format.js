// @ts-check
// Numbers as short text. The explorer sends NaN and the infinities as strings, which JSON can hold.

/**
 * @param {number | string | null | undefined} value
 * @param {number} digits
 */
export function number(value, digits = 3) {
  if (value === null || value === undefined) return "";
  const x = Number(value);
  if (Number.isNaN(x)) return "NaN";
  if (!Number.isFinite(x)) return x > 0 ? "Inf" : "−Inf";
  const size = Math.abs(x);
  let text = "";
  if (Number.isInteger(x) && size < 1e9) text = String(x);
  else if (size >= 10 ** Math.max(7, digits) || size < 1e-3)
    text = x.toExponential(Math.max(1, digits - 2)).replace("e+", "e");
  else text = size >= 10 ** (digits - 1) ? x.toFixed(0) : x.toPrecision(digits);
  return text.replaceAll("-", "−");
}

/**
 * The texts of some numbers, with as many digits as it takes to tell them apart, up to `most`.
 * @param {(number | string | null | undefined)[]} values
 * @param {number} most
 */
export function apart(values, most = 7) {
  const distinct = new Set(values.map(Number)).size;
  for (let digits = 3; ; digits++) {
    const texts = values.map((value) => number(value, digits));
    if (digits >= most || new Set(texts.map((text) => Number(text.replaceAll("−", "-")))).size >= distinct)
      return texts;
  }
}

/** @param {number} n */
export function whole(n) {
  return n.toLocaleString("en-US");
}

/**
 * @param {number} n
 * @param {number} base
 * @param {string[]} units
 */
function scaled(n, base, units) {
  let unit = 0;
  while (n >= 999.5 && unit < units.length - 1) [n, unit] = [n / base, unit + 1];
  return (unit ? n.toPrecision(3) : String(n)) + units[unit];
}

/** @param {number} n */
export function count(n) {
  return scaled(n, 1000, ["", "K", "M", "B", "T"]);
}

/** @param {number} n */
export function bytes(n) {
  return scaled(n, 1024, [" B", " KiB", " MiB", " GiB", " TiB"]);
}

/** @param {number} share */
export function percent(share) {
  if (share > 0 && share < 0.001) return "<0.1%";
  return `${(share * 100).toFixed(share >= 0.0995 || share === 0 ? 0 : 1)}%`;
}

/** @param {number[]} shape */
export function shapeText(shape) {
  return shape.join(shape.length > 2 ? "×" : " × ") || "scalar";
}

/**
 * @param {number} n
 * @param {string} one
 * @param {string} many
 */
export function plural(n, one, many = `${one}s`) {
  return `${whole(n)} ${n === 1 ? one : many}`;
}

/** @param {number} n */
export function leaves(n) {
  return plural(n, "leaf", "leaves");
}

/**
 * @param {number} value
 * @param {number} low
 * @param {number} high
 */
export function clamp(value, low, high) {
  return Math.max(low, Math.min(high, value));
}
