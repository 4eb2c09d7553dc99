// @ts-check
// The browser as a report: the explorer's page, with the findings and with what is left out.

/** @import { Contents, FindingRow, Verdict } from "./messages.js" */

import { App } from "../../_explorer/static/app.js";
import { badge } from "../../_explorer/static/controls.js";
import { h } from "../../_explorer/static/dom.js";
import { whole } from "../../_explorer/static/format.js";
import { bytesOf } from "../../_explorer/static/json.js";
import { storedReplies } from "./stored_replies.js";

/**
 * @param {App} app
 * @param {Verdict} verdict
 */
function findingsPanel(app, { text, findings, second }) {
  if (!findings.length) return h("div.note.sound", {}, text);
  /** @type {(path: string, step: FindingRow["step"]) => void} */
  const show = (path, step) => {
    const metric = path.replace(/^metrics\//, "");
    if (metric !== path && app.timeline.metrics.includes(metric)) app.timeline.history.choose(`metric:${metric}`);
    else app.openLeaf(path, step === null ? null : { step, second });
  };
  const lines = findings.map(({ kind, step, path, message }) =>
    h(
      "li",
      {},
      badge(["nan", "inf"].includes(kind) ? kind : "changed", kind),
      step !== null && h("span.faint", {}, `step ${whole(step)}`),
      path && h("button.link", { type: "button", onclick: () => show(path, step) }, h("bdi", {}, path)),
      h("span", {}, message),
    ),
  );
  return h("details.note.findings", { open: true }, h("summary", {}, text), h("ul", {}, lines));
}

/** @param {string} packed The contents: JSON, compressed with gzip, in base 64. */
export async function render(packed) {
  const stream = new Blob([bytesOf(packed)]).stream().pipeThrough(new DecompressionStream("gzip"));
  /** @type {Contents} */
  const contents = await new Response(stream).json();
  const app = new App(storedReplies(contents), contents.first);
  const omitted = contents.omitted.map((sentence) => h("li", {}, sentence));
  app.element.classList.add("pt-frozen");
  document.body.append(app.element);
  const troubled = contents.run?.maps.filter(({ trouble }) => trouble) ?? [];
  app.views.map.second = troubled.length > 0 && troubled.every(({ second }) => second);
  app.start({ panels: contents.verdicts.map((verdict) => findingsPanel(app, verdict)) });
  if (omitted.length)
    app.status.element.before(
      h("details.note.omitted", {}, h("summary", {}, "What this report leaves out"), h("ul", {}, omitted)),
    );
}
