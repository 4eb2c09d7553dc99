// @ts-check
// Which paths a search takes, as `_explorer/path_search.py` reads its words.

/**
 * @param {string} word
 * @param {string[]} paths
 */
function termOf(word, paths) {
  if (word.startsWith("re:")) return { pattern: new RegExp(word.slice(3)), isStart: false };
  const text = word.replace(/[^\w*]/g, (sign) => (sign < "\x7f" ? `\\${sign}` : sign)).replace(/\*+/g, ".*");
  const start = new RegExp(`^${text}${/[./]$/.test(word) ? "" : "($|[./])"}`, "s");
  const isFound = paths.some((path) => start.test(path));
  return { pattern: isFound ? start : new RegExp(text, "s"), isStart: isFound && !word.startsWith("*") };
}

/**
 * The words that name a start are alternatives, and every other narrows the search.
 * @param {string} query
 * @param {string[]} paths
 * @returns {(path: string) => boolean}
 */
export function searchFor(query, paths) {
  const words = (query.match(/(?:"(?:[^"\\]|\\.)*"|\S)+/g) ?? []).filter((word) => word !== "!");
  try {
    const terms = words.map((word) => ({ ...termOf(word.replace(/^!/, ""), paths), without: word.startsWith("!") }));
    const starts = terms.filter(({ isStart, without }) => isStart && !without);
    const others = terms.filter((term) => !starts.includes(term));
    return (path) =>
      (!starts.length || starts.some(({ pattern }) => pattern.test(path))) &&
      others.every(({ pattern, without }) => pattern.test(path) !== without);
  } catch {
    return () => false; // a regular expression that is still being typed
  }
}
