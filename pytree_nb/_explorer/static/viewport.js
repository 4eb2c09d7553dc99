// @ts-check
// The part of an array that a heatmap shows: two of its axes, zoomed and panned, at one place along the others.

import { clamp } from "./format.js";

/** @typedef {[number, number]} Pair One number for the rows, and one for the columns. */
/** @typedef {{ start: Pair, size: Pair }} Region */

const CELL_ASPECT = 2.6; // Zoomed in, cells are wider than tall, to hold their numbers.
const WIDEST_CELL = 130;

/**
 * @param {(i: number) => number} of
 * @returns {Pair}
 */
export function pair(of) {
  return [of(0), of(1)];
}

/**
 * Where on an element an event happened.
 * @param {Element} element
 * @param {MouseEvent} event
 * @returns {Pair}
 */
export function fractionOf(element, event) {
  const box = element.getBoundingClientRect();
  return [(event.clientY - box.top) / box.height, (event.clientX - box.left) / box.width];
}

/**
 * What a key does to a picture: zoom by a `factor`, or pan along the `signs`. Null for other keys.
 * @param {KeyboardEvent} event
 */
export function takeKey(event) {
  const factor = { "+": 1 / 2, "=": 1 / 2, "-": 2, 0: Infinity }[event.key];
  const signs = { ArrowUp: [-1, 0], ArrowDown: [1, 0], ArrowLeft: [0, -1], ArrowRight: [0, 1] }[event.key];
  if (!(factor || signs) || event.ctrlKey || event.metaKey) return null;
  event.preventDefault();
  event.stopPropagation();
  return { factor, signs };
}

/**
 * The factor by which the wheel zooms a picture, or null if it is to scroll the page.
 * @param {Element} picture
 * @param {WheelEvent} event
 */
export function takeWheel(picture, event) {
  // Someone scrolling through the notebook must not get caught here.
  if (!event.ctrlKey && !picture.matches(":focus")) return null;
  event.preventDefault();
  return 2 ** clamp((event.deltaY || event.deltaX) / (event.deltaMode ? 5 : 150), -1, 1);
}

export class Viewport {
  density = Infinity;
  /** Whether the user has picked the place along the other axes. */
  picked = false;
  /** @type {Region} */
  region = { start: [0, 0], size: [1, 1] };

  /**
   * @param {HTMLCanvasElement} canvas
   * @param {number[]} shape
   */
  constructor(canvas, shape) {
    this.canvas = canvas;
    this.shape = shape;
    // The two longest axes, the later ones among equals, say the most about a convolution kernel.
    const longest = shape.map((_, axis) => axis).sort((a, b) => shape[b] - shape[a] || b - a);
    const [first, second] = longest.slice(0, 2).sort((a, b) => a - b);
    /** @type {[number | null, number | null]} */
    this.axes = shape.length < 2 ? [null, 0] : [first, second];
    this.index = shape.map(() => 0);
    this.centre = pair((i) => this.extent[i] / 2);
  }

  get extent() {
    return this.axes.map((axis) => (axis === null ? 1 : this.shape[axis]));
  }

  /** The canvas in cell heights. Times `density`, it is the number of rows and columns in view. */
  get room() {
    return [this.canvas.clientHeight || 200, (this.canvas.clientWidth || 400) / CELL_ASPECT];
  }

  get fitting() {
    return Math.max(...this.extent.map((n, i) => n / this.room[i]));
  }

  sizes() {
    return pair((i) => clamp(Math.round(this.density * this.room[i]), 1, this.extent[i]));
  }

  /** Work out `region`, which stays within the array. */
  place() {
    const size = this.sizes();
    this.centre = pair((i) => clamp(this.centre[i], size[i] / 2, this.extent[i] - size[i] / 2));
    this.region = { size, start: pair((i) => Math.round(this.centre[i] - size[i] / 2)) };
  }

  /**
   * Zoom so that the point at `anchor`, a fraction of the canvas, stays where it is.
   * @param {number} factor
   * @param {Pair} anchor
   */
  zoom(factor, anchor) {
    const before = this.sizes();
    const density = Math.max(Math.min(this.density, this.fitting) * factor, CELL_ASPECT / WIDEST_CELL);
    this.density = density >= this.fitting ? Infinity : density;
    const after = this.sizes();
    this.centre = pair((i) => this.centre[i] + (anchor[i] - 0.5) * (before[i] - after[i]));
  }

  /** @param {Pair} by */
  pan(by) {
    this.centre = pair((i) => this.centre[i] + by[i]);
  }

  /**
   * @param {number} axis
   * @param {number} to
   */
  slide(axis, to) {
    [this.index, this.picked] = [this.index.with(axis, to), true];
  }

  /**
   * Zoom in on one value.
   * @param {number[]} index
   */
  goTo(index) {
    const at = this.axes.map((axis) => (axis === null ? 0 : index[axis]));
    [this.index, this.picked] = [index, true];
    this.centre = pair((i) => at[i] + 0.5);
    this.density = Math.min(this.fitting, CELL_ASPECT / 72);
  }

  /**
   * Show all of `axis` as the rows (0) or the columns (1).
   * @param {number} which
   * @param {number | null} axis
   */
  turn(which, axis) {
    const other = this.axes[1 - which] === axis ? this.axes[which] : this.axes[1 - which];
    this.axes = which ? [other, axis] : [axis, other];
    this.density = Infinity;
    this.centre = pair((i) => this.extent[i] / 2);
  }
}
