// @ts-check
// The ways to see the leaves: as a tree, a list, a treemap or the map of a run. One is on show.

/** @import { App } from "./app.js" */

import { choice } from "./controls.js";
import { h, put } from "./dom.js";
import { RunMap } from "./run_map.js";
import { Treemap } from "./treemap.js";

/** @typedef {"tree" | "list" | "treemap" | "map"} ViewName */

/** @type {[ViewName, string][]} */
const VIEWS = [
  ["tree", "Tree"],
  ["list", "List"],
  ["treemap", "Treemap"],
  ["map", "Run map"],
];

export class Views {
  /** @type {RunMap | Treemap | null} What is on show in the table's place. */
  picture = null;
  signature = "";
  element = h("div.layout");

  /** @param {App} app */
  constructor(app) {
    this.app = app;
    this.map = new RunMap(app);
    this.treemap = new Treemap(app);
  }

  get offered() {
    return VIEWS.filter(([name]) => name !== "map" || this.app.overview.step !== null);
  }

  /** @returns {ViewName} */
  get name() {
    if (this.picture) return this.picture === this.map ? "map" : "treemap";
    return this.app.table.listing.flat ? "list" : "tree";
  }

  /** @param {ViewName} name */
  show(name) {
    const { table } = this.app;
    this.picture?.element.remove();
    this.picture = name === "map" ? this.map : name === "treemap" ? this.treemap : null;
    for (const part of [table.element, ...this.app.folds]) part.hidden = this.picture !== null;
    if (this.picture) table.element.after(this.picture.element);
    if (this.picture) this.picture.load();
    else table.relist({ flat: name === "list" });
    this.update();
    this.app.moved();
  }

  update() {
    const { offered } = this;
    const signature = JSON.stringify([offered, this.name]);
    if (signature !== this.signature)
      put(
        this.element,
        choice("Layout", offered, this.name, (name) => this.show(name)),
      );
    this.signature = signature;
    this.picture?.update();
  }

  close() {
    this.map.close();
    this.treemap.close();
  }
}
