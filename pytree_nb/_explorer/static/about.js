// @ts-check
// The panel with what a checkpoint says of itself.

/** @import { App } from "./app.js" */

import { coalesced } from "./coalesced.js";
import { iconButton } from "./controls.js";
import { h, put } from "./dom.js";
import { plural } from "./format.js";

/** @param {[string, string][]} entries */
function entryList(entries) {
  return h(
    "dl",
    {},
    entries.map(([name, value]) => [h("dt", {}, name), h("dd", {}, value)]),
  );
}

export class About {
  element = h("section.about-file", { hidden: true, "aria-label": "Metadata" });

  /** @param {App} app */
  constructor(app) {
    this.app = app;
    this.load = coalesced(() => this.fetch(), app.fail);
    this.button = iconButton("about", "Show the metadata", () => {
      this.element.hidden = !this.element.hidden;
      this.load();
    });
  }

  async fetch() {
    const { saved } = this.app.overview;
    this.button.hidden = !saved;
    this.element.hidden ||= !saved;
    this.button.setAttribute("aria-pressed", String(!this.element.hidden));
    if (this.element.hidden) return;
    const { sources } = await this.app.transport.ask("about", {});
    put(
      this.element,
      sources.map(({ title, facts, metadata, more }) =>
        h(
          "div",
          {},
          sources.length > 1 && h("b", {}, title),
          entryList(facts),
          metadata.length > 0 ? [h("b", {}, "Metadata"), entryList(metadata)] : h("p.faint", {}, "It has no metadata."),
          more > 0 && h("p.faint", {}, `${plural(more, "more entry is", "more entries are")} left out.`),
        ),
      ),
    );
  }
}
