// @ts-check
// Below the heatmap of a difference: the rows that changed most. A click goes to one.

/** @import { Heatmap } from "./heatmap.js" */
/** @import { TopRow } from "./messages.js" */

import { coalesced } from "./coalesced.js";
import { h, put } from "./dom.js";
import { number, whole } from "./format.js";

export class TopRows {
  /** The leaf and the axis that it was last asked for. */
  signature = "";
  element = h("div.top-rows", { role: "group", "aria-label": "The rows that changed most" });

  /** @param {Heatmap} heatmap */
  constructor(heatmap) {
    this.heatmap = heatmap;
    this.load = coalesced(
      () => this.fetch(),
      () => put(this.element), // the heatmap says what is wrong
    );
  }

  get request() {
    const { path, side, viewport, app } = this.heatmap;
    const axis = viewport.axes[0] ?? viewport.axes[1];
    return side === "difference" && axis !== null && !app.transport.frozen ? { path, axis } : null;
  }

  follow() {
    const signature = JSON.stringify(this.request);
    if (signature === this.signature) return;
    this.signature = signature;
    put(this.element);
    this.load();
  }

  async fetch() {
    const { request, signature } = this;
    if (!request) return;
    const { rows } = await this.heatmap.app.transport.ask("topRows", request);
    if (signature !== this.signature || !rows.length) return;
    put(
      this.element,
      h("span.faint", {}, "Changed most"),
      rows.map((row) => this.button(request.axis, row)),
    );
  }

  /**
   * @param {number} axis
   * @param {TopRow} row
   */
  button(axis, { index, label, share }) {
    const figure = share === null ? "NaN or Inf" : `${number(100 * Number(share), 2)}%`;
    return h(
      "button.button",
      {
        title: `Go to index ${whole(index)} of axis ${axis}. The figure is its share of the squared change.`,
        onclick: () => this.heatmap.goToRow(axis, index),
      },
      h("span", {}, String(index)),
      label !== null && h("bdi.token", {}, label),
      h("span.faint", {}, figure),
    );
  }
}
