// @ts-check
// The part of a run's map that is in view, and the mouse and keys that move it.

/** @import { Pair, Region } from "./viewport.js" */

import { h } from "./dom.js";
import { clamp } from "./format.js";
import { fractionOf, pair, takeKey, takeWheel } from "./viewport.js";

const FEWEST = 4;

export class MapWindow {
  /** @type {Pair} */
  extent = [1, 1];
  /** @type {Pair} */
  start = [0, 0];
  /** @type {Pair} Infinity for all, however many there come to be. */
  size = [Infinity, Infinity];
  /** @type {Pair | null} */
  pointer = null;
  /** @type {{ from: Pair, start: Pair, moved: boolean } | null} */
  drag = null;

  /** @param {{ onMove: () => void, onPoint: () => void, onPick: (at: Pair) => unknown }} handlers */
  constructor({ onMove, onPoint, onPick }) {
    this.onMove = onMove;
    /** @param {Pair | null} at */
    const point = (at) => {
      this.pointer = at;
      if (at) this.dragTo(at);
      onPoint();
    };
    /** @type {HTMLCanvasElement} */
    this.canvas = h("canvas.canvas", {
      tabindex: 0,
      role: "img",
      "aria-label": "Map of the run. Plus and minus zoom, the arrows pan, 0 shows all.",
      onkeydown: (event) => this.key(event),
      onpointerdown: (event) => {
        if (event.button !== 0) return;
        this.drag = { from: fractionOf(this.canvas, event), start: this.region.start, moved: false };
        this.canvas.setPointerCapture(event.pointerId);
      },
      onpointermove: (event) => point(fractionOf(this.canvas, event)),
      onpointerleave: () => point(null),
      onpointerup: (event) => {
        if (this.drag?.moved === false) onPick(fractionOf(this.canvas, event));
      },
      onlostpointercapture: () => {
        this.drag = null;
      },
    });
    this.canvas.addEventListener("wheel", (event) => this.wheel(event), { passive: false });
  }

  /** @returns {Region} */
  get region() {
    const size = pair((i) => Math.round(Math.min(this.size[i], this.extent[i])));
    return { size, start: pair((i) => Math.round(clamp(this.start[i], 0, this.extent[i] - size[i]))) };
  }

  /**
   * @param {Pair} start
   * @param {Pair} size
   */
  show(start, size = this.size) {
    this.size = pair((i) => (size[i] < this.extent[i] ? size[i] : Infinity));
    this.start = start;
    this.onMove();
  }

  /**
   * @param {Pair} factors
   * @param {Pair} anchor The fraction of the canvas that stays where it is.
   */
  zoom(factors, anchor = [0.5, 0.5]) {
    const { start, size } = this.region;
    const next = pair((i) => Math.max(Math.min(this.size[i], size[i] + 0.5) * factors[i], Math.min(FEWEST, size[i])));
    this.show(
      pair((i) => start[i] + anchor[i] * (size[i] - Math.min(next[i], this.extent[i]))),
      next,
    );
  }

  /** @param {Pair} at */
  dragTo(at) {
    const { drag, canvas, region } = this;
    if (!drag) return;
    const by = pair((i) => drag.from[i] - at[i]);
    drag.moved ||= Math.hypot(by[0] * canvas.clientHeight, by[1] * canvas.clientWidth) > 4;
    if (drag.moved) this.show(pair((i) => drag.start[i] + by[i] * region.size[i]));
  }

  /** @param {WheelEvent} event */
  wheel(event) {
    const factor = takeWheel(this.canvas, event);
    if (factor) this.zoom([event.shiftKey ? 1 : factor, factor], fractionOf(this.canvas, event));
  }

  /** @param {KeyboardEvent} event */
  key(event) {
    const { factor, signs } = takeKey(event) ?? {};
    const { start, size } = this.region;
    if (factor) this.zoom([factor, factor]);
    if (signs) this.show(pair((i) => start[i] + signs[i] * Math.ceil(size[i] / 5)));
  }
}
