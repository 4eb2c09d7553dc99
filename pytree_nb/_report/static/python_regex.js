// @ts-check
// Python's regular expressions as JavaScript's. What the two would read differently is refused.

const WORD = "\\p{L}_\\p{N}";
const SPACE = "\\p{Zs}\\t-\\r\\x1c-\\x1f\\x85\\p{Z}";
const [AFTER_WORD, AT_WORD] = [`(?<=[${WORD}])`, `(?=[${WORD}])`];
const [AFTER_OTHER, AT_OTHER] = [`(?<![${WORD}])`, `(?![${WORD}])`];
const IN_A_SET = new Map([
  ["\\d", "\\p{Nd}"],
  ["\\D", "\\P{Nd}"],
  ["\\w", WORD],
  ["\\s", SPACE],
]);
const OUTSIDE_A_SET = new Map([
  ["\\W", `[^${WORD}]`],
  ["\\S", `[^${SPACE}]`],
  ["\\b", `(?=${AFTER_WORD}${AT_OTHER}|${AFTER_OTHER}${AT_WORD})`],
  ["\\B", `(?=${AFTER_WORD}${AT_WORD}|${AFTER_OTHER}${AT_OTHER})`],
  ["\\A", "^"],
  ["\\Z", "$"],
  ["$", "(?=\\n?$)"],
]);
const TOKEN = new RegExp(
  [
    String.raw`\[\^?\]?(?:\\.|[^\]\\])*\]`,
    String.raw`\{(?:\d+|\d*,\d*)\}`,
    String.raw`\(\?(?:[:=!]|P<[A-Za-z_]\w*>|<[=!](?=(?:[\w/.-]|\\[\Wdws])*\)))?`, // Python looks back a fixed width
    String.raw`\\?.`,
  ].join("|"),
  "gsu",
);

/** @param {string} token One character, with or without a backslash. */
function character(token) {
  if (/^\\[ntr]$/.test(token)) return token;
  if (/^\\([A-Za-z0-9]|$)/.test(token)) throw new SyntaxError(token);
  return `\\u{${[...token].at(-1)?.codePointAt(0)?.toString(16)}}`;
}

/** @param {string} token */
function characterSet(token) {
  const start = token.startsWith("[^") ? "[^" : "[";
  const inside = token.slice(start.length, -1);
  if (!inside) throw new SyntaxError(token);
  return `${start}${inside.replace(/\\?./gsu, (x) => IN_A_SET.get(x) ?? (x === "-" ? x : character(x)))}]`;
}

/** @param {string} token */
function translated(token) {
  if (token === "(?" || token === "[") throw new SyntaxError(token);
  if (token.startsWith("[")) return characterSet(token);
  if (token.startsWith("(?P")) return "(?:";
  if (/^\{./.test(token)) return token.replace("{,", "{0,");
  if (/^[()|*+?^]/.test(token)) return token;
  const inside = IN_A_SET.get(token);
  return inside ? `[${inside}]` : (OUTSIDE_A_SET.get(token) ?? character(token));
}

/**
 * Throws a SyntaxError for what is malformed, and for back references, possessive repeats and most flags.
 * @param {string} source
 */
export function pythonRegex(source) {
  const [start = "", flags = ""] = source.match(/^\(\?([is]+)\)/) ?? [];
  const dot = flags.includes("s") ? "[^]" : "[^\\n]";
  const body = source.slice(start.length).replace(TOKEN, (token) => (token === "." ? dot : translated(token)));
  return new RegExp(body, flags.includes("i") ? "iu" : "u");
}
