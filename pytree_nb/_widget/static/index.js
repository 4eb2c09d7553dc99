// @ts-check
// The browser in a notebook: the explorer's page, with actions and undo added to it.

/** @import { Extension } from "../../_explorer/static/app.js" */
/** @import { RowsReply, PageOverview } from "../../_explorer/static/messages.js" */
/** @import { FormSpec } from "./forms.js" */
/** @import { Model, Wait } from "./kernel.js" */
/** @import { Done, NotebookPage } from "./messages.js" */

import { App } from "../../_explorer/static/app.js";
import { button } from "../../_explorer/static/controls.js";
import { h, put } from "../../_explorer/static/dom.js";
import { Drawer } from "./actions.js";
import { FORMS } from "./forms.js";
import { Kernel, restoreHearing } from "./kernel.js";

/** @type {[string, string][]} */
const KEYS = [
  ["M S R D", "map, save, restore, compare"],
  ["U", "undo"],
];
const WAITS = {
  silent:
    "No answer from the kernel, so these figures may be old. If a cell is running, this will go on when it ends. If the kernel was stopped or restarted, run this cell again.",
  slow: "The kernel is still working on this. If it was stopped or restarted, run this cell again.",
};

/**
 * @param {RowsReply} page
 * @returns {page is NotebookPage}
 */
function isFromNotebook(page) {
  return "notebook" in page;
}

/** @implements {Extension} */
export class Notebook {
  /** @type {Wait} */
  waiting = null;
  /** Whether the page has asked on its own since the user last touched it. */
  unattended = false;
  /** Whether code has run since the open leaf was read. It is read again even if the table is not. */
  paneIsOld = false;
  scope = "";
  banner = h("div.banner", { role: "alert", hidden: true });

  /** @param {Model} model */
  constructor(model) {
    const first = model.get("_first");
    this.state = first.notebook;
    this.kernel = new Kernel(model, { onEvent: (event) => this.heard(event), onWait: (state) => this.wait(state) });
    this.app = new App(this.kernel, first);
    this.drawer = new Drawer(this);
    this.undoButton = button("Undo", () => this.undo());
    this.forms = this.state.actions ? FORMS : [];
    this.keys = this.state.actions ? KEYS : [];
    this.verbs = this.forms.map((form) =>
      button(form.title, () => this.openForm(this.drawer.form === form ? null : form)),
    );
    this.tools = this.state.actions ? [h("span.verbs", {}, this.verbs)] : [];
    this.panels = [this.banner, this.drawer.element];
    this.buttons = [this.undoButton];
    for (const type of ["mousedown", "keydown", "input", "scroll"])
      this.app.element.addEventListener(type, () => this.attend(), true);
    this.app.start(this);
  }

  /**
   * @param {RowsReply} page
   * @param {PageOverview | null} old
   */
  update(page, old) {
    const { overview } = page;
    const { refresh, table } = this.app;
    if (isFromNotebook(page)) this.state = page.notebook;
    if (old && old.epoch !== overview.epoch) this.drawer.moved(old.location, overview.location);
    else if (this.paneIsOld) this.app.pane.load();
    this.paneIsOld = false;
    const scope = JSON.stringify([overview.epoch, overview.ticks, table.listing.query, table.listing.broken]);
    if (scope !== this.scope) this.drawer.edited();
    this.scope = scope;
    this.undoButton.hidden = !this.state.undo;
    this.undoButton.title = `Undo the ${this.state.undo}`;
    refresh.classList.toggle("pt-stale", this.state.stale);
    refresh.title = this.state.stale ? "A cell has run since this was read. Read it again" : "Read the source again";
  }

  /** @param {string} event */
  heard(event) {
    this.unattended = event !== "connection";
    if (event !== "stale") this.app.table.load();
    else {
      // After a cell, a variable may hold another tree, and a path may lead to another file.
      this.paneIsOld = true;
      this.app.loadWhenSeen();
      this.drawer.withdrawRetries();
    }
  }

  unasked() {
    this.unattended ||= !this.kernel.waiting.size;
  }

  attend() {
    if (!this.unattended) return;
    this.unattended = false;
    this.wait(this.waiting);
  }

  /**
   * Show or hide the banner. What the page asked on its own may wait behind a cell without one.
   * @param {Wait} state
   */
  wait(state) {
    this.waiting = state;
    this.banner.hidden = state === null || this.unattended;
    if (state) put(this.banner, WAITS[state]);
  }

  /** @param {FormSpec | null} form */
  openForm(form) {
    this.drawer.open(form);
    for (const [i, verb] of this.verbs.entries()) verb.setAttribute("aria-pressed", String(FORMS[i] === form));
    if (form === null) this.app.table.element.focus({ preventScroll: true });
  }

  /** @param {Done} done */
  async report({ message, line }) {
    await this.app.table.load();
    this.app.say(message, "plain", line);
  }

  undo() {
    return this.kernel.ask("undo", {}).then((done) => this.report(done), this.app.fail);
  }

  /**
   * @param {string} key
   * @param {boolean} typing
   */
  key(key, typing) {
    const form = this.forms.find(({ letter }) => letter === key);
    if (key === "Escape" && this.drawer.form) this.openForm(null);
    else if (key === "u" && !typing && this.state.undo) this.undo();
    else if (form && !typing) this.openForm(form);
    else return false;
    return true;
  }
}

/**
 * anywidget's entry. It gives a function that cleans up.
 * @param {{ model: Model, el: HTMLElement }} context
 */
export async function render({ model, el }) {
  await restoreHearing(model);
  const { app, kernel } = new Notebook(model);
  const still = `.${model.get("_still")}`;
  el.append(app.element, h("style", {}, `${still}, .jp-OutputArea-child:has(${still}) { display: none }`));
  return () => {
    app.close();
    kernel.close();
  };
}
