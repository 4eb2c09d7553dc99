// @ts-check
// The drawer for compare, map, save and restore. The kernel writes each one's line of Python.

/** @import { LeafSide } from "../../_explorer/static/messages.js" */
/** @import { Field, FormSpec } from "./forms.js" */
/** @import { Notebook } from "./index.js" */
/** @import { MappedLeaf, MapPreview, Notice, RetryOptions } from "./messages.js" */

import { coalesced } from "../../_explorer/static/coalesced.js";
import { healthBadges } from "../../_explorer/static/columns.js";
import { button, iconButton, textInput } from "../../_explorer/static/controls.js";
import { h, put } from "../../_explorer/static/dom.js";
import { number, whole } from "../../_explorer/static/format.js";
import { specText } from "../../_explorer/static/pane.js";

/** @typedef {"preview" | "apply"} Stage */

/** @param {LeafSide} side */
function previewCells(side) {
  return [specText(side), side.stats ? `${number(side.stats.mean)} ± ${number(side.stats.std)}` : ""];
}

/** @param {MappedLeaf} leaf */
function previewRow({ path, before, after }) {
  const was = previewCells(before);
  const cells = previewCells(after).map((now, i) =>
    was[i] === now ? h("td.faint", {}, now) : h("td", {}, h("span.faint", {}, `${was[i]} → `), now),
  );
  return h("tr", {}, h("td", {}, path, healthBadges({ nan: after.stats?.nan, inf: after.stats?.inf })), cells);
}

/** @param {MapPreview} preview */
function previewTable({ leaves, more }) {
  return h(
    "table.preview",
    {},
    leaves.map(previewRow),
    more > 0 && h("tr", {}, h("td.faint", {}, `and ${whole(more)} more`)),
  );
}

export class Drawer {
  /** @type {FormSpec | null} */
  form = null;
  /** @type {Record<string, HTMLInputElement>} */
  inputs = {};
  /**
   * What retries have added. It was offered for these fields and leaves, and goes when they change.
   * @type {RetryOptions}
   */
  options = {};
  edits = 0;
  running = false;
  line = h("code.python");
  scope = h("span.faint");
  outcome = h("div.outcome");
  retries = h("div.retries");
  apply = h("button.button.primary");
  reset = iconButton("close", "Drop the options of the retry", () => this.setOptions({}));

  /** @param {Notebook} notebook */
  constructor(notebook) {
    this.notebook = notebook;
    this.app = notebook.app;
    this.describe = coalesced(() => this.fetchLine(), this.app.fail);
    this.element = h("form.drawer", {
      hidden: true,
      onsubmit: (event) => this.submit(event),
      oninput: () => this.edited(),
    });
  }

  /** @param {FormSpec | null} form */
  open(form) {
    this.form = form;
    this.inputs = {};
    this.element.hidden = form === null;
    for (const part of [this.element, this.line, this.scope]) put(part);
    if (form === null) return;
    const previewed = form.preview === "required";
    this.apply = h(
      "button.button.primary",
      { type: previewed ? "button" : "submit" },
      previewed ? "Apply" : form.title,
    );
    if (previewed) this.apply.addEventListener("click", () => this.run("apply"));
    put(
      this.element,
      h(
        "div.fields",
        {},
        form.fields(this.app.overview, this.notebook.state).map((field) => this.field(field)),
        previewed && h("button.button", { type: "submit" }, "Preview"),
        form.preview === "optional" && button("Preview", () => this.run("preview")),
        this.apply,
      ),
      h(
        "div.code",
        {},
        this.line,
        this.scope,
        this.reset,
        iconButton("copy", "Copy this line", () => this.app.copy(this.line.textContent)),
      ),
      this.outcome,
      this.retries,
    );
    Object.values(this.inputs)[0].focus();
    this.edited();
  }

  /** @param {Field} field */
  field({ name, label, hint, value, wide, checked }) {
    const input = checked
      ? h("input", { type: "checkbox", name, checked })
      : textInput(name, { name, placeholder: hint, value });
    this.inputs[name] = input;
    return h(
      wide ? "label.field.wide" : "label.field",
      { title: checked && hint },
      checked ? [input, label] : [label, input],
    );
  }

  /**
   * The fields, the chosen leaves or the options changed, so any preview or offer is out of date.
   * @param {RetryOptions} options
   */
  edited(options = {}) {
    if (this.form === null) return;
    this.edits++;
    this.options = options;
    this.reset.hidden = Object.keys(options).length === 0;
    this.apply.disabled = this.form.preview === "required";
    put(this.outcome);
    put(this.retries);
    this.describe();
  }

  /** @param {RetryOptions} options */
  setOptions(options) {
    Object.values(this.inputs)[0].focus(); // the pressed button goes, and keys must not reach the notebook
    this.edited(options);
  }

  withdrawRetries() {
    if (this.retries.firstChild || Object.keys(this.options).length) this.edited();
  }

  /**
   * While the drawer names the step on screen, it follows to another.
   * @param {string | null} from
   * @param {string | null} to
   */
  moved(from, to) {
    const { source } = this.inputs;
    if (source && source.value === from) source.value = to ?? "";
  }

  /** @param {FormSpec} form */
  request(form) {
    return { form: form.read(this.inputs), listing: this.app.table.listing, options: this.options };
  }

  async fetchLine() {
    const { edits, form } = this;
    if (form === null) return;
    const { line, scope, lacking } = await this.notebook.kernel.ask("line", this.request(form));
    if (edits !== this.edits) return;
    put(this.line, line ?? h("span.faint", {}, `# ${lacking}`));
    put(this.scope, scope);
  }

  /** @param {SubmitEvent} event */
  submit(event) {
    event.preventDefault();
    this.run(this.form?.preview === "required" ? "preview" : "apply");
  }

  /** @param {Stage} stage */
  async run(stage) {
    const { edits, form } = this;
    if (this.running || form === null) return;
    this.running = true;
    put(this.outcome, h("span.faint", {}, "Working…"));
    put(this.retries);
    try {
      const { done, failure, mapped, plan } = await this.notebook.kernel.ask(stage, this.request(form));
      if (done) {
        this.notebook.openForm(null);
        await this.notebook.report(done);
      }
      if (failure && form === this.form) this.showProblem(failure.text);
      if (done || edits !== this.edits) return;
      if (mapped || plan) {
        this.apply.disabled = false;
        put(this.outcome, mapped ? previewTable(mapped) : h("pre.text", {}, plan?.text));
      }
      this.offer(failure ?? plan, stage);
    } catch (error) {
      if (form === this.form) this.showProblem(error instanceof Error ? error.message : String(error));
    } finally {
      this.running = false;
    }
  }

  /** @param {string} text */
  showProblem(text) {
    put(this.outcome, h("pre.text.problem", { role: "alert" }, text));
  }

  /**
   * Show a button for each remedy of a notice, which does `stage` again with it.
   * @param {Notice | undefined} notice
   * @param {Stage} stage
   */
  offer(notice, stage) {
    const buttons = notice?.retries.map(({ label, options }) =>
      button(label, () => {
        this.setOptions(options);
        this.run(stage);
      }),
    );
    put(this.retries, buttons);
  }
}
