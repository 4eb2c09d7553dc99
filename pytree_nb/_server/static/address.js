// @ts-check
// The view, kept in the URL's fragment so that Back, Forward and reloading work.

/** @import { App } from "../../_explorer/static/app.js" */

import { coalesced } from "../../_explorer/static/coalesced.js";
import { FIGURES } from "../../_explorer/static/map_figures.js";

const SETTLE_MS = 150; // A click on the map goes to a step and then opens a leaf, which is one move.

const STEPS = ["step", "secondStep"];

export class Address {
  /** Whether the page is on its way to the view in the URL. */
  reading = true;
  /** Whether the user has done anything since. If not, a change of the view is no place to go back to. */
  hasActed = false;
  timer = 0;

  /** @param {App} app */
  constructor(app) {
    this.app = app;
    /** @type {Record<string, string>} What the URL leaves out. */
    this.usual = {};
    this.read = coalesced(() => this.follow(), app.fail);
    window.addEventListener("popstate", this.read);
    const noteAction = () => {
      this.hasActed = true;
    };
    for (const type of ["pointerdown", "keydown", "input"]) window.addEventListener(type, noteAction, true);
  }

  /** @returns {Record<string, string>} */
  get view() {
    const { overview, views, table, pane, timeline } = this.app;
    const { map, treemap } = views;
    return {
      run: overview.run ?? "",
      view: views.name,
      step: String(overview.step ?? ""),
      record: String(overview.record),
      versus: overview.other ? String(overview.baseStep ?? "second") : "",
      secondStep: String(overview.secondStep ?? ""),
      search: table.listing.query,
      leaf: pane.path === null ? "" : `=${pane.path}`,
      plot: pane.path === null || overview.step === null ? "" : timeline.history.chosen,
      metric: timeline.chosenMetric,
      map: map.figure,
      of: map.second ? "second" : "",
      records: String(map.recorded),
      area: treemap.weight,
      colour: treemap.figure,
    };
  }

  write() {
    clearTimeout(this.timer);
    if (this.reading) return;
    const note = () => {
      const { view } = this;
      const before = new URLSearchParams(location.hash.slice(1));
      const differs = (/** @type {string} */ name) => view[name] !== this.usual[name];
      // The usual step is the latest, which may be another after a reload. So any chosen view names its step.
      const isPinned = view.step !== "" && (before.has("step") || Object.keys(view).some(differs));
      const own = Object.entries(view).filter(
        ([name]) => differs(name) || (STEPS.includes(name) && isPinned && view[name]),
      );
      const now = new URLSearchParams(own);
      if (String(now) === String(before)) return;
      // Each letter of a search is no place to go back to.
      if (before.has("search") && now.has("search")) before.set("search", view.search);
      const isNew = this.hasActed && String(now) !== String(before);
      history[isNew ? "pushState" : "replaceState"](null, "", `${location.search}#${now}`);
    };
    this.timer = setTimeout(note, SETTLE_MS);
  }

  async follow() {
    if (!("view" in this.usual)) this.usual = this.view;
    clearTimeout(this.timer);
    [this.reading, this.hasActed] = [true, false];
    try {
      await this.show({ ...this.usual, ...Object.fromEntries(new URLSearchParams(location.hash.slice(1))) });
    } finally {
      this.reading = false;
      this.write();
    }
  }

  /** @param {Record<string, string>} wanted */
  async show(wanted) {
    const { app } = this;
    const { views, timeline } = app;
    /** @param {string} name */
    const differs = (name) => wanted[name] !== this.view[name];
    views.map.figure = FIGURES.find(([figure]) => figure === wanted.map)?.[0] ?? "growth";
    views.map.second = wanted.of === "second";
    timeline.chosenMetric = wanted.metric;
    views.map.recorded = wanted.records !== "false";
    views.treemap.weight = wanted.area === "size" ? "size" : "bytes";
    views.treemap.figure = wanted.colour;
    if (differs("run")) await app.sweep.open(wanted.run || null);
    if (differs("leaf")) app.openLeaf(wanted.leaf ? wanted.leaf.slice(1) : null);
    if (wanted.step && (differs("step") || differs("record")))
      await timeline.pick(Number(wanted.step), wanted.record === "true");
    if (wanted.versus === "second" && wanted.secondStep && differs("secondStep"))
      await app.compare({ second: true, step: Number(wanted.secondStep) });
    if (differs("versus"))
      await app.compare(
        wanted.versus === "second" ? { second: true } : wanted.versus ? { step: Number(wanted.versus) } : {},
      );
    if (differs("search")) await app.find(wanted.search);
    if (wanted.plot) timeline.history.choose(wanted.plot);
    else timeline.paint();
    const view = views.offered.find(([name]) => name === wanted.view)?.[0] ?? "tree";
    if (differs("view") || views.picture) views.show(view);
  }
}
