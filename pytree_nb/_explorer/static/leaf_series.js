// @ts-check
// One leaf's statistics over the steps of one run, as far as they have arrived.

/** @import { App } from "./app.js" */
/** @import { Point, SeriesRequest, StepRow } from "./messages.js" */

export class LeafSeries {
  /** @type {Point[]} */
  points = [];
  failed = false;

  /** @param {Omit<SeriesRequest, "after">} request */
  constructor(request) {
    this.request = request;
  }

  /**
   * Fetch one more slice, and give whether more follows. Slices leave the explorer free for other requests.
   * @param {App} app
   */
  async extend(app) {
    const after = this.points.at(-1)?.step ?? null;
    const slice = await app.transport.ask("series", { ...this.request, after }).catch((error) => {
      this.failed = true;
      throw error;
    });
    this.points = this.points.concat(slice.points);
    if (slice.outdated) app.check();
    return slice.more;
  }

  /**
   * The point of each step that has been read.
   * @param {StepRow[]} steps
   */
  at(steps) {
    const known = new Map(this.points.map((point) => [point.step, point]));
    const reached = this.points.at(-1)?.step ?? -Infinity;
    return steps.filter(({ step }) => step <= reached).map(({ step }) => known.get(step));
  }
}
