// The whole browser: its header and status line, and what passes between its parts.

const WAITS = {
  silent: "No answer from the kernel. If a cell is running, this will go on when it ends. If the kernel was stopped or restarted, run this cell again.",
  slow: "The kernel is still working on this. If it was stopped or restarted, run this cell again.",
};
const KEYS = [
  ["↑ ↓", "move"], ["← →", "fold"], ["* -", "unfold or fold all"], ["Enter", "open a leaf"], ["Space", "select"], ["Shift ↑ ↓", "select a run"],
  ["Ctrl A", "select all"], ["C", "copy as Python"], ["/", "search"], ["M S R D", "map, save, restore, compare"], ["U", "undo"], ["Esc", "close"],
];
const LETTERS = { d: "compare", m: "map", s: "save", r: "restore" };

class App {
  constructor(model) {
    this.fail = (error) => this.say(error.message, "problem");
    this.kernel = new Kernel(model, { onEvent: (event) => this.heard(event), onWait: (state) => this.wait(state) });
    this.table = new Table(this);
    this.pane = new Pane(this);
    this.timeline = new Timeline(this);
    this.actions = new Actions(this);
    this.build();
    const attend = () => this.unattended && ((this.unattended = false), this.wait(this.waiting ?? null));
    for (const type of ["mousedown", "keydown", "input", "scroll"]) this.element.addEventListener(type, attend, true);
    this.stopTheme = watchTheme(this.element, (dark) => this.theme(dark));
    // Statistics are worked out only for a widget that is on screen.
    this.sightings = new IntersectionObserver((entries) => {
      this.seen = entries.at(-1).isIntersecting;
      if (this.seen && this.missed) (this.missed = false), this.table.load();
      this.pump();
    });
    this.sightings.observe(this.element);
    // The first screen came with the widget, so it shows even while the kernel is busy.
    this.paused = model.get("_first").overview.remote; // reading it all would download it all
    this.table.accept(model.get("_first"));
    this.table.load();
    this.say("Click a leaf to look inside it. Press ? for the keys.", "faint");
  }

  build() {
    const search = (query) => this.table.relist({ query, base: "auto", folds: {} });
    this.search = textInput("Search", {
      placeholder: "Search: h.1  *bias  re:…  !…",
      title: "Selectors, separated by spaces. * matches anything, re: starts a regular expression, ! excludes.",
      oninput: () => search(this.search.value),
      onkeydown: (event) => {
        if (!["Enter", "ArrowDown", "Escape"].includes(event.key)) return;
        event.preventDefault();
        event.stopPropagation();
        if (event.key === "Escape") search((this.search.value = ""));
        this.table.element.focus();
      },
    });
    for (const name of ["title", "totals", "layout", "message", "tally"]) this[name] = h(`div.${name}`);
    this.message.setAttribute("role", "status");
    this.banner = h("div.banner", { role: "alert", hidden: true });
    this.progress = button("", () => ((this.paused = !this.paused), this.update(this.overview)), { title: "Pause or resume" });
    this.undoButton = button("Undo", () => this.undo());
    this.refresh = iconButton("refresh", "Read the source again", () => this.reload());
    this.verbs = Object.entries(FORMS).map(([kind, { title }]) => button(title, () => this.openAction(this.actions.kind === kind ? null : kind), { "data-verb": kind }));
    this.help = h("div.help", { hidden: true }, KEYS.map(([keys, what]) => h("span", {}, h("kbd", {}, keys), what)));
    this.element = h(
      "div.browser",
      { "data-lm-suppress-shortcuts": "true", onkeydown: (event) => this.key(event) },
      h("div.top", {}, this.title, this.totals),
      h(
        "div.bar",
        {},
        h("label.search", {}, icon("search"), this.search),
        this.layout,
        iconButton("unfold", "Unfold all", () => this.table.foldAll(true)),
        iconButton("refold", "Fold all", () => this.table.foldAll(false)),
        this.refresh,
        h("span.spring"),
        h("span.verbs", {}, this.verbs),
      ),
      this.banner,
      this.actions.element,
      this.timeline.element,
      h("div.main", {}, this.table.element, this.pane.element),
      this.help,
      h("div.status", {}, this.tally, this.message, this.undoButton, this.progress, iconButton("keys", "Keys", () => (this.help.hidden = !this.help.hidden))),
    );
  }

  /** Take in the overview that comes with every page of rows. */
  update(overview) {
    const old = this.overview;
    this.overview = overview;
    if (!old || !old.other !== !overview.other) this.switchMode(old);
    if (old?.epoch !== overview.epoch) {
      this.timeline.element.hidden = overview.step === null;
      if (old) this.pane.load();
      if (overview.step !== null && old?.edition !== overview.edition) this.timeline.load();
      else this.timeline.scroller.paint();
      this.actions.moved(old?.location, overview.location);
    }
    const scope = JSON.stringify([overview.epoch, overview.ticks, this.table.listing.query, this.table.listing.broken]);
    if (scope !== this.scope) this.actions.edited();
    this.scope = scope;
    this.paintHeader();
    this.paintStatus();
    this.pump();
  }

  switchMode(old) {
    const comparing = Boolean(this.overview.other);
    const listing = { flat: comparing, sort: comparing ? "change" : null, descending: comparing };
    if (old) this.table.relist(listing);
    else Object.assign(this.table.listing, listing);
    put(this.layout, choice("Layout", [[false, "Tree"], [true, "List"]], comparing, (flat) => this.table.relist({ flat })));
  }

  paintHeader() {
    const { title, kind, other, total, statuses, pending } = this.overview;
    const { broken } = this.table.listing;
    const signature = JSON.stringify([title, kind, other, total, statuses, pending > 0, broken]);
    if (signature === this.headerSignature) return;
    this.headerSignature = signature;
    const name = (text) => h("span.source", { title: text }, text.length > 48 ? `…${text.slice(-46)}` : text);
    const stop = iconButton("close", "Stop comparing", () => this.compare({}).catch(this.fail));
    put(this.title, other ? [name(other[0]), h("span.faint", {}, "→"), name(other[1]), stop] : [name(title), h("span.kind", {}, kind)]);
    const figure = (value, unit, exact) => h("span", { title: exact }, h("b", {}, value), unit);
    const filter = h(
      "button.filter",
      { type: "button", "aria-pressed": String(broken), "aria-label": "Only leaves with NaN or Inf", onclick: () => this.table.relist({ broken: !broken, base: "auto", folds: {} }) },
      healthBadges({ nan: total.nan, inf: total.inf }),
      broken && "only these",
    );
    put(
      this.totals,
      other
        ? statuses.map(([status, n]) => (status === "same" ? figure(whole(n), " same") : badge(status, `${whole(n)} ${status}`)))
        : [figure(count(total.size), " params", whole(total.size)), figure(bytes(total.bytes), "", plural(total.bytes, "byte")), figure(whole(total.count), total.count === 1 ? " leaf" : " leaves")],
      total.nan + total.inf > 0 || broken ? filter : total.min !== null && !pending && !total.failed && badge("added", "all finite", "No NaN and no Inf"),
      healthBadges({ tied: total.tied, failed: total.failed }),
    );
  }

  paintStatus() {
    const { selected, pending, total, undo, stale } = this.overview;
    const { matched, note } = this.table;
    const narrowed = matched.count < total.count && `${leaves(matched.count)} shown, ${count(matched.size)} params`;
    const tally = JSON.stringify([note, narrowed, selected]);
    if (tally !== this.tallySignature) {
      const clear = () => this.kernel.ask("untick").then(this.table.load, this.fail);
      put(this.tally, h("span", {}, [note, narrowed].filter(Boolean).join(": ")), selected > 0 && [h("b", {}, `${whole(selected)} selected`), iconButton("close", "Clear the selection", clear)]);
    }
    this.tallySignature = tally;
    this.progress.hidden = !pending;
    this.progress.textContent = `${this.paused ? "Paused" : "Reading"}: ${whole(pending)} to go`;
    this.undoButton.hidden = !undo;
    this.refresh.classList.toggle("pt-stale", stale);
    this.refresh.title = stale ? "A cell has run since this was read. Read it again" : "Read the source again";
    this.element.dataset.pending = pending;
  }

  /** Have the kernel work out statistics a slice at a time, the visible rows first. */
  async pump() {
    if (this.pumping) return;
    this.pumping = true;
    try {
      while (this.seen && !this.paused && this.overview.pending) await this.table.fetch(true);
    } catch (error) {
      this.paused = true;
      this.fail(error);
    }
    this.pumping = false;
  }

  heard(event) {
    // After a cell the variable may hold another tree. A widget out of sight looks when it is seen.
    this.unattended = true;
    if (event === "changed" || this.seen) this.table.load();
    else this.missed = true;
  }

  /** What we asked for on our own may wait behind the next cell without a word. */
  wait(state) {
    this.waiting = state;
    this.banner.hidden = state === null || Boolean(this.unattended);
    if (state) put(this.banner, WAITS[state]);
  }

  theme(dark) {
    if (dark === this.dark) return;
    this.dark = dark;
    this.element.dataset.theme = dark ? "dark" : "light";
    this.pane.heatmap.recolour();
  }

  say(text, kind = "plain", line = null) {
    put(this.message, h(`span.${kind}`, { title: text }, text), line && [h("code", { title: line }, line), iconButton("copy", "Copy the line that ran", () => this.copy(line))]);
  }

  copy(text) {
    return copyText(text).then(() => this.say(`Copied ${text}`), this.fail);
  }

  copyLeaf(path) {
    return this.kernel.ask("expression", { path }).then(({ expression }) => this.copy(expression), this.fail);
  }

  openLeaf(path) {
    if (path === this.pane.path) return;
    put(this.message);
    this.pane.open(path);
    this.table.scroller.reveal(this.table.cursor); // the pane takes some of the table's height
    this.table.paint();
    if (this.overview.step !== null) this.timeline.loadSeries();
    if (path === null) this.table.element.focus({ preventScroll: true });
  }

  openAction(kind) {
    this.actions.open(kind);
    for (const verb of this.verbs) verb.setAttribute("aria-pressed", verb.dataset.verb === kind);
    if (kind === null) this.table.element.focus({ preventScroll: true });
  }

  async acted({ message, line }) {
    this.openAction(null);
    await this.table.load();
    this.say(message, "plain", line);
  }

  async compare(args) {
    await this.kernel.ask("compare", args);
    await this.table.load();
  }

  undo() {
    return this.kernel.ask("undo").then(({ message }) => this.table.load().then(() => this.say(message)), this.fail);
  }

  reload() {
    return this.kernel.ask("refresh").then(this.table.load, this.fail);
  }

  key(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const typing = event.target.matches("input[type=text], select");
    if (event.key === "Escape" && this.actions.kind) this.openAction(null);
    else if (event.key === "Escape" && this.pane.path !== null) this.openLeaf(null);
    else if (typing) return event.stopPropagation();
    else if (event.key === "/") this.search.select(), this.search.focus();
    else if (event.key === "?") this.help.hidden = !this.help.hidden;
    else if (event.key === "u" && this.overview.undo) this.undo();
    else if (Object.hasOwn(LETTERS, event.key)) this.openAction(LETTERS[event.key]);
    else return;
    event.preventDefault();
    event.stopPropagation();
  }

  close() {
    this.seen = false;
    this.stopTheme();
    this.sightings.disconnect();
    for (const part of [this.kernel, this.table.scroller, this.pane.heatmap, this.timeline]) part.close();
  }
}

export default {
  render({ model, el }) {
    const app = new App(model);
    el.append(app.element);
    return () => app.close();
  },
};
