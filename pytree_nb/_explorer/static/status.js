// @ts-check
// The bottom line: what is listed and selected, the last message, and how much is still to be read.

/** @import { App } from "./app.js" */

import { button, iconButton } from "./controls.js";
import { h, put, startsIn } from "./dom.js";
import { count, leaves, whole } from "./format.js";

/** @typedef {"plain" | "faint" | "problem" | "found"} MessageKind The last two hold only for the moment. */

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

  /**
   * @param {string} text
   * @param {MessageKind} kind
   * @param {string} [line]
   */
  say(text, kind, line) {
    const copy = line && iconButton("copy", "Copy the line that ran", () => this.app.copy(line));
    put(this.message, h(`span.${kind}`, { title: text }, text), line && h("code", { title: line }, line), copy);
  }

  /** Take away an error or a finding, since what it was about has passed. */
  expire() {
    if (this.message.querySelector(".pt-problem, .pt-found")) put(this.message);
  }

  /**
   * Let an error expire at the user's next act, unless that is to copy its text.
   * @param {HTMLElement} root
   */
  watch(root) {
    root.addEventListener("mousedown", (event) => startsIn(event, ".pt-message") || this.expire(), true);
    root.addEventListener("input", () => this.expire(), true);
    root.addEventListener("keydown", (event) => event.ctrlKey || event.metaKey || this.expire(), true);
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
