// @ts-check
// The list of keys.

import { h } from "./dom.js";

const KEYS = [
  ["↑ ↓", "move"],
  ["← →", "fold"],
  ["* -", "unfold or fold all"],
  ["Enter", "open a leaf"],
  ["Space", "select"],
  ["Shift ↑ ↓", "select a run"],
  ["Ctrl A", "select all"],
  ["C", "copy as Python"],
  ["/", "search"],
];

/** @param {[string, string][]} added A front end's own keys, and what they do. */
export function keyList(added) {
  return [...KEYS, ...added, ["Esc", "close"]].map(([key, what]) => h("span", {}, h("kbd", {}, key), what));
}
