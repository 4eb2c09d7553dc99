// @ts-check
// The tree table. The explorer owns the rows; this asks for those in view and sends what was folded.

/** @import { App } from "./app.js" */
/** @import { Column } from "./columns.js" */
/** @import { Listing, RowsReply, PageRow, SortKey, Ticked } from "./messages.js" */
/** @import { Drawn } from "./scroller.js" */

import { coalesced } from "./coalesced.js";
import { CHANGE_COLUMNS, COMPARE_COLUMNS, nameCell, TREE_COLUMNS } from "./columns.js";
import { button, heading } from "./controls.js";
import { h, put, startsIn } from "./dom.js";
import { clamp } from "./format.js";
import { cutter } from "./path_name.js";
import { Scroller } from "./scroller.js";
import { command } from "./table_keys.js";

const MARGIN = 24; // rows fetched beyond each edge of the view
// In pixels: a character, the name that always fits, and a table that keeps shapes and histograms.
const [CHARACTER, USUAL_NAME, FEWEST_COLUMNS] = [7.3, 170, 570];
const READABLE_NAME = 320; // pixels, to which even the shapes give way
const BADGE = 9; // characters

export class Table {
  /** @param {App} app */
  constructor(app) {
    this.app = app;
    /** @type {Listing} */
    this.listing = { query: "", sort: null, descending: false, flat: false, broken: false, base: "auto", folds: {} };
    /** @type {Map<number, PageRow>} */
    this.rows = new Map();
    this.matched = app.first.matched;
    this.note = app.first.note;
    this.columns = TREE_COLUMNS;
    this.headSignature = "";
    this.version = 0; // of the listing; a reply to an older one is dropped
    this.answered = 0;
    this.cursor = 0;
    /** @type {string | null} The id of the row that the cursor stays on when rows move. */
    this.follow = null;
    this.turn = Promise.resolve();
    this.load = coalesced(() => this.fetch(), app.fail);
    this.scroller = new Scroller({
      draw: (index) => this.draw(index),
      onScroll: () => this.covered || this.load(),
      onResize: () => this.fitNames([...this.rows.values()]),
      onPress: (index, event) => this.press(index, event),
    });
    this.head = h("div.head", { role: "row" });
    this.cut = cutter([]);
    this.longest = 0;
    this.showAll = button("Show all leaves", () => {
      app.search.value = "";
      this.filter({ query: "", broken: false });
    });
    this.empty = h("div.empty", { hidden: true });
    this.element = h(
      "div.table",
      {
        role: "treegrid",
        "aria-label": "Leaves",
        "aria-multiselectable": "true",
        tabindex: 0,
        onkeydown: (event) => this.key(event),
      },
      this.head,
      this.scroller.element,
      this.empty,
    );
  }

  get covered() {
    const [first, last] = this.scroller.range;
    return last <= first || (this.rows.has(first) && this.rows.has(last - 1));
  }

  async fetch(work = false) {
    const { version, cursor } = this;
    const [first] = this.scroller.range;
    const start = Math.max(0, first - MARGIN);
    const find = this.follow;
    const page = await this.app.transport.ask("rows", {
      listing: this.listing,
      start,
      count: this.scroller.page + 2 * MARGIN + 1,
      visible: [first, first + this.scroller.page + 1],
      find,
      work,
    });
    if (version !== this.version) return;
    if (page.found !== null && cursor === this.cursor && find === this.follow) this.cursor = page.found;
    this.answered = version;
    this.accept(page);
  }

  /** @param {RowsReply} page */
  accept(page) {
    this.rows = new Map(page.rows.map((row, i) => [page.start + i, row]));
    this.cursor = clamp(this.cursor, 0, Math.max(0, page.total - 1));
    this.matched = page.matched;
    this.note = page.note;
    this.scroller.resize(page.total);
    this.element.setAttribute("aria-rowcount", String(page.total));
    this.empty.hidden = page.total > 0;
    put(this.empty, h("p", {}, page.problem), page.overview.total.count > 0 && this.showAll);
    this.fitNames(page.rows);
    this.app.update(page);
    this.paint();
    if (!this.covered) this.load();
  }

  /**
   * Make room for the longest name so far, so that columns do not come and go as one scrolls.
   * @param {PageRow[]} rows
   */
  fitNames(rows) {
    this.cut = cutter(rows.map(({ name }) => name));
    const lengths = rows.map(({ name, depth, status, nan, inf, twins }) => {
      const badges = [status, nan, inf, twins].filter(Boolean).length;
      return name.length + 2 * depth + BADGE * badges;
    });
    this.longest = Math.max(this.longest, ...lengths);
    const most = Math.max(this.element.offsetWidth - FEWEST_COLUMNS, READABLE_NAME - USUAL_NAME);
    const spare = Math.min(this.longest * CHARACTER - USUAL_NAME, most);
    this.element.style.setProperty("--pt-spare", `${Math.max(0, Math.round(spare))}px`);
  }

  /** @param {Partial<Pick<Listing, "query" | "broken">>} changes */
  filter(changes) {
    return this.relist({ ...changes, base: "auto", folds: {} });
  }

  /**
   * Change what is listed. Unless `stay`, go back to the top.
   * @param {Partial<Listing>} changes
   * @param {boolean} stay
   */
  relist(changes, stay = false) {
    this.listing = { ...this.listing, ...changes };
    this.version++;
    if (!stay) this.longest = 0;
    this.element.setAttribute("aria-busy", "true");
    if (!stay) [this.cursor, this.follow, this.scroller.element.scrollTop] = [0, null, 0];
    return this.load();
  }

  paint() {
    this.columns = this.app.overview.other ? COMPARE_COLUMNS : TREE_COLUMNS;
    this.paintHead();
    this.scroller.paint();
    this.element.setAttribute("aria-busy", String(this.answered !== this.version));
    this.element.setAttribute("aria-activedescendant", `pt-${this.app.id}-${this.cursor}`);
  }

  paintHead() {
    const { sort, descending } = this.listing;
    const signature = JSON.stringify([sort, descending, this.columns.length, this.matched.tick]);
    if (signature === this.headSignature) return;
    this.headSignature = signature;
    /** @param {Omit<Column, "cell">} column */
    const sorter = ({ key, title, hint }) =>
      heading(key, title, hint, key === sort ? descending : null, () => this.sortBy(key));
    const all = this.tickBox(this.matched.tick);
    all.addEventListener("click", () => this.tickAll());
    put(this.head, all, sorter({ key: "name", title: "Name" }), this.columns.map(sorter));
  }

  /**
   * A column's first click puts the notable end on top, the second the other, the third undoes.
   * @param {SortKey} key
   */
  sortBy(key) {
    const first = !["name", "dtype", "cosine"].includes(key);
    const { sort, descending } = this.listing;
    if (sort !== key) return this.relist({ sort: key, descending: first });
    return this.relist(descending === first ? { descending: !first } : { sort: null });
  }

  /** @param {Ticked} state */
  tickBox(state) {
    return h("div.tick-cell", { role: "checkbox", "aria-label": "Select", "aria-checked": state }, h("span.box"));
  }

  /**
   * @param {number} index
   * @returns {Drawn | null}
   */
  draw(index) {
    const row = this.rows.get(index);
    if (!row) return null;
    const marks = [
      index === this.cursor && "cursor",
      row.open !== undefined ? "group" : row.path === this.app.pane.path && "opened",
      row.same && "same",
    ];
    // A value takes the room of the columns that would say nothing about it.
    const columns = row.value === undefined ? this.columns : row.change === null ? [] : CHANGE_COLUMNS;
    const pieces = this.cut(row.name);
    const make = () =>
      h(
        `div.${["row", ...marks.filter(Boolean)].join(".")}`,
        {
          id: `pt-${this.app.id}-${index}`,
          role: "row",
          "data-id": row.id,
          "aria-level": row.depth + 1,
          "aria-rowindex": index + 1,
          "aria-expanded": row.open === undefined ? null : String(row.open),
          "aria-selected": String(row.tick === "true"),
        },
        this.tickBox(row.tick),
        nameCell(row, pieces),
        columns.map(({ key, cell }) => h(`div.cell.col-${key}`, { role: "gridcell" }, cell(row))),
      );
    return [JSON.stringify([row, marks, pieces, columns.length]), make];
  }

  /**
   * @param {number} index
   * @param {MouseEvent} event
   */
  press(index, event) {
    const row = this.rows.get(index);
    if (!row) return;
    this.element.focus({ preventScroll: true });
    const from = this.follow ?? this.rows.get(this.cursor)?.id ?? row.id;
    [this.cursor, this.follow] = [index, row.id];
    if (row.path !== undefined && startsIn(event, ".pt-copy")) this.app.copyLeaf(row.path);
    else if (event.shiftKey) this.tick([from, row.id], true);
    else if (startsIn(event, ".pt-tick-cell") || event.ctrlKey || event.metaKey)
      this.tick([row.id], row.tick !== "true");
    else if (row.path === undefined) this.fold(row, !row.open);
    else this.app.openLeaf(row.path);
    this.paint();
  }

  /**
   * @param {PageRow} row
   * @param {boolean} open
   */
  fold(row, open) {
    if (row.open === undefined) return;
    this.follow = row.id;
    return this.relist({ folds: { ...this.listing.folds, [row.id]: open } }, true);
  }

  /** @param {boolean} open */
  foldAll(open) {
    return this.relist({ base: open ? "open" : "closed", folds: {} });
  }

  /**
   * `ids` are the ends of a run of rows, or null for all that are listed.
   * @param {string[] | null} ids
   * @param {boolean} on
   */
  async tick(ids, on) {
    await this.app.transport.ask("tick", { listing: this.listing, ids, on }).catch(this.app.fail);
    await this.load();
  }

  tickAll() {
    return this.tick(null, this.matched.tick !== "true");
  }

  /** @param {number} index */
  async moveTo(index) {
    this.cursor = clamp(index, 0, this.scroller.total - 1);
    this.follow = null;
    this.scroller.reveal(this.cursor);
    if (!this.rows.has(this.cursor)) await this.load();
    const row = this.rows.get(this.cursor);
    this.follow = row?.id ?? null;
    if (row?.path !== undefined && this.app.pane.path !== null) this.app.openLeaf(row.path);
    this.paint();
  }

  /**
   * @param {PageRow} row
   * @param {number} step
   */
  async extend(row, step) {
    await this.moveTo(this.cursor + step);
    await this.tick([row.id, this.follow ?? row.id], true);
  }

  /** @param {KeyboardEvent} event */
  key(event) {
    const pressesButton = event.target !== this.element && ["Enter", " "].includes(event.key);
    const act = !pressesButton && command(this, event);
    if (!act) return;
    this.element.focus({ preventScroll: true });
    event.preventDefault();
    event.stopPropagation();
    // Keys take turns, each acting on the rows that the one before it brought about.
    this.turn = this.turn.then(async () => {
      if (this.answered !== this.version) await this.load();
      if (!this.rows.has(this.cursor)) await this.moveTo(this.cursor);
      const row = this.rows.get(this.cursor);
      if (row) await act(row);
    });
  }
}
