// @ts-check
// Cutting a rectangle into parts of given areas that are near to squares (Bruls, Huizing and van Wijk, 2000).

/** @typedef {{ x: number, y: number, width: number, height: number }} Box */

/**
 * A box for each weight. The weights must fall.
 * @param {number[]} weights
 * @param {Box} box
 */
export function squarify(weights, { x, y, width, height }) {
  /** @type {Box[]} */
  const boxes = [];
  let left = weights.reduce((a, b) => a + b, 0);
  while (boxes.length < weights.length) {
    const [first, upright] = [boxes.length, width >= height];
    const [side, room] = upright ? [height, width] : [width, height];
    /** @type {(sum: number, last: number) => number} */
    const worstShape = (sum, last) => {
      const thickness = (room * sum) / left;
      return Math.max((side * weights[first]) / sum / thickness, thickness / ((side * weights[last]) / sum));
    };
    let [sum, stop] = [weights[first], first + 1];
    while (stop < weights.length && worstShape(sum + weights[stop], stop) <= worstShape(sum, stop - 1))
      sum += weights[stop++];
    const thickness = (room * sum) / left;
    for (let i = first, along = 0; i < stop; along += (side * weights[i++]) / sum) {
      const length = (side * weights[i]) / sum;
      if (upright) boxes.push({ x, y: y + along, width: thickness, height: length });
      else boxes.push({ x: x + along, y, width: length, height: thickness });
    }
    if (upright) [x, width] = [x + thickness, width - thickness];
    else [y, height] = [y + thickness, height - thickness];
    left -= sum;
  }
  return boxes;
}
