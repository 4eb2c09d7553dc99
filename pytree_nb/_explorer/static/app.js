// @ts-check
// The read-only browser: its toolbar, and what passes between its parts.

/** @import { CompareRequest, Listing, RowsReply, PageOverview } from "./messages.js" */
/** @import { MessageKind } from "./status.js" */
/** @import { Moment, Transport } from "./transport.js" */

import { About } from "./about.js";
import { coalesced } from "./coalesced.js";
import { iconButton, searchBox } from "./controls.js";
import { h, icon, put, startsIn } from "./dom.js";
import { guardKeys, keepFocus } from "./focus.js";
import { Header } from "./header.js";
import { keyList } from "./help.js";
import { copyText, watchTheme } from "./host.js";
import { Pane } from "./pane.js";
import { Status } from "./status.js";
import { Sweep } from "./sweep.js";
import { Table } from "./table.js";
import { Timeline } from "./timeline.js";
import { Views } from "./views.js";

/**
 * What a front end adds to the browser.
 * @typedef {object} Extension
 * @property {Element[]} [tools] At the end of the toolbar.
 * @property {Element[]} [panels] Below the toolbar.
 * @property {Element[]} [buttons] In the status line.
 * @property {[string, string][]} [keys] Its keys and what they do, for the help.
 * @property {(page: RowsReply, old: PageOverview | null) => void} [update] Is told of every page of rows.
 * @property {(key: string, typing: boolean) => boolean} [key] Sees a key first, and says whether it took it.
 * @property {() => void} [moved] Is told when the page may show something else.
 * @property {() => void} [unasked] Is told that the page is about to ask on its own.
 */

const SEARCH = {
  placeholder: "Search: h.1  attn bias  re:…  !…",
  title: "Each word narrows the search. * matches anything, re: starts a regular expression, ! excludes.",
};

export class App {
  /** Sets the ids of this view's elements apart from those of other views. */
  id = Math.random().toString(36).slice(2);
  /** @type {Extension | null} */
  extension = null;
  /** @type {boolean | null} */
  dark = null;
  started = false;
  seen = false;
  missed = false;
  pumping = false;

  /** @param {unknown} error */
  fail = (error) => this.say(error instanceof Error ? error.message : String(error), "problem");

  /** @param {unknown} error It may mean that a step is gone. */
  failAndCheck = (error) => {
    this.fail(error);
    this.check();
  };

  /**
   * @param {Transport} transport
   * @param {RowsReply} first The first screen, which so shows even while the explorer is busy.
   */
  constructor(transport, first) {
    this.transport = transport;
    this.first = first;
    this.overview = first.overview;
    this.paused = first.overview.remote; // reading it all would download it all
    this.header = new Header(this);
    this.status = new Status(this);
    this.table = new Table(this);
    this.pane = new Pane(this);
    this.timeline = new Timeline(this);
    this.sweep = new Sweep(this);
    this.check = coalesced(() => this.checkSources(), this.fail);
    this.search = searchBox(
      "Search",
      SEARCH,
      (query) => this.table.filter({ query }),
      () => this.table.element.focus(),
    );
    this.views = new Views(this);
    this.about = new About(this);
    this.help = h("div.help", { hidden: true });
    this.refresh = iconButton("refresh", "Read the source again", () => this.reload());
    this.refresh.hidden = Boolean(transport.frozen);
    this.folds = [
      iconButton("unfold", "Unfold all", () => this.table.foldAll(true)),
      iconButton("refold", "Fold all", () => this.table.foldAll(false)),
    ];
    this.element = h("div.browser", { onkeydown: (event) => this.key(event) });
    this.status.watch(this.element);
    this.stops = [
      watchTheme(this.element, (dark) => this.theme(dark)),
      guardKeys(this.element),
      keepFocus(this.element, this.table.element),
    ];
    // Statistics are worked out only for a browser that is on screen.
    this.sightings = new IntersectionObserver((entries) => {
      this.seen = entries[entries.length - 1].isIntersecting;
      if (this.seen && this.missed) this.loadWhenSeen();
      if (this.seen) this.views.picture?.load();
      this.pump();
    });
  }

  /**
   * Fill `element` and show the first screen.
   * @param {Extension | null} extension
   */
  start(extension = null) {
    this.extension = extension;
    put(this.help, keyList(extension?.keys ?? []));
    this.status.progress.before(...(extension?.buttons ?? []));
    put(
      this.element,
      this.header.element,
      this.sweep.element,
      h(
        "div.bar",
        {},
        h("label.search", {}, icon("search"), this.search),
        this.views.element,
        this.folds,
        this.refresh,
        this.about.button,
        h("span.spring"),
        extension?.tools,
      ),
      extension?.panels,
      this.header.notices,
      this.timeline.notes,
      this.about.element,
      this.timeline.element,
      h("div.main", {}, this.table.element, this.pane.element),
      this.help,
      this.status.element,
    );
    this.sightings.observe(this.element);
    this.table.accept(this.first);
    this.table.load();
    if (!this.transport.frozen) this.timeline.watch();
    if (this.overview.sweep) this.sweep.load();
    this.sayHint();
  }

  sayHint() {
    const { sweep, run } = this.overview;
    const hint = sweep && run === null ? "Click a run to open it." : "Click a leaf to look inside it.";
    const back = run === null ? "" : " Click the run again for the plot of all.";
    this.say(`${hint}${back} Press ? for the keys.`, "faint");
  }

  /**
   * Take in what comes with every page of rows.
   * @param {RowsReply} page
   */
  update(page) {
    const [old, overview] = [this.started ? this.overview : null, page.overview];
    [this.overview, this.started] = [overview, true];
    if (!old || !old.other !== !overview.other) this.switchMode(old);
    this.element.dataset.onlySweep = String(overview.sweep && overview.run === null);
    if (old && (old.run !== overview.run || old.sweep !== overview.sweep)) this.switchRun();
    if (old?.epoch !== overview.epoch) {
      this.timeline.element.hidden = overview.step === null;
      this.status.expire();
      if (old) this.pane.load();
      this.timeline.paint();
      this.about.load();
    }
    // A leaf that cannot be read may be the first sign that its checkpoint is gone.
    if (old?.edition !== overview.edition || overview.total.failed > old.total.failed) this.check();
    else if (old.secondRun !== overview.secondRun) this.check();
    this.extension?.update?.(page, old);
    this.views.update();
    this.moved();
    this.header.paint();
    this.status.paint();
    this.element.dataset.pending = String(overview.pending);
    this.pump();
  }

  /** @param {PageOverview | null} old */
  switchMode(old) {
    const comparing = Boolean(this.overview.other);
    /** @type {Partial<Listing>} */
    const listing = { flat: comparing, sort: comparing ? "change" : null, descending: comparing };
    if (old) this.table.relist(listing);
    else Object.assign(this.table.listing, listing);
  }

  /** Another run of the sweep is open, or none. */
  switchRun() {
    this.paused = this.overview.remote;
    this.sweep.element.hidden = !this.overview.sweep;
    if (this.overview.run === null) this.openLeaf(null);
    if (this.views.picture === this.views.map && this.overview.step === null) this.views.show("tree");
    this.timeline.forget();
    this.sweep.paint();
    this.sayHint();
  }

  moved() {
    this.extension?.moved?.();
  }

  /** @param {string} query */
  find(query) {
    this.search.value = query;
    return this.table.filter({ query });
  }

  /** Have the explorer work out statistics a slice at a time, the visible rows first. */
  async pump() {
    this.timeline.count();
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

  togglePause() {
    this.paused = !this.paused;
    this.status.paint();
    this.pump();
  }

  toggleHelp() {
    this.help.hidden = !this.help.hidden;
  }

  /** The sources may have changed. Look now, or else when the browser comes into sight. */
  loadWhenSeen() {
    this.missed = !this.seen;
    this.status.expire();
    if (this.seen) this.table.load().then(this.check);
  }

  /** The steps come first, so that the weights on screen are never older than their metrics. */
  async checkSources() {
    if (this.overview.step !== null) await this.timeline.fetchSteps().catch(this.fail);
    if ((await this.transport.ask("check", {})).changed) await this.table.load();
  }

  /** @param {boolean} dark */
  theme(dark) {
    if (dark === this.dark) return;
    this.dark = dark;
    this.element.dataset.theme = dark ? "dark" : "light";
    for (const part of [this.pane.heatmap, this.views.picture]) part?.recolour();
    this.timeline.history.paintChart();
  }

  /**
   * Put a message in the status line, with any `line` of Python that ran.
   * @param {string} text
   * @param {MessageKind} kind
   * @param {string} [line]
   */
  say(text, kind = "plain", line = undefined) {
    this.status.say(text, kind, line);
  }

  /** @param {string} text */
  copy(text) {
    return copyText(text).then(() => this.say(`Copied ${text}`), this.fail);
  }

  /** @param {string} path */
  copyLeaf(path) {
    return this.transport.ask("expression", { path }).then(({ expression }) => this.copy(expression), this.fail);
  }

  /**
   * @param {string | null} path
   * @param {Moment | null} moment In a report, whose table is of one step, the step at which to show it.
   */
  openLeaf(path, moment = null) {
    if (path === this.pane.path && !this.transport.pin) return;
    this.transport.pin?.(moment);
    put(this.status.message);
    this.pane.open(path);
    this.table.scroller.reveal(this.table.cursor); // the pane takes some of the table's height
    this.table.paint();
    if (this.overview.step !== null) this.timeline.history.load();
    if (path === null) (this.views.picture ? this.element : this.table.element).focus({ preventScroll: true });
    this.views.update();
    this.moved();
  }

  /** @param {CompareRequest} request */
  compare(request) {
    return this.transport.ask("compare", request).then(this.table.load, this.failAndCheck);
  }

  reload() {
    if (this.overview.sweep) this.sweep.load();
    return this.transport.ask("refresh", {}).then(this.table.load, this.fail);
  }

  /** @param {KeyboardEvent} event */
  key(event) {
    if (event.ctrlKey || event.metaKey || event.altKey) return;
    const typing = startsIn(event, "input[type=text], select") !== null;
    if (this.extension?.key?.(event.key, typing) || this.ownKey(event.key, typing)) event.preventDefault();
  }

  /**
   * @param {string} key
   * @param {boolean} typing
   */
  ownKey(key, typing) {
    if (key === "Escape" && this.pane.path !== null) this.openLeaf(null);
    else if (key === "?" && !typing) this.toggleHelp();
    else if (key === "/" && !typing) {
      this.search.select();
      this.search.focus();
    } else return false;
    return true;
  }

  close() {
    this.seen = false;
    for (const stop of this.stops) stop();
    this.sightings.disconnect();
    for (const part of [this.table.scroller, this.pane.heatmap, this.timeline, this.sweep, this.views]) part.close();
  }
}
