// @ts-check
// What every plot over steps has: its two scales, and its axes.

/** @import { Series } from "./value_scale.js" */

import { svg } from "./dom.js";
import { apart, whole } from "./format.js";
import { valueScale } from "./value_scale.js";

/**
 * The stretches of consecutive places below `length` that pass a test.
 * @param {number} length
 * @param {(i: number) => boolean} test
 */
export function runsOf(length, test) {
  /** @type {number[][]} */
  const runs = [[]];
  for (let i = 0; i < length; i++) {
    if (test(i)) runs[runs.length - 1].push(i);
    else runs.push([]);
  }
  return runs.filter((run) => run.length);
}

/**
 * @param {string} kind
 * @param {number} x
 * @param {number} y
 * @param {string} anchor
 * @param {string} content
 */
export function text(kind, x, y, anchor, content) {
  return svg(`text.${kind}`, { x, y, "text-anchor": anchor }, content);
}

export class Frame {
  /**
   * @param {Series[]} series All the values that it has to hold.
   * @param {number[]} ends The first and the last step of each line.
   * @param {{ width: number, height: number, log: boolean }} view
   */
  constructor(series, ends, { width, height, log }) {
    this.scale = valueScale(series, log);
    this.first = Math.min(...ends);
    this.last = Math.max(...ends);
    this.labels = apart(this.scale?.ticks ?? []);
    this.left = 12 + 6.2 * Math.max(7, ...this.labels.map((label) => label.length));
    this.right = width - 12;
    this.top = 26;
    this.bottom = height - 26;
    this.middle = (this.left + this.right) / 2;
  }

  /** @param {number} step */
  across(step) {
    const span = this.last - this.first;
    return span ? this.left + ((step - this.first) / span) * (this.right - this.left) : this.middle;
  }

  /** @param {number | undefined} value */
  y(value) {
    return this.bottom - (this.scale?.share(Number(value)) ?? 0) * (this.bottom - this.top);
  }

  axes() {
    const { scale, left, right, bottom, first, last } = this;
    return [
      scale?.ticks.map((value, i) => [
        svg("path.grid", { d: `M${left} ${this.y(value)}H${right}` }),
        text("tick", left - 6, this.y(value) + 3.5, "end", this.labels[i]),
      ]),
      text("tick.step-tick", left, bottom + 21, "start", whole(first)),
      last > first && text("tick.step-tick", right, bottom + 21, "end", whole(last)),
    ];
  }
}
