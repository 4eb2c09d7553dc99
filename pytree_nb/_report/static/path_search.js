// @ts-check
// Which paths a search takes, as `_explorer/path_search.py` reads its words.

import { pythonRegex } from "./python_regex.js";

/** @typedef {(pattern: RegExp, path: string) => boolean} Matches */

/**
 * @param {string} word
 * @param {string[]} paths
 * @param {Matches} matches
 */
function termOf(word, paths, matches) {
  if (word.startsWith("re:")) return { pattern: pythonRegex(word.slice(3)), isStart: false };
  /** @param {string} text */
  const selector = (text) => {
    const body = text.replace(/[^\w*]/g, (sign) => (sign < "\x7f" ? `\\${sign}` : sign)).replace(/\*+/g, ".*");
    return new RegExp(`^${body}${/[./]$/.test(text) ? "" : "($|[./])"}`, "s");
  };
  const starts = /^[0-9]/.test(word) ? ["*.", "*/", "*"] : ["*"];
  const ends = /[0-9]$/.test(word) ? [""] : ["", "*"];
  const bare = word.replace(/^\*+|\*+$/g, "");
  const readings = [word, ...starts.flatMap((start) => ends.map((end) => start + bare + end))];
  const found = readings.find((text) => {
    const pattern = selector(text);
    return paths.some((path) => matches(pattern, path));
  });
  return { pattern: selector(found ?? word), isStart: found === word && !word.startsWith("*") };
}

/**
 * The words that name a start are alternatives, and every other narrows the search.
 * @param {string} query
 * @param {string[]} paths
 * @param {Map<string, string>} unquoted The second spelling of each path that has quotes.
 * @returns {{ takes: (path: string) => boolean, problem: string | null }}
 */
export function searchFor(query, paths, unquoted) {
  const words = (query.match(/(?:"(?:[^"\\]|\\.)*"|\S)+/g) ?? []).filter((word) => word !== "!");
  /** @type {Matches} */
  const matches = (pattern, path) => {
    const other = unquoted.get(path);
    return pattern.test(path) || (other !== undefined && pattern.test(other));
  };
  try {
    const terms = words.map((word) => ({
      ...termOf(word.replace(/^!/, ""), paths, matches),
      without: word.startsWith("!"),
    }));
    const starts = terms.filter(({ isStart, without }) => isStart && !without);
    const others = terms.filter((term) => !starts.includes(term));
    /** @param {string} path */
    const takes = (path) =>
      (!starts.length || starts.some(({ pattern }) => matches(pattern, path))) &&
      others.every(({ pattern, without }) => matches(pattern, path) !== without);
    return { takes, problem: null };
  } catch {
    return { takes: () => false, problem: "A report cannot search with this regular expression." };
  }
}
