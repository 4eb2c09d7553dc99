// @ts-check
// The top line: what is being browsed, and its totals or the counts of a comparison.
// Also the notices of how its source has changed.

/** @import { App } from "./app.js" */

import { healthBadges } from "./columns.js";
import { badge, button, iconButton } from "./controls.js";
import { h, put } from "./dom.js";
import { bytes, count, plural, whole } from "./format.js";

/** @param {string} text */
function sourceName(text) {
  return h("span.source", { title: text }, text.length > 48 ? `…${text.slice(-46)}` : text);
}

/**
 * @param {string} value
 * @param {string} unit
 * @param {string} [exact]
 */
function figure(value, unit, exact) {
  return h("span", { title: exact }, h("b", {}, value), unit);
}

export class Header {
  signature = "";
  title = h("div.title");
  totals = h("div.totals");
  element = h("div.top", {}, this.title, this.totals);
  notices = h("div.notices", { role: "note" });

  /** @param {App} app */
  constructor(app) {
    this.app = app;
  }

  paint() {
    const { app } = this;
    const { title, kind, other, total, statuses, pending, notices, second } = app.overview;
    const { broken } = app.table.listing;
    const signature = JSON.stringify([title, kind, other, total, statuses, pending > 0, broken, notices, second]);
    if (signature === this.signature) return;
    this.signature = signature;
    put(
      this.notices,
      notices.map((notice) => h("div.banner", {}, notice)),
    );
    const finite = other ? "after: all finite" : "all finite";
    const known = total.min !== null && !pending && !total.failed && !notices.length;
    const again = () => app.compare({ second: true });
    const stop = iconButton("close", "Stop comparing", () => app.compare({}));
    put(
      this.title,
      other
        ? [sourceName(other[0]), h("span.faint", {}, "→"), sourceName(other[1]), stop]
        : [sourceName(title), h("span.kind", {}, kind), second && button("Compare again", again, { title: second })],
    );
    const filter = h(
      "button.filter",
      {
        type: "button",
        "aria-pressed": String(broken),
        "aria-label": "Only leaves with NaN or Inf",
        onclick: () => app.table.filter({ broken: !broken }),
      },
      healthBadges({ nan: total.nan, inf: total.inf }),
      broken && "only these",
    );
    put(
      this.totals,
      other
        ? statuses
            .map(([status, n]) =>
              status === "same" ? figure(whole(n), " same") : badge(status, `${whole(n)} ${status}`),
            )
            .concat(pending ? h("span.faint", {}, "so far") : [])
        : [
            figure(count(total.size), " params", whole(total.size)),
            figure(bytes(total.bytes), "", plural(total.bytes, "byte")),
            figure(whole(total.count), total.count === 1 ? " leaf" : " leaves"),
          ],
      total.nan + total.inf > 0 || broken ? filter : known && badge("added", finite, "No NaN and no Inf"),
      healthBadges({ tied: total.tied, failed: total.failed }),
    );
  }
}
