// @ts-check
// A run's steps, which its list and its plot share, and moving from one to another.

/** @import { App } from "./app.js" */
/** @import { CurveRow, StepRow, StepsReply } from "./messages.js" */

import { coalesced } from "./coalesced.js";
import { h, put } from "./dom.js";
import { clamp } from "./format.js";
import { History } from "./history.js";
import { StepList } from "./step_list.js";
import { isMixed, isUnchecked } from "./step_order.js";

const [POLL_MS, REMOTE_POLL_MS] = [2000, 30000];

export class Timeline {
  /** @type {StepRow[]} */
  steps = [];
  /** @type {StepRow[]} Those of the run that is laid over the plots. */
  secondSteps = [];
  /** @type {CurveRow[]} */
  curves = [];
  /** @type {CurveRow[]} */
  secondCurves = [];
  /** The faults that a monitor has found, and what could not be read of the run's logs. */
  notes = h("div.log-notes");
  /** Whether it has both records and checkpoints. */
  isMixed = false;
  timer = 0;
  /** @type {StepsReply["best"]} */
  best = null;
  /** @type {string[]} The one that "best" goes by comes first. */
  metrics = [];
  /** @type {string[]} Those that a listed step has. The others were logged between the steps. */
  listedMetrics = [];
  /** The metric that the user chose, which the run may not have yet. */
  chosenMetric = "";
  /** The last list as text, or nothing before the first. */
  listed = "";
  /** @type {number | null} The step that the explorer is on its way to. */
  wanted = null;
  wantsRecord = false;
  /** @type {number | null} The step that the list was last scrolled to. */
  revealed = null;

  /** @param {App} app */
  constructor(app) {
    this.app = app;
    this.travel = coalesced(() => this.go(), app.failAndCheck);
    this.count = coalesced(() => this.countAll(), app.fail);
    this.list = new StepList(this);
    this.history = new History(this);
    this.element = h(
      "section.timeline",
      { hidden: true, "aria-label": "Timeline" },
      this.list.element,
      this.history.element,
    );
  }

  get current() {
    return this.wanted ?? this.app.overview.step;
  }

  get metric() {
    return this.metrics.includes(this.chosenMetric) ? this.chosenMetric : this.metrics[0];
  }

  async fetchSteps() {
    const { transport, overview } = this.app;
    this.accept(await transport.ask("steps", {}), true);
    this.count();
    const second = overview.secondRun === null ? null : await transport.ask("steps", { second: true });
    const fetched = JSON.stringify([second?.steps ?? [], second?.curves ?? []]);
    if (fetched === JSON.stringify([this.secondSteps, this.secondCurves])) return;
    [this.secondSteps, this.secondCurves] = [second?.steps ?? [], second?.curves ?? []];
    if (this.app.views.picture === this.app.views.map) this.app.views.map.load();
    this.history.load();
  }

  /** Look for changes for as long as the browser is open, and the less often the longer that takes. */
  watch(took = 0) {
    const { app } = this;
    const look = async () => {
      const start = performance.now();
      if (app.seen && !document.hidden && (app.overview.saved || app.overview.sweep)) {
        app.extension?.unasked?.();
        const found = await app.transport.ask("poll", {}).catch(app.fail);
        if (found?.changed) await app.check();
      }
      if (this.timer) this.watch(performance.now() - start);
    };
    this.timer = setTimeout(look, clamp(4 * took, app.overview.remote ? REMOTE_POLL_MS : POLL_MS, REMOTE_POLL_MS));
  }

  /** Another tool's run does not record its NaN, so the explorer looks, a slice at a time. */
  async countAll() {
    const { app } = this;
    while (app.seen && !app.paused && this.steps.some(isUnchecked))
      this.accept(await app.transport.ask("count", {}), false);
  }

  /**
   * @param {StepsReply} reply
   * @param {boolean} anew Whether these may be other steps than before.
   */
  accept(reply, anew) {
    const [{ steps, best, curves, notes }, listed] = [reply, JSON.stringify(reply)];
    if (listed === this.listed) return;
    const goesOn = this.steps.every((old, i) => old.version === steps[i]?.version);
    [this.steps, this.best, this.curves, this.listed] = [steps, best, curves, listed];
    put(
      this.notes,
      notes.map((note) => h("div.banner", {}, note)),
    );
    this.isMixed = isMixed(steps);
    const names = curves.map(({ name }) => name);
    this.metrics = [...new Set([...names.filter((name) => name === best?.[0]), ...names])];
    const atSteps = new Set(steps.flatMap((step) => step.metrics.map(([name]) => name)));
    this.listedMetrics = this.metrics.filter((name) => atSteps.has(name));
    if (anew && goesOn) this.history.fetch();
    else if (anew) this.history.load();
    if (anew && this.app.views.picture === this.app.views.map) this.app.views.map.load();
    this.paint();
  }

  /** Another run is open. Its steps may have the same numbers. */
  forget() {
    [this.steps, this.curves, this.listed, this.revealed] = [[], [], "", null];
    put(this.notes);
    this.history.load();
  }

  /** The list is scrolled only for another step, so that a new save does not move it under the user. */
  paint() {
    this.list.paint();
    if (this.revealed !== this.current && this.list.place >= 0) {
      this.revealed = this.current;
      this.list.reveal();
    }
    this.history.paint();
  }

  /**
   * @param {number} step
   * @param {boolean} record Whether to show its record, even if it has a checkpoint.
   */
  pick(step, record = false) {
    [this.wanted, this.wantsRecord, this.revealed] = [step, record, null];
    this.paint();
    return this.travel();
  }

  /**
   * Go to a step from outside the list, whose search must then not hide it.
   * @param {number} step
   */
  choose = (step) => {
    if (!this.list.rows.some((row) => row.step === step)) this.list.search.value = "";
    this.list.box.focus({ preventScroll: true });
    this.pick(step);
  };

  async go() {
    const step = this.wanted;
    if (step === null) return;
    try {
      await this.app.transport.ask("go", { step, record: this.wantsRecord });
      await this.app.table.load();
    } finally {
      if (this.wanted === step) this.wanted = null;
      this.paint();
    }
  }

  close() {
    clearTimeout(this.timer);
    this.timer = 0;
    this.history.close();
    this.list.scroller.close();
  }
}
