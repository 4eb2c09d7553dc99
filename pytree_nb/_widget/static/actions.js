// The drawer for compare, map, save and restore. The kernel writes each one's line of Python.

const FORMS = {
  compare: {
    title: "Compare",
    fields: (overview) => [{ name: "other", label: "with", hint: `a variable, a checkpoint's path${overview.step === null ? " or store@step" : ", a step or a tag"}`, wide: true }],
  },
  map: {
    title: "Map",
    preview: "required",
    fields: (overview) => [
      { name: "expression", label: "x →", hint: "an expression of x and path, such as x * 0.5", wide: true },
      { name: "into", label: "into", value: overview.mapsInPlace ? overview.variable : "mapped" },
    ],
  },
  save: {
    title: "Save",
    fields: () => [
      { name: "path", label: "to", hint: "model.h5, model.zarr, or a store's folder", wide: true },
      { name: "step", label: "step", hint: "next, in a store" },
    ],
  },
  restore: {
    title: "Restore",
    preview: "optional",
    fields: (overview) => [
      { name: "source", label: "from", hint: "a checkpoint's path, or store@step", value: overview.location, wide: true },
      { name: "into", label: "into", value: overview.variable ?? "restored" },
      { name: "like", label: "keep its structure", hint: "If the variable exists, pass it as like=, so that other leaves keep their values", checked: true },
    ],
  },
};

function previewTable({ leaves: shown, more }) {
  const cells = (side) => [specText(side), side.stats ? `${number(side.stats.mean)} ± ${number(side.stats.std)}` : ""];
  const row = ({ path, before, after }) => {
    const [was, now] = [cells(before), cells(after)];
    const change = (i) => (was[i] === now[i] ? h("td.faint", {}, now[i]) : h("td", {}, h("span.faint", {}, `${was[i]} → `), now[i]));
    const { nan = 0, inf = 0 } = after.stats ?? {};
    return h("tr", {}, h("td", {}, path, healthBadges({ nan, inf })), change(0), change(1));
  };
  return h("table.preview", {}, shown.map(row), more > 0 && h("tr", {}, h("td.faint", {}, `and ${whole(more)} more`)));
}

class Actions {
  constructor(app) {
    this.app = app;
    this.kind = null;
    this.edits = 0;
    this.describe = coalesced(() => this.fetchLine(), app.fail);
    this.element = h("form.drawer", { hidden: true, onsubmit: (event) => (event.preventDefault(), this.submit()), oninput: () => this.edited() });
  }

  open(kind) {
    this.kind = kind;
    this.element.hidden = kind === null;
    if (kind === null) return put(this.element);
    const form = FORMS[kind];
    this.inputs = {};
    const field = ({ name, label, hint, value, wide, checked }) => {
      const input = (this.inputs[name] = checked ? h("input", { type: "checkbox", name, checked }) : textInput(name, { name, placeholder: hint, value }));
      return h(wide ? "label.field.wide" : "label.field", { title: checked && hint }, checked ? [input, label] : [label, input]);
    };
    this.line = h("code.python");
    this.scope = h("span.faint");
    this.outcome = h("div.outcome");
    this.apply = h("button.button.primary", { type: form.preview === "required" ? "button" : "submit" }, kind === "map" ? "Apply" : form.title);
    if (form.preview === "required") this.apply.addEventListener("click", () => this.run("apply"));
    put(
      this.element,
      h(
        "div.fields",
        {},
        form.fields(this.app.overview).map(field),
        form.preview === "required" && h("button.button", { type: "submit" }, "Preview"),
        form.preview === "optional" && button("Preview", () => this.run("preview")),
        this.apply,
      ),
      h("div.code", {}, this.line, this.scope, iconButton("copy", "Copy this line", () => this.app.copy(this.line.textContent))),
      this.outcome,
    );
    Object.values(this.inputs)[0].focus();
    this.edited();
  }

  /** The fields or the chosen leaves changed, so any preview is out of date. */
  edited() {
    if (this.kind === null) return;
    this.edits++;
    this.apply.disabled = FORMS[this.kind].preview === "required";
    put(this.outcome);
    this.describe();
  }

  /** While the drawer names the step on screen, it follows to another. */
  moved(from, to) {
    if (this.kind === "restore" && this.inputs.source.value === from) this.inputs.source.value = to;
  }

  request(stage) {
    const fields = Object.fromEntries(Object.entries(this.inputs).map(([name, input]) => [name, input.type === "checkbox" ? input.checked : input.value]));
    return this.app.kernel.ask("act", { kind: this.kind, fields, listing: this.app.table.listing, stage });
  }

  async fetchLine() {
    const { edits } = this;
    if (this.kind === null) return;
    const { line, scope, lacking } = await this.request("line");
    if (edits !== this.edits) return;
    put(this.line, line ?? h("span.faint", {}, `# ${lacking}`));
    put(this.scope, scope);
  }

  submit() {
    this.run(FORMS[this.kind].preview === "required" ? "preview" : "apply");
  }

  async run(stage) {
    if (this.running) return;
    const { edits, outcome } = this;
    this.running = true;
    put(outcome, h("span.faint", {}, "Working…"));
    try {
      const result = await this.request(stage);
      if (stage === "apply") return await this.app.acted(result);
      if (edits !== this.edits) return;
      this.apply.disabled = false;
      put(outcome, result.leaves ? previewTable(result) : h("pre.text", {}, result.text));
    } catch (error) {
      put(outcome, h("pre.text.problem", { role: "alert" }, error.message));
    } finally {
      this.running = false;
    }
  }
}
