// @ts-check
// A long path as pieces, of which those that tell the least are the first to be cut short.

import { h } from "./dom.js";

/** @typedef {"common" | "plain" | "telling"} Worth */
/** @typedef {[Worth, string][]} Pieces */

const SHORT_NAME = 20;

/** @param {string} name */
function segments(name) {
  return name.split(/(?<=[./])/);
}

/**
 * Gives a function that cuts up any of these names. Numbers and a path's end tell rows apart, and
 * what most rows have in common does not.
 * @param {string[]} names
 * @returns {(name: string) => Pieces}
 */
export function cutter(names) {
  /** @type {Map<string, number>} */
  const counts = new Map();
  for (const segment of names.flatMap((name) => [...new Set(segments(name))]))
    counts.set(segment, (counts.get(segment) ?? 0) + 1);
  /** @type {(segment: string) => Worth} */
  const worthOf = (segment) => {
    const share = (counts.get(segment) ?? 0) / names.length;
    if (segment.length <= 3 || (/\d/.test(segment) && share < 1)) return "telling";
    return share > 0.5 ? "common" : "plain";
  };
  return (name) => {
    /** @type {Pieces} */
    const pieces = [];
    const all = name.length > SHORT_NAME ? segments(name) : [name];
    for (const [i, segment] of all.entries()) {
      const [worth, last] = [i >= all.length - 2 ? "telling" : worthOf(segment), pieces.at(-1)];
      if (last?.[0] === worth && worth !== "plain") last[1] += segment;
      else pieces.push([worth, segment]);
    }
    return pieces;
  };
}

/**
 * @param {Pieces} pieces
 * @param {string} title
 */
export function pathName(pieces, title) {
  return h(
    "span.name",
    { title },
    pieces.map(([worth, text]) => h(`span.piece-${worth}`, {}, h("bdi", {}, text))),
  );
}
