// @ts-check
// A list of any length that keeps only its visible rows in the page.

import { h, startsIn } from "./dom.js";
import { clamp } from "./format.js";

/** @typedef {[signature: string, make: () => HTMLElement]} Drawn A row is made anew when its signature changes. */

const ROW = 22;
const TALLEST = 8e6; // Browsers cap an element's height; past this, scrolling is scaled.

export class Scroller {
  /**
   * `draw` gives null for a row that is not known yet.
   * @param {{ draw: (index: number) => Drawn | null, onScroll?: () => unknown, onResize?: () => void, onPress: (index: number, event: MouseEvent) => void }} handlers
   */
  constructor({ draw, onScroll, onResize, onPress }) {
    this.draw = draw;
    this.total = 0;
    /** @type {Map<number, { signature: string, element: HTMLElement }>} */
    this.shown = new Map();
    this.body = h("div.lines");
    this.element = h("div.scroller", { tabindex: -1 }, this.body);
    const moved = () => {
      this.paint();
      onScroll?.();
    };
    this.element.addEventListener("scroll", moved);
    // A row may be redrawn between press and release, which would swallow a click.
    this.element.addEventListener("mousedown", (event) => {
      const row = startsIn(event, "[data-index]");
      if (!row || event.button !== 0) return;
      event.preventDefault();
      onPress(Number(row.getAttribute("data-index")), event);
    });
    this.resizes = new ResizeObserver(() => {
      onResize?.();
      moved();
    });
    this.resizes.observe(this.element);
  }

  get height() {
    return this.element.clientHeight || 16 * ROW;
  }

  get page() {
    return Math.max(1, Math.floor(this.height / ROW));
  }

  get scale() {
    const full = this.total * ROW;
    return full > TALLEST ? (full - this.height) / (TALLEST - this.height) : 1;
  }

  /** The first visible row, and the one after the last. */
  get range() {
    const top = this.element.scrollTop * this.scale;
    return [Math.floor(top / ROW), Math.min(this.total, Math.ceil((top + this.height) / ROW))];
  }

  /** @param {number} total */
  resize(total) {
    this.total = total;
    this.body.style.height = `${Math.min(total * ROW, TALLEST)}px`;
  }

  /** @param {number} index */
  reveal(index) {
    const top = this.element.scrollTop * this.scale;
    this.element.scrollTop = clamp(top, (index + 1) * ROW - this.height, index * ROW) / this.scale;
    this.paint();
  }

  paint() {
    const [first, last] = this.range;
    const shift = this.element.scrollTop * (this.scale - 1);
    /** @type {typeof this.shown} */
    const kept = new Map();
    for (let index = Math.max(0, first - 2); index < Math.min(this.total, last + 2); index++) {
      const [signature, make] = this.draw(index) ?? ["", () => h("div.row.ghost")];
      const old = this.shown.get(index);
      const row = old?.signature === signature ? old : { signature, element: make() };
      row.element.dataset.index = String(index);
      row.element.style.top = `${index * ROW - shift}px`;
      kept.set(index, row);
    }
    for (const [index, row] of this.shown) if (kept.get(index) !== row) row.element.remove();
    let after = null;
    for (const { element } of [...kept.values()].reverse()) {
      if (!element.parentNode) this.body.insertBefore(element, after);
      after = element;
    }
    this.shown = kept;
  }

  close() {
    this.resizes.disconnect();
  }
}
