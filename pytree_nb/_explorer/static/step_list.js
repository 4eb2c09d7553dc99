// @ts-check
// The list of a store's steps, with its search box and its headings.

/** @import { StepRow } from "./messages.js" */
/** @import { Drawn } from "./scroller.js" */
/** @import { StepSort } from "./step_order.js" */
/** @import { Timeline } from "./timeline.js" */

import { badge, button, heading, searchBox } from "./controls.js";
import { h, icon, put, startsIn } from "./dom.js";
import { bytes, clamp, leaves, number, whole } from "./format.js";
import { Scroller } from "./scroller.js";
import { digitsOf, isUnchecked, metricOf, searched, sorted } from "./step_order.js";

const SEARCH = {
  placeholder: "Step or tag",
  title: "The start of a step's number, part of a tag, or best, latest, tagged or nan. Enter goes there.",
};

/** @param {number | string | undefined} value */
function metricCell(value) {
  const odd = value !== undefined && !Number.isFinite(Number(value));
  return h(odd ? "div.cell.col-metric.broken-metric" : "div.cell.col-metric", {}, number(value, 4));
}

export class StepList {
  /** @type {StepRow[]} The steps that are listed, in their order. */
  rows = [];
  /** @type {StepSort} */
  sort = { column: "step", descending: false };
  signature = "";
  head = h("div.head");
  empty = h("div.empty", { hidden: true });

  /** @param {Timeline} timeline */
  constructor(timeline) {
    this.timeline = timeline;
    this.app = timeline.app;
    this.scroller = new Scroller({
      draw: (index) => this.draw(index),
      onPress: (index, event) => this.press(index, event),
    });
    this.search = searchBox(
      "Find a step",
      SEARCH,
      () => this.rearrange(),
      (key) => this.leaveSearch(key),
    );
    this.best = button("", () => this.goToBest(), { hidden: true });
    this.box = h(
      "div.steps",
      { role: "listbox", "aria-label": "Steps", tabindex: 0, onkeydown: (event) => this.key(event) },
      this.head,
      this.empty,
      this.scroller.element,
    );
    const tools = h("div.tools", {}, h("label.search", {}, icon("search"), this.search), this.best);
    this.element = h("div.step-list", {}, tools, this.box);
  }

  /** The metrics that get a column: the first, and the plotted one or else the second. */
  get columns() {
    const { listedMetrics: metrics, metric } = this.timeline;
    return [...new Set([...metrics.slice(0, 1), ...metrics.filter((x) => x === metric), ...metrics])].slice(0, 2);
  }

  paint() {
    const { steps } = this.timeline;
    const { columns } = this;
    if (!["step", "tags", ...columns.map((name) => `metric:${name}`)].includes(this.sort.column))
      this.sort = { column: "step", descending: false };
    this.rows = sorted(searched(steps, this.search.value), this.sort);
    this.empty.hidden = this.rows.length > 0;
    const none = steps.length ? `None of the ${whole(steps.length)} steps matches.` : "The run has no steps now.";
    put(this.empty, this.timeline.listed ? none : "Reading the steps…");
    this.element.style.setProperty("--pt-digits", String(whole(steps.at(-1)?.step ?? 0).length));
    this.paintHead(columns);
    this.scroller.resize(this.rows.length);
    this.scroller.paint();
  }

  /** @param {string[]} columns */
  paintHead(columns) {
    const { best } = this.timeline;
    const signature = JSON.stringify([columns, best, this.sort]);
    if (signature === this.signature) return;
    this.signature = signature;
    /** @type {(key: string, column: StepSort["column"], title: string, hint: string, first?: boolean) => Element} */
    const sorter = (key, column, title, hint, first = false) =>
      heading(key, title, hint, column === this.sort.column ? this.sort.descending : null, () => {
        this.sort = { column, descending: column === this.sort.column ? !this.sort.descending : first };
        this.rearrange();
      });
    put(
      this.head,
      sorter("step", "step", "Step", "Sort by step"),
      columns.map((name) => sorter("metric", `metric:${name}`, name, name, name === best?.[0] && !best[1])),
      sorter("tags", "tags", "Tags", "Put the best and the tagged steps first"),
    );
    const rule = best ? `best: ${best[1] ? "lowest" : "highest"} ${best[0]}` : "";
    this.best.hidden = !best;
    this.best.title = `Go to the ${rule}`;
    put(this.best, h("span", {}, rule));
  }

  /** After a new search or order, show the top; with neither, the current step. */
  rearrange() {
    this.scroller.element.scrollTop = 0;
    this.paint();
    if (!this.search.value && this.sort.column === "step" && !this.sort.descending) this.reveal();
  }

  get place() {
    return this.rows.findIndex(({ step }) => step === this.timeline.current);
  }

  reveal() {
    if (this.place >= 0) this.scroller.reveal(this.place);
  }

  /** @param {string} key */
  leaveSearch(key) {
    const typed = this.search.value.trim();
    const exact = this.rows.find(({ step, tags }) => String(step) === digitsOf(typed) || tags.includes(typed));
    const found = (typed === "best" && this.rows.find(({ best }) => best)) || exact || this.rows[0];
    if (key === "Enter" && typed && found) this.timeline.pick(found.step);
    this.box.focus({ preventScroll: true });
  }

  goToBest() {
    const best = this.timeline.steps.find((step) => step.best);
    if (best) this.timeline.choose(best.step);
    else this.app.fail(`No step has a number for ${this.timeline.best?.[0]}.`);
  }

  /**
   * @param {number} index
   * @returns {Drawn}
   */
  draw(index) {
    const { columns } = this;
    const entry = this.rows[index];
    const [chosen, base] = [entry.step === this.timeline.current, entry.step === this.app.overview.baseStep];
    const about = () => [
      `step ${whole(entry.step)}`,
      entry.tags.length > 0 && `tags: ${entry.tags.join(", ")}`,
      entry.error,
      entry.time && new Date(entry.time * 1000).toLocaleString(),
      entry.bytes !== null && bytes(entry.bytes),
      ...entry.metrics.map(([name, value]) => `${name} = ${value}`),
    ];
    const make = () =>
      h(
        chosen ? "div.row.opened" : "div.row",
        {
          role: "option",
          "aria-selected": String(chosen),
          "data-step": entry.step,
          title: about().filter(Boolean).join("\n"),
        },
        h("div.cell.col-step", {}, whole(entry.step)),
        columns.map((name) => metricCell(metricOf(entry, name))),
        h(
          "div.cell.col-tags",
          {},
          base && badge("changed", "before"),
          entry.error && badge("failed", "unreadable"),
          entry.nonfinite && badge("nan", "non-finite", `${leaves(entry.nonfinite)} with NaN or Inf`),
          isUnchecked(entry) && h("span.faint", { title: "It has not been searched for NaN and Inf" }, "unchecked"),
          entry.checkpoint && this.timeline.isMixed && badge("saved", "checkpoint", "It can be restored"),
          entry.record &&
            this.timeline.isMixed &&
            badge("record", "record", "Show the statistics that were recorded at this step"),
          entry.best && badge("added", "best"),
          entry.tags.map((tag) => badge("tied", tag, entry.tags.join(", "))),
          !chosen && !base && h("span.versus", { title: "Compare with this step (Shift-click)" }, "compare"),
        ),
      );
    return [JSON.stringify([entry, chosen, base, columns, this.timeline.isMixed]), make];
  }

  /**
   * @param {number} index
   * @param {MouseEvent} event
   */
  press(index, event) {
    this.box.focus({ preventScroll: true });
    const { step } = this.rows[index];
    if (event.shiftKey || startsIn(event, ".pt-versus")) this.app.compare({ step });
    else this.timeline.pick(step, Boolean(startsIn(event, ".pt-record")));
  }

  /** @param {KeyboardEvent} event */
  key(event) {
    const { page } = this.scroller;
    const by = { ArrowDown: 1, ArrowUp: -1, PageDown: page, PageUp: -page, End: Infinity, Home: -Infinity }[event.key];
    if (!by || !this.rows.length) return;
    event.preventDefault();
    event.stopPropagation();
    this.box.focus({ preventScroll: true });
    const from = this.place < 0 && by < 0 ? this.rows.length : this.place;
    this.timeline.pick(this.rows[clamp(from + by, 0, this.rows.length - 1)].step);
  }
}
