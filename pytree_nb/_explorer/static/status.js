// @ts-check
// The bottom line: what is listed and selected, the last message, and how much is still to be read.

/** @import { App } from "./app.js" */

import { button, iconButton } from "./controls.js";
import { h, put } from "./dom.js";
import { count, leaves, whole } from "./format.js";

export class Status {
  signature = "";
  tally = h("div.tally");
  message = h("div.message", { role: "status" });

  /** @param {App} app */
  constructor(app) {
    this.app = app;
    this.progress = button("", () => app.togglePause(), { title: "Pause or resume" });
    this.element = h(
      "div.status",
      {},
      this.tally,
      this.message,
      this.progress,
      iconButton("keys", "Keys", () => app.toggleHelp()),
    );
  }

  paint() {
    const { app } = this;
    const { selected, pending, total } = app.overview;
    const { matched, note } = app.table;
    const narrowed = matched.count < total.count && `${leaves(matched.count)} shown, ${count(matched.size)} params`;
    const signature = JSON.stringify([note, narrowed, selected]);
    if (signature !== this.signature) {
      const clear = () => app.transport.ask("untick", {}).then(app.table.load, app.fail);
      put(
        this.tally,
        h("span", {}, [note, narrowed].filter(Boolean).join(": ")),
        selected > 0 && [h("b", {}, `${whole(selected)} selected`), iconButton("close", "Clear the selection", clear)],
      );
    }
    this.signature = signature;
    this.progress.hidden = !pending;
    this.progress.textContent = `${app.paused ? "Paused" : "Reading"}: ${whole(pending)} to go`;
  }
}
